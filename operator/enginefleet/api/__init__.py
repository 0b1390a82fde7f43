"""The custom resources, and the messages that the parts of a fleet exchange."""
