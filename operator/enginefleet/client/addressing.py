"""Where a client's requests go, and whose they are."""

import re
from collections.abc import Mapping

from yarl import URL

from enginefleet.api.errors import InvalidRequestError
from enginefleet.api.scheduling import LABEL_PATTERN

_ROUTE = re.compile(r"(/enginefleet)?/v1(/generate)?$|/generate$")


def base_url(given: str) -> str:
    """People paste the URL that another client takes, which ends in a route."""
    try:
        url = URL(given.strip())
    except ValueError as error:
        raise InvalidRequestError(f"the fleet's URL is malformed: {error}") from None
    if url.user or url.password or url.query_string or url.fragment:
        raise InvalidRequestError("the fleet's URL can have no user, password, query or fragment")
    if url.scheme not in ("http", "https") or not url.host:
        raise InvalidRequestError(
            f"the fleet's URL must start with http:// or https://, and {given!r} does not"
        )
    prefix, is_route = _ROUTE.subn("", url.raw_path.rstrip("/"))
    if prefix and not is_route:
        raise InvalidRequestError(
            f"{prefix} is no route of a gateway; if the gateway is behind that prefix, add /v1 to the URL"
        )
    return f"{url.origin()}{prefix}"


def default_tag(environment: Mapping[str, str]) -> str | None:
    def first(*names: str) -> str | None:
        return next(filter(None, (environment.get(name, "").strip() for name in names)), None)

    # SLURM_PROCID counts a job's tasks, of which each may start several ranks.
    rank, size = first("RANK", "LOCAL_RANK", "SLURM_PROCID"), first("WORLD_SIZE", "SLURM_NTASKS")
    return first("ENGINEFLEET_TAG") or (rank and (f"rank-{rank}-of-{size}" if size else f"rank-{rank}"))


def label(what: str, text: str, longest: int = 128) -> str:
    """A tag or an id, which goes into a header."""
    if not isinstance(text, str) or not re.fullmatch(LABEL_PATTERN, text) or len(text) > longest:
        raise InvalidRequestError(f"{what} must be 1 to {longest} ASCII characters with no space: {text!r}")
    return text
