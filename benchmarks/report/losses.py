"""Finds where another runtime did better than agentlab."""

from __future__ import annotations

import statistics
from collections import defaultdict

from benchmarks.quantiles import summarize
from benchmarks.report.figures import counterpart, relative_cost
from benchmarks.report.table import Table, format_ratio, format_value
from benchmarks.results import AGENTLAB, Metric, Results, Series

# A smaller difference is within what two runs of the same code show.
MARGIN = 1.1
_MEASURES: dict[Metric, str] = {
    "released": "caller released",
    "stopped": "work stopped",
    "cost": "cost per call",
    "memory": "memory",
    "import": "import time",
}


def losses_table(results: Results) -> Table:
    """For each rival and measure: how often agentlab lost, by how much, and the worst case."""
    contests: dict[tuple[str, Metric], list[tuple[float, Series, Series]]] = defaultdict(list)
    for theirs in results.series:
        if (ours := counterpart(results, theirs)) is not None:
            contests[theirs.runtime, theirs.metric].append(
                (relative_cost(ours, theirs), ours, theirs)
            )
    rows = []
    for (rival, metric), cases in contests.items():
        lost = [case for case in cases if case[0] > MARGIN]
        if not lost:
            continue
        worst, ours, theirs = max(lost, key=lambda case: case[0])
        figures = (format_value(summarize(each.samples).p50, metric) for each in (ours, theirs))
        rows.append(
            [
                rival,
                _MEASURES[metric],
                f"{len(lost)} of {len(cases)}",
                format_ratio(statistics.median(case[0] for case in lost)),
                f"{ours.case}: {' against '.join(figures)} ({format_ratio(worst)})",
            ]
        )
    rows = sorted(rows + _behaviour_losses(results), key=lambda row: row[0].lower())
    header = ["to", "measure", "cases lost", "median loss", "worst case"]
    return Table("Where agentlab loses", header, rows)


def _behaviour_losses(results: Results) -> list[list[str]]:
    return [
        [theirs.runtime, ours.question, "1 of 1", "", f"{ours.answer} against {theirs.answer}"]
        for ours in results.findings
        if ours.runtime == AGENTLAB and ours.is_good is False
        for theirs in results.findings
        if theirs.question == ours.question and theirs.is_good
    ]
