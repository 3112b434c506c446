"""Opens files for reading at any offset."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator, Sequence

from ..core import checks, parallel
from ..core.backend import Buffer, FileStat, Headers, Reader, as_bytes
from ..core.failures import described, reporting
from ..core.lifecycle import Closing
from ..core.location import Location
from ..errors import ClosedFileError, InvalidArgumentError, UnknownError


class RandomAccessFile(Closing):
    """An open file that reads at any offset, from any number of threads."""

    _reader: Reader | None = None

    def __init__(self, location: Location, *, explain: bool = True, reader: Reader | None = None) -> None:
        """Opens the file, unless a `reader` of it is given.

        Without `explain`, a failure costs no further requests to tell a missing path from a directory.
        """
        self.location = location
        explaining = checks.expecting(location, directory=False) if explain else contextlib.nullcontext()
        with reporting("open", location), explaining:
            self._reader = reader = reader or location.backend.open_reader(location.path)
        self.stat = reader.stat
        self.size = reader.stat.length
        self.request_bytes = reader.request_bytes
        self.concurrency = reader.concurrency
        self.skip_bytes = reader.skip_bytes

    def _open_reader(self) -> Reader:
        if self._reader is None:
            raise ClosedFileError("the file is closed")
        return self._reader

    def read_scattered(self, offset: int, buffers: Sequence[Buffer], size: int) -> int:
        """Fills consecutive buffers, `size` bytes in all. The count is short only at the end of the file."""
        try:
            if not 0 <= offset < 1 << 63:
                raise InvalidArgumentError(f"{offset} is not a valid offset")
            return self._open_reader().read_scattered(offset, buffers, size)
        except Exception as error:
            raise described(error, "read", self.location)  # noqa: B904

    def read_into(self, offset: int, buffer: Buffer) -> int:
        """Fills a buffer from an offset, and gives the count, which is short only at the end of the file."""
        view = as_bytes(buffer)
        return self.read_scattered(offset, [view], len(view))

    def read(self, offset: int, size: int) -> bytearray:
        """Gives `size` bytes from an offset, or fewer at the end of the file."""
        data = bytearray(size)
        count = self.read_into(offset, data)
        return data if count == size else data[:count]

    def read_in_parts(self, offset: int, view: memoryview) -> int:
        """`read_into`, by several requests at once where that pays."""
        step = self.request_bytes
        if not self.location.is_remote or min(len(view), self.size - offset) <= step:
            return self.read_into(offset, view)
        starts = range(0, min(len(view), self.size - offset), step)
        return sum(parallel.mapped(lambda at: self.read_into(offset + at, view[at:][:step]), starts, self.concurrency))

    def read_rest(self, offset: int) -> bytes:
        """Gives all bytes from an offset to the end, even if the file has grown since it was opened."""
        rest = io.BytesIO(bytes(max(self.size - offset, 0)))  # which hands its bytes over without a copy
        with rest.getbuffer() as view:  # `getvalue` copies while it is viewed, and a helper thread may outlast us
            count = self.read_in_parts(offset, view)
        parts = [rest.getvalue()[:count]]
        while more := self.read(offset + count, 1 << 16):  # it has grown, or claims to be empty as those in /proc do
            parts.append(bytes(more))
            count += len(more)
        return b"".join(parts)

    def chunks(self) -> Iterator[bytearray]:
        """Yields the whole file in pieces, so that memory stays bounded."""
        offset = 0
        # One byte more than is left finds the end in the same request; a file in /proc claims to be empty.
        while True:
            wanted = min(self.size - offset + 1, self.request_bytes) if offset < self.size else 1 << 16
            chunk = self.read(offset, wanted)
            yield chunk
            if len(chunk) < wanted:
                return
            offset += wanted

    def map(self, *, copy_on_write: bool = False) -> memoryview | None:
        """The file mapped into memory, valid after `close`; None where the store cannot map."""
        with reporting("map", self.location):
            return self._open_reader().map(copy_on_write)

    def stored_headers(self) -> Headers | None:
        """Gives the object's headers, or None where the store keeps none."""
        with reporting("read", self.location):
            return self._open_reader().stored_headers()

    def close(self) -> None:
        reader, self._reader = self._reader, None
        if reader is not None:
            with reporting("close", self.location):
                reader.close()

    def __del__(self) -> None:
        with contextlib.suppress(Exception):
            self.close()


def open_unread(location: Location, seen: FileStat | None = None) -> RandomAccessFile | None:
    """Opens a file without fetching its start; with `seen`, that version, and with no request at all.

    None unless the store `reads_by_version`.
    """
    with reporting("open", location), checks.expecting(location, directory=False):
        reader = location.backend.open_unread(location.path, seen)
    return RandomAccessFile(location, reader=reader) if reader else None


def open_if_file(location: Location) -> RandomAccessFile | None:
    """Opens a file, or gives None if the path is missing or is a directory."""
    try:
        return RandomAccessFile(location, explain=False)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None
    except UnknownError:  # all that some SFTP servers say of a directory
        with reporting("stat", location):
            if (found := checks.find(location)) is None or found.is_directory:
                return None
        raise


def has_file_above(location: Location) -> bool:
    """Whether a file has the name of a directory on the way to `location`. It takes one round trip."""

    def is_file(ancestor: Location) -> bool:
        with contextlib.suppress(PermissionError):  # credentials need not reach it
            if file := open_if_file(ancestor):
                with file:
                    return True
        return False

    ancestors = []
    while not (location := location.parent).is_root:
        ancestors.append(location)
    return any(parallel.mapped(is_file, ancestors, parallel.for_requests(location)))


def read_bytes(location: Location) -> bytes:
    """Gives the whole content of a file."""
    with RandomAccessFile(location) as file:
        return file.read_rest(0)


def memory_region(location: Location) -> memoryview:
    """A read-only view of a whole file: mapped where the store can, downloaded elsewhere."""
    with RandomAccessFile(location) as file, reporting("map", location):
        if not file.size:
            raise InvalidArgumentError("the file is empty")
        return file.map() or memoryview(file.read_rest(0))
