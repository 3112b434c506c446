"""NumPy's npz: a zip file of arrays. Members that are not compressed are read in place, like any other format's."""

from __future__ import annotations

import contextlib
import functools
import io
import struct
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np

from filesystems.backend import as_bytes
from filesystems.errors import DataLossError, InvalidArgumentError, OpError
from filesystems.raw import Sink, Source
from filesystems.reading import RandomAccessFile

from .. import boxes, dtypes, limits
from ..checksum import ZIP
from ..dtypes import Array, DType
from ..progress import Meter
from ..tensors import Tensor, chunks
from . import foreign
from .base import Create, Extras, Format, Piece, Reader, Spec, decode_extras, encode_extras, raw_spec

_EXTRAS_MEMBER = "__tensorenv__.json"
_PICKLED = DType("pickled object", 0, None)
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_LONGEST_DESCRIPTOR = 24  # the sizes and CRC that follow a member in a zip that was written as a stream
_UTF8_NAME = 0x800
_DEFLATED_HEADER_BYTES = 1 << 13  # holds any array header that NumPy itself would read
_PARSE_ERRORS = (
    zipfile.BadZipFile, zlib.error, EOFError, ValueError, TypeError, SyntaxError, tokenize.TokenError, struct.error,
    RuntimeError, OverflowError,
)  # fmt: skip


@contextlib.contextmanager
def _parsing() -> Iterator[None]:
    try:
        yield
    except _PARSE_ERRORS as error:
        # zipfile reports any OSError as a bad file, and an outage is not damage.
        cause = error if isinstance(error, OpError) else error.__context__
        if isinstance(cause, OpError) and not isinstance(cause, InvalidArgumentError):
            raise cause from None
        raise DataLossError(f"the zip or an array's header is malformed: {error}") from error


def _read_array_header(member: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any], bytes]:
    """The shape, whether the order is Fortran's, the dtype, and the header's own bytes."""
    header = member.read(10)
    if not header.startswith(b"\x93NUMPY") or header[6:7] not in (b"\1", b"\2", b"\3"):
        raise DataLossError("it is not a NumPy array")
    header += member.read(0 if header[6] == 1 else 2)
    if (size := int.from_bytes(header[8:], "little")) > 1 << 16:
        raise DataLossError("its header is too long")
    text = member.read(size)
    # Version 3 differs from 2 only by being UTF-8, and has no public parser.
    ascii_text = text.decode().encode("ascii", "backslashreplace") if header[6] == 3 else text
    with warnings.catch_warnings(action="ignore"):
        as_version_2 = io.BytesIO(len(ascii_text).to_bytes(4, "little") + ascii_text)
        return *np.lib.format.read_array_header_2_0(as_version_2, max_header_size=1 << 20), header + text


class _MemberCursor:
    def __init__(self, reader: _NpzReader, name: str, member: zipfile.ZipInfo, skip: int, verify: bool) -> None:
        self._reader, self._name = reader, name
        with self._reporting():
            self._file = reader.archive.open(member)
            self._file.read(skip)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            with _parsing():
                yield
        except DataLossError as error:
            raise self._reader.damage(self._name, 0, error.message) from error

    def fill(self, out: Array) -> None:
        with self._reporting():
            as_bytes(out)[:] = self._file.read(out.nbytes)  # zipfile checks the CRC at the member's end


