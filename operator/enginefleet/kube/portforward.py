"""Port-forwarding over a WebSocket, as kubelets speak it.

Every message starts with a channel number: 0 for data and 1 for errors. The kubelet's first message on
each channel is the port, in two bytes.
"""

import asyncio

from aiohttp import ClientWebSocketResponse, WSMsgType, web

from enginefleet.kube.client import PODS, Kube

PROTOCOL = "v4.channel.k8s.io"
DATA, ERROR = b"\0", b"\1"


async def forward(
    kube: Kube,
    namespace: str,
    pod: str,
    port: int,
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    async with await kube.websocket(
        PODS.path(namespace, pod, "portforward"), PROTOCOL, ports=str(port)
    ) as socket:
        for _ in (DATA, ERROR):
            await socket.receive()
        await pump(socket, reader, writer)


async def pump(
    socket: ClientWebSocketResponse | web.WebSocketResponse,
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    """Copy both ways until either side ends."""

    async def send() -> None:
        try:
            while chunk := await reader.read(1 << 16):
                await socket.send_bytes(DATA + chunk)
        finally:
            await socket.close()

    sending = asyncio.create_task(send())
    try:
        async for message in socket:
            if message.type != WSMsgType.BINARY or message.data[:1] == ERROR:
                break
            writer.write(message.data[1:])
            await writer.drain()
    finally:
        sending.cancel()
        await asyncio.gather(sending, return_exceptions=True)
