"""Reads a zip's members in bounded memory, which zipfile does only for those that are deflated."""

from __future__ import annotations

import contextlib
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from filesystems.errors import DataLossError, OpError, UnimplementedError
from filesystems.internal import RandomAccessFile

from ...core import limits
from .region import Region

MAGIC = b"PK\3\4"
LOCAL_HEADER = struct.Struct("<4s2xHH16xHH")
_FIELD_HEADER = struct.Struct("<HH")
_LONGEST_DESCRIPTOR = 24  # the sizes and CRC that follow a member in a zip that was written as a stream
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800
_FIRST_READ, _LARGEST_READ = 1 << 10, 1 << 22
_LZMA_MEMORY = 1 << 28  # its highest preset needs a quarter of this
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)


class Member(NamedTuple):
    """A member whose bytes have been found."""

    info: zipfile.ZipInfo
    offset: int  # of its stored bytes

    @property
    def is_compressed(self) -> bool:
        return self.info.compress_type != zipfile.ZIP_STORED

    def require_readable(self) -> None:
        """Raises if the member is encrypted, has an unknown compression, or claims to inflate too far."""
        info = self.info
        if info.flag_bits & _ENCRYPTED:
            raise UnimplementedError("it is encrypted: unpack it first")
        if info.compress_type not in _METHODS:
            raise UnimplementedError(f"it has zip compression {info.compress_type}: unpack it first")
        if info.file_size > info.compress_size * (limits.DEFLATE_RATIO if self.is_compressed else 1):
            if info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise DataLossError("it has an impossible size")
            if info.file_size > limits.INFLATED_BYTES:
                raise limits.LimitError(f"it inflates over {limits.DEFLATE_RATIO} times: unpack it first")


@contextlib.contextmanager
def _parsing() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, ValueError, struct.error, RuntimeError, OverflowError) as error:
        # zipfile reports any OSError as a bad file, and an outage is not damage.
        cause = error if isinstance(error, OpError) else error.__context__
        if isinstance(cause, OpError) and not isinstance(cause, ValueError):
            raise cause from None
        raise DataLossError(f"the zip is malformed: {error}") from error


class Entry(NamedTuple):
    """A member as the zip's directory gives it."""

    info: zipfile.ZipInfo
    room_ends: int  # where the next one begins


def list_entries(stream: Any) -> list[Entry]:
    """Reads a zip's directory, and gives its entries in the order of their bytes."""
    with _parsing():
        archive = zipfile.ZipFile(stream)
    infos = sorted(archive.infolist(), key=lambda info: info.header_offset)
    edges = [*(info.header_offset for info in infos), archive.start_dir]
    if not all(info.filename for info in infos):
        raise DataLossError("a member of the zip has no name")
    if edges[0] != 0:
        raise DataLossError("the zip's first member is missing")
    return list(map(Entry, infos, edges[1:]))


def find_member(stream: Any, entry: Entry) -> Member:
    """Finds where a member's bytes begin, by reading the header in front of them and checking it against `entry`."""
    info, room_ends = entry
    with _parsing():
        stream.seek(info.header_offset)
        magic, flags, method, name_size, extra_size = LOCAL_HEADER.unpack(stream.read(LOCAL_HEADER.size))
        name = stream.read(name_size).decode("utf-8" if info.flag_bits & _UTF8_NAME else "cp437")
    offset = info.header_offset + LOCAL_HEADER.size + name_size + extra_size
    if magic != MAGIC or not 0 <= room_ends - offset - info.compress_size <= _LONGEST_DESCRIPTOR:
        raise DataLossError(f"member {info.filename!r} overlaps another, or the one after it is missing")
    if (name, method) != (info.filename, info.compress_type) or (flags ^ info.flag_bits) & _ENCRYPTED:
        raise DataLossError(f"the zip describes member {info.filename!r} in two different ways")
    return Member(info, offset)


def encode_field(kind: int, data: bytes) -> bytes:
    """Encodes an extra field of a member, which a reader passes over unless it knows its kind."""
    return _FIELD_HEADER.pack(kind, len(data)) + data


def find_field(info: zipfile.ZipInfo, kind: int) -> bytes:
    """Gives the data of an extra field in the zip's directory; empty if there is none."""
    at = 0
    while at + _FIELD_HEADER.size <= len(info.extra):
        found, size = _FIELD_HEADER.unpack_from(info.extra, at)
        at += _FIELD_HEADER.size + size
        if found == kind:
            return info.extra[at - size : at]
    return b""


