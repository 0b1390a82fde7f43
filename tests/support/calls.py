"""Speaking to one agent as a gateway does, so that a test decides where a request breaks off."""

import asyncio
import json
from dataclasses import dataclass, field

import aiohttp
import msgspec

from enginefleet.api import channel as wire
from enginefleet.api.errors import Failure
from enginefleet.api.generation import GENERATE_PATH, GenerateReply
from enginefleet.client.experience import from_sample


@dataclass
class Heard:
    parts: list = field(default_factory=list)
    body: bytes | None = None

    @property
    def progress(self):
        return b"".join(part.progress for part in self.parts)

    @property
    def events(self):
        lines = b"".join(part.events for part in self.parts).decode().split("\n\n")
        return [json.loads(line[6:]) for line in lines if line and line != "data: [DONE]"]

    def first(self, count):
        return Heard(self.parts[:count])


class Agent:
    def __init__(self, served, number=0):
        self._url, self._token = served.agent_urls()[number], served.cluster.token("internal")

    def call(self, path, body, *, after=None, until=lambda heard: False, **demands):
        """All that the request brings, with what it had `after` another engine. `until` cancels it."""
        heard = Heard(list(after.parts) if after else [])
        has_streamed = any(part.events for part in heard.parts)
        call = wire.Call(
            1, path, json.dumps(body).encode(), progress=heard.progress, has_streamed=has_streamed, **demands
        )
        asyncio.run(self._listen(call, heard, until))
        return heard

    def ask(self, path, **body):
        return json.loads(self.call(path, body).body)

    def generate(self, prompt, after=None, **options):
        return experiences(self.call(GENERATE_PATH, {"prompt": prompt} | options, after=after))

    async def _listen(self, call, heard, until):
        async with (
            aiohttp.ClientSession(headers={"Authorization": f"Bearer {self._token}"}) as session,
            session.ws_connect(self._url + wire.CHANNEL_PATH, max_msg_size=0) as socket,
        ):
            await socket.send_bytes(msgspec.msgpack.encode([call]))
            while True:
                for message in msgspec.msgpack.decode(
                    await socket.receive_bytes(), type=list[wire.ToGateway]
                ):
                    match message:
                        case wire.Part():
                            heard.parts.append(message)
                            if await asyncio.to_thread(until, heard):
                                return
                        case wire.Done():
                            heard.body = message.body
                            return
                        case wire.Failed():
                            raise Failure(reason=message.reason, message=message.message).to_error()


def experiences(heard):
    reply = GenerateReply.model_validate_json(heard.body)
    return [from_sample(reply.prompt, sample) for sample in reply.samples]
