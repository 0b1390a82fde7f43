"""What the bodies of both engines' routes have in common."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

from aiohttp import web
from pydantic import ConfigDict, Field

from enginefleet.api import errors
from enginefleet.api.base import Model
from enginefleet.api.stock import Sent
from enginefleet.gateway.stock.group import Group
from enginefleet.transport import serving
from enginefleet.weights.outline import ELEMENTS

Address = Annotated[str, Field(pattern=r"^[A-Za-z0-9:][\w:.-]*$", max_length=253)]
Port = Annotated[int, Field(ge=1, le=65535)]
Rank = Annotated[int, Field(ge=1)]
Shape = Annotated[tuple[Annotated[int, Field(ge=0)], ...], Field(max_length=16)]

_WIDTHS = {element.torch_name: element.size for element in ELEMENTS.values()}
_MAX_TENSOR_BYTES = 1 << 40


class Body(Model):
    """In the engines' own spelling. Fields that make no difference to a fleet are ignored."""

    model_config = ConfigDict(alias_generator=None, coerce_numbers_to_str=True)


async def parse[B: Body](request: web.Request, kind: type[B]) -> B:
    """Clients send nothing, `null` or `{}` where all fields have defaults."""
    data = (await request.read()).strip()
    return serving.decode(b"{}" if data in (b"", b"null") else data, kind)


def tensors_of(names: Sequence[str], dtypes: Sequence[str], shapes: Sequence[Shape]) -> tuple[Sent, ...]:
    if not 0 < len(names) == len(dtypes) == len(shapes):
        raise errors.InvalidRequestError(
            f"there are {len(names)} names, {len(dtypes)} dtypes and {len(shapes)} shapes"
        )
    tensors = []
    for name, given, shape in zip(names, dtypes, shapes, strict=True):
        if (dtype := given.removeprefix("torch.")) not in _WIDTHS:
            raise errors.InvalidRequestError(f"tensor {name} has the unknown dtype {given[:40]!r}")
        tensors.append(Sent(name=name, dtype=dtype, width=_WIDTHS[dtype], shape=shape))
        if max(tensors[-1].nbytes, *shape, 0) > _MAX_TENSOR_BYTES:
            raise errors.InvalidRequestError(f"tensor {name} is too large, with shape {list(shape)}")
    return tuple(tensors)


@contextmanager
def understanding(group: Group) -> Iterator[None]:
    """The ranks cannot take part in broadcasts that they cannot size, so only an abort frees the sender."""
    try:
        yield
    except errors.InvalidRequestError as error:
        group.close(errors.GroupFailedError(f"a call could not be followed ({error}); make a new group"))
        raise
