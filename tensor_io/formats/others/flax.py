"""Reads Flax's msgpack: nested maps, in which an array is an extension value with its shape, type and bytes."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from filesystems.errors import DataLossError, UnimplementedError
from filesystems.internal import Listing, Location, RandomAccessFile

from ...core import boxes, dtypes, limits
from ...core.structure import Tree
from ..shared.decoding import whole_piece
from ..shared.file_types import NotACheckpointError
from ..shared.reader import Extent, Piece, raw_spec
from ..shared.region import Region
from ..shared.trees import Stored, TreeFormat, TreeReader, malformed_as_damage, stored_opaque, stored_raw

_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = dict(zip(range(0xCA, 0xD4), "fdBHIQbhiq", strict=True))
# What follows each first byte, and the format of its length.
_SIZED = {
    0xC4: ("bytes", "B"), 0xC5: ("bytes", "H"), 0xC6: ("bytes", "I"), 0xC7: ("extension", "B"),
    0xC8: ("extension", "H"), 0xC9: ("extension", "I"), 0xD9: ("text", "B"), 0xDA: ("text", "H"), 0xDB: ("text", "I"),
    0xDC: ("list", "H"), 0xDD: ("list", "I"), 0xDE: ("map", "H"), 0xDF: ("map", "I"),
}  # fmt: skip
_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3
_CHUNKED = "__msgpack_chunked_array__"
# A map or list that leads to a key of text, or one bare array.
_START = re.compile(
    rb"[\x91-\x9f]*(?:[\x81-\x8f]|\xde..|\xdf....)(?:[\xa1-\xbf]|\xd9.)[ -~\xc2-\xf4]"
    rb"|(?:\xc7.|\xc8..|\xc9....|\xd8)\x01\x93",
    re.S,
)
_STEP = re.compile(r"checkpoint_(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)")
_NUMPY_NAME = re.compile(r"(?:datetime|timedelta)64\[\w+\]")


class _Parser:
    def __init__(self, reader: TreeReader, number: int) -> None:
        self._reader, self._number = reader, number
        self.region = Region(reader.file(number))
        self.has_arrays = False

    def _head(self) -> tuple[str, Any]:
        """The kind of the next value, and its length; or "plain" and the value itself."""
        [byte] = self.region.take(1)
        if byte < 0x80 or byte >= 0xE0:
            return "plain", byte - (byte >> 7 << 8)
        if byte < 0xC0:
            return ("map", byte & 15) if byte < 0x90 else ("list", byte & 15) if byte < 0xA0 else ("text", byte & 31)
        if byte in _CONSTANTS:
            return "plain", _CONSTANTS[byte]
        if byte in _NUMBERS:
            return "plain", self.region.number(">" + _NUMBERS[byte])
        if 0xD4 <= byte <= 0xD8:
            return "extension", 1 << (byte - 0xD4)
        kind, layout = _SIZED[byte]
        return kind, self.region.number(">" + layout)

    def value(self, depth: int = 0) -> Tree:
        if depth > limits.NESTING:
            raise limits.LimitError(f"it is nested over {limits.NESTING} deep")
        kind, size = self._head()
        if kind in ("text", "bytes"):
            data = self.region.take(size)
            return data.decode(errors="surrogateescape") if kind == "text" else data
        if kind == "list":
            return [self.value(depth + 1) for _ in range(size)]
        if kind == "map":
            tree = {self._key(depth): self.value(depth + 1) for _ in range(size)}
            return self._joined(tree) if _CHUNKED in tree else tree
        return self._extension(size, depth) if kind == "extension" else size

    def _key(self, depth: int) -> str | int:
        key = self.value(depth + 1)
        if not isinstance(key, str | int):
            raise DataLossError("a key is neither text nor a number")
        return key

    def _extension(self, size: int, depth: int) -> Tree:
        code, end = self.region.number("b"), self.region.position + size
        if code in (_ARRAY, _SCALAR):
            found = self._array(depth)
        elif code == _COMPLEX:
            number = np.array(complex(*self.value(depth + 1)))
            found = Stored(raw_spec(dtypes.named("complex128"), ()), [whole_piece((), self._number, lambda: number)])
        else:
            self.region.skip(size)
            found = stored_opaque(f"msgpack extension {code}", (), size)
        if self.region.position != end:
            raise DataLossError("an array is not of the length that it claims")
        return found

    def _array(self, depth: int) -> Stored:
        if self._head() != ("list", 3):
            raise DataLossError("an array is not a shape, a type and bytes")
        shape, name, (kind, size) = tuple(self.value(depth + 1)), self.value(depth + 1), self._head()
        if kind not in ("bytes", "text"):
            raise DataLossError("an array has no bytes")
        extent, self.has_arrays = Extent(self._number, self.region.skip(size), size), True
        dtype = dtypes.of_numpy(np.dtype(name)) if _NUMPY_NAME.fullmatch(name) else dtypes.BY_NAME.get(name)
        if dtype is None or not dtype.is_raw:
            return stored_opaque(name[:32], shape, size, UnimplementedError(f"its dtype is {name[:32]}"))
        return stored_raw(dtype, shape, extent)

    def _joined(self, tree: dict[Any, Tree]) -> Stored:
        """Joins an array's chunks.

        msgpack holds at most 2 GiB in one value, so a larger array is flattened and cut up.
        """
        shape, chunks = ([part[str(n)] for n in range(len(part))] for part in (tree["shape"], tree["chunks"]))
        spec = raw_spec(chunks[0].spec.dtype, tuple(shape))
        if any(chunk.spec.dtype is not spec.dtype for chunk in chunks):
            raise DataLossError("the chunks of an array are of different types")
        if sum(chunk.spec.nbytes for chunk in chunks) != spec.nbytes:
            raise DataLossError("the chunks of an array do not add up to its shape")
        pieces, start = [], 0
        for chunk in chunks:
            number, offset, size, _ = chunk.pieces[0].extent
            stop = start + size // spec.dtype.itemsize
            for box in boxes.between(spec.shape, start, stop):
                size = boxes.volume(box) * spec.dtype.itemsize
                pieces.append(Piece(box, Extent(number, offset, size)))
                offset += size
            start = stop
        return Stored(spec, pieces)


class FlaxFormat(TreeFormat):
    """A file from `flax.serialization`, or a run of such files."""

    name = "flax"
    usual_names = ("flax_model.msgpack", "flax_model.msgpack.index.json")
    usual_suffixes = (".msgpack",)
    framework = "jax"

    def recognizes(self, start: bytes, file: RandomAccessFile) -> bool:
        return _START.match(start) is not None or file.location.name.endswith(self.usual_suffixes)

    def within(self, directory: Location, listing: Listing) -> Location | None:
        """Gives the latest step, if the directory is a run of `flax.training.checkpoints`."""
        steps = filter(None, map(_STEP.fullmatch, listing.files))
        latest = max(steps, key=lambda step: float(step[1]), default=None)
        return directory.child(latest[0]) if latest else None

    def parse(self, reader: TreeReader, number: int) -> Tree:
        parser = _Parser(reader, number)
        try:
            with malformed_as_damage("its msgpack"):
                tree = parser.value()
            if parser.region.left:
                raise DataLossError(f"{parser.region.left} bytes follow its end")
        except DataLossError as error:
            raise error if parser.has_arrays else NotACheckpointError() from None  # a first byte proves little
        return tree


FORMAT = FlaxFormat()
