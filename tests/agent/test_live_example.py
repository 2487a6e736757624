import runpy
from pathlib import Path

import pytest

from tests.agent.conversations import offered

EXAMPLE = str(Path(__file__).parents[2] / "docs" / "examples" / "named_tool_live.py")


@pytest.fixture
def at_the_fake(monkeypatch, fake):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", fake.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "fake-key")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return fake


async def test_the_example_works_against_the_fake(at_the_fake, capsys):
    fake = at_the_fake
    fake.reply(fake.tool_use("weather", {"city": "Oslo"}))
    fake.reply("It is sunny.")
    assert await runpy.run_path(EXAMPLE)["main"]("claude-sonnet-5-6") == 0
    assert capsys.readouterr().out == "calls: ['weather']\nIt is sunny.\n"
    assert offered(fake.requests[0]) == ["weather"]


async def test_the_example_is_opt_in(at_the_fake, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [EXAMPLE])
    with pytest.raises(SystemExit):
        runpy.run_path(EXAMPLE, run_name="__main__")
    assert "required: --live" in capsys.readouterr().err
