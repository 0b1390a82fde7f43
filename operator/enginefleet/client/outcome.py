"""What a call returns, or raises when samples are missing."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from enginefleet.api.errors import FleetError
from enginefleet.client.experience import Experience


class IncompleteError(FleetError):
    """Some prompts of a client's call lack samples. The error has the type of its first cause too."""

    groups: Sequence[list[Experience]] = ()
    """The samples that did come."""
    missing: Mapping[int, int] = {}
    """By the prompt's index: how many it lacks."""
    causes: Mapping[int, FleetError] = {}
    """By the prompt's index."""
    url = ""
    tag: str | None = None
    request_id = ""
    requests = 0
    """Sent for this call, retries included."""
    prompts_hash = ""
    """The same for the same prompts and sampling options, to find a batch again in logs."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Process pools and Ray pickle errors, and a mixed type has no name to be found by."""
        return incomplete, (type(self).__bases__[-1], str(self)), self.__dict__


class Groups(list[list[Experience]]):
    """For each prompt, its samples."""

    error: IncompleteError | None = None
    """With `partial=True`, what would have been raised."""


def incomplete(cause: type, message: str) -> IncompleteError:
    return _mixed(cause)(message)


@cache
def _mixed(cause: type) -> type[IncompleteError]:
    if cause in (FleetError, IncompleteError):
        return IncompleteError
    return type(cause.__name__, (IncompleteError, cause), {"__module__": cause.__module__})
