"""Serves any fsspec filesystem, through the few of its methods that take a path literally."""

from __future__ import annotations

import contextlib
import shutil
import threading
from collections.abc import Callable
from datetime import datetime
from typing import Any, TypeVar

import fsspec
from fsspec.asyn import AsyncFileSystem
from fsspec.implementations.cached import CachingFileSystem

from ..core.backend import DIRECTORY, Backend, FileStat, Guarantees, Listing, Reader, WriteMode, Writer
from ..core.paths import staging_name
from ..errors import AlreadyExistsError, IsDirectoryError, NotDirectoryError, NotFoundError, UnimplementedError
from .shared.drivers import PerProcess, driver_class
from .shared.http_errors import strong_etag
from .shared.ranges import RemoteReader, replaced_while_read
from .shared.requests import Requests
from .shared.switches import for_driver
from .shared.whole_file import WholeFileWriter

T = TypeVar("T")

_TIME_KEYS = ("mtime", "LastModified", "last_modified", "modified", "updated", "date_time", "created")
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "version")


def stat_from_info(info: dict[str, Any]) -> FileStat:
    """Converts a driver's `info` dict, in which each driver has its own keys for the time and the version."""
    if info["type"] in ("directory", "dir"):
        return DIRECTORY
    when = next((info[key] for key in _TIME_KEYS if info.get(key)), 0)
    try:
        if isinstance(when, tuple | str):
            when = datetime(*when) if isinstance(when, tuple) else datetime.fromisoformat(when)
        seconds = when.timestamp() if isinstance(when, datetime) else float(when)
    except (TypeError, ValueError):
        seconds = 0
    version = next((strong_etag(str(info[key])) for key in _VERSION_KEYS if info.get(key)), None)
    return FileStat(int(info.get("size") or 0), int(seconds * 1e9), False, version)


def _overrides(driver: Any, *names: str) -> bool:
    """Whether the driver has one of these methods of its own: the inherited ones expand patterns, or do nothing."""
    stock = (fsspec.AbstractFileSystem, AsyncFileSystem)
    return any(name in vars(cls) for cls in type(driver).__mro__ if cls not in stock for name in names)


