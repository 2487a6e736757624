"""Rewrites the marked tables of a Markdown page, and leaves its prose alone."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from benchmarks.report.table import Table

_OPENING = re.compile(r"<!-- table: (\S+) -->")
_BLOCK = re.compile(r"<!-- table: (\S+) -->\n(?:(?!<!-- table:).)*?<!-- end -->", re.DOTALL)


class BadPage(Exception):
    """The page's markers cannot be filled."""


def check_markers(page: str, known: Collection[str]) -> None:
    names = _OPENING.findall(page)
    if not names:
        raise BadPage("it has no `<!-- table: NAME -->` marker")
    closed = _BLOCK.findall(page)
    for name in names:
        if name not in known:
            raise BadPage(f"there is no table {name!r}; the tables are {', '.join(known)}")
        if names.count(name) != closed.count(name):
            raise BadPage(f"the table {name!r} has no `<!-- end -->`")


def shows_plots(page: str) -> bool:
    return re.search(r"!\[.*\]\(.*/latency-[\w-]+\.png\)", page) is not None


def fill_tables(page: str, tables: Mapping[str, Table]) -> str:
    """A table that the run lacks is emptied, so that no figure outlives its stated hardware."""
    check_markers(page, tables)

    def filled(match: re.Match[str]) -> str:
        table = tables[match[1]]
        body = table.markdown() if table.rows else "This run has no rows for this table."
        return f"<!-- table: {match[1]} -->\n\n{body}\n\n<!-- end -->"

    return _BLOCK.sub(filled, page)
