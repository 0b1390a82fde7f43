"""Addresses for the node, its pods and its Services. On Linux, anybody may listen on any of 127.0.0.0/8."""

import random
import socket
from contextlib import suppress
from ipaddress import IPv4Network
from itertools import cycle

from enginefleet.local.home import LocalError

KUBELET_PORT = 8469


class Network:
    """A part of the loopback range that no other local cluster has."""

    def __init__(self) -> None:
        for octet in random.sample(range(16, 250), 20):
            self.host = f"127.{octet}.0.1"
            with suppress(OSError):
                # Holding this port is also the claim on the range.
                self.kubelet_socket = socket.create_server((self.host, KUBELET_PORT))
                break
        else:
            raise LocalError(f"cannot listen on port {KUBELET_PORT} of any loopback address")
        self.services = f"127.{octet}.16.0/20"
        self._pod_addresses = cycle(IPv4Network(f"127.{octet}.128.0/17").hosts())

    def new_pod_address(self) -> str:
        return str(next(self._pod_addresses))
