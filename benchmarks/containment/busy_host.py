"""A program that interrupts its own busy supervisor again and again, at a random instruction.

It prints how many runs in a row ended cleanly.
"""

from __future__ import annotations

import faulthandler
import logging
import signal
import sys
import traceback
from random import Random
from typing import Any

import trio

from agentlab import Call, Invocation, Signal, Tool, open_supervisor, tool
from benchmarks.containment import bystander


@tool(max_concurrency=1)
async def nests(invocation: Invocation) -> None:
    invocation.progress("started")
    await invocation.call("quick_task", {})


async def stay_busy(seconds: float, calls: list[Call]) -> None:
    tools: list[Tool[..., Any]] = [nests, *bystander.TOOLS]
    async with open_supervisor(tools, permit=lambda request: True, max_concurrency=3) as supervisor:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        while True:
            shared = Signal()
            with supervisor.events(account="default"), supervisor.observe(repr, on_admit=repr):
                batch = [supervisor.start(each.name, signal=shared) for each in tools]
                calls += batch
                await batch[1].wait()
                await batch[0].finished()
                await supervisor.execute("quick_task")
                shared.cancel()
                supervisor.cancel(account="default")
                await supervisor.drain()


def ends_cleanly(seconds: float) -> bool:
    calls: list[Call] = []
    faulthandler.dump_traceback_later(60, exit=True)
    try:
        trio.run(stay_busy, seconds, calls)
    except KeyboardInterrupt:
        return all(call.report is not None for call in calls)
    except BaseException:
        traceback.print_exc(limit=-2)
    return False


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # A timer can strike between any two instructions. A thread would have to wait for the GIL.
    signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    logging.getLogger("agentlab").setLevel(logging.CRITICAL)
    runs, random = int(sys.argv[1]), Random(int(sys.argv[2]))
    clean = 0
    # Trio cannot be trusted after an unclean ending, so the first one is the last run.
    while clean < runs and ends_cleanly(random.uniform(0.0005, 0.005)):
        clean += 1
    print(clean)
