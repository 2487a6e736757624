"""The tables of what a run measured."""

from __future__ import annotations

import statistics
from collections.abc import Callable

import msgspec

from benchmarks.quantiles import paired_ratios, summarize
from benchmarks.report.table import NOT_AVAILABLE, Table, format_ratio, format_seconds, format_value
from benchmarks.results import AGENTLAB, AGENTLAB_ON_SDK, SDK_RUNNER, Case, Results, Series


def relative_cost(ours: Series, theirs: Series) -> float:
    """How many times agentlab's figure is the other's: by pairs, where the two took turns."""
    if len(ours.rounds) == len(theirs.rounds):
        return statistics.median(paired_ratios(ours.rounds, theirs.rounds))
    return statistics.median(ours.samples) / statistics.median(theirs.samples)


def latency_table(
    results: Results, title: str, section: str, keep: Callable[[Case], bool] = lambda case: True
) -> Table:
    rows = []
    previous = None
    for released in results.of(section):
        if released.metric != "released" or not keep(released.case):
            continue
        stopped = results.find(section, released.case, released.runtime, "stopped")
        row = ["" if released.case == previous else str(released.case), released.runtime]
        row.append(f"{len(released.samples):,}")
        for series in (released, stopped):
            row += _spread(series) if series else [NOT_AVAILABLE] * 3
        rows.append(row)
        previous = released.case
    header = ["case", "runtime", "n", "released p50", "p99", "max", "stopped p50", "p99", "max"]
    return Table(title, header, rows)


def headline_table(results: Results) -> Table:
    """agentlab's rows for one call on an idle loop, which are short enough for a README."""
    full = latency_table(
        msgspec.structs.replace(
            results, series=[each for each in results.series if each.runtime == AGENTLAB]
        ),
        "In short: agentlab, one call, idle",
        "workloads",
        lambda case: not case.busy,
    )
    rows = [[case.partition(",")[0], *figures] for case, _, *figures in full.rows]
    return Table(full.title, ["workload", *full.header[2:]], rows)


def _spread(series: Series) -> list[str]:
    summary = summarize(series.samples)
    return [format_seconds(value) for value in (summary.p50, summary.p99, summary.worst)]


def cost_table(results: Results, title: str, section: str) -> Table:
    rows = []
    previous = None
    for series in results.of(section):
        if series.metric in ("released", "stopped"):
            continue
        summary = summarize(series.samples)
        ours = counterpart(results, series)
        rows.append(
            [
                "" if series.case == previous else str(series.case),
                series.runtime,
                f"{summary.count:,}",
                format_value(summary.p50, series.metric),
                format_value(summary.worst, series.metric),
                format_ratio(relative_cost(ours, series)) if ours else "",
            ]
        )
        previous = series.case
    return Table(title, ["case", "runtime", "n", "p50", "max", "agentlab / this"], rows)


def counterpart(results: Results, theirs: Series) -> Series | None:
    """The agentlab series that it is fair to set against another runtime's."""
    if theirs.runtime.startswith(AGENTLAB):
        return None
    ours = AGENTLAB_ON_SDK if theirs.runtime == SDK_RUNNER else AGENTLAB
    return results.find(theirs.section, theirs.case, ours, theirs.metric)


def findings_table(results: Results, title: str, section: str) -> Table:
    answers: dict[str, dict[str, str]] = {}
    findings = [finding for finding in results.findings if finding.section == section]
    for finding in findings:
        answers.setdefault(finding.runtime, {})[finding.question] = finding.answer
    questions = list(dict.fromkeys(finding.question for finding in findings))
    rows = [
        [runtime, *(given.get(question, "not run") for question in questions)]
        for runtime, given in answers.items()
    ]
    return Table(title, ["", *questions], rows)


def environment_table(results: Results) -> Table:
    environment = results.environment
    hardware = f"{environment.processor}, {environment.cores} cores"
    if environment.memory_bytes:
        hardware += f", {environment.memory_bytes / 2**30:.0f} GiB"
    run = f"{results.plan} plan, {environment.started[:10]}, {results.duration:.0f} s"
    if environment.load_average is not None:
        run += f", load average {environment.load_average:.2f} at the start"
    versions = ", ".join(f"{name} {version}" for name, version in environment.versions.items())
    rows = [
        ["hardware", hardware],
        ["platform", f"{environment.python}, {environment.system}"],
        ["versions", versions],
        ["commit", environment.commit or "unknown"],
        ["run", run],
        ["grace", format_seconds(results.grace)],
        *(["skipped", reason] for reason in results.skipped),
        *(["failed", failure] for failure in results.failures),
    ]
    return Table("This run", ["item", "value"], rows)
