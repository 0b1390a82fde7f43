"""neighbour.py ADDRESS PORT...: print which of an engine's ports connect, and what control routes say."""

import json
import os
import socket
import sys
import urllib.error
import urllib.request

ROUTES = ("/pause", "/sleep", "/collective_rpc", "/update_weights", "/reset_prefix_cache", "/agent/v1/link")


def connects(address, port):
    with socket.socket() as probe:
        probe.settimeout(5)
        return probe.connect_ex((address, port)) == 0


def status(url, headers):
    try:
        return urllib.request.urlopen(urllib.request.Request(url, b"{}", headers), timeout=60).status
    except urllib.error.HTTPError as error:
        return error.code


address, *ports = sys.argv[1:]
statuses = {
    f"{base}{route} {list(headers)}": status(base + route, headers)
    for base in (f"http://{address}:8471", os.environ["URL"])
    for route in ROUTES
    for headers in ({}, {"Authorization": f"Bearer {os.environ['TOKEN']}"})
}
print(json.dumps([[port for port in map(int, ports) if connects(address, port)], statuses]))
