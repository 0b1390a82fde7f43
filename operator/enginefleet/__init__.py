"""Fleets of inference engines whose weights change while they serve."""

from enginefleet.api.errors import FleetError
from enginefleet.api.publishing import Published
from enginefleet.client.blocking import Fleet
from enginefleet.client.experience import Experience
from enginefleet.client.fleet import AsyncFleet

__all__ = ["AsyncFleet", "Experience", "Fleet", "FleetError", "Published"]
