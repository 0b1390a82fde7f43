"""How long a connection outlives the host at its other end, which may vanish without closing it."""

import socket
import sys

from aiohttp import AddrInfoType

SILENCE_SECONDS = 30


def probing_socket(address: AddrInfoType) -> socket.socket:
    """For aiohttp's connectors. The peer's kernel answers the probes, so a slow reply is not cut off."""
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":
        made.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, SILENCE_SECONDS // 3)
        made.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, max(SILENCE_SECONDS // 6, 1))
        made.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * SILENCE_SECONDS)
    return made
