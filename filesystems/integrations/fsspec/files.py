"""Wraps our open files in what fsspec asks of its own."""

from __future__ import annotations

import contextlib
import io
import os
import threading
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from fsspec.spec import AbstractBufferedFile

from ...core import lifecycle
from ...core.failures import described
from ...core.location import Location
from ...core.redaction import without_credentials
from ...errors import AbortedError, CancelledError, FailedPreconditionError
from ...streams.raw import Source
from ...streams.reading import RandomAccessFile


class _Version(NamedTuple):
    size: int
    token: Hashable

    @classmethod
    def of(cls, file: RandomAccessFile) -> _Version:
        return cls(file.size, file.stat.mtime_nsec if file.stat.version is None else file.stat.version)


class ReadFile(AbstractBufferedFile):  # type: ignore[misc]
    """Reads one version of a file. As fsspec's own class it can be pickled, and takes fsspec's caches.

    Unless one is asked for it has none, since our file buffers and reads ahead for itself.
    """

    _file: io.BufferedReader | None = None

    def __init__(
        self, fs: Any, path: str, version: _Version | None = None, *, cache_type: str | None = None, **options: Any
    ) -> None:
        self._seeking = threading.Lock()  # some caches fetch in the background
        self._version = self._open(fs, path, version)
        super().__init__(fs, path, "rb", size=self._version.size, cache_type=cache_type or "none", **options)

    def _open(self, fs: Any, path: str, version: _Version | None) -> _Version:
        location = fs._locate(path)
        try:
            source = RandomAccessFile(location)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            if version is None:
                raise
        else:
            found = _Version.of(source)
            if version in (None, found):
                self._file = io.BufferedReader(Source(source))
                return found
            source.close()
        raise described(AbortedError("the file has been replaced or removed since it was opened"), "read", location)

    def __reduce__(self) -> tuple[Any, ...]:
        caching = {"block_size": self.blocksize, "cache_type": self.cache.name if self.cache else None}
        return _reopened, (self.fs, self.path, self._version, self.loc, caching)

    def _at(self, position: int) -> io.BufferedReader:
        assert self._file is not None
        self._file.seek(position)
        return self._file

    def _fetch_range(self, start: int, end: int) -> bytes:
        with self._seeking:
            return self._at(start).read(max(min(end, self.size) - start, 0))

    def readline(self, size: int | None = -1) -> bytes:
        """Reads a line from our own buffer. The inherited method reads a whole block for each line."""
        with self._seeking:
            line = self._at(self.tell()).readline(size)
        self.seek(len(line), os.SEEK_CUR)
        return line

    def read1(self, size: int = -1) -> bytes:
        data: bytes = self.read(size)
        return data

    def close(self) -> None:
        super().close()
        if self._file is not None:
            self._file.close()


class _FailedCopy(ReadFile):
    """A copy that could not be opened, and says so when it is read: an error in unpickling would hang a worker pool."""

    def __init__(self, fs: Any, path: str, version: _Version, failure: Exception) -> None:
        self._failure = failure
        super().__init__(fs, path, version)

    def _open(self, fs: Any, path: str, version: _Version | None) -> _Version:
        assert version is not None
        return version

    def _at(self, position: int) -> io.BufferedReader:
        raise self._failure


def _reopened(fs: Any, path: str, version: _Version, position: int, caching: dict[str, Any]) -> ReadFile:
    try:
        file = ReadFile(fs, path, version, **caching)
    except Exception as error:
        file = _FailedCopy(fs, path, version, error)
    file.seek(position)
    return file


class _Upload:
    """An `atomic_write` whose block has begun."""

    def __init__(self, url: str, writing: AbstractContextManager[Any]) -> None:
        self._shown = without_credentials(url)
        self._writing = writing
        self.file = writing.__enter__()
        _unfinished.add(self)
        lifecycle.settle_at_exit(self)

    def end(self, error: BaseException | None = None) -> None:
        """Publishes the file, or with an error, drops it. Only the first call counts."""
        if self in _unfinished:
            _unfinished.remove(self)
            self._writing.__exit__(type(error) if error else None, error, None)

    def settle(self, last_round: bool) -> None:
        """Drops a file that is still unfinished in the last round at exit, and raises to report it."""
        if last_round and self in _unfinished:
            error = FailedPreconditionError("the file was never closed or committed, so it was not written")
            self.end(error)
            raise described(error, "write", self._shown)