class FsspecBackend(Backend):
    """A backend over any driver.

    It assumes little: it makes one call at a time, and sends a file whole, under a temporary name if the driver can
    move or copy.
    """

    def __init__(self, connect: Callable[[], Any], root: str, requests: Requests, *, writable: bool) -> None:
        self._driver = PerProcess(lambda: (connect(), threading.RLock()))
        self._root = root
        self.requests = requests
        self.guarantees = Guarantees(writable=writable, atomic_upload=writable, append=writable)

    def run(self, verb: str, path: str, request: Callable[[Any], T], *, retry: bool = True) -> T:
        """Calls `request(driver)` under the driver's lock, with retries. `verb` and `path` name it in the log."""

        def locked() -> T:
            driver, lock = self._driver.get()
            with lock:
                try:
                    return request(driver)
                except FileNotFoundError as error:  # some drivers wrap an outage in it
                    if isinstance(error.__cause__, OSError) and not isinstance(error.__cause__, FileNotFoundError):
                        raise error.__cause__ from None
                    raise NotFoundError("no such file or directory") from error

        return self.requests.run_blocking(f"{verb} {self.name(path)}", locked, retry=retry)

    def name(self, path: str) -> str:
        """Gives the driver's name for one of our paths."""
        return (self._root + path[1:]).rstrip("/") or self._root

    def _fresh(self, driver: Any) -> Any:
        """Gives the driver, with its cached listings dropped."""
        driver.invalidate_cache()
        return driver

    def stat(self, path: str) -> FileStat:
        return stat_from_info(self.run("info", path, lambda driver: self._fresh(driver).info(self.name(path))))

    def list_dir(self, path: str, prefix: str = "") -> Listing:
        if not self.stat(path).is_directory:
            raise NotDirectoryError("path is a file, not a directory")
        own = self.name(path).strip("/")
        stats: dict[str, FileStat] = {}
        directories: dict[str, Any] = {}  # and whether each is a link
        for info in self.run("ls", path, lambda driver: driver.ls(self.name(path), detail=True)):
            name = info["name"].rstrip("/").rpartition("/")[2]
            if info["name"].strip("/") == own or name in ("", ".", ".."):
                continue
            found = stat_from_info(info)
            if info.get("islink"):  # a listing may describe the link, and not what it leads to
                with contextlib.suppress(OSError):
                    found = self.stat(f"{path.rstrip('/')}/{name}")
            if found.is_directory:
                directories[name] = info.get("islink")
            else:
                stats[name] = found
        return Listing(list(stats), list(directories), list(filter(directories.get, directories)), stats)

    def is_link(self, path: str) -> bool:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return bool(self.run("info", path, lambda driver: driver.info(self.name(path))).get("islink"))
        return False

    def open_reader(self, path: str) -> Reader:
        found = self.stat(path)
        if found.is_directory:
            raise IsDirectoryError("path is a directory")
        return self.reader_for(path, found)

    def reader_for(self, path: str, found: FileStat) -> Reader:
        """Opens a file whose stat is already known."""
        return _SeekingReader(self, path, found)

    def open_writer(self, path: str, mode: WriteMode) -> Writer:
        self.run("open", path, self._require_writes, retry=False)
        return WholeFileWriter(self, path, mode, self.publish)

    def _require_writes(self, driver: Any) -> None:
        if not _overrides(driver, "rm_file", "_rm_file", "_rm"):
            raise UnimplementedError("this store is read-only")

    def publish(self, path: str, content: Any, overwrite: bool) -> None:
        """Stores the whole of an open file. Whether the last step is atomic is up to the driver."""
        parent, _, name = path.rpartition("/")
        target, staging = self.name(path), self.name(f"{parent}/{staging_name(name)}")

        def require_room() -> None:  # as late as can be, since fsspec has no condition to send
            with contextlib.suppress(NotFoundError):
                if not overwrite and self.stat(path):
                    raise AlreadyExistsError("the file exists")

        def upload(driver: Any) -> None:
            if not self.is_directory(parent or "/"):
                driver.makedirs(self.name(parent or "/"), exist_ok=True)
            moves = _overrides(driver, "mv")
            staged = moves or _overrides(driver, "cp_file", "_cp_file")
            try:
                content.seek(0)
                require_room()
                with driver.open(staging if staged else target, "wb") as file:
                    if staged and hasattr(driver, "chmod"):
                        with contextlib.suppress(FileNotFoundError, KeyError):
                            driver.chmod(staging, driver.info(target)["mode"] & 0o777)
                    shutil.copyfileobj(content, file, 1 << 22)
                if staged:
                    require_room()
                    put_in_place = driver.mv if moves else driver.cp_file
                    put_in_place(staging, target)
            finally:
                with contextlib.suppress(Exception):
                    driver.rm_file(staging)

        self.run("upload", path, upload)

    def delete_file(self, path: str) -> None:
        self.run("rm_file", path, lambda driver: driver.rm_file(self.name(path)), retry=False)

    def make_dir(self, path: str) -> None:
        self.run("makedirs", path, lambda driver: driver.makedirs(self.name(path), exist_ok=True))
        if not self.is_directory(path):
            self.run("mkdir", path, lambda driver: driver.mkdir(self.name(path)), retry=False)

    def remove_dir(self, path: str) -> None:
        self.run("rmdir", path, lambda driver: driver.rmdir(self.name(path)), retry=False)


class UrlBackend(FsspecBackend):
    """The backend for a protocol that has no line in `_STORES`."""

    def __init__(self, protocol: str, authority: str, options: dict[str, Any]) -> None:
        driver = driver_class(protocol)
        requests = Requests(options)
        # Asking with a harmless name shows what the driver makes of the host, without its parsing the user's path.
        sample = f"{protocol}://{authority}/x"
        options = for_driver(driver, {**driver._get_kwargs_from_urls(sample), **options, "skip_instance_cache": True})
        super().__init__(lambda: driver(**options), driver._strip_protocol(sample)[:-1], requests, writable=True)


class _SeekingReader(RemoteReader):
    """Reads by seeking in an open file, since some drivers' `cat_file` ignores its range."""

    request_bytes = 4 << 20
    concurrency = 1

    def __init__(self, backend: FsspecBackend, path: str, found: FileStat) -> None:
        self._backend = backend
        self._path = path
        self._files: dict[int, Any] = {}  # by driver, of which a forked child has its own
        self.stat = found

    def fetch(self, offset: int, buffer: memoryview) -> None:
        def read(driver: Any) -> None:
            # A wrapper that caches chooses for itself how the file beneath it is read.
            uncached = {} if isinstance(driver, CachingFileSystem) else {"cache_type": "none"}
            file = self._files.pop(id(driver), None) or driver.open(self._backend.name(self._path), "rb", **uncached)
            file.seek(offset)
            count = 0
            while count < len(buffer):
                if not (data := file.read(len(buffer) - count)):
                    raise replaced_while_read()
                buffer[count : count + len(data)] = data
                count += len(data)
            self._files[id(driver)] = file

        self._backend.run("read", self._path, read)
        if self.stat.version is not None and self._backend.stat(self._path).version != self.stat.version:
            raise replaced_while_read()

    def close(self) -> None:
        def close(driver: Any) -> None:
            if id(driver) in self._files:
                self._files.pop(id(driver)).close()

        if self._files:
            self._backend.run("close", self._path, close)
