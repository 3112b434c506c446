"""Makes and finds the hashes that `dedupe` stores of tensors, by which a later save knows what has changed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from filesystems.internal import as_bytes

from ...core import boxes
from ...core.boxes import Box, Cut, Shape
from ...core.dtypes import Array, DType
from .reader import Reader

OF_TENSORS = "xxh3_128"  # by name, from a save by one process
OF_PIECES = "xxh3_128_of_pieces"  # by `label`, from a group's


def new_hash(dtype: DType, shape: Shape) -> Any:
    """Starts a hash that awaits the bytes of a tensor of this type and shape, or of one of its pieces."""
    import xxhash

    return xxhash.xxh3_128(f"{dtype} {shape}".encode())


def of_values(dtype: DType, shape: Shape, runs: Iterable[Array]) -> str:
    """The digest of a tensor of this type and shape, or of one of its pieces, whose values come in these runs."""
    digest = new_hash(dtype, shape)
    for run in runs:
        digest.update(as_bytes(np.ascontiguousarray(run)))
    return str(digest.hexdigest())


def label(name: str, cut: Cut | None) -> str:
    """Gives the key of one piece's digest: its tensor's name, and its cut."""
    return f"{name}@{';'.join(f'{start},{length}' for start, length in cut or ())}"


def stored_in(reader: Reader, kind: str) -> dict[str, str]:
    """Gives the checkpoint's digests of one kind; empty if it has none."""
    stored = reader.extras.get("digests")
    digests = stored.get(kind) if isinstance(stored, dict) else None
    return digests if isinstance(digests, dict) else {}


def of_piece(reader: Reader, name: str, box: Box) -> str | None:
    """Gives the digest of one of a tensor's stored pieces, if there is one."""
    shape, name = reader.specs[name].shape, reader.extras.get("ties", {}).get(name, name)
    cut = None if box == boxes.whole(shape) else boxes.to_cut(box, shape)
    return stored_in(reader, OF_PIECES).get(label(name, cut)) or (
        None if cut else stored_in(reader, OF_TENSORS).get(name)
    )


def of_tensor(reader: Reader, name: str) -> tuple[str | None, ...] | None:
    """Gives the digests of all a tensor's pieces, or None unless each has one.

    They are equal only for tensors with equal values.
    """
    found = tuple(of_piece(reader, name, piece.box) for piece in reader.pieces_of(name))
    return found if found and all(found) else None


def are_of_bytes(reader: Reader) -> bool:
    """Tells whether `new_hash` would give the checkpoint's digests from its bytes.

    It would not where a group has made the digest of a safetensors tensor from those of its slices.
    """
    return reader.format != "safetensors" or not stored_in(reader, OF_PIECES)
