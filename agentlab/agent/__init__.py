"""Model loops whose tool calls go through a supervisor.

This package does not import the Anthropic SDK. `agentlab.agent.anthropic` does.
"""

from agentlab.agent.agent import Agent
from agentlab.agent.event_agent import Event, EventAgent
from agentlab.agent.filler import model_fallback
from agentlab.agent.hooks import RequestContext
from agentlab.agent.provider import ModelRequest, ModelResponse, NamedTool, Provider, Usage
from agentlab.agent.results import RunFinished, RunResult, StreamEvent, TextDelta

__all__ = [
    "Agent",
    "Event",
    "EventAgent",
    "ModelRequest",
    "ModelResponse",
    "NamedTool",
    "Provider",
    "RequestContext",
    "RunFinished",
    "RunResult",
    "StreamEvent",
    "TextDelta",
    "Usage",
    "model_fallback",
]
