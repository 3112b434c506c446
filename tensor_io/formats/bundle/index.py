"""Encodes and decodes the messages in a bundle's index. For speed, NumPy handles many entries at once."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from filesystems.errors import DataLossError, InvalidArgumentError
from filesystems.internal import Message, protobuf

from ...core import dtypes, limits
from ...core.boxes import Shape
from ...core.checksum import mask, unmask
from ...core.columns import columns
from ...core.dtypes import Array, DType
from ..shared import varints
from ..shared.base import Entry
from ..shared.extras import Extras, decode_extras, encode_extras
from ..shared.reader import Spec, raw_spec
from . import messages
from .table import encode_table

INDEX_SUFFIX = ".index"
SHARD_SUFFIX = r"\.data-\d{5}-of-\d{5}"
PATCH_KEY = "patch"  # among the extras of a patch
_PATCH_CONSUMER = 2026  # the least version that a patch asks of its reader, so that any other refuses it
_DTYPE, _SHAPE, _SHARD, _OFFSET, _SIZE, _CRC, _SLICES = range(1, 8)
_CRC_TAG = _CRC << 3 | protobuf.FIXED32
_EXTRAS_FIELD = 2026  # of the header; TensorFlow passes over fields that it does not know
_SHARD_COUNT_FIELD = 2027  # of the header, where there are fewer shards than their names say
_BLOCK_CRCS_FIELD = 2026  # of an entry


class Header(NamedTuple):
    """The index's first entry, which describes the whole bundle."""

    generation: int  # TensorFlow's `num_shards`, from which it derives their names. It opens only those that it needs
    shard_count: int
    big_endian: bool
    extras: Extras

    def shard_names(self, prefix: str) -> list[str]:
        """Lists the file names of the shards of the bundle `prefix`."""
        return [shard_name(prefix, number, self.generation) for number in range(self.shard_count)]


class Columns(NamedTuple):
    """The entries of an index, by row."""

    specs: list[Spec]
    shards: Array
    offsets: Array
    sizes: Array
    crcs: Array
    slices: dict[int, list[Message]]  # for the rows of tensors that are stored in pieces
    kinds: list[Spec]  # the distinct specs
    block_crcs: dict[int, bytes]  # for the rows that have them


def shard_name(prefix: str, number: int, generation: int) -> str:
    """Gives a shard's file name. The generation stands where TensorFlow has the number of shards."""
    return f"{prefix}.data-{number:05d}-of-{generation:05d}"


@functools.lru_cache(maxsize=4096)
def _encode_head(dtype: DType, shape: Shape) -> bytes:
    try:
        limits.element_count(shape, dtype.itemsize)
    except DataLossError as error:  # a slice's full shape may be any numbers
        raise InvalidArgumentError(error.message) from error
    return protobuf.number_field(_DTYPE, dtype.number) + protobuf.bytes_field(_SHAPE, messages.encode_shape(shape))


def encode_index(shards: Sequence[Sequence[Entry]], generation: int, extras: Extras, big_endian: bool = False) -> bytes:
    """Builds the index for these shards' entries. Raises INVALID_ARGUMENT for an empty or repeated name."""
    version = protobuf.number_field(1, 1) + protobuf.number_field(2, _PATCH_CONSUMER if PATCH_KEY in extras else 0)
    header = (
        protobuf.number_field(1, generation) + protobuf.number_field(2, big_endian) + protobuf.bytes_field(3, version)
    )
    if extras:
        header += protobuf.bytes_field(_EXTRAS_FIELD, encode_extras(extras).encode())
    if generation != len(shards):
        header += protobuf.number_field(_SHARD_COUNT_FIELD, len(shards))
    entries = [entry for shard in shards for entry in shard]
    names, types, shapes, cuts, offsets, sizes, crcs, block_crcs = columns(entries, *range(8))
    keys = messages.encode_names(names)
    heads = list(map(_encode_head, types, shapes))
    shard_fields = varints.number_fields(_SHARD, np.repeat(np.arange(len(shards)), [len(shard) for shard in shards]))
    sliced: dict[bytes, list[bytes]] = {}
    for row in [row for row, cut in enumerate(cuts) if cut is not None]:
        # The shard of the first slice means nothing here, but TensorFlow's merge stores it.
        parts = sliced.setdefault(keys[row], [heads[row], shard_fields[row]])
        if parts[0] != heads[row]:
            raise InvalidArgumentError(f"the slices of tensor {names[row]!r} differ in dtype or in full shape")
        parts.append(protobuf.bytes_field(_SLICES, messages.encode_cut(cuts[row])))
        keys[row] = messages.slice_key(keys[row], cuts[row])
        own_shape = tuple(size if n == -1 else n for (_, n), size in zip(cuts[row], shapes[row], strict=True))
        heads[row] = _encode_head(types[row], own_shape)

    checksums = np.zeros(len(entries), [("tag", "u1"), ("value", "<u4")])
    checksums["tag"], checksums["value"] = _CRC_TAG, mask(np.array(crcs, np.int64))
    checksum_fields = checksums.view("V5").tolist()
    for row in np.flatnonzero(checksums["value"] == 0).tolist():
        checksum_fields[row] = b""
    fields = (
        heads,
        shard_fields,
        varints.number_fields(_OFFSET, np.array(offsets, np.int64)),
        varints.number_fields(_SIZE, np.array(sizes, np.int64)),
        checksum_fields,
        [packed and protobuf.bytes_field(_BLOCK_CRCS_FIELD, packed) for packed in block_crcs],
    )
    keys = [b"", *keys, *sliced]
    values = [header, *map(b"".join, zip(*fields, strict=True)), *map(b"".join, sliced.values())]
    table = dict(zip(keys, values, strict=True))
    if len(table) < len(keys):
        seen: set[bytes] = set()
        row = next(row for row, key in enumerate(keys) if key in seen or seen.add(key))  # type: ignore[func-returns-value]
        name = names[row - 1] if row <= len(names) else messages.decode_name(keys[row])
        raise InvalidArgumentError(f"the tensor name {name!r} is empty, or it or one of its slices is given twice")
    keys.sort()
    index = encode_table(keys, list(map(table.__getitem__, keys)))
    size = max(len(index), sum(map(len, keys)))
    limits.require_writable("the index", size, limits.INDEX_BYTES, "store large plain values as arrays")
    return index


