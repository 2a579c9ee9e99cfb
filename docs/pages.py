"""
Run the Python blocks of the README and the manual. As a script, it also redraws their pictures:
``python docs/pages.py [page ...]``.

A picture that directly follows a block is the figure which that block drew.
"""

import contextlib
import re
import sys
import tempfile
from pathlib import Path

import matplotlib
from matplotlib import pyplot

ROOT = Path(__file__).resolve().parent.parent
BLOCK = re.compile(
    r"^```python\n(.*?)^```\n(?:\n!\[[^\]]*\]\(([^)]*)\))?", re.MULTILINE | re.DOTALL
)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if BLOCK.search(page.read_text())
]


def run(page, redraw=False):
    """Returns the number of pictures that its blocks drew."""
    namespace, pictures = {"__name__": "__main__"}, 0
    matplotlib.use("agg")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for code, picture in BLOCK.findall(page.read_text()):
            exec(compile(code, page.name, "exec"), namespace)
            if picture and pyplot.get_fignums():
                pyplot.savefig(page.parent / picture if redraw else "picture.png", dpi=90)
                pictures += 1
            pyplot.close("all")
    return pictures


if __name__ == "__main__":
    for page in [Path(name).resolve() for name in sys.argv[1:]] or PAGES:
        run(page, redraw=True)
