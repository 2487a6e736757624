"""`agentlab chat` as a real process, against the fake."""

import os
import signal
import subprocess
import sys
from contextlib import asynccontextmanager

import pytest
import trio

from tests.agent.conversations import tool_results

TOOLS = """
import trio
from agentlab import Invocation, tool

@tool
async def hang(invocation: Invocation) -> None:
    invocation.progress("halfway")
    await trio.sleep_forever()

@tool
async def echo(text: str) -> str:
    return text

@tool(background=True)
async def export() -> str:
    await trio.sleep(0.1)
    return "exported"
"""


@pytest.fixture
def launch(tmp_path, fake):
    (tmp_path / "chat_tools.py").write_text(TOOLS)

    def arguments(*options, key="fake-key"):
        environment = {
            "HOME": str(tmp_path),
            "TERM": "xterm",
            "PYTHONUTF8": "1",
            "PYTHONWARNINGS": "error",
            "ANTHROPIC_BASE_URL": fake.url,
            **({"ANTHROPIC_API_KEY": key} if key else {}),
        }
        main = "from agentlab.cli import main; main()"
        command = [sys.executable, "-c", main, "chat", str(tmp_path / "chat_tools.py"), *options]
        return {"command": command, "env": environment}

    return arguments


class Terminal:
    def __init__(self, stream, process):
        self.type = stream.send_all
        self.process = process
        self._stream = stream
        self._unread = b""

    async def expect(self, text):
        while text.encode() not in self._unread:
            self._unread += await self._stream.receive_some()
        self._unread = self._unread.partition(text.encode())[2]


@asynccontextmanager
async def open_terminal(command, env):
    ours, theirs = os.openpty()
    async with trio.lowlevel.FdStream(ours) as stream, trio.open_nursery() as nursery:

        async def run(task_status):
            streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
            await trio.run_process(command, env=env, task_status=task_status, **streams)

        process = await nursery.start(run)
        os.close(theirs)
        yield Terminal(stream, process)


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a pseudo-terminal")
async def test_ctrl_c_cancels_the_turn_and_keeps_the_conversation(launch, fake):
    fake.reply("Working.", fake.tool_use("hang"))
    fake.reply("Still here.")
    async with open_terminal(**launch()) as terminal:
        await terminal.expect("> ")
        await terminal.type(b"first\n")
        await terminal.expect('running "halfway"')
        terminal.process.send_signal(signal.SIGINT)
        await terminal.expect("cancellation acknowledged")
        await terminal.expect("stopped: cancelled")
        await terminal.expect("> ")
        terminal.process.send_signal(signal.SIGINT)
        await terminal.expect("Ctrl-D leaves")
        await terminal.type(b"second\n")
        await terminal.expect("Still here.")
        await terminal.expect("> ")
        await terminal.type(b"\x04")
        assert await terminal.process.wait() == 0
    messages = fake.requests[1]["messages"]
    assert (messages[0]["content"], messages[-1]["content"]) == ("first", "second")
    assert "interrupted" in tool_results(messages)[0]["content"]


async def test_piped_input_waits_for_background_work_and_text_stays_text(launch, fake):
    hostile = "\x1b[2J[bold]x"
    fake.reply(hostile, fake.tool_use("echo", {"text": hostile}), fake.tool_use("export"))
    fake.respond_with(lambda body: "Got it." if "exported" in str(body) else "Started.")
    done = await trio.run_process(
        **launch("--model", "claude-haiku-5-5", "--system", "Be brief."),
        stdin=b"go\n",
        capture_stdout=True,
        stderr=subprocess.STDOUT,
    )
    output = done.stdout.decode()
    assert "\x1b" not in output and output.count("[2J[bold]x") == 2
    assert output.count("export succeeded") == 1
    assert output.endswith("Got it.\n")
    first = fake.requests[0]
    assert (first["model"], first["system"]) == ("claude-haiku-5-5", "Be brief.")


@pytest.mark.skipif(os.name != "posix", reason="needs SIGINT")
async def test_ctrl_c_with_piped_input_shows_the_outcome_and_leaves(launch, fake):
    fake.reply(fake.tool_use("hang"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = await trio.lowlevel.open_process(**launch(), **pipes)
    try:
        async with process.stdin, process.stdout:
            await process.stdin.send_all(b"first\nsecond\n")
            output = b""
            while b"halfway" not in output:
                output += await anext(process.stdout)
            process.send_signal(signal.SIGINT)
            output += b"".join([chunk async for chunk in process.stdout])
        assert await process.wait() == 130
    finally:
        process.kill()
    assert b"hang cancelled" in output
    assert len(fake.requests) == 1


async def test_a_missing_key_gets_one_line(launch, fake):
    done = await trio.run_process(**launch(key=None), capture_stderr=True, check=False)
    assert done.returncode == 2
    assert done.stderr.decode() == "Error: there is no API key: set ANTHROPIC_API_KEY\n"
    assert fake.requests == []
