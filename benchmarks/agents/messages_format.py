"""A script's calls, and a request's history, in the Messages API's format."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from benchmarks.agents.conversation import TOOL_NAME, History, Script


def tool_use_blocks(script: Script) -> list[dict[str, Any]]:
    return [
        {"type": "tool_use", "id": call_id, "name": TOOL_NAME, "input": arguments}
        for call_id, arguments in script.calls.items()
    ]


def read_history(messages: Iterable[Mapping[str, Any]]) -> History:
    history = History()
    for message in messages:
        for block in [] if isinstance(message["content"], str) else message["content"]:
            if block["type"] == "tool_use":
                history.calls.append(block["id"])
            elif block["type"] == "tool_result":
                history.results[block["tool_use_id"]] = str(block["content"])
    return history
