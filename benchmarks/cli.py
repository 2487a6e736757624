"""The command line of `python -m benchmarks`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from benchmarks.plan import FULL, QUICK
from benchmarks.report.figures import cost_table, environment_table, latency_table
from benchmarks.report.targets import targets_table
from benchmarks.results import save
from benchmarks.suite import SECTIONS, run_suite


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("sections", nargs="*")
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--output", type=Path, default=Path(__file__).with_name("results"))
    options = parser.parse_args(argv)
    sections = {name: SECTIONS[name] for name in options.sections or SECTIONS}
    results = run_suite(QUICK if options.quick else FULL, sections, Console(stderr=True))
    save(results, options.output / "results.json")
    console = Console(width=140)
    tables = [latency_table(results, name, name) for name in sections]
    tables += [cost_table(results, "Costs", sections), targets_table(results)]
    for table in [*tables, environment_table(results)]:
        if table.rows:
            table.print(console)
    return 1 if results.failures else 0
