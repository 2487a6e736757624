"""What a tool is. The public names are exported by `agentlab`."""
