"""Images, as the `data:` URLs that a request carries. Engines are never told to fetch one."""

import base64
import io
import os
import re
from pathlib import Path
from typing import IO, Protocol

from enginefleet.api.errors import InvalidRequestError

_SIGNATURES = {
    "png": rb"\x89PNG",
    "jpeg": rb"\xff\xd8\xff",
    "gif": rb"GIF8",
    "webp": rb"RIFF....WEBP",
    "bmp": rb"BM",
    "tiff": rb"II\*\0|MM\0\*",
}


class _Pillow(Protocol):
    def save(self, fp: IO[bytes], format: str) -> None: ...


type Image = bytes | str | os.PathLike[str] | _Pillow


def data_urls(images: object) -> list[str]:
    if not isinstance(images, list | tuple):
        raise InvalidRequestError("images must be a list; write [image] for a single one")
    return list(map(_data_url, images))


def _data_url(image: Image) -> str:
    if isinstance(image, str) and image.startswith("data:"):
        return image
    try:
        data = _read(image)
    except (OSError, ValueError) as error:
        raise InvalidRequestError(f"cannot read an image: {error}") from error
    for kind, signature in _SIGNATURES.items():
        if re.match(signature, data, re.DOTALL):
            return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
    raise InvalidRequestError(f"an image is none of {', '.join(_SIGNATURES)}")


def _read(image: Image) -> bytes:
    if isinstance(image, bytes):
        return image
    if isinstance(image, str | os.PathLike):
        return Path(image).read_bytes()
    if not hasattr(image, "save"):
        raise ValueError(f"it must be bytes, a path, a data: URL or a PIL image, not {type(image).__name__}")
    image.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()
