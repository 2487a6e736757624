"""What a run gives back, at its end and on its way."""

from __future__ import annotations

from typing import final

import msgspec

from agentlab import CallProgress, CallSettled, CallStarted, Report
from agentlab.agent.provider import Usage


@final
class RunResult(msgspec.Struct, frozen=True, kw_only=True):
    """How a run ended.

    Attributes:
        text: The text of the model's last whole response.
        stop_reason: The model's own, or "cancelled", "max_turns" or "idle".
        reports: The calls that were answered or delivered in this run, with uncut results.
        usage: The sum over the run's whole responses.
    """

    text: str
    stop_reason: str
    reports: list[Report]
    usage: Usage
    run_id: str


@final
class TextDelta(msgspec.Struct, frozen=True, tag=True):
    """A piece of the model's text."""

    text: str


@final
class RunFinished(msgspec.Struct, frozen=True, tag=True):
    """The last event of a stream."""

    result: RunResult


StreamEvent = TextDelta | CallStarted | CallProgress | CallSettled | RunFinished
