"""A call's progress as MCP notifications, in both directions."""

from __future__ import annotations

from collections.abc import AsyncIterable, Mapping
from typing import Any

from mcp import types
from mcp.server import ServerRequestContext

from agentlab import CallProgress
from agentlab.remote.content import to_progress
from agentlab.remote.wire import (
    EXTENSION,
    MAX_RESULT_BYTES,
    from_json_text,
    to_json_text,
    utf8_size,
)


async def send_progress(
    context: ServerRequestContext[Any],
    events: AsyncIterable[object],
    execution_id: str,
    *,
    is_rich: bool,
) -> None:
    """Relay one call's progress, if its caller wants that, until `events` ends."""
    token = (context.meta or {}).get("progress_token")
    progress = None
    async for event in events:
        # The calls that a tool makes itself share its run, and so this channel.
        if token is None or not isinstance(event, CallProgress):
            continue
        if event.execution_id != execution_id:
            continue
        text = to_json_text(event.data)
        if utf8_size(text) > MAX_RESULT_BYTES:
            continue
        progress, total, message = to_progress(event.data, progress)
        params = types.ProgressNotificationParams(
            progress_token=token, progress=progress, total=total
        )
        if is_rich:
            params.meta = {EXTENSION: {"dataJson": text}}
        else:
            params.message = message
        notification = types.ProgressNotification(params=params)
        await context.session.send_notification(notification, context.request_id)


def read_progress(params: Mapping[str, Any], *, is_rich: bool) -> Any:
    """The data of a notification. Raises `ValueError` if it is malformed."""
    meta = params.get("_meta")
    if is_rich and isinstance(meta, dict):
        match meta.get(EXTENSION):
            case {"dataJson": str(text)}:
                return from_json_text(text)
    fields = ("progress", "total", "message")
    return {key: params[key] for key in fields if params.get(key) is not None}
