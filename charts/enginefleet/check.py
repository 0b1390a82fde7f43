"""`helm test`: an operator is ready, which takes the right CRDs and permissions, and one leads."""

import asyncio
import sys
from contextlib import aclosing

import aiohttp

from enginefleet.kube.client import Kind, Kube
from enginefleet.transport.calls import http_url, limit, new_session

LEASES = Kind("coordination.k8s.io/v1", "leases")


async def main(name: str) -> str | None:
    async with aclosing(await Kube.connect()) as kube, new_session() as session:
        try:
            await session.get(f"{http_url(name, 8472)}/readyz", timeout=limit(10), raise_for_status=True)
        except (aiohttp.ClientError, TimeoutError) as error:
            return f"No operator is ready ({error}). Its log says why."
        renewals = set()
        for _ in range(30):
            lease = (await kube.get(LEASES.path(kube.namespace, name)) or {}).get("spec", {})
            renewals |= {lease["renewTime"]} if lease.get("holderIdentity") else set()
            if len(renewals) > 1:
                print(f"{lease['holderIdentity']} leads.")
                return None
            await asyncio.sleep(1)
    return f"No operator renews the Lease {name}."


sys.exit(asyncio.run(main(sys.argv[1])))
