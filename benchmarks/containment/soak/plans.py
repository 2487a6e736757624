"""What each call of the soak will do, and what will be done to it."""

from __future__ import annotations

from dataclasses import dataclass
from random import Random

# The soak's clock moves one tick for each pass of the event loop. So a deadline of a few ticks
# can fall on any step of a call, however fast or loaded the machine is.
TICK = 2**-10
GRACE = 6 * TICK
# A deadline that is never reached, so its timer has to be freed early.
DISTANT = 1e9

# (tool, behaviour): weight
_WORK = {
    ("task", "returns"): 40,
    ("task", "raises"): 3,
    ("task", "reports"): 3,
    ("task", "poisons"): 1,
    ("task", "hangs"): 6,
    ("task", "shields"): 6,
    ("task", "swallows"): 3,
    ("task", "fails_clean_up"): 2,
    ("task", "outlives"): 3,
    ("task", "nests"): 6,
    ("scarce", "returns"): 4,
    ("scarce", "nests"): 2,
    ("scarce", "outlives"): 1,
    ("flaky", "returns"): 4,
    ("hasty", "returns"): 2,
    ("hasty", "hangs"): 1,
    ("thread", "returns"): 2,
    ("thread", "hangs"): 1,
    ("thread", "outlives"): 1,
    ("invented", "returns"): 1,
}
_STOPS = {
    "nothing": 50,
    "handle": 8,
    "scope": 8,
    "run": 2,
    "turn_signal": 8,
    "shared_signal": 8,
    "lasting_signal": 16,
}
_APPROVALS = {"at_once": 80, "slowly": 12, "shielded": 3, "denied": 4, "raises": 1}


@dataclass(frozen=True, slots=True)
class Plan:
    tool: str
    behaviour: str
    ticks: int
    approval: str = "at_once"
    stop: str = "nothing"
    stop_after: int = 0
    timeout: float | None = None
    run_id: str | None = None
    is_valid: bool = True
    is_withheld: bool = False
    inner: Plan | None = None


def draw_turn(random: Random, *, may_trip_breaker: bool) -> list[Plan]:
    """The calls that one account makes at once. A few turns overflow its queue."""
    size = 40 if random.random() < 0.02 else random.randint(1, 8)
    if may_trip_breaker and random.random() < 0.1:
        return [Plan("flaky", "raises", 0, approval="slowly", stop_after=6 * n) for n in range(4)]
    return [_draw_call(random) for _ in range(size)]


def _draw_call(random: Random) -> Plan:
    (tool, behaviour), stop, approval = (
        random.choices(list(weights), list(weights.values()))[0]
        for weights in (_WORK, _STOPS, _APPROVALS)
    )
    assert isinstance(stop, str) and isinstance(approval, str)
    timeout = random.choice([None, DISTANT, DISTANT, random.randint(0, 30) * TICK])
    inner = None
    if behaviour == "nests":
        inner_behaviour = random.choice(["returns", "returns", "raises", "shields", "hangs"])
        inner = Plan(tool, inner_behaviour, random.randint(0, 12))
    if (inner or Plan(tool, behaviour, 0)).behaviour in ("hangs", "outlives") and tool != "hasty":
        timeout = random.randint(0, 60) * TICK
    if tool == "flaky":
        timeout = None  # A timeout would count against the account's breaker.
    return Plan(
        tool,
        behaviour,
        ticks=random.randint(0, 12),
        approval=approval,
        stop=stop,
        stop_after=random.randint(0, 25),
        timeout=timeout,
        # Every account uses the same run ids, so a cancel that crossed accounts would hit.
        run_id=random.choice(["first", "second"]),
        is_valid=random.random() > 0.01,
        is_withheld=random.random() < 0.02,
        inner=inner,
    )
