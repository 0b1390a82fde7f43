"""A fleet's one address. It knows nothing about any particular engine."""
