"""Ports for programs that must be told theirs before they start."""

import socket
from contextlib import ExitStack


def free_ports(address: str, count: int) -> list[int]:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with ExitStack() as stack:
        probes = [
            stack.enter_context(socket.create_server((address, 0), family=family)) for _ in range(count)
        ]
        return [probe.getsockname()[1] for probe in probes]


def free_port(address: str) -> int:
    return free_ports(address, 1)[0]
