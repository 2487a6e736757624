"""The time of an import in a new interpreter, without the interpreter's own start."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial

from benchmarks.environment import REPOSITORY
from benchmarks.experiment import Batch, Experiment, Side
from benchmarks.plan import Plan
from benchmarks.results import AGENTLAB, BARE_ASYNCIO, BARE_TRIO, Case

IMPORT = Case("import")
_SCRIPT = "from time import perf_counter as now; began = now(); import {}; print(now() - began)"


def _time_import(module: str) -> Batch:
    # Without cached bytecode, the time would be the compiler's.
    variables = {
        key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"
    }
    command = [sys.executable, "-c", _SCRIPT.format(module)]
    output = subprocess.check_output(command, cwd=REPOSITORY, env=variables)
    return Batch({"import": [float(output)]})


def experiments(plan: Plan) -> Iterator[Experiment]:
    modules = {AGENTLAB: "agentlab", BARE_TRIO: "trio", BARE_ASYNCIO: "asyncio"}
    sides = [Side(IMPORT, name, partial(_time_import, module)) for name, module in modules.items()]
    yield Experiment(sides, plan.rounds(15))
