"""What runs inside an engine's container: the agent, the drivers and the plug-in."""
