"""The plots. This is the only module that needs matplotlib."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from benchmarks import own_tool
from benchmarks import results as names
from benchmarks.latency.workloads import AGENT_TURN, HANDLE, SLEEPING
from benchmarks.quantiles import summarize
from benchmarks.results import Case, Results, Series

# The Okabe-Ito palette, which stays distinct with colour blindness.
_COLOURS = {
    names.AGENTLAB: "#D55E00",
    names.BARE_TRIO: "#0072B2",
    names.BARE_ASYNCIO: "#009E73",
    names.PYDANTIC_AI: "#CC79A7",
    names.OPENAI_AGENTS: "#000000",
    names.LANGGRAPH: "#56B4E9",
    names.MCP_SDK: "#999999",
}
_LINES = {"released": ("-", "caller released"), "stopped": (":", "work stopped")}


def draw_plots(results: Results, folder: Path) -> list[Path]:
    """Writes each plot that the results have data for, and removes an older file of the others."""
    written = []
    for name, draw in (("distribution", _distribution), ("in-flight", _in_flight)):
        path = folder / f"latency-{name}.png"
        if (figure := draw(results)) is None:
            path.unlink(missing_ok=True)
            continue
        folder.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=100, metadata={"Software": None})
        written.append(path)
    return written


def _distribution(results: Results) -> Figure | None:
    panels: dict[Case, list[Series]] = {}
    for series in results.of("workloads") + results.of(own_tool.SECTION):
        if not series.case.busy:
            panels.setdefault(series.case, []).append(series)
    if not panels:
        return None
    figure, grid = _figure("Latency of cancelling one call", list(panels.values()), columns=3)
    for axes, (case, panel) in zip(grid, panels.items(), strict=True):
        for series in panel:
            style = _LINES[series.metric][0]
            axes.ecdf(series.samples, color=_COLOURS[series.runtime], linestyle=style)
        axes.set_title(f"{case.workload} (n = {len(panel[0].samples):,})", fontsize=11)
        axes.set(xscale="log", xlabel="time from the cancel", ylabel="share of trials")
        axes.set_ylim(0, 1.02)
        _label_times(axes, "x")
    return figure


def _in_flight(results: Results) -> Figure | None:
    def select(section: str, keep: Callable[[Case], bool]) -> list[Series]:
        return [
            series
            for series in results.of(section)
            if series.case.trigger == HANDLE and series.runtime in _COLOURS and keep(series.case)
        ]

    panels = {}
    for busy, load in ((False, "idle"), (True, "beside a busy account")):
        tasks = [
            s for s in select("scale", lambda c: c.workload == SLEEPING) if s.case.busy == busy
        ]
        panels[f"cancel all, {load}"] = [each for each in tasks if not each.case.bystanders]
        panels[f"cancel one, {load}"] = [each for each in tasks if each.case.size == 1]
    panels["cancel an agent's run"] = select("agents", lambda case: case.workload == AGENT_TURN)
    panels = {title: panel for title, panel in panels.items() if panel}
    if not panels:
        return None
    title = "Latency against calls in flight: lines are p50, and crosses the p99 of the release"
    figure, grid = _figure(title, list(panels.values()), columns=2)
    for axes, (title, panel) in zip(grid, panels.items(), strict=True):
        for runtime, metric in dict.fromkeys((each.runtime, each.metric) for each in panel):
            points = {
                each.case.size + each.case.bystanders: summarize(each.samples)
                for each in panel
                if (each.runtime, each.metric) == (runtime, metric)
            }
            sizes, colour = sorted(points), _COLOURS[runtime]
            medians = [points[size].p50 for size in sizes]
            axes.plot(sizes, medians, color=colour, linestyle=_LINES[metric][0], marker=".")
            tails = {size: p99 for size in sizes if (p99 := points[size].p99)}
            if metric == "released":
                axes.plot(list(tails), list(tails.values()), "x", color=colour, markersize=5)
        axes.set_title(title, fontsize=11)
        axes.set(xscale="log", yscale="log", xlabel="calls in flight")
        axes.xaxis.set_major_formatter("{x:,.0f}")
        _label_times(axes, "y")
    return figure


def _figure(
    title: str, panels: Sequence[Sequence[Series]], columns: int
) -> tuple[Figure, list[Axes]]:
    columns = min(columns, len(panels))
    rows = -(-len(panels) // columns)
    figure = Figure((11, 0.9 + 3 * rows), layout="constrained")
    figure.suptitle(title)
    grid = [figure.add_subplot(rows, columns, index + 1) for index in range(len(panels))]
    for axes in grid:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    runtimes = dict.fromkeys(series.runtime for panel in panels for series in panel)
    keys = [Line2D([], [], color=_COLOURS[runtime], label=runtime) for runtime in runtimes]
    keys += [Line2D([], [], color="#555", ls=style, label=text) for style, text in _LINES.values()]
    figure.legend(handles=keys, loc="outside lower center", ncols=5, frameon=False)
    return figure, grid


def _label_times(axes: Axes, direction: str) -> None:
    axis = axes.xaxis if direction == "x" else axes.yaxis
    low, high = axis.get_view_interval()
    if high / low < 5:
        # A narrower range might hold no labelled tick.
        axis.set_view_interval(low / 2, high * 2)
    axis.set_major_locator(LogLocator(subs=(1,) if high / low > 100 else (1, 3)))
    axis.set_major_formatter(FuncFormatter(_time_label))
    axis.set_minor_formatter(NullFormatter())


def _time_label(seconds: float, position: object) -> str:
    if seconds >= 1:
        return f"{seconds:g} s"
    return f"{seconds * 1e3:g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:g} µs"
