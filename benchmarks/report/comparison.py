"""Sets agentlab's figures against those of an earlier run."""

from __future__ import annotations

import statistics
from dataclasses import dataclass

from benchmarks.latency.workloads import UNCOOPERATIVE
from benchmarks.quantiles import summarize
from benchmarks.report.figures import relative_cost
from benchmarks.report.table import Table, format_ratio, format_value
from benchmarks.results import AGENTLAB, BARE_TRIO, Results, Series

THRESHOLD = 1.2
SAMPLES_FOR_A_VERDICT = 5
WORSE, BETTER, SAME, UNCLEAR = "worse", "better", "same", "unclear"


@dataclass(frozen=True)
class Change:
    old: Series
    new: Series
    ratio: float
    # The ratio, divided by how much bare Trio changed between the same two runs.
    adjusted: float | None

    @property
    def verdict(self) -> str:
        ratio = self.ratio if self.adjusted is None else self.adjusted
        if 1 / THRESHOLD <= ratio <= THRESHOLD:
            return SAME
        if min(len(self.old.samples), len(self.new.samples)) < SAMPLES_FOR_A_VERDICT:
            return UNCLEAR
        # Otherwise it is the baseline that moved, and that may be noise.
        if self.ratio <= THRESHOLD if ratio > 1 else self.ratio >= 1 / THRESHOLD:
            return UNCLEAR
        return WORSE if ratio > 1 else BETTER


def changes(old: Results, new: Results) -> list[Change]:
    """The worst comes first."""
    found = []
    for after in new.series:
        before = old.find(after.section, after.case, after.runtime, after.metric)
        if before is None or not after.runtime.startswith(AGENTLAB):
            continue
        ratio = statistics.median(after.samples) / statistics.median(before.samples)
        then, now = _against_bare(old, before), _against_bare(new, after)
        found.append(Change(before, after, ratio, now / then if then and now else None))
    order = [WORSE, UNCLEAR, SAME, BETTER]
    return sorted(found, key=lambda change: (order.index(change.verdict), -change.ratio))


def _against_bare(results: Results, ours: Series) -> float | None:
    # The grace sets these times, and it does not change with the machine's speed.
    if ours.case.workload in UNCOOPERATIVE:
        return None
    bare = results.find(ours.section, ours.case, BARE_TRIO, ours.metric)
    return relative_cost(ours, bare) if bare else None


def comparison_table(found: list[Change]) -> Table:
    rows = []
    for change in found:
        old, new = summarize(change.old.samples), summarize(change.new.samples)
        series = change.new
        on = "" if series.runtime == AGENTLAB else f" ({series.runtime})"
        rows.append(
            [
                f"{series.section}: {series.case}{on}",
                series.metric,
                format_value(old.p50, series.metric),
                format_value(new.p50, series.metric),
                format_ratio(change.ratio),
                format_ratio(change.adjusted),
                format_ratio(new.p99 / old.p99 if new.p99 and old.p99 else None),
                change.verdict,
            ]
        )
    header = ["case", "measure", "old p50", "new p50", "new / old", "net of bare", "p99", "verdict"]
    return Table("Against the earlier run", header, rows)


def caveats(old: Results, new: Results) -> list[str]:
    """What differs between the runs, besides agentlab."""

    def conditions(results: Results) -> dict[str, object]:
        environment = results.environment
        return {
            "plan": results.plan,
            "grace": results.grace,
            "processor": environment.processor,
            "number of cores": environment.cores,
            "interpreter": environment.python,
            "version of Trio": environment.versions.get("trio"),
        }

    before, after = conditions(old), conditions(new)
    return [
        f"The {name} differs: {before[name]} then, {value} now."
        for name, value in after.items()
        if value != before[name]
    ]
