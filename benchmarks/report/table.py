"""A table of text, for the terminal and for Markdown, and the formats of its numbers."""

from __future__ import annotations

import math
from dataclasses import dataclass

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from benchmarks.results import Metric

NOT_AVAILABLE = "-"
_STYLES = {"met": "green", "missed": "bold red", "better": "green", "worse": "bold red"}


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]

    def print(self, console: Console) -> None:
        table = rich.table.Table(
            title=Text(self.title, "bold"),
            title_justify="left",
            box=rich.box.SIMPLE_HEAD,
            pad_edge=False,
            collapse_padding=True,
        )
        for name in self.header:
            table.add_column(Text(name), overflow="fold")
        for row in self.rows:
            table.add_row(*(Text(cell, _STYLES.get(cell, "")) for cell in row))
        console.print(table)

    def markdown(self) -> str:
        lines = [self.header, ["---"] * len(self.header), *self.rows]
        return "\n".join(
            "| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines
        )


def three_digits(value: float) -> str:
    if value == 0:
        return "0"
    decimals = 2 - math.floor(math.log10(abs(float(f"{value:.3g}"))))
    return f"{value:,.{max(0, decimals)}f}"


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return NOT_AVAILABLE
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if abs(seconds) >= 0.9995 * size:
            return f"{three_digits(seconds / size)} {unit}"
    return f"{three_digits(seconds * 1e6)} µs"


def format_value(value: float | None, metric: Metric) -> str:
    if metric == "memory" and value is not None:
        return f"{three_digits(value / 1000)} kB"
    return format_seconds(value)


def format_ratio(ratio: float | None) -> str:
    return NOT_AVAILABLE if ratio is None else f"{three_digits(ratio)}x"
