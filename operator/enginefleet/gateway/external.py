"""The OpenAI routes of a fleet that has no engines, and stands in front of somebody else's."""

import os
from collections.abc import Awaitable, Callable
from pathlib import Path

import aiohttp
import msgspec
from aiohttp import web

from enginefleet.api import errors
from enginefleet.api.agent import ExternalConfig
from enginefleet.api.generation import OPENAI_PATHS
from enginefleet.api.names import EXTERNAL_KEY_ENV
from enginefleet.transport import serving


class External:
    def __init__(self, config: ExternalConfig, name: str, session: aiohttp.ClientSession) -> None:
        self._config = config
        self._name = name
        self._session = session

    async def forward(
        self, path: str, asked: bytes, write: Callable[[bytes], Awaitable[None]]
    ) -> bytes | web.Response:
        """Returns the answer, or the provider's refusal. A stream's events go to `write`."""
        if path not in OPENAI_PATHS:
            raise errors.InvalidRequestError(
                "an external model gives no token ids; use /v1/completions or /v1/chat/completions"
            )
        body = serving.decode_openai(asked, [self._name]) | {"model": self._config.model}
        key = Path(file).read_text("utf-8-sig").strip() if (file := os.environ.get(EXTERNAL_KEY_ENV)) else ""
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        url = self._config.url.rstrip("/") + path.removeprefix("/v1")
        try:
            async with self._session.post(
                url, data=msgspec.json.encode(body), headers=headers, allow_redirects=False
            ) as upstream:
                if upstream.status in (401, 403):
                    # Its own words may quote the key, and its status would blame the caller's token.
                    raise errors.EngineFailedError(
                        f"{url} answered {upstream.status}; check spec.engine.external.keySecret"
                    )
                if upstream.status < 300:
                    if upstream.content_type == serving.EVENT_STREAM:
                        async for events in serving.events_of(upstream):
                            await write(events)
                    return await upstream.read()
                if upstream.status < 400 or upstream.content_type != "application/json":
                    raise errors.EngineFailedError(
                        f"{url} answered {upstream.status}; check spec.model.source"
                    )
                text = await upstream.read()
                return web.Response(
                    status=upstream.status,
                    body=text.replace(key.encode(), b"KEY") if key else text,
                    content_type="application/json",
                    headers={
                        name: upstream.headers[name] for name in ["Retry-After"] if name in upstream.headers
                    },
                )
        except (aiohttp.ClientError, TimeoutError) as error:
            raise errors.EngineFailedError(f"no answer from {url}: {type(error).__name__}") from error
        except ValueError:
            raise errors.EngineFailedError(
                "the key in spec.engine.external.keySecret has a line break"
            ) from None