def decode_header(value: bytes) -> Header:
    """Parses the header. Raises UNIMPLEMENTED if it needs a later version of the format."""
    header = Message(value)
    text = header.data(_EXTRAS_FIELD)
    extras = decode_extras(text) if text else {}
    if PATCH_KEY not in extras or header.message(3).number(2) != _PATCH_CONSUMER:
        messages.check_version(header.message(3))
    generation = header.number(1)
    count = header.number(_SHARD_COUNT_FIELD) or generation
    if not 0 < count <= generation <= limits.SHARDS:
        raise DataLossError(f"its header gives {count} of {generation} shards")
    return Header(generation, count, header.number(2) == 1, extras)


def _decode_spec(entry: Message) -> Spec:
    return raw_spec(dtypes.numbered(entry.number(_DTYPE)), messages.decode_shape(entry.message(_SHAPE)))


def decode_entries(keys: Sequence[bytes], values: Sequence[bytes]) -> Columns:
    """Parses the index's entries into columns.

    Those in the form that TensorFlow writes are decoded all together, field by field; any others, one at a time.
    """
    lengths = np.fromiter(map(len, values), np.int64, len(values))
    ends = np.cumsum(lengths)
    starts = ends - lengths
    data = np.frombuffer(b"".join(values) + bytes(8), np.uint8)

    def byte(positions: Array) -> Array:
        return data.take(positions, mode="clip").astype(np.int64)

    head_sizes = 4 + byte(starts + 3)
    usual = (byte(starts) == _DTYPE << 3) & (byte(starts + 1) < 0x80) & (head_sizes < 4 + 0x80)
    usual &= byte(starts + 2) == (_SHAPE << 3 | protobuf.BYTES)
    at = starts + head_sizes
    numbers = []
    for field in (_SHARD, _OFFSET, _SIZE):
        present = usual & (at < ends) & (byte(at) == field << 3)
        value, at = varints.read_at(data, at + present, present)
        usual &= at >= 0
        numbers.append(value)
    usual &= (at + 5 == ends) & (byte(at) == _CRC_TAG)
    masked = byte(at + 1) | byte(at + 2) << 8 | byte(at + 3) << 16 | byte(at + 4) << 24

    heads = [value[:size] for value, size in zip(values, np.where(usual, head_sizes, lengths).tolist(), strict=True)]
    specs: dict[bytes, Spec] = {}
    slices, block_crcs = {}, {}
    unusual = np.flatnonzero(~usual).tolist()
    for row in {*dict(zip(heads, range(len(heads)), strict=True)).values(), *unusual}:
        try:
            entry = Message(values[row])
            specs[heads[row]] = _decode_spec(entry)
        except DataLossError as error:
            raise DataLossError(f"tensor {messages.decode_name(keys[row])!r}: {error}") from error
        for column, field in zip(numbers, (_SHARD, _OFFSET, _SIZE), strict=True):
            column[row] = entry.number(field)
        masked[row] = int.from_bytes(entry.data(_CRC, protobuf.FIXED32), "little")
        if entry.all(_SLICES):
            slices[row] = entry.messages(_SLICES)
        if packed := entry.data(_BLOCK_CRCS_FIELD):
            block_crcs[row] = bytes(packed)
    shards, offsets, sizes = numbers
    row_specs = list(map(specs.__getitem__, heads))
    return Columns(row_specs, shards, offsets, sizes, unmask(masked), slices, [*specs.values()], block_crcs)
