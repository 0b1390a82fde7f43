"""The command of a gateway's container."""

import os
from collections.abc import Awaitable, Callable
from contextlib import aclosing

from aiohttp import web

from enginefleet.api import names
from enginefleet.api.agent import DRAIN_SECONDS, ExternalConfig
from enginefleet.api.errors import ForbiddenError, UnauthorizedError
from enginefleet.gateway.external import External
from enginefleet.gateway.inference import Inference
from enginefleet.gateway.publishing import Publishing
from enginefleet.gateway.stock.facts import Facts
from enginefleet.gateway.stock.sglang import Sglang
from enginefleet.gateway.stock.trainer import Trainer
from enginefleet.gateway.stock.vllm import Vllm
from enginefleet.gateway.view import View
from enginefleet.kube.client import Kube
from enginefleet.transport import serving
from enginefleet.transport.calls import new_session
from enginefleet.transport.waiting import race


def application(view: View, tokens: serving.Tokens, inference: Inference) -> web.Application:
    publishing = Publishing(view)
    trainer = Trainer(view, publishing)
    facts = Facts(view, trainer)
    control = publishing.routes() + facts.routes() + Sglang(trainer).routes() + Vllm(trainer).routes()
    for_admins = {route.handler for route in control}

    def authorize(request: web.Request) -> None:
        if tokens.presented(request, "admin"):
            return
        if not tokens.presented(request, "inference"):
            secret = names.Names(view.name).tokens
            raise UnauthorizedError(f"send a token from Secret {secret} as 'Authorization: Bearer TOKEN'")
        if request.match_info.handler in for_admins:
            raise ForbiddenError("this route needs the admin token, and this is the inference token")

    app = serving.application(authorize, ready=lambda: view.is_ready, scrape=inference.metrics.scrape)
    app.add_routes([*inference.routes(), *facts.open_routes(), *control])
    app.on_shutdown.append(inference.bodies.stop_reading)
    return app


async def main(terminated: Callable[[], Awaitable[object]]) -> None:
    tokens, kube = serving.Tokens.mounted(), await Kube.connect()
    async with aclosing(kube), new_session() as session:
        view = View(
            kube, session, tokens.internal, os.environ[names.NAMESPACE_ENV], os.environ[names.FLEET_ENV]
        )
        text = os.environ.get(names.EXTERNAL_ENV)
        external = External(ExternalConfig.model_validate_json(text), view.name, session) if text else None
        inference = Inference(view, external)

        async def serve() -> None:
            # On all addresses, since a port-forward arrives at the pod's loopback.
            host = None if names.SHARED_NETWORK_ENV in os.environ else ""
            app = application(view, tokens, inference)
            async with serving.listening(app, names.GATEWAY_PORT, grace_seconds=DRAIN_SECONDS, host=host):
                await terminated()

        await race(view.run(), *([] if external else [inference.run()]), serve())


if __name__ == "__main__":
    serving.run(main)
