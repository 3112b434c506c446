"""TensorFlow's tensor bundle: `PREFIX.index`, and the data in `PREFIX.data-00000-of-00001` and so on."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from filesystems.reading import RandomAccessFile

from ...dtypes import DType
from ...progress import Meter
from ...tensors import Tensor
from ..base import Create, Extras, Format, Reader, require_encodable
from .index import INDEX_SUFFIX, SHARD_SUFFIX, Entry, encode_index, shard_name
from .reader import BundleReader
from .writer import shard_size, write_tensors


class BundleFormat(Format):
    name = "bundle"
    record_suffix = INDEX_SUFFIX
    always_has_record = True

    def open_record(self, record: RandomAccessFile) -> Reader:
        return BundleReader(record)

    def holds(self, dtype: DType) -> bool:
        return dtype.has_values and dtype.number != 0

    def check_names(self, names: Iterable[str]) -> None:
        require_encodable(names, "surrogateescape")

    def write_file(self, create: Create, tensors: Sequence[Tensor], extras: Extras, meter: Meter) -> list[Entry]:
        with create(shard_size(tensors)) as file:
            return write_tensors(file, tensors, meter)

    def shard_name(self, name: str, number: int, count: int) -> str:
        return shard_name(name, number, count)

    def shard_pattern(self, name: str) -> re.Pattern[str]:
        return re.compile(re.escape(name) + SHARD_SUFFIX)

    def encode_record(self, name: str, shards: Sequence[Sequence[Entry]], count: int, extras: Extras) -> bytes:
        return encode_index(shards, count, extras)
