"""Describes the bytes that a record expects of its shards, and checks zip and safetensors files by their checksums."""

from __future__ import annotations

import io
import json
import zlib
from collections.abc import Callable
from typing import IO, Any, NamedTuple, TypeAlias

from ...errors import DataLossError

Stream: TypeAlias = IO[bytes]
LARGEST_INDEX = 1 << 30
GGUF_START = b"GGUF"
HDF5_START = b"\x89HDF\r\n\x1a\n"
_CHUNK = 1 << 20
ZIP_START = b"PK\x03\x04"
OUR_SAFETENSORS = b'{   "__metadata__"   :   {   "tensorenv.header_crc32c"   :   "'


class Extent(NamedTuple):
    """Bytes that a shard must have. `check` gets a stream that stands at them, and their count; it raises DATA_LOSS."""

    offset: int
    size: int
    check: Callable[[Stream, int], object] | None = None


# What a record says of each file that it lists, by its path from the record. One with no extent is optional.
Listed: TypeAlias = dict[str, list[Extent]]


def require(condition: object, fault: str) -> None:
    """Raises DATA_LOSS with the message `fault`, unless the condition holds."""
    if not condition:
        raise DataLossError(fault)


def read_all(stream: Stream) -> bytes:
    """Reads a whole index, unless it is too large to be one."""
    require(stream.seek(0, io.SEEK_END) <= LARGEST_INDEX, "it is too large for an index")
    stream.seek(0)
    return stream.read()


def crc32c(data: bytes, so_far: int = 0) -> int:
    """Gives the CRC32C of `data`, going on from the checksum `so_far`."""
    from fastcrc import crc32

    return int(crc32.iscsi(data, so_far))


def crc32c_of(stream: Stream, size: int, so_far: int = 0) -> int:
    """Reads the next `size` bytes, and gives their CRC32C."""
    for done in range(0, size, _CHUNK):
        so_far = crc32c(stream.read(min(_CHUNK, size - done)), so_far)
    return so_far


class _Window(io.RawIOBase):
    """The next `size` bytes of a stream, as a file of their own."""

    def __init__(self, stream: Stream, size: int) -> None:
        self._stream, self._start, self._size = stream, stream.tell(), size

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        base = {io.SEEK_SET: 0, io.SEEK_CUR: self._stream.tell() - self._start, io.SEEK_END: self._size}[whence]
        return self._stream.seek(self._start + max(0, base + offset)) - self._start

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(max(0, min(len(buffer), self._size - self.tell())))
        buffer[: len(data)] = data
        return len(data)


def check_zip(stream: Stream, size: int) -> None:
    """Checks the CRC of each member of a zip, such as an npz, a Keras model, or what `torch.save` writes."""
    import zipfile  # which is slow to import, and seldom needed

    try:
        with zipfile.ZipFile(_Window(stream, size)) as archive:
            for member in archive.infolist():
                if member.CRC:  # torch can be told to write none
                    with archive.open(member) as file:
                        while file.read(_CHUNK):
                            pass
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise DataLossError(f"its zip does not read: {error}") from error


def check_zip_if_any(stream: Stream, size: int) -> None:
    """Checks the next `size` bytes if they begin as a zip. They may also be in a form without checksums."""
    start = stream.read(min(size, len(ZIP_START)))
    if ZIP_START.startswith(start):
        stream.seek(-len(start), io.SEEK_CUR)
        check_zip(stream, size)


def safetensors_header(stream: Stream, size: int) -> tuple[dict[str, Any], int | None]:
    """Gives the header, and its checksum if tensorenv wrote it. The stream is left at the start of the data."""
    stream.seek(0)
    length = int.from_bytes(stream.read(8), "little")
    require(8 + length <= min(size, LARGEST_INDEX), "its header is cut short")
    text = stream.read(length)
    header = json.loads(text)
    # Another tool may have copied our metadata, with checksums that are now stale, but never our spaces.
    if not text.startswith(OUR_SAFETENSORS[:5]):
        return header, None
    crc = crc32c(text[len(OUR_SAFETENSORS) + 8 :])
    require(text.startswith(OUR_SAFETENSORS + b"%08x" % crc), "its header's checksum does not match")
    return header, crc


def check_safetensors(stream: Stream, size: int) -> None:
    """Checks that a safetensors file is as long as its header says, and its checksums if tensorenv wrote it."""
    header, header_crc = safetensors_header(stream, size)
    metadata = header.pop("__metadata__", None)
    spans = sorted(tuple(entry["data_offsets"]) for entry in header.values())
    expected = stream.tell() + max((stop for _, stop in spans), default=0)
    require(size == expected, f"it has {size} bytes, and needs {expected}")
    if header_crc is not None:
        # An empty tensor's CRC is 0, so only the others' order counts.
        found = [crc32c_of(stream, stop - start) for start, stop in spans]
        digits = metadata["tensorenv.crc32c"]
        stored = [int(digits[at : at + 8], 16) for at in range(0, len(digits), 8)]
        require(list(filter(None, found)) == list(filter(None, stored)), "a tensor's checksum does not match")
