"""The names of the workloads and triggers, and what the harness must know about each."""

from __future__ import annotations

SLEEPING = "sleeping task"
SHIELDED = "shielded task"
COOPERATIVE_THREAD = "cooperative thread"
BLOCKED_THREAD = "blocked thread"
SPINNING_PROCESS = "spinning process"
HTTP_READ = "HTTP body read"
AGENT_TURN = "run with sleeping tools"
AGENT_STREAM = "stream in process"
HTTP_STREAM = "stream over HTTP"

TOOL_WORKLOADS = (
    *(SLEEPING, SHIELDED, COOPERATIVE_THREAD, BLOCKED_THREAD, SPINNING_PROCESS, HTTP_READ),
)
# Nothing can stop these, so the harness lets them end a fixed time after the trigger.
HELD = (SHIELDED, BLOCKED_THREAD)
UNCOOPERATIVE = (*HELD, SPINNING_PROCESS)
# These have stopped when the witness sees their connection close.
WITNESSED = (SPINNING_PROCESS, HTTP_READ, HTTP_STREAM)
IN_THE_LOOP = (SLEEPING, SHIELDED, AGENT_TURN, AGENT_STREAM)

HANDLE = "handle"
SIGNAL = "signal"
DEADLINE = "deadline"
SCOPE = "scope"
ACCOUNT = "account"

TRIGGERS = (HANDLE, SIGNAL, DEADLINE, SCOPE, ACCOUNT)
BARE_TRIGGERS = (HANDLE, DEADLINE, SCOPE)
