"""Computes a CRC for each block of a large piece, so that a part of it can be verified without the rest."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from filesystems.internal import Meter, StagedFile, as_bytes

from ...core.checksum import CASTAGNOLI, Crc
from ...core.dtypes import Array, named
from ...core.tensors import Tensor, chunks, lies_as_stored, write_raw

BLOCK_BYTES = 1 << 20
LARGEST_UNDIVIDED = 4 << 20  # a piece up to this size has only its own CRC
CRC_BYTES = 4
_BYTE = named("uint8")


class Checksums(NamedTuple):
    """The CRCs of some tensors and of their blocks, in the tensors' order."""

    crcs: list[int]
    block_crcs: list[bytes]  # from `pack`; empty for a small tensor


def block_count(size: int) -> int:
    """How many block CRCs a piece of this size is given."""
    return -(-size // BLOCK_BYTES) if size > LARGEST_UNDIVIDED else 0


def pack(crcs: Sequence[int]) -> bytes:
    """Encodes block CRCs as every format stores them."""
    return struct.pack(f">{len(crcs)}I", *crcs)


def unpack(packed: bytes) -> tuple[int, ...]:
    """Decodes the block CRCs that `pack` encoded."""
    return struct.unpack_from(f">{len(packed) // CRC_BYTES}I", packed)


def running_crcs(crc: Crc, block_crcs: Sequence[int], size: int, block_bytes: int = BLOCK_BYTES) -> list[int]:
    """Joins the CRCs of a piece's blocks into its CRC up to the end of each. The last is that of the whole.

    All blocks but the last have `block_bytes`. They may be the stored blocks, or the parts that threads have read.
    """
    running = [0]
    for start, block_crc in zip(range(0, size, block_bytes), block_crcs, strict=True):
        running.append(crc.join(running[-1], block_crc, min(block_bytes, size - start)))
    return running[1:]


def numbered_parts(tensor: Tensor, block_bytes: int = BLOCK_BYTES) -> Iterator[tuple[int, Array]]:
    """Yields a tensor's bytes in parts that each lie in one block, with that block's number. Nothing is copied."""
    done = 0
    for chunk in chunks(tensor):
        rest = np.frombuffer(as_bytes(chunk), np.uint8)
        while len(rest):
            number, filled = divmod(done, block_bytes)
            part, rest = rest[: block_bytes - filled], rest[block_bytes - filled :]
            done += len(part)
            yield number, part


def _as_blocks(tensor: Tensor) -> list[Tensor]:
    """A tensor for each block. They share one pass over the data, and so must be read once, in their order."""
    if lies_as_stored(tensor.data):
        parts = np.split(np.frombuffer(as_bytes(tensor.data), np.uint8), range(BLOCK_BYTES, tensor.nbytes, BLOCK_BYTES))
        return [tensor._replace(dtype=_BYTE, shape=part.shape, nbytes=len(part), data=part, cut=None) for part in parts]
    blocks = itertools.groupby(numbered_parts(tensor), itemgetter(0))

    def next_block() -> Iterator[Array]:
        _, parts = next(blocks)
        return map(itemgetter(1), parts)

    sizes = [min(BLOCK_BYTES, tensor.nbytes - start) for start in range(0, tensor.nbytes, BLOCK_BYTES)]
    return [tensor._replace(nbytes=size, data=next_block) for size in sizes]


def write_checksummed(file: StagedFile | None, tensors: Sequence[Tensor], meter: Meter) -> Checksums:
    """Writes tensors as `write_raw` does, and gives the CRCs of their blocks too.

    A large tensor's own CRC is joined from those.
    """
    if max(map(itemgetter(3), tensors), default=0) <= LARGEST_UNDIVIDED:  # spares any Python for each of many
        return Checksums(write_raw(file, tensors, meter), [b""] * len(tensors))
    divided = [_as_blocks(tensor) if block_count(tensor.nbytes) else [tensor] for tensor in tensors]
    written = iter(write_raw(file, list(itertools.chain.from_iterable(divided)), meter))
    found = Checksums([], [])
    for tensor in tensors:
        crcs = list(itertools.islice(written, block_count(tensor.nbytes)))
        found.crcs.append(running_crcs(CASTAGNOLI, crcs, tensor.nbytes)[-1] if crcs else next(written))
        found.block_crcs.append(pack(crcs))
    return found