# These must outlast their files: if both were collected at once, an upload could abort before its file has closed it.
_unfinished: set[_Upload] = set()


class WriteFile(io.BufferedIOBase):
    """A new file, which appears whole when it is closed, or without `autocommit`, at `commit`.

    An exception in its block drops it.
    """

    def __init__(
        self,
        fs: Any,
        path: str,
        mode: str,
        writing: AbstractContextManager[Any],
        autocommit: bool,
        compress: Callable[..., Any] | None = None,
    ) -> None:
        self.fs, self.path, self.mode, self.autocommit = fs, path, mode, autocommit
        self.full_name: str = fs.unstrip_protocol(path)
        self.location: Location = fs._locate(path)
        self._pid = os.getpid()
        self._is_closed = True  # until it is whole, for `__del__`
        self._upload = _Upload(self.full_name, writing)
        self._compressor = None
        try:
            self._compressor = compress(self._upload.file, mode="w") if compress else None
        except BaseException:
            self.discard()
            raise
        self._is_closed = False

    @property
    def closed(self) -> bool:
        return self._is_closed

    @property
    def is_pending(self) -> bool:
        """Whether it is yet to be published or dropped."""
        return self._upload in _unfinished

    @property
    def _stream(self) -> Any:
        if self._is_closed:
            raise ValueError("I/O operation on closed file")
        return self._upload.file if self._compressor is None else self._compressor

    def readable(self) -> bool:
        return "+" in self.mode

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._compressor is None and bool(self._stream.seekable())

    def read(self, size: int | None = -1) -> bytes:
        data: bytes = self._stream.read(size)
        return data

    read1 = read

    def write(self, data: Any) -> int:
        count: int = self._stream.write(data)
        return count

    def tell(self) -> int:
        return int(self._stream.tell())

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return int(self._stream.seek(offset, whence))

    def truncate(self, size: int | None = None) -> int:
        return int(self._stream.truncate(size))

    def flush(self, force: bool = False) -> None:
        """Does nothing, as on fsspec's own object stores: the file is published whole."""

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        try:
            if self._compressor is not None:
                self._compressor.close()
        except BaseException:
            self.discard()
            raise
        if self.autocommit:
            self._upload.end()

    def commit(self) -> None:
        """Closes the file and publishes it."""
        self.close()
        self._upload.end()

    def discard(self) -> None:
        """Closes the file and drops it, unless it has been published already."""
        self._is_closed = True
        if self._compressor is not None:  # or it would write its end once it is collected
            with contextlib.suppress(Exception):
                self._compressor.close()
        self._upload.end(CancelledError("the file was discarded"))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()
        else:
            self.discard()

    def __del__(self) -> None:
        """Publishes an `autocommit` file, and drops any other.

        Programs rely on fsspec's files being written once nothing refers to them.
        """
        if self.autocommit and not self._is_closed:
            lifecycle.finalize(self._pid, self.close)
        elif not self.autocommit and hasattr(self, "_upload"):
            lifecycle.finalize(self._pid, self.discard)


class WriteText(io.TextIOWrapper):
    """Text over a `WriteFile`. A plain wrapper would close it, and so publish it, after an exception too."""

    def __init__(self, file: WriteFile, **options: Any) -> None:
        super().__init__(file, write_through=True, **options)  # type: ignore[arg-type]
        self._file = file

    def commit(self) -> None:
        """Publishes the file beneath."""
        self._file.commit()

    def discard(self) -> None:
        """Drops the file beneath."""
        self._file.discard()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._file.__exit__(kind, error, traceback)
