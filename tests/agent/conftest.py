"""Most tests here run twice: through `Agent.run` and through `Agent.stream`."""

import pytest

from agentlab.agent import Agent
from tests.agent.conversations import MODES, add


@pytest.fixture(params=MODES)
def ask(request):
    """`await ask(agent, prompt)` gives the run's result. With no prompt, it resumes."""
    return MODES[request.param]


@pytest.fixture
def fake(fake_anthropic):
    return fake_anthropic


@pytest.fixture
def make_agent(supervisor, fake):
    """An agent for account "acme" on the real SDK, with `add` and these tools registered."""
    supervisor.registry.register(add)

    def make(*tools_to_register, provider=None, **options):
        for each in tools_to_register:
            supervisor.registry.register(each)
        return Agent(supervisor, provider or fake.provider(), **{"account": "acme", **options})

    return make
