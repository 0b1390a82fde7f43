"""Judging a version that this engine serves as a canary."""

import secrets

from enginefleet.api.errors import CanaryFailedError, EngineFailedError, InvalidRequestError, UnsupportedError
from enginefleet.api.generation import GenerateRequest
from enginefleet.api.strategy import Canary
from enginefleet_engine.agent import sampling
from enginefleet_engine.drivers.base import Driver


async def probe(driver: Driver, canary: Canary) -> None:
    beams = width if (width := driver.config.trtllm.beam_width) > 1 else None
    for number, each in enumerate(canary.probes):
        request = GenerateRequest(prompt=each.prompt, max_tokens=each.max_tokens, temperature=0, beams=beams)
        try:
            sample = await sampling.sample(
                driver, request, await driver.encode(each.prompt), secrets.token_hex(8)
            )
        except (EngineFailedError, InvalidRequestError, UnsupportedError) as error:
            raise CanaryFailedError(f"probe {number} failed: {error}") from error
        if each.contains not in sample.text:
            raise CanaryFailedError(f"probe {number} gave {sample.text[:200]!r}, without {each.contains!r}")


def judge(canary: Canary, answered: int, failed: int) -> CanaryFailedError | None:
    """It need not wait for `minRequests` if the share would be too high even then."""
    if 100 * failed > canary.max_error_percent * max(answered + failed, canary.min_requests):
        return CanaryFailedError(f"{failed} of {answered + failed} requests failed, over maxErrorPercent")
    return None
