"""The agent loops and the MCP SDK, each behind one interface and a scripted model."""
