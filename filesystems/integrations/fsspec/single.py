"""Has the part of our fsspec filesystem that takes one literal path: what a path means, and what can be done to it."""

from __future__ import annotations

import contextlib
import copy
import datetime
import functools
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NoReturn, Self, TypeVar, cast

from fsspec import AbstractFileSystem
from fsspec.compression import compr
from fsspec.core import get_compression
from fsspec.implementations.local import LocalFileSystem

from ... import gfile
from ...core.backend import DIRECTORY, FileStat, as_bytes
from ...core.conditions import if_allowed
from ...core.failures import described, reporting, require_options
from ...core.location import Location
from ...core.paths import LOCAL_SCHEMES, as_text, options_of, pickle_for_workers, split_scheme, with_options
from ...core.redaction import without_credentials
from ...errors import (
    AlreadyExistsError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    UnimplementedError,
)
from ...operations import basic, identity
from ...operations.opening import open_file
from ...operations.opening.atomic import AtomicBinaryMode, atomic_write
from ...operations.trees import walking
from ...operations.urls.options import Options, for_worker, received
from ...operations.urls.registry import locate, locate_as_system_does
from ...operations.urls.signing import signed_url
from ...stores.objects.store import ObjectStore
from ...stores.shared.drivers import StandIn
from ...stores.shared.spellings import without_blanks
from ...streams import layers
from ...streams.reading import RandomAccessFile
from ...streams.writing import StagedFile
from .files import ReadFile, WriteFile, WriteText
from .transactions import Transaction

T = TypeVar("T")
Info = dict[str, Any]

_WITH_BUCKETS = ("s3", "gs", "az")
# Storage options that are about fsspec's own machinery, which this filesystem does without.
_NOT_FOR_A_STORE = (
    *("asynchronous", "loop", "batch_size", "auto_mkdir"),
    *("use_listings_cache", "listings_expiry_time", "max_paths"),
)
# A call's options that only tune a driver. Any other, such as `version_id` or `acl`, would change the result.
_HINTS = (
    *("block_size", "cache_type", "cache_options", "size", "fill_cache"),
    *("batch_size", "chunksize", "concurrency", "max_concurrency", "callback"),
    *("refresh", "expand_info"),
)


def require_only_hints(options: Mapping[str, Any]) -> None:
    """Refuses a call's options, except those that are None or that only tune a driver."""
    require_options((name for name, value in options.items() if value is not None), _HINTS)


def info_of(name: str, found: FileStat) -> Info:
    """A stat in fsspec's terms. Libraries tell by `ETag` or `mtime` whether a file has changed."""
    info: Info = {"name": name, "size": found.length, "type": "directory" if found.is_directory else "file"}
    if found.mtime_nsec:
        info["mtime"] = found.mtime_nsec / 1e9
    if found.version is not None:
        info["version"] = found.version
    if isinstance(found.version, str):
        info["ETag"] = found.version
    return info


def joined(directory: str, name: str) -> str:
    """Joins two parts of a path with a slash. Either may be empty."""
    return f"{directory}/{name}" if directory and name and not directory.endswith("/") else directory + name


def read_range(file: RandomAccessFile, start: int | None, end: int | None) -> bytes:
    """Reads the bytes that a slice of the file would have."""
    first, last, _ = slice(start, end).indices(file.size)
    if end is None:
        return file.read_rest(first)
    data = memoryview(bytearray(max(last - first, 0)))
    return bytes(data[: file.read_in_parts(first, data)])


def _refuse_seek(location: Location, *position: int) -> NoReturn:
    """Refuses to seek in an append, as fsspec's drivers do.

    zipfile would take an archive that it can seek in but not read for none, and hide it.
    """
    raise described(UnimplementedError("a file in mode 'a' cannot seek: open it with 'a+' or 'r+'"), "seek", location)


def _may_be_same(first: Location, second: Location) -> bool:
    """Whether two locations with one URL are the same file, or neither exists.

    One URL may be on two endpoints, and one endpoint may have two addresses. Only a file that exists can tell.
    """
    return identity.is_same(first, second) or not (basic.find(first) or basic.find(second))


