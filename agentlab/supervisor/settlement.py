"""The settlement state machine: (phase, message) gives (phase, effects). It does no I/O.

Every admitted call starts in WAITING, and gets exactly one END or HONOUR when its work is over.
It may get one STOP before that, for a deadline or a cancel. A STOP starts the grace, which ends
in GRACE_OVER unless the work ends first.

The table shows why a call settles exactly once. Each edge from an UNSETTLED phase to any other
carries one SETTLE effect, no other edge carries one, and no edge leads back. In the same way,
only an edge into REPORTED or ABANDONED carries a LATE effect, and none that leaves them does. A
message with no edge has lost a race, and is ignored.
"""

from __future__ import annotations

from enum import IntEnum, auto


class Phase(IntEnum):
    WAITING = auto()  # for a fallback, an approval or a slot
    WITHDRAWING = auto()  # stopped while waiting, so the handler will never be entered
    RUNNING = auto()
    STOPPING = auto()  # within the grace
    WITHDRAWN = auto()  # settled, but a fallback, a permit or a cold worker has not let go
    LINGERING = auto()  # settled, but the handler has not ended
    ABANDONED = auto()  # a thread that the supervisor has closed without
    FINISHED = auto()
    REPORTED = auto()  # finished, and its one late settlement is out


class Message(IntEnum):
    ENTER = auto()
    PROGRESS = auto()
    END = auto()  # returned, raised or was refused
    HONOUR = auto()  # ended by honouring the STOP
    STOP = auto()
    GRACE_OVER = auto()
    ABANDON = auto()
    WITHHOLD = auto()


class Effect(IntEnum):
    ANNOUNCE = auto()
    PUBLISH_PROGRESS = auto()
    INTERRUPT = auto()  # and start the grace
    KILL = auto()  # if it is a process
    RELEASE = auto()  # its slots, and whoever waits for the work to end
    SETTLE_REFUSED = auto()
    SETTLE_WITHDRAWN = auto()
    SETTLE_BY_HANDLER = auto()
    SETTLE_ACKNOWLEDGED = auto()
    SETTLE_OVERRULED = auto()
    SETTLE_UNKNOWN = auto()
    LATE_ENDING = auto()
    LATE_UNKNOWN = auto()
    LATE_WITHHELD = auto()


UNSETTLED = frozenset({Phase.WAITING, Phase.WITHDRAWING, Phase.RUNNING, Phase.STOPPING})

P, M, E = Phase, Message, Effect
TRANSITIONS: dict[tuple[Phase, Message], tuple[Phase, tuple[Effect, ...]]] = {
    (P.WAITING, M.ENTER): (P.RUNNING, (E.ANNOUNCE,)),
    (P.WAITING, M.END): (P.FINISHED, (E.RELEASE, E.SETTLE_REFUSED)),
    (P.WAITING, M.STOP): (P.WITHDRAWING, (E.INTERRUPT,)),
    (P.WITHDRAWING, M.END): (P.FINISHED, (E.RELEASE, E.SETTLE_WITHDRAWN)),
    (P.WITHDRAWING, M.HONOUR): (P.FINISHED, (E.RELEASE, E.SETTLE_WITHDRAWN)),
    (P.WITHDRAWING, M.GRACE_OVER): (P.WITHDRAWN, (E.SETTLE_WITHDRAWN,)),
    (P.RUNNING, M.PROGRESS): (P.RUNNING, (E.PUBLISH_PROGRESS,)),
    (P.RUNNING, M.END): (P.FINISHED, (E.RELEASE, E.SETTLE_BY_HANDLER)),
    (P.RUNNING, M.STOP): (P.STOPPING, (E.INTERRUPT,)),
    (P.STOPPING, M.PROGRESS): (P.STOPPING, (E.PUBLISH_PROGRESS,)),
    (P.STOPPING, M.HONOUR): (P.FINISHED, (E.RELEASE, E.SETTLE_ACKNOWLEDGED)),
    (P.STOPPING, M.END): (P.REPORTED, (E.RELEASE, E.SETTLE_OVERRULED, E.LATE_ENDING)),
    (P.STOPPING, M.GRACE_OVER): (P.LINGERING, (E.KILL, E.SETTLE_UNKNOWN)),
    (P.WITHDRAWN, M.END): (P.FINISHED, (E.RELEASE,)),
    (P.WITHDRAWN, M.HONOUR): (P.FINISHED, (E.RELEASE,)),
    (P.LINGERING, M.END): (P.REPORTED, (E.RELEASE, E.LATE_ENDING)),
    (P.LINGERING, M.HONOUR): (P.REPORTED, (E.RELEASE, E.LATE_ENDING)),
    (P.LINGERING, M.ABANDON): (P.ABANDONED, (E.LATE_UNKNOWN,)),
    (P.ABANDONED, M.END): (P.REPORTED, (E.RELEASE,)),
    (P.ABANDONED, M.HONOUR): (P.REPORTED, (E.RELEASE,)),
    (P.FINISHED, M.WITHHOLD): (P.REPORTED, (E.LATE_WITHHELD,)),
}


def step(phase: Phase, message: Message) -> tuple[Phase, tuple[Effect, ...]]:
    return TRANSITIONS.get((phase, message), (phase, ()))
