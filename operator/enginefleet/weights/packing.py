"""The headers of patches and parcels: JSON in one zstd frame, with a limit on what it may unpack to."""

import zstandard
from pydantic import ValidationError

from enginefleet.api.base import Model, describe

MAX_HEADER_BYTES = 256 << 20


def pack(header: Model) -> bytes:
    text = header.model_dump_json().encode()
    return zstandard.ZstdCompressor(write_checksum=True).compress(text)


def unpack[M: Model](packed: bytes, kind: type[M]) -> M:
    """Raises ValueError with the cause."""
    try:
        if not 0 < zstandard.frame_content_size(packed) <= MAX_HEADER_BYTES:
            raise ValueError(f"it is empty or over {MAX_HEADER_BYTES} bytes")
        return kind.model_validate_json(zstandard.decompress(packed))
    except ValidationError as error:
        raise ValueError(describe(error)) from None
    except zstandard.ZstdError as error:
        raise ValueError(error) from None
