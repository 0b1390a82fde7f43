"""Work done in a child process, which can be killed and does not hold up requests."""

import asyncio
import sys
from collections.abc import Callable
from contextlib import redirect_stdout, suppress

from enginefleet.api.base import Json, Model
from enginefleet.api.errors import Failure, FleetError


class _Answer(Model):
    result: Json | None = None
    failure: Failure | None = None


async def ask(module: str, *arguments: str, environment: dict[str, str] | None = None) -> Json:
    """Run a module that ends by calling `answer`."""
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", module, *arguments, stdout=asyncio.subprocess.PIPE, env=environment
    )
    try:
        output, _ = await process.communicate()
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
    if process.returncode:
        raise FleetError(f"{module} ended with status {process.returncode}; see the pod's log")
    reply = _Answer.model_validate_json(output.splitlines()[-1])
    if reply.failure:
        raise reply.failure.to_error()
    return reply.result or {}


def answer(work: Callable[..., Json]) -> None:
    try:
        with redirect_stdout(sys.stderr):
            reply = _Answer(result=work(*sys.argv[1:]))
    except FleetError as error:
        reply = _Answer(failure=error.to_failure())
    print(reply.model_dump_json())
