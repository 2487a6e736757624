"""The endings that the supervisor gives a call in place of the handler's own."""

from __future__ import annotations

from enum import StrEnum

from agentlab.kernel.endings import Ending, without_result
from agentlab.outcomes import ErrorCode, ErrorInfo, Status


class Moment(StrEnum):
    """How far a stopped call had come, in the words that a model is told."""

    BEFORE_START = "before it started"
    WHILE_RUNNING = "while it ran; it may have had effects"
    STILL_RUNNING = "while it ran; it may still be running, and may have had effects"
    KILLED = "and its process was killed; it may have had effects"


# Made in advance, because a mass cancel asks for thousands at once.
_STOPS = {
    status: {moment: (ErrorInfo(code, f"the call {verb} {moment}"), str(code)) for moment in Moment}
    for status, code, verb in (
        (Status.TIMED_OUT, ErrorCode.TIMEOUT, "timed out"),
        (Status.CANCELLED, ErrorCode.CANCELLED, "was cancelled"),
    )
}


def stopped(status: Status, moment: Moment) -> Ending:
    error, code = _STOPS[status][moment]
    return Ending({"error": {"code": code, "message": error.message}}, status, error, None, False)


def circuit_open() -> Ending:
    message = "the tool has failed repeatedly, so this call did not run; try again later"
    return without_result(ErrorCode.CIRCUIT_OPEN, message)


def overloaded(why: str = "too many calls are waiting") -> Ending:
    return without_result(ErrorCode.OVERLOADED, f"{why}, so this call did not run")
