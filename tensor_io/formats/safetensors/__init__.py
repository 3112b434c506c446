"""Reads and writes safetensors: one file, or shards listed by `NAME.safetensors.index.json`.

`SafetensorsFormat` writes. `reader` reads one file, and `set_reader` a set. `header` and `index` encode those two
parts, and `names` knows how a set's files are named.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from operator import attrgetter

from filesystems.errors import AbortedError, InvalidArgumentError
from filesystems.internal import Meter, RandomAccessFile

from ...core import limits, packing, structure
from ...core.checksum import crc32c
from ...core.dtypes import PACKED_F4, DType
from ...core.tensors import Tensor, chunks
from ..shared import shard_names
from ..shared.base import Create, WritableFormat
from ..shared.blocks import write_checksummed
from ..shared.extras import Extras, encode_extras
from ..shared.reader import Reader, read_whole
from . import names
from .header import CODES, EXTRAS_KEY, METADATA, HeaderWriter, is_header, text_metadata
from .index import EXTRAS_CRC_KEY, WrittenShard, encode_index, parse_index
from .reader import FileReader
from .set_reader import SetReader

_READ_BY_TRANSFORMERS = ("total_size", "dtype")  # in an index's metadata


def _packed(tensor: Tensor) -> Tensor:
    if tensor.nbytes % 2:
        cause = f"tensor {tensor.name!r} has an odd number of FP4 values, which safetensors cannot hold; bundle can"
        raise InvalidArgumentError(cause)
    return tensor._replace(nbytes=tensor.nbytes // 2, data=lambda: packing.pack_runs(chunks(tensor)))


class SafetensorsFormat(WritableFormat):
    """The safetensors format, with our checksums and extras in its metadata."""

    name = "safetensors"
    suffix = names.SUFFIX
    inner_name = "model.safetensors"
    record_suffix = names.INDEX_SUFFIX
    reserved_names = frozenset({"", METADATA})

    def recognizes(self, start: bytes, file: RandomAccessFile) -> bool:
        return is_header(start)

    def open_file(self, file: RandomAccessFile) -> Reader:
        return FileReader(file)

    def open_record(self, record: RandomAccessFile) -> Reader:
        return SetReader(record)

    def recognizes_record(self, file: str, start: bytes) -> bool:
        return names.checkpoint_of_index(file) is not None or (file.endswith(".json") and b'"weight_map"' in start)

    def checkpoints_among(self, files: Sequence[str]) -> set[str]:
        sets = set(filter(None, map(names.checkpoint_of_index, files)))
        found = set(sets)
        for file in itertools.filterfalse(shard_names.RankFile.named, super().checkpoints_among(files)):
            if (whole := self.whole_of(file)) is None:
                found.add(file)
            elif not sets:  # else the shards are taken to be theirs
                found.add(whole if names.shard_count(file) != 1 and shard_names.is_surely_a_shard(file) else file)
        return found

    def holds(self, dtype: DType) -> bool:
        return dtype.plain.name in CODES

    def write_file(self, create: Create, tensors: Sequence[Tensor], extras: Extras, meter: Meter) -> WrittenShard:
        if float4s := {dtype for dtype in set(map(attrgetter("dtype"), tensors)) if dtype.plain is PACKED_F4.plain}:
            tensors = [_packed(tensor) if tensor.dtype in float4s else tensor for tensor in tensors]
        header = HeaderWriter(tensors, extras)
        advice = "set max_shard_size, or store large plain values as arrays"
        limits.require_writable("the header", header.size - 8, limits.HEADER_BYTES, advice)
        with create(header.file_size) as file:
            if file.reserve(header.size):
                encoded, crc = header.encode(write_checksummed(file, header.in_data_order, meter))
                file.write_at(0, encoded)
            else:
                checksums = write_checksummed(None, header.in_data_order, meter)
                encoded, crc = header.encode(checksums)
                file.append(encoded)
                if write_checksummed(file, header.in_data_order, meter) != checksums:
                    raise AbortedError("a tensor changed while it was being saved")
        return WrittenShard([tensor.name for tensor in tensors], header.file_size - header.size, crc)

    def shard_name(self, name: str, number: int, count: int, generation: int) -> str:
        return names.shard_name(name, number, count, generation)

    def generation_of(self, shard: str) -> int:
        return names.generation_of(shard)

    def extras_for_shard(self, extras: Extras) -> Extras:
        return {"metadata": structure.encode_plain(text)} if (text := text_metadata(extras)) else {}

    def shard_pattern(self, name: str) -> re.Pattern[str]:
        return names.shard_pattern(name)

    def other_records(self, name: str) -> list[str]:
        return names.variant_indexes(name)

    def whole_of(self, shard: str) -> str | None:
        return names.whole_of(shard)

    def listed_shards(self, record: RandomAccessFile) -> list[str]:
        index = parse_index(record.location.name, read_whole(record, limits.HEADER_BYTES))
        return sorted(set(index["weight_map"].values()))

    def encode_record(self, name: str, shards: Sequence[WrittenShard], generation: int, extras: Extras) -> bytes:
        encoded = encode_extras({**extras, "shards": [shard.header_crc for shard in shards]})
        metadata = {
            **{key: text for key, text in text_metadata(extras).items() if key not in _READ_BY_TRANSFORMERS},
            "total_size": sum(shard.nbytes for shard in shards),
            EXTRAS_KEY: encoded,
            EXTRAS_CRC_KEY: f"{crc32c(encoded.encode()):08x}",
        }
        files = [names.shard_name(name, number, len(shards), generation) for number in range(len(shards))]
        homes = {tensor: file for file, shard in zip(files, shards, strict=True) for tensor in shard.names}
        return encode_index(metadata, homes)


FORMAT = SafetensorsFormat()
