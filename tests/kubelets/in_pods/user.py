"""A user who never tries again, and prints how each request ended."""

import json
import os
import time
import urllib.request

request = urllib.request.Request(
    f"{os.environ['URL']}/v1/completions",
    json.dumps({"model": "policy", "prompt": "Once", "max_tokens": 4}).encode(),
    {"Authorization": f"Bearer {os.environ['TOKEN']}", "Content-Type": "application/json"},
)
while True:
    try:
        with urllib.request.urlopen(request, timeout=300) as response:
            print("answered" if json.load(response)["choices"] else "empty")
    except Exception as error:  # noqa: BLE001 (the test asserts on it)
        print(f"{time.strftime('%X')} {error!r}")
    time.sleep(0.2)
