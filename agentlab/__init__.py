from agentlab.errors import CancelRequested, ProviderError, ToolCallError, ToolError
from agentlab.signal import Signal

__all__ = ["CancelRequested", "ProviderError", "Signal", "ToolCallError", "ToolError"]
