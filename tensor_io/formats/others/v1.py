"""Reads TensorFlow's first checkpoint format: one table, or several, with the values inside."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from filesystems.errors import DataLossError
from filesystems.internal import Location, Message, RandomAccessFile

from ...core import boxes, dtypes, limits
from ...core.dtypes import Array, DType
from ..bundle import messages
from ..bundle.table import MAGIC, Table
from ..shared import varints
from ..shared.base import Format
from ..shared.reader import Decoder, Piece, Reader, raw_spec

_SHARD_NAME = re.compile(r"(.+)-(\d{5}|\?{5})-of-(\d{5})", re.S)
_STRINGS_FIELD = 8
_RAW_FIELDS = {"float32": 5, "float64": 6, "complex64": 9, "complex128": 12}
_VARINT_FIELDS = {"int64": 10, "bool": 11, "float16": 13}
_SMALL_INTEGERS_FIELD = 7


def _decode_values(tensor: Message, dtype: DType, count: int) -> Array:
    if dtype is dtypes.STRING:
        values = np.array([bytes(item) for item in tensor.all(_STRINGS_FIELD)], object)
    elif dtype.name in _RAW_FIELDS:
        data = b"".join(tensor.all(_RAW_FIELDS[dtype.name]))
        values = np.frombuffer(data, dtype.storage, len(data) // dtype.itemsize)
    else:
        data = b"".join(tensor.all(_VARINT_FIELDS.get(dtype.name, _SMALL_INTEGERS_FIELD)))
        values = varints.read_packed(data, count)[0].astype(f"u{min(dtype.itemsize, 8)}").view(dtype.storage)
    if len(values) != count:
        raise DataLossError(f"it has {len(values)} values where {count} belong")
    return values


class V1Reader(Reader):
    """An open V1 checkpoint. Each shard lists its own slices, so all are opened at once."""

    format = "v1"

    def __init__(self, file: RandomAccessFile) -> None:
        super().__init__(file)
        if shard := _SHARD_NAME.fullmatch(file.location.name):
            count = max(int(shard[3]), 1)
            self.location = file.location.sibling(f"{shard[1]}-?????-of-{shard[3]}")
            self.data_files = [file.location.sibling(f"{shard[1]}-{n:05d}-of-{shard[3]}") for n in range(count)]
        self._tables: list[Table] = []
        for number in range(len(self.data_files)):
            self._tables.append(Table(functools.partial(self._read, number), self.file(number).size))
            self._list_shard(number)

    def require_unchanged(self) -> None:
        """Checks nothing, since there is no record to compare."""

    def name_for_copy(self, file: Location, name: str) -> str:
        stem = shard[1] if (shard := _SHARD_NAME.fullmatch(name)) else name
        return stem + file.name[-len("-00000-of-00001") :]

    def _read(self, number: int, offset: int, size: int) -> Any:
        return self.file(number).read(offset, size)

    def _list_shard(self, number: int) -> None:
        top = Message(self._tables[number].get(b"") or b"")
        if not top.all(1):
            raise DataLossError("it is a table, but no V1 checkpoint; a bundle's index must be named PREFIX.index")
        listing = top.message(1)
        messages.check_version(listing.message(2))
        room = self.file(number).size * limits.SNAPPY_RATIO  # a value takes at least a byte before compression
        for tensor in listing.messages(1):
            name = messages.decode_name(tensor.data(1))
            spec = raw_spec(dtypes.numbered(tensor.number(3)), messages.decode_shape(tensor.message(2)))
            if self.specs.setdefault(name, spec)[:2] != spec[:2]:
                raise DataLossError(f"the shards disagree about tensor {name!r}")
            for cut, box in (messages.decode_cut(message, spec.shape) for message in tensor.messages(4)):
                if (room := room - boxes.volume(box)) < 0:
                    raise DataLossError(f"tensor {name!r} is larger than the file can hold")
                key = messages.slice_key(tensor.data(1), cut)
                decoder = Decoder(number, functools.partial(self._decode, name, number, key, boxes.volume(box)))
                self.pieces.setdefault(name, []).append(Piece(box, decoder=decoder))

    def _decode(self, name: str, number: int, key: bytes, count: int, verify: bool) -> Iterator[Array]:
        if (value := self._tables[number].get(key)) is None:
            raise DataLossError("a slice is missing")
        yield _decode_values(Message(memoryview(value)).message(2).message(3), self.specs[name].dtype, count)


class V1Format(Format):
    """A set of shards is named `STEM-?????-of-0000N`, or just `STEM`. Any of them serves as its record."""

    name = "v1"
    is_native = True
    ending = r"-\?{5}-of-\d{5}"

    def recognizes(self, start: bytes, file: RandomAccessFile) -> bool:
        return file.size >= len(MAGIC) and file.read(file.size - len(MAGIC), len(MAGIC)) == MAGIC

    def open_file(self, file: RandomAccessFile) -> Reader:
        return V1Reader(file)

    def other_records(self, name: str) -> list[str]:
        shard = _SHARD_NAME.fullmatch(name)
        return [f"{shard[1]}-00000-of-{shard[3]}"] if shard and shard[2] == "?????" else []

    def record_among(self, name: str, files: Sequence[str]) -> str | None:
        shards = filter(None, map(_SHARD_NAME.fullmatch, files))
        return next((shard[0] for shard in shards if name in (shard[1], f"{shard[1]}-?????-of-{shard[3]}")), None)

    def checkpoints_among(self, files: Sequence[str]) -> set[str]:
        stems = {shard[1] for shard in map(_SHARD_NAME.fullmatch, files) if shard}
        stems = {stem for stem in stems if not stem.endswith(".data")}  # as a bundle's shards do
        return stems | {file for file in files if re.search(r"\.ckpt(-\d+)?$", file)}


FORMAT = V1Format()