def first_name(start: bytes) -> bytes:
    """Gives the name of the first member of a zip that begins with `start`; empty if it is no zip."""
    if not start.startswith(MAGIC) or len(start) < LOCAL_HEADER.size:
        return b""
    return start[LOCAL_HEADER.size :][: LOCAL_HEADER.unpack_from(start)[3]]


def names_unless_arrays(start: bytes, file: RandomAccessFile) -> list[str]:
    """Lists a zip's members, to tell kinds of zip apart. It is empty for an npz, and for what is no sound zip."""
    if first_name(start) and not first_name(start).endswith(b".npy"):
        with contextlib.suppress(DataLossError):
            names = [entry.info.filename for entry in list_entries(Region(file))]
            return [] if any(name.endswith(".npy") for name in names) else names
    return []


def read_member(region: Region, member: Member) -> bytes:
    """Reads, inflates and verifies a whole member. Raises `LimitError` for one that is too large for an index."""
    most = min(limits.INDEX_BYTES, limits.INFLATED_INDEX_BYTES + limits.SNAPPY_RATIO * region.size)
    if (size := member.info.file_size) > most:
        advice = ": if you trust the file, zip its members again without compression" if member.is_compressed else ""
        raise limits.LimitError(f"member {member.info.filename!r} of {size} bytes is above the limit of {most}{advice}")

    def read_at(offset: int, size: int) -> bytes:
        region.seek(offset)
        return region.read(size)

    stream = MemberStream(member, read_at)
    data = stream.read(size)
    if member.info.CRC:  # torch can be told to leave them all at zero
        stream.check()
    return data


class MemberStream:
    """Reads a member's bytes from front to back. `read_at(offset, size)` gives those of the zip."""

    def __init__(self, member: Member, read_at: Callable[[int, int], Any]) -> None:
        member.require_readable()
        self._info, self._read_at = member.info, read_at
        self._next, self._end = member.offset, member.offset + member.info.compress_size
        self._step = _FIRST_READ
        self._crc = 0
        self.left = member.info.file_size
        self._decompressor = self._new_decompressor() if member.is_compressed else None

    def _new_decompressor(self) -> Any:
        if self._info.compress_type == zipfile.ZIP_DEFLATED:
            return zlib.decompressobj(-zlib.MAX_WBITS)
        if self._info.compress_type == zipfile.ZIP_BZIP2:
            import bz2

            return bz2.BZ2Decompressor()
        import lzma

        # A zip has a version, a length and five bytes of settings, where an .lzma file has the settings and a size.
        decompressor = lzma.LZMADecompressor(lzma.FORMAT_ALONE, _LZMA_MEMORY)
        _decompress(decompressor, self._stored(9)[4:] + b"\xff" * 8, 1)
        return decompressor

    def _stored(self, size: int) -> bytes:
        data = bytes(self._read_at(self._next, min(size, self._end - self._next)))
        self._next += len(data)
        return data

    def _some(self, most: int) -> bytes:
        if (decompressor := self._decompressor) is None:
            return self._stored(most)
        while not decompressor.eof:
            data = getattr(decompressor, "unconsumed_tail", b"")
            needs_input = not data and getattr(decompressor, "needs_input", True)
            if needs_input:
                data, self._step = self._stored(self._step), min(4 * self._step, _LARGEST_READ)
            inflated = _decompress(decompressor, data, most)
            if inflated or (needs_input and not data):
                return inflated
        return b""

    def read(self, size: int) -> bytes:
        """Reads the next `size` bytes, inflated. The result is short only at the member's end."""
        parts, stop = [], max(0, self.left - size)
        while self.left > stop:
            if not (part := self._some(self.left - stop)):
                raise DataLossError("it ends before its size")
            parts.append(part)
            self.left -= len(part)
            self._crc = zlib.crc32(part, self._crc)
        return b"".join(parts)

    def check(self) -> None:
        """Reads what is left, and compares the CRC."""
        while self.left:
            self.read(_LARGEST_READ)
        if self._crc != self._info.CRC:
            raise DataLossError("its checksum does not match")


def _decompress(decompressor: Any, data: bytes, most: int) -> bytes:
    try:
        inflated: bytes = decompressor.decompress(data, most)
    except MemoryError:
        raise
    except Exception as error:  # each of the three has its own, and bz2's is a bare OSError
        raise DataLossError(f"it does not decompress: {error}") from error
    return inflated
