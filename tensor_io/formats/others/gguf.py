"""Reads GGUF, llama.cpp's format: metadata, a table of tensors, and their bytes. A model may be split into files."""

from __future__ import annotations

import functools
import os
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from filesystems.errors import DataLossError, FailedPreconditionError, NotFoundError, OpError, UnimplementedError
from filesystems.internal import RandomAccessFile, described, parallel, reporting

from ...core import boxes, dtypes, limits
from ...core.boxes import Shape
from ...core.dtypes import Array
from ...core.structure import Tree
from ..shared.decoding import stored_runs
from ..shared.reader import RUN_BYTES, Decoder, Extent, Listed, Piece, raw_spec
from ..shared.region import Region
from ..shared.trees import Stored, TreeFormat, TreeReader, extra, stored_opaque, stored_raw


class Blocks(NamedTuple):
    """A quantized type, which stores so many `values` in each block of `size` bytes."""

    name: str
    values: int  # in one block
    size: int


PLAIN_TYPES = {
    0: "float32",
    1: "float16",
    24: "int8",
    25: "int16",
    26: "int32",
    27: "int64",
    28: "float64",
    30: "bfloat16",
}
QUANTIZED_TYPES = {
    2: Blocks("Q4_0", 32, 18), 3: Blocks("Q4_1", 32, 20), 6: Blocks("Q5_0", 32, 22), 7: Blocks("Q5_1", 32, 24),
    8: Blocks("Q8_0", 32, 34), 9: Blocks("Q8_1", 32, 40), 10: Blocks("Q2_K", 256, 84), 11: Blocks("Q3_K", 256, 110),
    12: Blocks("Q4_K", 256, 144), 13: Blocks("Q5_K", 256, 176), 14: Blocks("Q6_K", 256, 210),
    15: Blocks("Q8_K", 256, 292), 16: Blocks("IQ2_XXS", 256, 66), 17: Blocks("IQ2_XS", 256, 74),
    18: Blocks("IQ3_XXS", 256, 98), 19: Blocks("IQ1_S", 256, 50), 20: Blocks("IQ4_NL", 32, 18),
    21: Blocks("IQ3_S", 256, 110), 22: Blocks("IQ2_S", 256, 82), 23: Blocks("IQ4_XS", 256, 136),
    29: Blocks("IQ1_M", 256, 56), 34: Blocks("TQ1_0", 256, 54), 35: Blocks("TQ2_0", 256, 66),
    39: Blocks("MXFP4", 32, 17), 40: Blocks("NVFP4", 64, 36), 41: Blocks("Q1_0", 128, 18),
}  # fmt: skip
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_DEEPEST_ARRAY = 8
_USUAL_ALIGNMENT = 32
_SPLIT_NAME = re.compile(r"(.+)-(\d{5})-of-(\d{5})\.gguf", re.S)


