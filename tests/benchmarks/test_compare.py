import json
from collections.abc import Callable
from pathlib import Path

import pytest

from benchmarks import cli
from benchmarks.latency.workloads import BLOCKED_THREAD, HANDLE, SLEEPING
from benchmarks.report.comparison import caveats, changes
from benchmarks.results import AGENTLAB, BARE_TRIO, Case, Results, Series, load, save

MakeResults = Callable[..., Results]


def pair(ours: float, bare: float, workload: str = SLEEPING, count: int = 5) -> list[Series]:
    return [
        Series("workloads", Case(workload, HANDLE), runtime, "released", [[value]] * count)
        for runtime, value in ((AGENTLAB, ours), (BARE_TRIO, bare))
    ]


@pytest.mark.parametrize(
    ("new", "ratio", "adjusted", "verdict"),
    [
        (pair(4, 1), 2, 2, "worse"),
        (pair(1, 1), 0.5, 0.5, "better"),
        (pair(2.2, 1), 1.1, 1.1, "same"),
        (pair(4, 2), 2, 1, "same"),
        (pair(2, 0.5), 1, 2, "unclear"),
        (pair(4, 8), 2, 0.25, "unclear"),
        (pair(4, 1, count=2), 2, 2, "unclear"),
        (pair(4, 1)[:1], 2, None, "worse"),
    ],
)
def test_a_change_is_judged_net_of_bare_trio(
    results_of: MakeResults, new: list[Series], ratio: float, adjusted: float | None, verdict: str
) -> None:
    [change] = changes(results_of(*pair(2, 1)), results_of(*new))
    assert (change.ratio, change.adjusted, change.verdict) == (ratio, adjusted, verdict)


def test_a_faster_machine_does_not_make_the_grace_a_regression(results_of: MakeResults) -> None:
    old, new = (results_of(*pair(0.05, bare, BLOCKED_THREAD)) for bare in (2e-4, 1e-4))
    assert [change.verdict for change in changes(old, new)] == ["same"]


def test_runs_under_different_conditions_say_so(results_of: MakeResults) -> None:
    old, new = results_of(), results_of()
    assert caveats(old, new) == []
    new.plan = "quick"
    assert caveats(old, new) == ["The plan differs: full then, quick now."]


@pytest.mark.parametrize(
    ("ours", "flags", "status"), [(6, [], 0), (6, ["--check"], 1), (2, ["--check"], 0)]
)
def test_only_check_fails_on_a_regression(
    results_of: MakeResults,
    tmp_path: Path,
    capsys: pytest.CaptureFixture[str],
    ours: float,
    flags: list[str],
    status: int,
) -> None:
    old, new = tmp_path / "old.json", tmp_path / "new.json"
    save(results_of(*pair(2, 1)), old)
    save(results_of(*pair(ours, 1)), new)
    arguments = ["--from", str(new), "--compare", str(old), "--output", str(tmp_path), *flags]
    assert cli.main(arguments) == status
    assert ("1 worse" in capsys.readouterr().out) == (ours == 6)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_results_survive_a_file(results_of: MakeResults, tmp_path: Path, encoding: str) -> None:
    results, path = results_of(*pair(2, 1)), tmp_path / "run.json"
    save(results, path)
    path.write_text(json.dumps(json.loads(path.read_bytes()), indent=2), encoding=encoding)
    assert load(path) == results


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (None, "cannot read"),
        (lambda text: "", "is not JSON"),
        (lambda text: text[:-20], "is not JSON"),
        (lambda text: "[]", "has no format_version"),
        (lambda text: text.replace('"format_version":1', '"format_version":2'), "version 2"),
        (lambda text: text.replace("[2.5]", "[]"), "$.series[0].rounds[0]"),
        (lambda text: text.replace("[2.5]", "[0]"), "$.series[0].rounds[0][0]"),
        (lambda text: text.replace("[2.5]", "[Infinity]"), "$.series[0].rounds[0][0]"),
        (lambda text: text.replace("[2.5]", '["2,5"]'), "$.series[0].rounds[0][0]"),
    ],
)
def test_a_bad_file_is_refused_before_the_run(
    results_of: MakeResults,
    tmp_path: Path,
    capsys: pytest.CaptureFixture[str],
    monkeypatch: pytest.MonkeyPatch,
    spoil: Callable[[str], str] | None,
    message: str,
) -> None:
    monkeypatch.setattr(cli, "run_suite", lambda *_: pytest.fail("the run started"))
    path = tmp_path / "old.json"
    if spoil is not None:
        save(results_of(*pair(2.5, 1)), path)
        path.write_text(spoil(path.read_text()))
    with pytest.raises(SystemExit) as refusal:
        cli.main(["--compare", str(path), "--output", str(tmp_path)])
    error = capsys.readouterr().err
    assert refusal.value.code == 2
    assert message in error
    assert str(path) in error
