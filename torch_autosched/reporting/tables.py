"""Rows as aligned text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The first column is set left, and the others right."""
    lines = [headings, *rows]
    first, *widths = (max(map(len, column)) for column in zip(*lines))
    heading, *body = ("   ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in lines)
    return "\n".join([heading, "-" * len(heading), *body])
