"""Loaded into each of the engine's workers, through the engine's own hooks."""
