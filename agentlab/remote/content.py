"""Results and progress in plain MCP, in both directions."""

from __future__ import annotations

from typing import Any

from mcp import types
from pydantic import TypeAdapter, ValidationError

from agentlab import Outcome, Report
from agentlab.remote.wire import MAX_RESULT_BYTES, escape_surrogates, to_json_text, utf8_size

MAX_FAILURE_TEXT = 2_000

_BLOCKS = TypeAdapter(list[types.ContentBlock])
# Past this size a result is not repeated as structured content.
_MAX_REPEATED_BYTES = 16 * 2**20


def has_result(outcome: Outcome, result: Any) -> bool:
    """Whether `result` came from the handler, or only stands in for one."""
    error = outcome.error
    return error is None or result != {"error": {"code": error.code, "message": error.message}}


def text_block(text: str) -> types.TextContent:
    return types.TextContent(text=escape_surrogates(text))


def to_answer(report: Report) -> types.CallToolResult:
    error = report.outcome.error
    blocks: list[types.ContentBlock] = []
    structured = None
    if has_result(report.outcome, report.result):
        blocks, structured = _present(report.result)
    if error is not None:
        blocks.insert(0, text_block(f"{error.code}: {error.message}"))
    return types.CallToolResult(
        content=blocks, structured_content=structured, is_error=error is not None
    )


def _present(result: Any) -> tuple[list[types.ContentBlock], dict[str, Any] | None]:
    text = to_json_text(result)
    size = utf8_size(text)
    if size > MAX_RESULT_BYTES:
        return [text_block("The tool ran, but its result is too large to send.")], None
    if isinstance(result, str):
        return [text_block(result)], None
    # A lone surrogate would break the connection anywhere but in escaped text.
    if not isinstance(result, dict) or ("\\ud" in text and _has_surrogate(result)):
        return [text_block(text)], None
    blocks = _image_blocks(result.get("content"))
    if blocks is None:
        return [text_block(text)], result if size <= _MAX_REPEATED_BYTES else None
    rest = {key: value for key, value in result.items() if key != "content"}
    structured = rest.get("structuredContent")
    structured = rest.pop("structuredContent") if isinstance(structured, dict) else None
    if rest:
        blocks.append(text_block(to_json_text(rest)))
    return blocks, structured


def _has_surrogate(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_has_surrogate, (*value, *value.values())))
    if isinstance(value, list):
        return any(map(_has_surrogate, value))
    return isinstance(value, str) and escape_surrogates(value) != value


def _image_blocks(content: object) -> list[types.ContentBlock] | None:
    if not isinstance(content, list) or not any(
        isinstance(block, dict) and block.get("type") == "image" for block in content
    ):
        return None
    try:
        return _BLOCKS.validate_python(content, by_name=False)
    except ValidationError:
        return None


def from_answer(answer: types.CallToolResult) -> Any:
    texts = _texts(answer)
    structured = answer.structured_content
    if len(texts) == len(answer.content):
        # MCP has a server repeat its structured content as text, for older clients.
        if structured is not None or not texts:
            return structured
        if len(texts) == 1:
            return texts[0]
    blocks = _BLOCKS.dump_python(answer.content, mode="json", by_alias=True, exclude_none=True)
    if structured is None:
        return {"content": blocks}
    return {"content": blocks, "structuredContent": structured}


def failure_text(answer: types.CallToolResult) -> str:
    return "\n".join(_texts(answer))[:MAX_FAILURE_TEXT] or "the remote tool reported a failure"


def _texts(answer: types.CallToolResult) -> list[str]:
    return [block.text for block in answer.content if isinstance(block, types.TextContent)]


def to_progress(data: Any, previous: float | None) -> tuple[float, float | None, str | None]:
    """MCP's progress, total and message. The first must rise with each notification."""
    if isinstance(data, dict) and data.keys() <= {"progress", "total", "message"}:
        progress, total, message = data.get("progress"), data.get("total"), data.get("message")
        if (
            _is_amount(progress)
            and (previous is None or data["progress"] > previous)
            and (total is None or _is_amount(total))
            and isinstance(message, str | None)
        ):
            return data["progress"], total, message and escape_surrogates(message)
    text = escape_surrogates(data) if isinstance(data, str) else to_json_text(data)
    return (previous or 0) + 1, None, text


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 2**52
