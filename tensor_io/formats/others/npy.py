"""Reads NumPy's `.npy`, a single array, which is also what each member of an npz is."""

from __future__ import annotations

import io
import tokenize
from typing import Any, NamedTuple

import numpy as np

from filesystems.errors import DataLossError, UnimplementedError
from filesystems.internal import RandomAccessFile

from ...core import boxes, dtypes, limits, structure
from ...core.dtypes import DType
from ...core.structure import Tree
from ..shared.reader import Extent, Piece, Spec, raw_spec
from ..shared.region import Region
from ..shared.trees import Stored, TreeFormat, TreeReader, stored_opaque
from ..shared.zip_members import MemberStream
from . import pickled
from .pickles import Unpickling

MAGIC = b"\x93NUMPY"
_START_OF_HEADER = 32  # bytes, enough for its first key
_PICKLED = DType("pickled object", 0, None)
_HEADER_ERRORS = (ValueError, TypeError, SyntaxError, tokenize.TokenError, RuntimeError, OverflowError, MemoryError)


class ArrayHeader(NamedTuple):
    """What an array's header says."""

    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype[Any]

    def spec(self, stored_bytes: int) -> Spec:
        """Gives the array's spec. Raises DATA_LOSS if `stored_bytes` are too few for it."""
        if self.dtype.hasobject:
            limits.element_count(self.shape, 1)
            return Spec(_PICKLED, self.shape, stored_bytes)
        if not self.dtype.itemsize or self.dtype.subdtype:
            raise UnimplementedError(f"its dtype is {self.dtype}")
        if (spec := raw_spec(dtypes.of_numpy(self.dtype), self.shape)).nbytes > stored_bytes:
            raise DataLossError("its size does not fit its shape")
        return spec

    def piece(self) -> Piece:
        """Gives a piece with the array's layout, to which the caller adds an extent or a decoder."""
        order = tuple(reversed(range(len(self.shape)))) if self.is_fortran else None
        return Piece(
            boxes.whole(self.shape), stored_as=None if dtypes.is_native(self.dtype) else self.dtype, order=order
        )


def read_header_bytes(stream: MemberStream | Region) -> bytes | None:
    """Reads an array's header, from its magic bytes on. None if the stream holds no array."""
    if not (start := stream.read(10)).startswith(MAGIC):
        return None
    if start[6:7] not in (b"\1", b"\2", b"\3"):
        raise UnimplementedError("its array format is later than version 3")
    start += stream.read(0 if start[6] == 1 else 2)
    if (size := int.from_bytes(start[8:], "little")) > limits.ARRAY_HEADER_BYTES:
        raise UnimplementedError(f"its header of {size} bytes is above the limit of {limits.ARRAY_HEADER_BYTES}")
    return start + stream.read(size)


def parse_header(header: bytes) -> ArrayHeader:
    """Parses the bytes that `read_header_bytes` gave. Raises UNIMPLEMENTED if NumPy cannot."""
    text = header[10 if header[6] == 1 else 12 :]
    try:
        if header[6] == 3:  # which differs from 2 only by being UTF-8, and has no public parser
            text = text.decode().encode("ascii", "backslashreplace")
        as_version_2 = io.BytesIO(len(text).to_bytes(4, "little") + text)
        return ArrayHeader(*np.lib.format.read_array_header_2_0(as_version_2, max_header_size=len(text)))
    except _HEADER_ERRORS as error:
        raise UnimplementedError(f"NumPy does not know its header: {str(error)[:200]}") from error


def _next_array(reader: TreeReader, number: int, region: Region, unpickling: Unpickling) -> Tree:
    text = read_header_bytes(region) or b""
    if not region.left and not text.endswith(b"\n"):
        raise DataLossError("it is truncated within its header")
    header = parse_header(text)
    spec = header.spec(region.left)
    if spec.dtype is _PICKLED:
        start = region.position
        tree = pickled.next_tree(reader, number, region, unpickling)
        if structure.refs(tree) and not header.dtype.names:
            return tree
        why = UnimplementedError("it is a pickle of Python objects other than arrays, which is never run")
        return Stored(spec._replace(nbytes=region.position - start), fault=why)
    extent = Extent(number, region.skip(spec.nbytes), spec.nbytes)
    return Stored(spec, [header.piece()._replace(extent=extent)])


class NpyFormat(TreeFormat):
    """A file from `np.save`."""

    name = "npy"
    usual_suffixes = (".npy",)

    def recognizes(self, start: bytes, file: RandomAccessFile) -> bool:
        return start.startswith(MAGIC)

    def parse(self, reader: TreeReader, number: int) -> Tree:
        """Gives the array, or a list of them if `np.save` was called several times on one open file."""
        region = Region(reader.file(number))
        unpickling = Unpickling(region.size)
        arrays = [_next_array(reader, number, region, unpickling)]
        while spare := region.left:
            start = region.read(_START_OF_HEADER)
            if start.startswith(MAGIC):
                region.seek(-len(start), io.SEEK_CUR)
                arrays.append(_next_array(reader, number, region, unpickling))
                continue
            if b"'descr'" in start:
                arrays.append(stored_opaque("lost", nbytes=spare, fault=DataLossError("its magic bytes are damaged")))
            else:
                rest = f"the {spare} bytes after its last array"
                reader.leave_out(rest, "they are no array")
                reader.unread[rest] = f"{rest} are no array, or a damaged one: if they are padding, cut them off"
            break
        return arrays[0] if len(arrays) == 1 else arrays


FORMAT = NpyFormat()
