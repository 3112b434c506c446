"""Reads one zarr array. We fetch each chunk, and tensorstore decodes it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from filesystems.errors import DataLossError, UnimplementedError
from filesystems.internal import described

from ....core import boxes, dtypes, limits
from ....core.boxes import Box
from ....core.dtypes import Array
from ...shared.extras import parse_json
from ...shared.reader import RUN_BYTES, Decoder, Piece, raw_spec
from ...shared.trees import Stored, TreeReader, extra, stored_opaque
from .stores import Store, Value, in_memory, key_below, reason

_DRIVERS = {".zarray": "zarr", "zarr.json": "zarr3"}
_MOST_CHUNKS = 1 << 20
_MOST_OMITTED_BYTES = 1 << 32
_ZSTD_RATIO = 1 << 16  # it cannot do better than half of this


class ZarrArray:
    """One array, opened from its metadata.

    Without `has_every_chunk`, a missing chunk holds the fill value: older releases of Orbax left out one of zeros.
    """

    def __init__(
        self, reader: TreeReader, store: Store, name: str, key: str, found: Value, has_every_chunk: bool
    ) -> None:
        self._reader, self._store, self._name, self._key = reader, store, name, key
        self._has_every_chunk = has_every_chunk
        if found.extent.size > limits.ARRAY_HEADER_BYTES:
            raise DataLossError(f"its {key} has {found.extent.size} bytes")
        self._file, self._text = found.extent.file, found.read(reader)
        self._described = parse_json(self._text, f"its {key}")
        opened = self._open({})
        self._shape, self._chunk_shape = tuple(opened.shape), tuple(opened.chunk_layout.write_chunk.shape or ())
        self._numpy_dtype = opened.dtype.numpy_dtype

    def _open(self, chunks: dict[str, bytes]) -> Any:
        store = in_memory({self._key: self._text, **chunks}).spec(retain_context=True)
        try:
            return (
                extra("tensorstore", "orbax").open({"driver": _DRIVERS[self._key]}, kvstore=store, read=True).result()
            )
        except ValueError as error:
            raise DataLossError(reason(error)) from error

    def _chunk_key(self, place: tuple[int, ...]) -> str:
        encoding = self._described.get("chunk_key_encoding", {"name": "v2"})
        is_default = encoding["name"] == "default"
        separator = self._described.get("dimension_separator") or ("/" if is_default else ".")
        separator = str(encoding.get("configuration", {}).get("separator", separator))
        prefix = ["c"] if is_default else []  # zarr 3's default encoding begins each key so
        return separator.join([*prefix, *map(str, place)]) or "0"

    def stored(self) -> Stored:
        """Describes the array, with a piece for each chunk. A chunk is looked for only when it is read."""
        dtype = dtypes.of_numpy(self._numpy_dtype)
        if dtype.name not in dtypes.BY_NAME or not dtype.is_raw:
            return stored_opaque(dtype.name, self._shape, fault=UnimplementedError(f"its dtype is {dtype}"))
        spec = raw_spec(dtype, self._shape)
        grid = [range(0, size, step) for size, step in zip(self._shape, self._chunk_shape, strict=True)]
        self._store.chunks += math.prod(map(len, grid))
        if self._store.chunks > _MOST_CHUNKS:
            raise limits.LimitError(f"it has more chunks than the limit of {_MOST_CHUNKS}")
        pieces, find = [], functools.cache(self._find)
        for place in itertools.product(*(range(len(axis)) for axis in grid)) if spec.nbytes else ():
            box = tuple(
                range(axis[n], min(axis[n] + axis.step, axis.stop)) for n, axis in zip(place, grid, strict=True)
            )
            pieces.append(Piece(box, find=functools.partial(find, place, box)))
        return Stored(spec, pieces)

    def _find(self, place: tuple[int, ...], box: Box) -> Piece:
        key = self._chunk_key(place)
        reader, value = self._reader, self._store.find(key_below(self._name, key))
        if value is None and self._has_every_chunk:
            raise reader.damage(self._name, self._file, f"its chunk {key} is missing")
        if value and value.inline is None:
            reader.require_present(self._name, value.extent)
        number, size = (value.extent.file, value.extent.size) if value else (self._file, 0)
        claimed = math.prod(self._chunk_shape) * self._numpy_dtype.itemsize
        if value and claimed > limits.INFLATED_BYTES + _ZSTD_RATIO * size:
            raise reader.damage(self._name, number, f"{size} bytes cannot hold a chunk of {claimed}")
        if value is None and claimed > _MOST_OMITTED_BYTES:
            cause = limits.LimitError(
                f"tensor {self._name!r} omits a chunk above the limit of {_MOST_OMITTED_BYTES} bytes"
            )
            raise described(cause, "read", reader.location)
        has_checksum = value is not None and value.inline is not None
        return Piece(box, decoder=Decoder(number, functools.partial(self._runs, key, value, box), has_checksum))

    def _runs(self, key: str, value: Value | None, box: Box, verify: bool) -> Iterator[Array]:
        if value:
            yield self._decode(key, value, box)
            return
        filler = self._decode(key, None, tuple(axis[:1] for axis in box)).reshape(())
        for block in boxes.blocks(boxes.shape_of(box), filler.itemsize, RUN_BYTES):
            yield np.broadcast_to(filler, boxes.shape_of(block))

    def _decode(self, key: str, value: Value | None, box: Box) -> Array:
        opened = self._open({key: value.read(self._reader)} if value else {})
        try:
            values: Array = np.asarray(opened[boxes.as_index(box)].read().result())
        except ValueError as error:
            raise DataLossError(reason(error)) from error
        bits = {"int4": 0xF, "int2": 0x3}.get(values.dtype.name)  # tensorstore extends the sign, and ml_dtypes does not
        return values.view(np.uint8) & bits if bits else values

    def item(self) -> Any:
        """Reads the value of an array of no axes."""
        [piece] = self.stored().pieces
        decoder = piece.found.decoder
        assert decoder is not None
        [values] = decoder.runs(True)
        return values.item()


def find_array(reader: TreeReader, store: Store, name: str, has_every_chunk: bool, is_zarr3: bool) -> ZarrArray | None:
    """Opens the array `name` in either version of zarr, trying the expected one first. None if it is not there."""
    for key in sorted(_DRIVERS, reverse=is_zarr3):
        if found := store.find(key_below(name, key)):
            return ZarrArray(reader, store, name, key, found, has_every_chunk)
    return None
