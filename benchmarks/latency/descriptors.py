"""Room for a socket per call, where the default limit on open files is often 256 or 1,024."""

from __future__ import annotations

import resource

from benchmarks.experiment import Experiment, Skipped
from benchmarks.latency.workloads import HTTP_READ, HTTP_STREAM
from benchmarks.results import Case

_SPARE = 200


def with_sockets(case: Case, experiment: Experiment) -> Experiment | Skipped:
    """Raise the soft limit if need be. The witness starts later, and so inherits it."""
    if case.workload not in (HTTP_READ, HTTP_STREAM):
        return experiment
    needed = case.size + _SPARE
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < needed:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
        except (ValueError, OSError):
            return Skipped(f"{case.size:,} connections: they need `ulimit -n {needed}`")
    return experiment