class _File:
    def __init__(self, reader: TreeReader, number: int) -> None:
        self._reader, self._number = reader, number
        self._region = region = Region(reader.file(number))
        if region.take(4) != b"GGUF":
            raise DataLossError("it is no GGUF file")
        version = region.take(4)
        self._order = ">" if version.startswith(b"\0\0") else "<"
        if (number := int.from_bytes(version, "big" if self._order == ">" else "little")) not in (2, 3):
            raise UnimplementedError(f"it has GGUF version {number}, and only 2 and 3 are read")
        tensors, values = self._count(), self._count()
        self.metadata = {self._text(): self._value(self._next("I"), 0) for _ in range(values)}
        table = [(self._text(), self._shape(), self._next("I"), self._next("Q")) for _ in range(tensors)]
        alignment = self.metadata.get("general.alignment", _USUAL_ALIGNMENT)
        if type(alignment) is not int or alignment.bit_count() != 1 or alignment < 0:
            raise DataLossError("its alignment is no power of two")
        start = region.position + -region.position % alignment
        self.tensors = {name: self._tensor(shape, kind, start + offset) for name, shape, kind, offset in table}
        if len(self.tensors) < tensors:
            raise DataLossError("two of its tensors have one name")
        sound = [tensor.listed or tensor.spec for tensor in self.tensors.values() if not tensor.fault]
        if sum(each.nbytes for each in sound) > region.size:
            raise DataLossError("its tensors overlap")

    def _next(self, code: str) -> Any:
        return self._region.number(self._order + code)

    def _count(self) -> int:
        if (count := int(self._next("Q"))) > self._region.left:
            raise DataLossError(f"it counts {count} of something, with only {self._region.left} bytes left")
        return count

    def _text(self) -> str:
        return self._region.take(self._next("Q")).decode(errors="surrogateescape")

    def _value(self, kind: int, depth: int) -> Any:
        if kind in _NUMBERS:
            return self._next(_NUMBERS[kind])
        if kind == _STRING:
            return self._text()
        if kind != _ARRAY or depth > _DEEPEST_ARRAY:
            raise DataLossError("its metadata is malformed")
        kind, count = self._next("I"), self._count()
        if kind in _NUMBERS:
            dtype = np.dtype(self._order + _NUMBERS[kind])
            return np.frombuffer(self._region.take(count * dtype.itemsize), dtype).tolist()
        return self._texts(count) if kind == _STRING else [self._value(kind, depth + 1) for _ in range(count)]

    def _texts(self, count: int) -> list[str]:
        """Reads many strings. It is dense for speed, since a vocabulary has hundreds of thousands."""
        region, size_at, texts = self._region, struct.Struct(self._order + "Q").unpack_from, list[str]()
        while len(texts) < count:
            texts.append(self._text())
            data, at = region.read(min(8 * (count - len(texts)), 1 << 16)), 0
            while at + 8 <= len(data) and (end := at + 8 + size_at(data, at)[0]) <= len(data):
                texts.append(data[at + 8 : end].decode(errors="surrogateescape"))
                at = end
            region.seek(at - len(data), os.SEEK_CUR)
        return texts

    def _shape(self) -> Shape:
        if (rank := self._next("I")) > limits.RANK:
            raise DataLossError(f"rank {rank} is above the limit of {limits.RANK}")
        return tuple(reversed([self._next("Q") for _ in range(rank)]))

    def _tensor(self, shape: Shape, kind: int, offset: int) -> Stored:
        if kind in PLAIN_TYPES:
            dtype = dtypes.named(PLAIN_TYPES[kind])
            extent = Extent(self._number, offset, raw_spec(dtype, shape).nbytes)
            stored_as = dtype.storage.newbyteorder(">") if self._order == ">" else None
            tensor = stored_raw(dtype, shape, extent, stored_as=stored_as)
        elif blocks := QUANTIZED_TYPES.get(kind):
            spec = raw_spec(dtypes.named("float32"), shape)
            if not shape or shape[-1] % blocks.values:
                raise DataLossError(f"a {blocks.name} tensor of shape {list(shape)} has no whole blocks")
            extent = Extent(self._number, offset, spec.nbytes // 4 // blocks.values * blocks.size)
            find = functools.partial(self._dequantizing, extent, shape, kind)
            tensor = Stored(spec, [Piece(boxes.whole(shape), find=find)], Listed(blocks.name, extent.size))
            tensor.encoded = extent
        else:
            return stored_opaque(
                f"unknown({kind})", shape, fault=UnimplementedError("its type is newer than this code")
            )
        if extent.size and offset + extent.size > self._region.size:
            name = self._region.file.location.name
            tensor.fault = DataLossError(
                f"{name} is truncated to {self._region.size} bytes, and needs {offset + extent.size}"
            )
        return tensor

    def _dequantizing(self, extent: Extent, shape: Shape, kind: int) -> Piece:
        blocks = QUANTIZED_TYPES[kind]
        with reporting(f"read {blocks.name} from", self._reader.location):
            if self._order == ">":
                raise UnimplementedError("the gguf package decodes no big-endian blocks")
            dequantize = _dequantizer(kind)

        def runs(verify: bool) -> Iterator[Array]:
            return map(
                dequantize, stored_runs(self._reader, extent, RUN_BYTES // 4 // blocks.values * blocks.size, verify)
            )

        return Piece(boxes.whole(shape), decoder=Decoder(extent.file, runs, has_checksum=False))


def _dequantizer(kind: int) -> Callable[[Array], Array]:
    gguf = extra("gguf", "gguf")

    def dequantize(stored: Array) -> Any:
        with np.errstate(all="ignore"):
            return gguf.dequantize(stored.reshape(1, -1), gguf.GGMLQuantizationType(kind))

    try:
        dequantize(np.zeros(QUANTIZED_TYPES[kind].size, np.uint8))
    except (NotImplementedError, ValueError) as error:
        raise UnimplementedError("the installed gguf package cannot decode it; a later one may") from error
    return dequantize


def _read_part(reader: TreeReader, number: int) -> _File:
    try:
        return _File(reader, number)
    except NotFoundError:
        raise described(reader.missing_shard(number), "open", reader.data_files[number]) from None
    except OpError as error:
        raise described(error, "open", reader.data_files[number])  # noqa: B904


class GgufFormat(TreeFormat):
    """A GGUF model. Its quantized tensors load as float32, by way of the gguf package."""

    name = "gguf"
    usual_suffixes = (".gguf",)

    def recognizes(self, start: bytes, file: RandomAccessFile) -> bool:
        return start.startswith(b"GGUF") and start[4:8] != bytes(4)

    def usual_among(self, files: Sequence[str]) -> set[str]:
        splits = {file: _SPLIT_NAME.fullmatch(file) for file in super().usual_among(files)}
        return {file for file, split in splits.items() if not split or int(split[2]) == 1}

    def parse(self, reader: TreeReader, number: int) -> Tree:
        """Gives the tensors by name. Any file of a split model gives all of it."""
        given, location = _File(reader, number), reader.data_files[number]
        count, split = given.metadata.get("split.count"), _SPLIT_NAME.fullmatch(location.name)
        parts = [given]
        if type(count) is int and count > 1 and split and int(split[3]) == count:
            names = [f"{split[1]}-{place:05d}-of-{split[3]}.gguf" for place in range(1, count + 1)]
            numbers = [reader.number_of(location.sibling(name)) for name in names]
            threads = parallel.for_requests(location)
            parts = parallel.mapped(
                lambda each: given if each == number else _read_part(reader, each), numbers, threads
            )
        elif type(count) is int and count > 1:
            # Its name does not say that it is a part, so whoever gave it did not select one.
            reader.part_of = f"NAME-00001-of-{count:05d}.gguf"
            cause = f"the file is one of {count} parts, which are found by names such as {reader.part_of}: rename it"
            given.tensors["(the other parts)"] = stored_opaque("missing parts", fault=FailedPreconditionError(cause))
        reader.metadata = parts[0].metadata
        tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
        expected = parts[0].metadata.get("split.tensors.count", len(tensors)) if len(parts) > 1 else len(tensors)
        if not len(tensors) == expected == sum(len(part.tensors) for part in parts):
            raise DataLossError("its parts do not belong together: a tensor is missing, or is in two of them")
        return tensors


FORMAT = GgufFormat()
