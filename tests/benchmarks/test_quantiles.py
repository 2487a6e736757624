import pytest

from benchmarks.quantiles import median_interval, paired_ratios, percentile, summarize
from benchmarks.report.table import format_seconds


@pytest.mark.parametrize(
    ("count", "percent", "expected"),
    [
        (1, 50, 1),
        (4, 50, 2),
        (5, 50, 3),
        (100, 99, 99),
        (101, 99, 100),
        (1000, 99, 990),
        (7, 100, 7),
    ],
)
def test_a_percentile_is_the_nearest_rank(count: int, percent: int, expected: int) -> None:
    assert percentile(range(count, 0, -1), percent) == expected


@pytest.mark.parametrize(("samples", "percent"), [([], 50), ([1.0], 0), ([1.0], 101)])
def test_a_percentile_that_does_not_exist_is_refused(samples: list[float], percent: int) -> None:
    with pytest.raises(ValueError, match="percent"):
        percentile(samples, percent)


def test_there_is_no_p99_below_a_hundred_samples() -> None:
    few, enough = summarize(range(1, 100)), summarize(range(1, 101))
    assert (few.count, few.p50, few.p99, few.worst) == (99, 50, None, 99)
    assert (enough.count, enough.p99, enough.worst) == (100, 99, 100)


# The ranks are those of the sign test's tables.
@pytest.mark.parametrize(
    ("count", "ranks"), [(5, None), (6, (1, 6)), (11, (2, 10)), (25, (8, 18)), (100, (40, 61))]
)
def test_the_interval_of_a_median(count: int, ranks: tuple[int, int] | None) -> None:
    assert median_interval(range(count, 0, -1)) == ranks


def test_pairing_cancels_a_slowdown_that_hits_both_sides() -> None:
    assert paired_ratios([[2, 2, 99], [20]], [[1], [10]]) == [2, 2]


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (4.2e-6, "4.20 µs"),
        (0.0009999, "1.00 ms"),
        (0.09996, "100 ms"),
        (12.34, "12.3 s"),
        (None, "-"),
    ],
)
def test_times_have_three_digits(seconds: float | None, text: str) -> None:
    assert format_seconds(seconds) == text