class _NpzReader(Reader):
    format = "npz"
    crc = ZIP

    def __init__(self, file: RandomAccessFile) -> None:
        super().__init__(file)
        self._stream = io.BufferedReader(Source(file))
        with _parsing():
            self.archive = zipfile.ZipFile(self._stream)
        members = sorted(self.archive.infolist(), key=lambda member: member.header_offset)
        self._refuse_other_formats([member.filename for member in members])
        with _parsing():
            edges = [*(member.header_offset for member in members), self.archive.start_dir]
            if edges[0] != 0:
                raise DataLossError("the zip's first member is missing")
            for member, room_ends in zip(members, edges[1:], strict=True):
                self._add(member, self._data_offset(member, room_ends))

    def _refuse_other_formats(self, names: list[str]) -> None:
        if any(name.endswith("data.pkl") for name in names):
            raise InvalidArgumentError(f"it is {foreign.PYTORCH}")
        if "model.weights.h5" in names:
            raise InvalidArgumentError(f"it is {foreign.KERAS}")

    def _data_offset(self, member: zipfile.ZipInfo, room_ends: int) -> int:
        self._stream.seek(member.header_offset)
        magic, name_size, extra_size = _LOCAL_HEADER.unpack(self._stream.read(_LOCAL_HEADER.size))
        offset: int = member.header_offset + _LOCAL_HEADER.size + name_size + extra_size
        if magic != b"PK\3\4" or not 0 <= room_ends - offset - member.compress_size <= _LONGEST_DESCRIPTOR:
            raise DataLossError(f"member {member.filename!r} overlaps another, or the one after it is missing")
        if (
            self._stream.read(name_size).decode("utf-8" if member.flag_bits & _UTF8_NAME else "cp437")
            != member.filename
        ):
            raise DataLossError(f"the zip gives member {member.filename!r} two different names")
        ratio = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: limits.DEFLATE_RATIO}.get(member.compress_type, 0)
        if member.file_size > member.compress_size * ratio:
            raise DataLossError(f"member {member.filename!r} has an unknown compression, or an impossible size")
        return offset

    def _add(self, member: zipfile.ZipInfo, offset: int) -> None:
        name = member.filename.removesuffix(".npy")
        if member.filename == _EXTRAS_MEMBER and member.file_size <= limits.INDEX_BYTES:
            self.extras = decode_extras(self.archive.read(member))
        elif not member.is_dir():
            # Not through zipfile, which would read a small member whole, and fail the opening on its CRC.
            self._stream.seek(offset)
            try:
                with _parsing():
                    start: IO[bytes] = self._stream
                    if member.compress_type != zipfile.ZIP_STORED:
                        deflated = start.read(min(member.compress_size, _DEFLATED_HEADER_BYTES))
                        start = io.BytesIO(zlib.decompressobj(-zlib.MAX_WBITS).decompress(deflated, 1 << 17))
                    self._add_array(name, member, offset, start)
            except DataLossError as error:
                self.broken[name] = self.damage(name, 0, error.message)

    def _add_array(self, name: str, member: zipfile.ZipInfo, offset: int, file: IO[bytes]) -> None:
        shape, fortran, numpy_dtype, header = _read_array_header(file)
        size = member.file_size - len(header)
        if name in self.specs:
            raise DataLossError("it is stored twice")
        if numpy_dtype.hasobject:
            limits.element_count(shape, 1)
            self.specs[name] = Spec(_PICKLED, shape, size)
            return
        spec = raw_spec(dtypes.of_numpy(numpy_dtype), shape)
        if spec.nbytes != size or not numpy_dtype.itemsize or numpy_dtype.subdtype:
            raise DataLossError("its size does not fit its shape")
        self.specs[name] = spec
        piece = Piece(boxes.whole(shape), swapped=not numpy_dtype.isnative, transposed=fortran)
        if member.compress_type != zipfile.ZIP_STORED:
            self.pieces[name] = [
                piece._replace(decode=functools.partial(_MemberCursor, self, name, member, len(header)))
            ]
            return
        # The zip's CRC covers the header too. Joining is an XOR, so it also takes the header's share out again.
        extent = (0, offset + len(header), size, ZIP.join(ZIP.update(header), member.CRC, size))
        if piece.swapped or piece.transposed:
            self.pieces[name] = [piece._replace(extent=extent)]
        else:
            self.extents[name] = extent


def _array_header(tensor: Tensor) -> bytes:
    fields = {
        "descr": np.lib.format.dtype_to_descr(tensor.dtype.storage),
        "fortran_order": False,
        "shape": tensor.shape,
    }
    text = ascii(fields).encode()
    text += b" " * (-(len(text) + 11) % 64) + b"\n"
    return b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little") + text


class NpzFormat(Format):
    name = "npz"
    suffix = ".npz"
    reserved_names = frozenset({"", _EXTRAS_MEMBER})

    def __init__(self, compression: int = zipfile.ZIP_STORED) -> None:
        self._compression = compression

    def with_compression(self) -> Format:
        return NpzFormat(zipfile.ZIP_DEFLATED)

    def recognizes(self, start: bytes, file: RandomAccessFile) -> bool:
        return start.startswith((b"PK\3\4", b"PK\5\6"))

    def open_file(self, file: RandomAccessFile) -> Reader:
        return _NpzReader(file)

    def holds(self, dtype: DType) -> bool:
        storage = dtype.storage
        is_numpys_own = storage.isbuiltin != 2 and storage.kind != "T"
        return dtype.is_raw and not dtype.from_ml_dtypes and is_numpys_own and storage.itemsize > 0

    def check_names(self, names: Iterable[str]) -> None:
        super().check_names(names := list(names))
        for name in names:
            if "\0" in name or len(name.encode()) > 65_000:
                raise InvalidArgumentError(f"npz cannot hold the tensor name {name[:100]!r}; a bundle can")

    def write_file(self, create: Create, tensors: Sequence[Tensor], extras: Extras, meter: Meter) -> None:
        def member(name: str) -> zipfile.ZipInfo:
            info = zipfile.ZipInfo(name)  # dated 1980, so equal tensors give equal files
            info.compress_type = self._compression
            return info

        expected = None if self._compression else sum(tensor.nbytes for tensor in tensors)
        with create(expected) as file:
            sink = Sink(file)
            stream = io.BufferedWriter(sink, 1 << 20)
            archive = zipfile.ZipFile(stream, "w")
            try:
                for tensor in tensors:
                    out = archive.open(member(tensor.name + ".npy"), "w", force_zip64=True)
                    out.write(_array_header(tensor))
                    for chunk in chunks(tensor):
                        out.write(as_bytes(chunk))
                        meter.add(chunk.nbytes)
                    out.close()
                if extras:
                    archive.writestr(member(_EXTRAS_MEMBER), encode_extras(extras))
                archive.close()
                stream.close()
            except BaseException:
                # Left alone, zipfile would go on writing from its finalizers, and hide the error behind its own.
                sink.file = _Nowhere()  # type: ignore[assignment]
                with contextlib.suppress(Exception):
                    out.close()
                with contextlib.suppress(Exception):
                    archive.close()
                raise


class _Nowhere:
    def append(self, data: object) -> None:
        pass

    def tell(self) -> int:
        return 0
