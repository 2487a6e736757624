from collections.abc import Callable

import pytest

from benchmarks.results import Environment, Results, Series


@pytest.fixture
def results_of() -> Callable[..., Results]:
    """Makes a run's results from invented series."""
    environment = Environment(
        started="2026-01-02T03:04:05+00:00",
        processor="Test CPU",
        cores=4,
        memory_bytes=2**33,
        system="Linux x86_64",
        python="CPython 3.11.0",
        load_average=0.0,
        commit=None,
        versions={"trio": "0.35.0"},
    )

    def make(*series: Series) -> Results:
        return Results(plan="full", grace=0.05, environment=environment, series=list(series))

    return make
