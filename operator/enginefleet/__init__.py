"""Fleets of inference engines whose weights change while they serve."""

from enginefleet.api.errors import FleetError
from enginefleet.api.generation import Chat, GenerateRequest
from enginefleet.api.publishing import Published
from enginefleet.client.blocking import Conversation, Fleet
from enginefleet.client.conversation import AsyncConversation
from enginefleet.client.experience import Experience
from enginefleet.client.fleet import AsyncFleet
from enginefleet.client.options import PerPrompt
from enginefleet.client.outcome import IncompleteError
from enginefleet.client.pacing import Retry
from enginefleet.client.padding import pad
from enginefleet.client.pending import PendingPublish
from enginefleet.client.sending import HttpReply, HttpRequest
from enginefleet.client.words import word_lists

__all__ = [
    "AsyncConversation",
    "AsyncFleet",
    "Chat",
    "Conversation",
    "Experience",
    "Fleet",
    "FleetError",
    "GenerateRequest",
    "HttpReply",
    "HttpRequest",
    "IncompleteError",
    "PendingPublish",
    "PerPrompt",
    "Published",
    "Retry",
    "pad",
    "word_lists",
]
