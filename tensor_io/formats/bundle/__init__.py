"""Reads and writes TensorFlow's tensor bundle: `PREFIX.index`, and data in `PREFIX.data-00000-of-00001` and so on.

Start with `reader` and `writer`. `table`, `index` and `messages` encode the index, `strings` the tensors that are not
raw bytes, and `object_graph` what `tf.train.Checkpoint` needs. `patch` and `differences` store only changes.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from filesystems.internal import Meter, RandomAccessFile

from ...core import limits
from ...core.dtypes import DType
from ...core.tensors import Tensor
from ..shared.base import Create, Entry, WritableFormat, require_encodable
from ..shared.extras import Extras
from ..shared.reader import Reader, read_whole
from .index import INDEX_SUFFIX, PATCH_KEY, SHARD_SUFFIX, decode_header, encode_index, shard_name
from .patch import PatchReader
from .reader import BundleReader
from .table import Table
from .writer import shard_size, write_tensors

_SHARD = re.compile(f"(.+){SHARD_SUFFIX}", re.S)


class BundleFormat(WritableFormat):
    """The bundle, which always has an index, even for a single shard."""

    name = "bundle"
    record_suffix = INDEX_SUFFIX
    always_has_record = holds_slices = holds_object_graph = True
    companions = (".meta",)  # TensorFlow 1's graph

    def open_record(self, record: RandomAccessFile) -> Reader:
        reader = BundleReader(record)
        return PatchReader(reader) if PATCH_KEY in reader.extras else reader

    def holds(self, dtype: DType) -> bool:
        return dtype.has_values and dtype.number != 0

    def check_names(self, names: Iterable[str]) -> None:
        require_encodable(names, "surrogateescape")

    def write_file(self, create: Create, tensors: Sequence[Tensor], extras: Extras, meter: Meter) -> list[Entry]:
        with create(shard_size(tensors)) as file:
            return write_tensors(file, tensors, meter)

    def shard_name(self, name: str, number: int, count: int, generation: int) -> str:
        return shard_name(name, number, generation)

    def generation_of(self, shard: str) -> int:
        return int(shard.rpartition("-")[2])

    def shard_pattern(self, name: str) -> re.Pattern[str]:
        return re.compile(re.escape(name) + SHARD_SUFFIX)

    def whole_of(self, shard: str) -> str | None:
        return match[1] if (match := _SHARD.fullmatch(shard)) else None

    def checkpoints_among(self, files: Sequence[str]) -> set[str]:
        return {file.removesuffix(INDEX_SUFFIX) for file in files if file.endswith(INDEX_SUFFIX)}

    def listed_shards(self, record: RandomAccessFile) -> list[str]:
        data = memoryview(read_whole(record, limits.INDEX_BYTES))
        header = Table(lambda offset, size: data[offset : offset + size], len(data)).get(b"")
        return decode_header(header or b"").shard_names(record.location.name.removesuffix(INDEX_SUFFIX))

    def encode_record(self, name: str, shards: Sequence[Sequence[Entry]], generation: int, extras: Extras) -> bytes:
        """Encodes the index. Tied tensors each get an entry, for the same bytes."""
        further: dict[str, list[str]] = {}
        for tied, first in extras.get("ties", {}).items():
            further.setdefault(first, []).append(tied)
        if further:
            shards = [[*each, *(e._replace(name=n) for e in each for n in further.get(e.name, ()))] for each in shards]
        return encode_index(shards, generation, extras)


FORMAT = BundleFormat()
