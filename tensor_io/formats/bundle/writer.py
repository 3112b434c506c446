"""Writes tensors to a bundle's data shard."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from filesystems.internal import Meter, StagedFile

from ...core.columns import columns, rows_of
from ...core.dtypes import STRING
from ...core.tensors import Tensor, chunks
from ..shared.base import Entry
from ..shared.blocks import write_checksummed
from .strings import encode_strings


def shard_size(tensors: Sequence[Tensor]) -> int:
    """Gives the size of a shard for these tensors, which is exact but for the few bytes that strings add."""
    return sum([tensor.nbytes for tensor in tensors])


def write_tensors(file: StagedFile, tensors: Sequence[Tensor], meter: Meter) -> list[Entry]:
    """Appends the tensors to a shard, and gives the index's entry for each."""
    entries: list[Entry] = []
    for are_strings, group in itertools.groupby(tensors, lambda tensor: tensor.dtype is STRING):
        run = list(group)
        start = file.tell()
        if are_strings:
            sizes, crcs, block_crcs = [], [], [b""] * len(run)
            for tensor in run:
                stored, crc = encode_strings(item for chunk in chunks(tensor) for item in chunk.ravel().tolist())
                file.append(stored)
                meter.add(tensor.nbytes)
                sizes.append(len(stored))
                crcs.append(crc)
        else:
            sizes = [tensor.nbytes for tensor in run]
            crcs, block_crcs = write_checksummed(file, run, meter)
        names, types, shapes, cuts = columns(run, 0, 1, 2, 5)
        offsets = itertools.accumulate(sizes, initial=start)
        entries += rows_of(Entry, zip(names, types, shapes, cuts, offsets, sizes, crcs, block_crcs, strict=False))
    return entries