class _Instances(type(AbstractFileSystem)):  # type: ignore[misc]
    """Keeps fsspec's own settings out of the storage options, where they would win over those of `configure`.

    The drivers below read those settings for themselves.
    """

    def __call__(cls, *, skip_instance_cache: bool = False, **options: Any) -> Any:
        given = {name: options[name] for name in sorted(options) if name not in _NOT_FOR_A_STORE}
        fs = super().__call__(given, skip_instance_cache=skip_instance_cache)
        fs.storage_args, fs.storage_options = (), given
        return fs


class SinglePaths(StandIn, AbstractFileSystem, metaclass=_Instances):  # type: ignore[misc]
    """fsspec's calls on one path, which is a URL without its `scheme://`.

    An instance holds only the storage options that it was made with.

    It finds its store, and the options of `configure`, anew at each call. So a cached instance is never out of date,
    and a pickled one has nothing from `configure`.
    """

    protocol: tuple[str, ...] = LOCAL_SCHEMES
    root_marker = "/"
    transaction = Transaction()

    def __init__(self, given: Mapping[str, Any] = MappingProxyType({}), /, **from_fsspec_settings: Any) -> None:
        super().__init__()
        self._options: Mapping[str, Any] = without_blanks(self.protocol[0], given)

    def __init_subclass__(cls) -> None:
        pickle_for_workers(cls, cls._reduce_for_worker)
        cls.transaction = Transaction()

    @classmethod
    def _for_url(cls, url: str, **storage_options: Any) -> Self:
        """One with the options that a URL carries. In a worker, those may include what its sender had configured."""
        own: Any = copy.copy(options_of(url))
        if type(own) is dict:
            return cls(**own | storage_options)
        own.update(without_blanks(cls.protocol[0], storage_options))
        fs = cls(**own | {"skip_instance_cache": True})
        fs._options = own
        return fs

    def _reduce_for_worker(self) -> tuple[Any, ...]:
        """multiprocessing takes along what is configured for this protocol, as it does for a `Path`."""
        return _in_worker, (type(self), for_worker(with_options(f"{self.protocol[0]}://", self._options)))

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(each) for each in path]
        text = as_text(path)
        scheme, rest = split_scheme(text)
        if scheme and scheme not in cls.protocol:
            cause = f"this is a filesystem for {cls.protocol[0]}://"
            raise described(InvalidArgumentError(cause), "open", without_credentials(text))
        if cls.protocol == LOCAL_SCHEMES:
            return LocalFileSystem._strip_protocol(locate(text).path if scheme else text)
        if cls.root_marker or cls.protocol[0] in _WITH_BUCKETS:
            return cls.root_marker + rest.strip("/")
        return rest.rstrip("/") or rest[:1]  # a first slash means that the host is among the options

    @classmethod
    def _parent(cls, path: Any) -> str:
        name = cls._strip_protocol(path)
        return str(LocalFileSystem._parent(name) if cls.protocol == LOCAL_SCHEMES else super()._parent(name))

    def _url(self, path: Any) -> str:
        name: str = self._strip_protocol(path)
        if self.protocol == LOCAL_SCHEMES:
            return locate_as_system_does(name).url
        return with_options(f"{self.protocol[0]}://{name}", self._options)

    def _locate(self, path: Any) -> Location:
        return locate(self._url(path))

    def _tidy(self, path: Any) -> str:
        """The same text for all spellings of a path, such as `a/b` and `a/./b`, with slashes on any system."""
        location = self._locate(path).absolute()
        if location.head:
            return location.url
        name: str = location.syntax.module.normcase(location.path)
        return name.replace(location.syntax.module.sep, "/")

    def start_transaction(self) -> Transaction:
        self.transaction.start()
        return self.transaction

    def end_transaction(self) -> None:
        self.transaction.complete()

    # fsspec's own tests for a path take any failure for a no.

    def exists(self, path: Any, **options: Any) -> bool:
        require_only_hints(options)
        return gfile.exists(self._url(path))

    def lexists(self, path: Any, **options: Any) -> bool:
        return self.exists(path, **options) or basic.is_link(self._locate(path))

    def isdir(self, path: Any) -> bool:
        found = basic.find(self._locate(path))
        return found is not None and found.is_directory

    def isfile(self, path: Any) -> bool:
        found = basic.find(self._locate(path))
        return found is not None and not found.is_directory

    def _stat(self, path: Any) -> FileStat:
        """Gives NOT_FOUND also below a file, since fsspec's callers expect no other word for what is not there."""
        location = self._locate(path)
        if (found := basic.find(location)) is None:
            raise described(NotFoundError("no such file or directory"), "stat", location)
        return found

    def info(self, path: Any, **options: Any) -> Info:
        require_only_hints(options)
        return info_of(self._strip_protocol(path), self._stat(path))

    def modified(self, path: Any) -> datetime.datetime:
        if not (nanoseconds := self._stat(path).mtime_nsec):
            raise described(UnimplementedError("the store keeps no time for it"), "stat", self._locate(path))
        return datetime.datetime.fromtimestamp(nanoseconds / 1e9, datetime.UTC)

    def ls(self, path: Any, detail: bool = False, **options: Any) -> list[Any]:
        """Gives names by default, as the drivers for disks and buckets do. A file's listing is itself."""
        require_only_hints(options)
        name, location = self._strip_protocol(path), self._locate(path)
        try:
            listing = basic.list_dir(location)
        except NotADirectoryError:
            entries = [("", self._stat(path))]
        else:
            files = walking.with_stats(location, listing) if detail else dict.fromkeys(listing.files, DIRECTORY)
            entries = [*files.items(), *((each, DIRECTORY) for each in listing.directories)]
        if not detail:
            return sorted({joined(name, each) for each, _ in entries})
        return [info_of(joined(name, each), found) for each, found in sorted(entries, key=lambda entry: entry[0])]

    def sign(self, path: Any, expiration: int = 100, method: Any = "GET", **options: Any) -> str:
        require_only_hints(options)
        return signed_url(self._url(path), expiration, method)

    def mkdir(self, path: Any, create_parents: bool = True, **options: Any) -> None:
        if options.get("mode") == 0o777:  # pathlib's default, which UPath passes on
            del options["mode"]
        require_only_hints(options)
        if create_parents:
            self.makedirs(path)
        else:
            basic.create_dir(self._locate(path))

    def makedirs(self, path: Any, exist_ok: bool = False) -> None:
        location = self._locate(path)
        if not exist_ok and basic.find(location):
            raise described(AlreadyExistsError("the path exists"), "create directory", location)
        # fsspec calls this before every write, so the usual case takes one request.
        with contextlib.suppress(PermissionError):
            if exist_ok and basic.is_directory(location):
                return
        basic.create_dirs(location)

    def rmdir(self, path: Any) -> None:
        basic.delete_dir(self._locate(path))

    def rm_file(self, path: Any) -> None:
        basic.delete_file(self._locate(path))

    def _with_parents(self, path: Any, write: Callable[[], T]) -> T:
        """Makes a file's missing directories, so that a write needs none beforehand on any store."""
        try:
            return write()
        except FileNotFoundError:
            parent = self._locate(path).parent
            if not parent.backend.guarantees.real_directories:
                raise
        basic.create_dirs(parent)
        return write()

    def open(
        self,
        path: Any,
        mode: str = "rb",
        block_size: int | None = None,
        cache_options: Mapping[str, Any] | None = None,
        compression: str | None = None,
        **options: Any,
    ) -> Any:
        """Opens a file.

        We add a new file's text and compression layers ourselves, so that an exception in its `with` block drops it.
        """
        autocommit = options.pop("autocommit", not self.transaction.is_open)
        compress = compr[codec] if (codec := get_compression(self._strip_protocol(path), compression)) else None
        is_text = "b" not in mode
        is_a_text_log = mode.startswith("a") and is_text and not compress
        if not (mode.startswith(("w", "x")) or is_a_text_log):
            return super().open(path, mode, block_size, cache_options, compression, autocommit=autocommit, **options)
        text = {name: options.pop(name, None) for name in ("encoding", "errors", "newline") if is_text}
        require_only_hints(options)
        binary_mode = mode.replace("t", "") + "b" if is_text else mode
        if is_a_text_log:  # fsspec's text layer would hold lines back, at a fork and at exit
            return layers.TextIOWrapper(self._open(path, binary_mode, autocommit=autocommit), *text.values())
        file = self._new_file(path, binary_mode, autocommit, compress)
        try:
            opened = WriteText(file, **text) if is_text else file
        except BaseException:  # an unknown encoding must not leave an empty file
            file.discard()
            raise
        if self.transaction.is_open and not autocommit:
            self.transaction.hold(file)
        return opened

    def _new_file(self, path: Any, mode: str, autocommit: bool, compress: Any = None) -> WriteFile:
        writing = self._with_parents(path, lambda: atomic_write(self._url(path), cast(AtomicBinaryMode, mode)))
        return WriteFile(self, self._strip_protocol(path), mode, writing, autocommit, compress)

    def _open(self, path: Any, mode: str = "rb", autocommit: bool = True, **options: Any) -> Any:
        require_only_hints(options)
        url = self._url(path)
        if mode == "rb":
            self._require_not_held(path)
            caching = {name: options.get(name) for name in ("block_size", "cache_type", "cache_options")}
            return ReadFile(self, self._strip_protocol(path), **caching)
        if mode.startswith(("w", "x")):
            return self._new_file(path, mode, autocommit)
        if not autocommit:
            cause = f"mode {mode!r} changes a file in place, which cannot wait for a commit: write it whole"
            raise described(UnimplementedError(cause), "open", locate(url))
        if mode.startswith("a"):
            file = self._with_parents(path, lambda: open_file.open(url, mode))
            if "+" not in mode and (location := locate(url)).is_remote:
                file.seek = functools.partial(_refuse_seek, location)  # type: ignore[method-assign]
            return file
        return open_file.open(url, mode)

    def _require_not_held(self, path: Any) -> None:
        """Refuses a path whose new file waits for the transaction's commit.

        A library that reads back what it has written would get the old file, and go on with that.
        """
        if held := self.transaction.held:
            location, wanted = self._locate(path), self._tidy(path)
            namesakes = (file for file in held if file.path.endswith(location.name) and self._tidy(file.path) == wanted)
            if any(_may_be_same(location, file.location) for file in namesakes):
                cause = "this transaction has written it, and shows it only at the commit: make that call outside it"
                raise described(FailedPreconditionError(cause), "open", location)

    def _require_none_held(self, directory: Any, is_wanted: Callable[[str], object] = bool) -> None:
        """Refuses a directory in which a new file waits for the commit, since no listing would show it.

        Only those count for which `is_wanted` is true of the name within the directory.
        """
        if held := self.transaction.held:
            start = self._tidy(directory).rstrip("/") + "/"
            for file in held:
                if (name := self._tidy(file.path)).startswith(start) and is_wanted(name.removeprefix(start)):
                    self._require_not_held(file.path)

    def _reader(self, path: Any, from_start: bool) -> RandomAccessFile:
        """Opens a file to read ranges of it.

        On an object store a missing key costs one request, and a part of an object comes without its start.
        """
        location = self._locate(path)
        store = location.backend
        if not isinstance(store, ObjectStore):
            return RandomAccessFile(location)
        with reporting("open", location):
            reader = None if from_start else store.open_unread(location.path, None)
        return RandomAccessFile(location, explain=False, reader=reader)

    def cat_file(self, path: Any, start: int | None = None, end: int | None = None, **options: Any) -> bytes:
        require_only_hints(options)
        self._require_not_held(path)
        with self._reader(path, from_start=not start) as file:
            return read_range(file, start, end)

    def pipe_file(self, path: Any, value: Any, mode: str = "overwrite", **options: Any) -> None:
        """Writes a whole file.

        On an object store it puts a key, and does not look for a directory of that name or a file above it.

        zarr writes each chunk so, and those looks would take several times the requests of the write itself. It never
        waits for a transaction, since zarr reads a chunk back to change another part of it.
        """
        require_only_hints(options)
        location, data, overwrite = self._locate(path), as_bytes(value), may_overwrite(mode)
        if isinstance(location.backend, ObjectStore) and not location.is_root:
            with StagedFile(location, over=if_allowed(overwrite), size=len(data), checked=False) as staged:
                staged.append_lent([data], len(data))
        else:
            with self.open(path, "wb" if overwrite else "xb", autocommit=True) as file:
                file.write(data)


def _in_worker(cls: type[SinglePaths], sent: Options) -> SinglePaths:
    return cls._for_url(received(f"{cls.protocol[0]}://", sent))


def may_overwrite(mode: str) -> bool:
    """Whether fsspec's `mode` for a whole file allows replacing one. It must be "overwrite" or "create"."""
    if mode not in ("overwrite", "create"):
        raise InvalidArgumentError(f"mode must be 'overwrite' or 'create', not {mode!r}")
    return mode == "overwrite"
