"""The entry point of an engine's container, and the only door to the engine."""
