"""Fleets inside other projects' trainers."""
