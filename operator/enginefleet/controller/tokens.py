"""Keeping a fleet's token Secret."""

import base64
import re
import secrets
import time
from dataclasses import dataclass, field

from enginefleet.api.base import Json
from enginefleet.api.errors import Failure
from enginefleet.api.fleet import EngineFleet
from enginefleet.api.names import AUTHORITY_KEY, MANAGED_BY, accepted_key
from enginefleet.controller.plan.tokens import plan_tokens, token_entries
from enginefleet.controller.render.gateway import token_secret
from enginefleet.kube.client import SECRETS, Kube

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[\w+/=\s]+-----END CERTIFICATE-----")


@dataclass(frozen=True)
class Tokens:
    """What was last seen of the Secret. A new operator counts anew, which only makes an overlap longer."""

    fleet: str = ""
    """Its uid."""
    internal: str = field(default="", repr=False)
    entries: dict[str, str] = field(default_factory=dict, repr=False)
    since: float = 0
    next_step: float | None = None
    failure: Failure | None = None


async def keep_tokens(
    kube: Kube, fleet: EngineFleet, secret: Json | None, certificate: Json | None, before: Tokens
) -> Tokens:
    """`secret` is the fleet's own, and `certificate` its gateway's TLS Secret."""
    entries, overlap = token_entries(_texts(secret)), fleet.spec.tokens.overlap_seconds
    if secret is None and before.fleet == fleet.metadata.uid:
        # Deleting the Secret locks clients out. It should not set the fleet's pods against each other.
        entries = {accepted_key("internal"): before.internal}
    since = before.since if entries and entries == before.entries else time.monotonic()
    settled = time.monotonic() >= since + overlap
    plan = plan_tokens(entries, lambda: secrets.token_urlsafe(32), settled=settled)

    # So that a trainer needs no right to the Secret that holds the private key.
    chain, ours = _texts(certificate), {*entries, AUTHORITY_KEY}
    trusted = "\n".join(_CERTIFICATE.findall(chain.get(AUTHORITY_KEY) or chain.get("tls.crt", "")))
    data = {key: value for key, value in (secret or {}).get("data", {}).items() if key not in ours}
    for key, text in (plan.entries | ({AUTHORITY_KEY: trusted} if trusted else {})).items():
        data[key] = base64.b64encode(text.encode(errors="surrogateescape")).decode()
    if secret is None:
        await kube.create(token_secret(fleet, data))
    else:
        meta = secret["metadata"]
        wanted = secret | {"metadata": meta | {"labels": meta.get("labels", {}) | MANAGED_BY}, "data": data}
        if wanted != secret:
            await kube.request("PUT", SECRETS.path(meta["namespace"], meta["name"]), wanted)
    stepped = plan.entries != entries
    since = time.monotonic() if stepped else since
    next_step = since + overlap if plan.rotating and (stepped or not settled) else None
    return Tokens(fleet.metadata.uid, plan.internal, plan.entries, since, next_step, plan.failure)


def _texts(secret: Json | None) -> dict[str, str]:
    data = (secret or {}).get("data", {})
    return {
        key: base64.b64decode(value or "").decode(errors="surrogateescape") for key, value in data.items()
    }
