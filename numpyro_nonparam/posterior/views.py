# SPDX-License-Identifier: Apache-2.0
"""A posterior as text, and as HTML for a notebook."""

import html
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from numpyro_nonparam.posterior.summary import INTERVAL, Estimate, Summary

_ROWS, _COLUMNS, _WIDTH, _CELL = 12, 9, 100, 72


class _Grid(NamedTuple):
    title: str
    columns: list[list[str]]
    """Each begins with its heading. The first numbers the components."""
    note: str


def as_text(status: str, summaries: Mapping[str, Summary]) -> str:
    lines = [status]
    for title, (first, *columns), note in (_grid(*item) for item in summaries.items()):
        lines += ["", title]
        first, *columns = [
            [cell.rjust(max(map(len, own))) for cell in own] for own in [first, *columns]
        ]
        # Columns that do not fit beside the others go below them.
        rows = first
        for column in columns:
            if rows is not first and len(rows[0]) + 2 + len(column[0]) > _WIDTH:
                lines, rows = [*lines, *rows, ""], first
            rows = [f"{row}  {cell}" for row, cell in zip(rows, column, strict=True)]
        lines += rows * (len(rows) > 1) + [note] * bool(note)
    return "\n".join(lines)


def as_html(status: str, summaries: Mapping[str, Summary]) -> str:
    def tag(name: str, text: str) -> str:
        # A notebook would read a pair of dollar signs as mathematics.
        return f"<{name}>{html.escape(text).replace('$', '<span>$</span>')}</{name}>"

    parts = [tag("p", status)]
    for title, columns, note in (_grid(*item) for item in summaries.items()):
        head, *rows = zip(*columns, strict=True)
        head_row = "".join(tag("th", cell) for cell in head)
        body = "".join(f"<tr>{''.join(tag('td', cell) for cell in row)}</tr>" for row in rows)
        table = f"<table><thead><tr>{head_row}</tr></thead><tbody>{body}</tbody></table>"
        parts += [tag("strong", title), table, tag("p", note) if note else ""]
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _grid(name: str, summary: Summary) -> _Grid:
    table = summary.table()
    first = next(iter(table.values()), ())
    count = len(first.mean if isinstance(first, Estimate) else first)
    shown = range(min(count, _ROWS))
    columns = [[summary.noun, *map(str, shown)]]
    for heading, column in list(table.items())[:_COLUMNS]:
        columns.append([_plain(heading), *(_cell(column, row) for row in shown)])
    left = {f"more {summary.noun}": count - _ROWS, "more column": len(table) - _COLUMNS}
    left_out = " and ".join(_counted(number, what) for what, number in left.items() if number > 0)
    note = f"post[{name!r}].table() has {left_out}." if left_out else ""
    title = f"{_plain(name)}: {_counted(count, summary.noun)}"
    if any(isinstance(column, Estimate) for column in table.values()) and count:
        title += f", with {INTERVAL:.0%} intervals"
    return _Grid(title, columns, note)


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _cell(column: Any, row: int) -> str:
    if not isinstance(column, Estimate):
        value = column[row]
        return f"{value:.4g}" if isinstance(value, float | np.floating) else _plain(value)
    mean, low, high = values = [float(array[row]) for array in column]
    if not (np.isfinite(values).all() and high > low):
        return f"{mean:.4g}"
    # Digits go as far as the second of the interval's width.
    last = math.floor(math.log10(high - low)) - 1
    digits = math.floor(math.log10(max(map(abs, values)))) - last
    style = f"z.{max(-last, 0)}f" if -6 <= last <= 4 else f"z.{max(digits, 1)}e"
    return f"{mean:{style}} ({low:{style}}, {high:{style}})"


def _plain(value: Any) -> str:
    """On one short line, without characters that would steer a terminal."""
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))
    return text if len(text) <= _CELL else text[: _CELL - 3] + "..."
