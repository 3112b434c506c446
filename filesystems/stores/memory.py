"""Serves `memory://`, from the same store that fsspec's own MemoryFileSystem uses."""

from __future__ import annotations

import contextlib
import hashlib
import io
import itertools
import threading
from typing import Any

from fsspec.implementations.memory import MemoryFile, MemoryFileSystem

from ..core import lifecycle
from ..core.backend import DIRECTORY, Backend, FileStat, Guarantees, Listing, Reader, Stamp, WriteMode, Writer
from ..errors import AbortedError, AlreadyExistsError, NotFoundError

_changing = threading.RLock()
_versions = itertools.count(1)


@lifecycle.after_fork
def _renew_lock() -> None:
    global _changing
    _changing = threading.RLock()


def _stat(file: Any) -> FileStat:
    # The file's `id` would not do: a later file of the same name often gets it again.
    version = vars(file).setdefault("tensorenv_version", next(_versions))
    return FileStat(len(file.getvalue()), int(file.modified.timestamp() * 1e6) * 1000, False, version)


class MemoryBackend(Backend):
    """Keeps files in this process's memory.

    It works on the store's dict, since the driver's methods give `::` a meaning and share one position among readers.
    """

    guarantees = Guarantees(atomic_rename=True, atomic_upload=True, append=True, exclusive_create=True, remote=False)

    def __init__(self, protocol: str, authority: str, options: dict[str, Any]) -> None:
        self.driver = MemoryFileSystem()

    def _file(self, path: str) -> Any:
        if (file := self.driver.store.get(path)) is None:
            raise NotFoundError("no such file")
        return file

    def _names(self) -> list[str]:
        """Gives the path of every file, and with a final slash that of every directory that was made."""
        return [*self.driver.store.copy(), *(name + "/" for name in self.driver.pseudo_dirs)]

    def stat(self, path: str) -> FileStat:
        if (file := self.driver.store.get(path)) is not None:
            return _stat(file)
        if path == "/" or any(name.startswith(path + "/") for name in self._names()):
            return DIRECTORY
        raise NotFoundError("no such file or directory")

    def list_dir(self, path: str, prefix: str = "") -> Listing:
        base = path.rstrip("/") + "/"
        below = [name[len(base) :].partition("/") for name in self._names() if name.startswith(base)]
        if not below and path != "/":
            raise NotFoundError("no such directory")
        files = {name: self.driver.store.get(base + name) for name, slash, _ in below if name and not slash}
        stats = {name: _stat(file) for name, file in files.items() if file is not None}
        return Listing(list(stats), list({name for name, slash, _ in below if slash}), (), stats)

    def list_flat(self, path: str, prefix: str = "") -> dict[str, FileStat]:
        base, files = path.rstrip("/") + "/", self.driver.store.copy()
        below = (name for name in self._names() if name.startswith(base + prefix))
        return {
            name[len(base) :]: _stat(files[name]) if name in files else DIRECTORY
            for name in below
            if name in files or name.endswith("/")
        }

    def open_reader(self, path: str) -> Reader:
        return _MemoryReader(self._file(path))

    def open_writer(self, path: str, mode: WriteMode) -> Writer:
        return _MemoryWriter(self, path, mode)

    def content(self, path: str) -> bytes:
        """Gives a file's bytes, or no bytes if it is missing."""
        file = self.driver.store.get(path)
        return b"" if file is None else bytes(file.getvalue())

    def stamp(self, path: str, found: FileStat) -> Stamp:
        """Hashes the bytes, since fsspec can change a file in place and keep its time."""
        return Stamp(hashlib.sha256(self._file(path).getvalue()).hexdigest())

    def swap(self, path: str, expected: FileStat, data: bytes) -> None:
        with _changing:
            super().swap(path, expected, data)

    def delete_file(self, path: str) -> None:
        self.driver.store.pop(path, None)

    def make_dir(self, path: str) -> None:
        with _changing:
            if path not in self.driver.pseudo_dirs:
                self.driver.pseudo_dirs.append(path)

    def remove_dir(self, path: str) -> None:
        with contextlib.suppress(ValueError):
            self.driver.pseudo_dirs.remove(path)
        if not self.content(path):  # as on an object store, an empty file of its name only marked it
            self.delete_file(path)

    def rename(self, source: str, target: str, overwrite: bool) -> bool:
        with _changing:
            if not overwrite and target in self.driver.store:
                raise AlreadyExistsError("target path exists")
            self.driver.store[target] = file = self._file(source)
            file.path = target
            del self.driver.store[source]
        return True


class _MemoryReader(Reader):
    request_bytes = 4 << 20

    def __init__(self, file: Any) -> None:
        self._data = memoryview(file.getvalue())
        self.stat = _stat(file)._replace(length=len(self._data))

    def read_into(self, offset: int, buffer: memoryview) -> int:
        data = self._data[offset : offset + len(buffer)]
        buffer[: len(data)] = data
        return len(data)


class _MemoryWriter(Writer):
    def __init__(self, backend: MemoryBackend, path: str, mode: WriteMode) -> None:
        self._backend = backend
        self._path = path
        self._mode = mode
        self._pending = io.BytesIO()
        self._published = False
        self._over: FileStat | None = None
        if mode is WriteMode.APPEND:
            self.start = len(backend.content(path))

    def write(self, data: memoryview) -> None:
        self._pending.write(data)

    def count_taken(self) -> int:
        return self._pending.tell()

    def only_over(self, seen: FileStat | None) -> None:
        if seen is None:
            self._mode = WriteMode.EXCLUSIVE
        self._over = seen

    def can_rewrite(self, size: int) -> bool:
        return True

    def write_at(self, offset: int, data: memoryview) -> None:
        self._pending.getbuffer()[offset : offset + len(data)] = data

    def flush(self) -> None:
        if self._published and not self._pending.tell():
            return
        with _changing:
            if self._mode is WriteMode.EXCLUSIVE and self._path in self._backend.driver.store:
                raise AlreadyExistsError("the file exists")
            if self._over and not self._published:
                file = self._backend.driver.store.get(self._path)
                if file is None or _stat(file).version != self._over.version:
                    raise AbortedError("another writer changed the file")
            old = self._backend.content(self._path) if self._mode is WriteMode.APPEND else b""
            driver, emptied = self._backend.driver, io.BytesIO()
            # With no call between these two lines, Ctrl-C cannot leave bytes both stored and pending.
            driver.store[self._path] = MemoryFile(driver, self._path, old + self._pending.getvalue())
            self._mode, self._pending, self._published = WriteMode.APPEND, emptied, True

    def close(self) -> None:
        self.flush()

    def abort(self) -> None:
        pass
