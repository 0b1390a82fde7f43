"""A fleet as the generation back end of TRL's GRPOTrainer."""

from enginefleet.integrations.trl.backend import attach

__all__ = ["attach"]
