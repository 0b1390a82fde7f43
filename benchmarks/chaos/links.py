"""Cutting links in the benchmark's own network namespace. Packets vanish, and nobody is told."""

import itertools
import json

from benchmarks.harness import configure

_SYN = "match u8 0x02 0x12 at 33"


class Links:
    def __init__(self):
        self._numbers = itertools.count(1)
        configure("tc qdisc replace dev lo root handle 1: htb")

    def cut(self, matches):
        return Cut(next(self._numbers), matches)


class Cut:
    def __init__(self, number, matches):
        self._priority, self._class = number, f"1:{number:x}"
        configure(f"tc class add dev lo parent 1: classid {self._class} htb rate 1gbit quantum 65536")
        configure(f"tc qdisc add dev lo parent {self._class} blackhole")
        for each in matches:
            configure(
                f"tc filter add dev lo parent 1: prio {number} protocol ip u32 {each} flowid {self._class}"
            )

    @property
    def dropped(self):
        return json.loads(configure(f"tc -s -j qdisc show dev lo parent {self._class}"))[0]["drops"]

    def mend(self):
        configure(f"tc filter del dev lo parent 1: prio {self._priority}")


def all_of(address):
    return [f"match ip {side} {address.ip}/32" for side in ("src", "dst")]


def new_to(address):
    """Connections on loopback all come from one address, so this holds up everybody's new ones."""
    return [f"match ip dst {address.ip}/32 match ip dport {address.port} 0xffff {_SYN}"]


def open_between(process, address):
    """The connections that a process has to an address, but for those that it gave a source of their own."""
    return [
        f"match ip {side} {address.ip}/32 match ip {port} {each.laddr.port} 0xffff"
        for each in process.net_connections("tcp4")
        if each.raddr == address and each.laddr.ip == "127.0.0.1"
        for side, port in (("dst", "sport"), ("src", "dport"))
    ]
