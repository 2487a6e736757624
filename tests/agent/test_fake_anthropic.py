"""The fake, judged by the SDK alone."""

import anthropic
import pytest

from agentlab.testing import FakeAnthropic
from tests.agent.conversations import FOUND, SEARCH

THINKING = {"type": "thinking", "thinking": "A long enough thought.", "signature": "c2ln"}
CALL = {"type": "tool_use", "id": "a", "name": "add", "input": {"a": 1}}
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": "1"}
TEXT = {"type": "text", "text": "Hello there, world."}
TOOL = {"name": "add", "input_schema": {"type": "object"}}
GIF = {"type": "base64", "media_type": "image/gif", "data": "R0lGODlh"}


def talk(*contents):
    roles = ["user", "assistant"] * len(contents)
    return [{"role": role, "content": each} for role, each in zip(roles, contents, strict=False)]


def request(**changes):
    return {"model": "claude-haiku-5-5", "max_tokens": 10, "messages": talk("Hi."), **changes}


@pytest.mark.parametrize("in_process", [False, True])
async def test_the_sdk_reads_the_same_message_from_json_and_from_a_stream(in_process):
    content = [THINKING, SEARCH, FOUND, TEXT, CALL]
    async with FakeAnthropic(in_process=in_process) as fake:
        fake.respond_with(lambda body: content)
        client = fake.client()
        whole = await client.messages.create(**request())
        async with client.messages.stream(**request()) as stream:
            streamed = await stream.get_final_message()
    for message in (whole, streamed):
        assert [block.to_dict(exclude_none=True) for block in message.content] == content
        assert (message.stop_reason, message.usage.output_tokens) == ("tool_use", 5)
    assert client.is_closed()


def with_schema(**schema):
    return {"tools": [TOOL | {"input_schema": {"type": "object", **schema}}]}


def with_result(**changes):
    return {"messages": talk("Hi.", [CALL], [RESULT | changes])}


REFUSED = [
    ({"messages": []}, "at least one"),
    ({"messages": talk("")}, "non-empty content"),
    ({"messages": talk([TEXT | {"text": " "}])}, "blank"),
    ({"messages": talk("Hi.", [CALL])}, "without `tool_result`"),
    ({"messages": talk("Hi.", [CALL], "Well?")}, "without `tool_result`"),
    ({"messages": talk("Hi.", [CALL], [TEXT, RESULT])}, "immediately after"),
    ({"messages": talk([RESULT])}, "unexpected"),
    ({"messages": talk("Hi.", [CALL], [RESULT, RESULT])}, "repeated"),
    ({"messages": talk("Hi.", [CALL], [RESULT], [CALL], [RESULT])}, "unique"),
    ({"messages": talk("Hi.", [CALL | {"id": "a b"}])}, r"\.id: String should match"),
    ({"messages": talk("Hi.", [CALL | {"name": "a.b"}])}, r"\.name: String should match"),
    ({"messages": talk("Hi.", [CALL | {"input": []}])}, "should be an object"),
    ({"messages": talk("Hi.", [SEARCH], "Well?")}, "native calls have no result"),
    ({"messages": talk("Hi.", [THINKING], "Well?")}, "final block"),
    (with_result(content="", is_error=True), "cannot be empty"),
    (with_result(content=[{"type": "image", "source": GIF}], is_error=True), "must be text"),
    (with_result(content=[{"type": "image", "source": GIF | {"data": "AAAA"}}]), "not match"),
    (with_result(content=[{"type": "image", "source": GIF}] * 101), "100 images"),
    ({"tools": [TOOL | {"name": "a.b"}]}, "String should match"),
    ({"tools": [TOOL, TOOL]}, "unique"),
    (with_schema(type="array"), "should be 'object'"),
    (with_schema(anyOf=[{}]), "top level"),
    (with_schema(properties={"$top": {}}), "String should match"),
    (with_schema(properties={"a": {"items": [{}]}}), "2020-12"),
    ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "x"}}, "no such tool"),
    ({"tools": [TOOL], "tool_choice": {"type": "any"}, "model": "claude-opus-5-5"}, "forced"),
    ({"tool_choice": "auto"}, "malformed"),
]


async def test_it_refuses_what_the_api_refuses_and_keeps_its_script(fake):
    fake.reply("Unused so far.")
    client = fake.client()
    for changes, complaint in REFUSED:
        with pytest.raises(anthropic.BadRequestError, match=complaint):
            await client.messages.create(**request(**changes))
    assert len(fake.refusals) == len(fake.requests) == len(REFUSED)
    message = await client.messages.create(**request(**with_result()))
    assert message.content[0].text == "Unused so far."
    with pytest.raises(anthropic.BadRequestError, match="no reply for request"):
        await client.messages.create(**request())


async def test_check_notices_altered_thinking(fake):
    fake.reply(THINKING, TEXT)
    await fake.client().messages.create(**request())
    fake.check(talk("Hi.", [THINKING, TEXT]))
    with pytest.raises(AssertionError, match="signature"):
        fake.check(talk("Hi.", [THINKING | {"thinking": "Edited."}, TEXT]))


async def test_a_bad_script_is_refused_at_once(fake):
    with pytest.raises(ValueError, match="cut must be"):
        fake.reply(cut="half")
    with pytest.raises(ValueError, match="a pause is"):
        fake.reply(stall=-1)
    with pytest.raises(TypeError, match="not list"):
        fake.reply([TEXT])


async def test_check_fails_a_malformed_history_as_an_assertion(fake):
    with pytest.raises(AssertionError, match="malformed"):
        fake.check([{"role": "user", "content": [{"type": "image"}]}])
