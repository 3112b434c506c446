"""Turns an HDF5 file's datasets into tensors. A child lists them, and decodes those that are not plain bytes."""

from __future__ import annotations

import functools
import io
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from filesystems.errors import DataLossError, InvalidArgumentError, UnimplementedError

from ....core import boxes, dtypes, limits
from ....core.dtypes import Array
from ....core.notices import some
from ...shared.reader import Decoder, Extent, Piece, raw_spec
from ...shared.region import Region
from ...shared.trees import Stored, TreeReader, extra, limit_expansion, malformed_as_damage, stored_opaque, stored_raw
from .child import decode_dtype
from .children import POOL, Results

_BLOCK_BYTES = 16 << 20
_BLOCK_CHUNKS = 1 << 12  # HDF5 takes kilobytes of memory for each chunk of a read


class Datasets:
    """The datasets of an HDF5 file, which is `extent` of one of the reader's files."""

    def __init__(self, reader: TreeReader, extent: Extent) -> None:
        extra("h5py", "keras")
        self._reader, self._extent = reader, extent
        self._within = None if extent.crc is None else extent
        self._id = os.urandom(16).hex()  # by which a child knows that it has this file open

    def tensors(self) -> dict[str, Stored]:
        """Gives a tensor for each dataset, by its path in the file. Links are left out, with a warning."""
        entries = [entry for entry, _ in self._ask("list")]
        with malformed_as_damage("its HDF5"):
            tensors = {name: self._tensor(name, dataset) for name, dataset in entries if dataset}
        if links := [name for name, dataset in entries if not dataset]:
            why = "a link is a second name for what is listed under its first"
            self._reader.left_out |= dict.fromkeys(links, why)
            self._reader.notes.append(f"the links {some(links)} are not followed: {why}")
        limit_expansion(tensors.values(), self._extent.size)
        return tensors

    def _ask(self, kind: str, **job: Any) -> Results:
        number, start, size, _ = self._extent
        return POOL.run(kind, job | {"file": self._id, "size": size}, Region(self._reader.file(number), start, size))

    def _tensor(self, name: str, dataset: dict[str, Any]) -> Stored:
        shape, (number, start, size, _) = tuple(dataset["shape"]), self._extent
        if why := dataset.get("unreadable"):
            return stored_opaque("unreadable", shape, fault=UnimplementedError(why))
        theirs = decode_dtype(dataset["dtype"])
        try:
            spec = raw_spec(dtypes.named("bfloat16") if dataset["is_bfloat16"] else dtypes.of_numpy(theirs), shape)
        except InvalidArgumentError:
            return stored_opaque("unreadable", shape, fault=UnimplementedError(f"its dtype is {theirs}"))
        stored_as = None if dtypes.is_native(theirs) else theirs
        if dataset["run"]:
            offset, length = dataset["run"]
            if offset + length > size:
                raise DataLossError(f"tensor {name!r} lies beyond the end of the file")
            extent = Extent(number, start + offset, length)
            return stored_raw(spec.dtype, shape, extent, stored_as=stored_as, within=self._within)
        runs = functools.partial(self._runs, name, shape, theirs, dataset["chunk_bytes"])
        decoder = Decoder(number, runs, bool(self._within or dataset["has_checksum"]))
        return Stored(spec, [Piece(boxes.whole(shape), decoder=decoder, stored_as=stored_as, within=self._within)])

    def _runs(
        self, name: str, shape: boxes.Shape, dtype: np.dtype[Any], chunk_bytes: int, verify: bool
    ) -> Iterator[Array]:
        # A damaged size must not win the child more time and memory than a chunk of this file can need.
        chunk_bytes = min(chunk_bytes, limits.INFLATED_BYTES + limits.DEFLATE_RATIO * self._extent.size)
        block_bytes = min(_BLOCK_BYTES, _BLOCK_CHUNKS * chunk_bytes or _BLOCK_BYTES)
        for box in boxes.blocks(shape, dtype.itemsize, block_bytes):
            ends = [(axis.start, axis.stop) for axis in box]
            [(lengths, data)] = self._ask("values", name=name, box=ends, chunk_bytes=chunk_bytes)
            if lengths is None:
                yield np.frombuffer(data, dtype)
            else:
                yield np.array(list(map(io.BytesIO(data).read, lengths)), object)
