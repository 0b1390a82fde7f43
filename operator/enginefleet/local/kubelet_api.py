"""The two kubelet routes behind `kubectl logs` and port-forwarding over a WebSocket."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress

from aiohttp import web

from enginefleet.kube import portforward
from enginefleet.local.pod import Pod


def application(find: Callable[[str, str], Pod | None]) -> web.Application:
    def pod_of(request: web.Request) -> Pod:
        if pod := find(request.match_info["namespace"], request.match_info["pod"]):
            return pod
        raise web.HTTPNotFound(text="the pod is not on this node")

    async def logs(request: web.Request) -> web.StreamResponse:
        container = pod_of(request).containers[request.match_info["container"]]
        previous = request.query.get("previous") == "true"
        path = container.log(previous=previous)
        if not path.exists():
            raise web.HTTPBadRequest(
                text=f"the container has {'not run before' if previous else 'not started'}"
            )
        response = web.StreamResponse()
        await response.prepare(request)
        with path.open("rb") as file:
            if "tailLines" in request.query:
                await response.write(b"".join(deque(file, int(request.query["tailLines"]))))
            while True:
                live = (
                    request.query.get("follow") == "true" and container.is_running and container.log() == path
                )
                while chunk := file.read(1 << 16):
                    await response.write(chunk)
                if not live:
                    return response
                await asyncio.sleep(0.1)

    async def forward(request: web.Request) -> web.WebSocketResponse:
        pod, socket = pod_of(request), web.WebSocketResponse(protocols=[portforward.PROTOCOL])
        if not socket.can_prepare(request).ok:
            raise web.HTTPBadRequest(text=f"this node does not speak SPDY; connect to {pod.address} directly")
        await socket.prepare(request)
        port = int(request.query["port"])
        for channel in (portforward.DATA, portforward.ERROR):
            await socket.send_bytes(channel + port.to_bytes(2, "little"))
        try:
            reader, writer = await asyncio.open_connection(pod.address, port)
        except OSError as error:
            await socket.send_bytes(portforward.ERROR + str(error).encode())
        else:
            with closing(writer), suppress(ConnectionError):
                await portforward.pump(socket, reader, writer)
        return socket

    app = web.Application()
    app.add_routes(
        [
            web.get("/containerLogs/{namespace}/{pod}/{container}", logs),
            web.route("*", "/portForward/{namespace}/{pod}", forward),
        ]
    )
    return app
