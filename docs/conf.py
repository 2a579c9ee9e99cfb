"""Sphinx's settings. `make docs` builds the manual into build/html."""

from importlib import metadata

project = "numpyro_nonparam"
release = metadata.version("numpyro-nonparam")
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.mathjax"]
html_theme = "sphinx_rtd_theme"
html_show_copyright = False
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_typehints = "none"
