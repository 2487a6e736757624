"""agentlab's `Agent` on `AnthropicProvider`, over the same transports as the SDK's tool runner."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from agentlab.agent.anthropic import AnthropicProvider
from benchmarks.agents.conversation import NewConversation, Script, Setup
from benchmarks.agents.messages_api import MODEL, open_clients
from benchmarks.agents.with_agentlab import open_agents


@asynccontextmanager
async def open_loop(setup: Setup) -> AsyncIterator[NewConversation]:
    async with open_clients() as client_for:

        def provider_for(script: Script) -> AnthropicProvider:
            return AnthropicProvider(MODEL, client=client_for(script), max_tokens=1024)

        async with open_agents(setup, provider_for) as converse:
            yield converse
