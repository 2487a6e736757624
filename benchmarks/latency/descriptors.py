"""Room for a socket per call, where the default limit on open files is often 256 or 1,024."""

from __future__ import annotations

import resource

from benchmarks.experiment import Experiment, Skipped

_SPARE = 200


def with_sockets(count: int, experiment: Experiment | Skipped) -> Experiment | Skipped:
    """Raise the soft limit if need be. The witness starts later, and so inherits it."""
    needed = count + _SPARE
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < needed:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
        except (ValueError, OSError):
            return Skipped(f"{count:,} connections: they need `ulimit -n {needed}`")
    return experiment
