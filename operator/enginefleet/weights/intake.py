"""Storing a checkpoint that arrives whole, as its edits from one in the store if they are few.

Writing all of it would take longer than the transfer, and a swap needs the comparison anyway.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from enginefleet.api.errors import FleetError
from enginefleet.weights.changes import Values, raw
from enginefleet.weights.checkpoint import EDITS_FILE, Checkpoint
from enginefleet.weights.edits import EditsWriter
from enginefleet.weights.outline import Block, Outline, block_hash
from enginefleet.weights.store import Draft

Blocks = Iterator[tuple[Block, Values]]


def store_whole(blocks: Blocks, outline: Outline, folder: Path) -> Checkpoint:
    """The blocks may come in any order. The checkpoint has the digest of what was written."""
    draft, hashes = Draft(folder, outline), [b""] * len(outline.blocks)
    with draft.file.open("r+b") as file:
        for block, values in blocks:
            hashes[block.number] = block_hash(raw(values))
            file.seek(draft.start + block.start)
            file.write(raw(values))
    return Checkpoint(folder, outline, outline.digest_of(hashes))


def store_against(blocks: Blocks, base: Checkpoint, folder: Path) -> Checkpoint:
    """The checkpoint lies in a subfolder, and has the digest of what arrived."""
    outline, edited, unedited, hashes = base.outline, folder / "edited", folder / "whole", []
    edited.mkdir()
    unedited.mkdir()
    writer = EditsWriter(edited / EDITS_FILE, outline)
    try:
        checkpoint = base.stack([edited / EDITS_FILE], edited, digest="")
    except FileNotFoundError:
        return store_whole(blocks, outline, unedited)
    olds = _readable(base)
    for block, new in blocks:
        if (old := next(olds, None)) is not None:
            writer.compare(block, old, new)
        if old is None or writer.overflowed:
            break
        hashes.append(block_hash(raw(new)))
    else:
        checkpoint.digest, checkpoint.edits = outline.digest_of(hashes), (base.digest, writer.finish())
        return checkpoint
    writer.close()
    # The blocks that are still to come go first, because their sender waits.
    everything = chain([(block, new)], blocks, islice(checkpoint.values(), block.number))
    whole = store_whole(everything, outline, unedited)
    whole.edits = (base.digest, None) if writer.overflowed else None
    return whole


def _readable(base: Checkpoint) -> Iterator[Values]:
    """Damage to the base is no reason to break off a transfer that others share."""
    with suppress(OSError, FleetError):
        yield from (values for _, values in base.values())
