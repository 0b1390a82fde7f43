"""Rotating a fleet's tokens, although each kubelet updates its pods' files at a time of its own.

Pods read only `KIND.accepted`: they take any of its lines, and send the first. A new token is first accepted,
then sent, and at last it is the only one. Each step waits until all pods can be expected to have the last.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import get_args

from enginefleet.api.errors import Failure
from enginefleet.api.names import Token, accepted_key

_TOKEN = re.compile(r"[!-~]{1,1024}")
_MOST_ACCEPTED = 8


@dataclass(frozen=True)
class TokenPlan:
    entries: dict[str, str]
    """All that the Secret is to hold of tokens."""
    failure: Failure | None = None

    @property
    def internal(self) -> str:
        """The one to send."""
        return self.entries[accepted_key("internal")].split()[0]

    @property
    def rotating(self) -> bool:
        return any(len(self.entries[accepted_key(kind)].split()) > 1 for kind in get_args(Token))


def token_entries(secret: Mapping[str, str]) -> dict[str, str]:
    keys = (key for kind in get_args(Token) for key in (kind, _next_key(kind), accepted_key(kind)))
    return {key: secret[key] for key in keys if key in secret}


def plan_tokens(entries: Mapping[str, str], new_token: Callable[[], str], *, settled: bool) -> TokenPlan:
    """`settled` says that the entries have been as they are for `spec.tokens.overlapSeconds`."""
    planned, failure = dict(entries), None
    for kind in get_args(Token):
        following, key = _next_key(kind), accepted_key(kind)
        accepted = list(filter(_TOKEN.fullmatch, entries.get(key, "").split()[:_MOST_ACCEPTED]))
        given = [kind, following] if following in entries else [kind]
        planned |= {name: new_token() for name in given if not _clean(entries.get(name, ""))}
        tokens = [_clean(planned[name]) for name in given]
        taken = " ".join(planned.get(accepted_key(other), "") for other in get_args(Token) if other != kind)
        unfit = (not _TOKEN.fullmatch(token) or token in taken.split() for token in tokens)
        if bad := next((name for name, is_unfit in zip(given, unfit, strict=True) if is_unfit), None):
            message = f"Key {bad} of the token Secret must be one word of ASCII, unlike the other tokens"
            failure, accepted = Failure(reason="InvalidToken", message=message), accepted or [new_token()]
        elif fresh := [token for token in dict.fromkeys(tokens) if token not in accepted]:
            accepted += fresh
            del accepted[1 : 1 - _MOST_ACCEPTED]
        elif settled:
            others = [token for token in accepted if token != tokens[-1]]
            accepted = [tokens[-1], *(others if accepted[0] != tokens[-1] else ())]
            planned[kind] = planned.pop(following, planned[kind])
        planned[key] = "\n".join(accepted)
    return TokenPlan(planned, failure)


def _next_key(kind: Token) -> str:
    return f"{kind}.next"


def _clean(text: str) -> str:
    """As an editor may have saved it."""
    return text.removeprefix("\ufeff").strip()
