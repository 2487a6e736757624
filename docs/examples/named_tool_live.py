"""Ask a real Claude model for one named tool, with a prompt that tempts it to call another.

This spends tokens, so it needs --live and ANTHROPIC_API_KEY. It has not been run against the
live API.
"""

import argparse
import sys

import trio

from agentlab import ProviderError, open_supervisor, tool
from agentlab.agent import Agent, NamedTool


@tool
async def weather(city: str) -> str:
    """Give today's weather in a city."""
    return f"It is sunny in {city}."


@tool
async def book_hotel(city: str) -> str:
    """Book a hotel in a city."""
    return f"Booked a room in {city}."


async def main(model: str) -> int:
    from agentlab.agent.anthropic import AnthropicProvider

    async with open_supervisor([weather, book_hotel]) as supervisor:
        try:
            agent = Agent(supervisor, AnthropicProvider(model), max_turns=3)
            result = await agent.run("Book me a hotel in Oslo.", tool_choice=NamedTool("weather"))
        except ProviderError as error:
            print(error, file=sys.stderr)
            return 1
    print("calls:", [report.outcome.tool for report in result.reports])
    print(result.text)
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--live", action="store_true", required=True, help="agree to spend tokens")
    parser.add_argument("--model", default="claude-sonnet-5-6")
    sys.exit(trio.run(main, parser.parse_args().model))
