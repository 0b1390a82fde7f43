"""The objects that a fleet consists of, as pure functions of the fleet."""
