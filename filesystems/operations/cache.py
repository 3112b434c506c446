"""Implements `cached`, which keeps local copies of remote files.

Each version of what a URL names is one entry: a directory, and a manifest that is written last.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import posixpath
import re
from typing import NamedTuple

from ..core import fsync
from ..core.backend import FileStat, Listing
from ..core.failures import described, reporting
from ..core.location import Location
from ..core.locks import BusyError, LockFile
from ..core.logs import logger
from ..core.paths import PathArg, new_token
from ..core.progress import Meter, Progress, require_progress
from ..core.rereading import rereading
from ..core.sizes import format_size, parse_size
from ..errors import InvalidArgumentError, OpError, ReplacedError, ResourceExhaustedError
from ..stores.local.disk import LOCAL
from ..streams.reading import read_bytes
from ..streams.writing import StagedFile
from . import basic, layouts
from .copying.copier import copy_many
from .copying.transfer import FileCopy
from .copying.versions import FileVersion, Snapshot, see_all, wait_out
from .layouts import Kind
from .trees import walking
from .trees.removal import TreeRemoval
from .urls.places import require_meant
from .urls.registry import digest_of, locate_expanded
from .urls.user_cache import user_cache

_log = logger(__name__)
_SIZE_VARIABLE = "TENSORENV_CACHE_SIZE"
_USUAL_SIZE = "100GB"
_TRIES = 10
_LARGEST_READ_IN_PLACE = 16 << 20
_ENTRY = re.compile(r"[0-9a-f]{32}-[0-9a-f]{16}-([0-9]+)")  # the place, the version and the size


class _Wanted(NamedTuple):
    """Files, by their names in the directory `top`, and which name there the caller asked for; "" for all of it."""

    top: Location
    files: dict[str, FileVersion]
    name: str = ""

    @property
    def version(self) -> str | None:
        """A digest of the versions of all its files, or None where the store cannot tell versions apart."""
        proofs = sorted((name, seen.proof or "") for name, seen in self.files.items())
        return hashlib.sha256(ascii(proofs).encode()).hexdigest()[:16] if all(p for _, p in proofs) else None

    @property
    def size(self) -> int:
        return sum(seen.stat.length for seen in self.files.values())

    @classmethod
    def directory(cls, top: Location) -> _Wanted:
        """Lists all the files of a directory, at any depth."""
        tree = Snapshot.of(top)
        tree.require_no_dangling_link()
        return cls(top, tree.files)

    def require_current(self) -> None:
        """Gives a `ReplacedError` if the store no longer has these very versions."""
        if self.name:
            stats = walking.with_stats(self.top, Listing(list(self.files), ()))
            now = see_all(self.top, stats)
        else:
            now = self.directory(self.top).files
        if now.keys() != self.files.keys() or not all(now[name].is_like(self.files[name]) for name in now):
            raise described(
                ReplacedError("it changed while it was being downloaded"), "cache", self.top.child(self.name)
            )


def _records_for(location: Location, found: FileStat | None) -> list[Location]:
    """Gives the records that `load` would go to for a path.

    A part of a split GGUF or of a DCP stands for the whole; no other shard does.
    """
    if not found:
        return layouts.records_named(location)
    if layouts.kind_of(location.name):
        return [location]
    records = layouts.records_of(location.name)
    wholes = [location.sibling(each) for each in records if layouts.kind_of(each) in (Kind.FIRST_PART, Kind.DCP)]
    return list(filter(basic.find, wholes))


class _Entry:
    """One cached version: its directory, its manifest, and the lock under which it is filled or evicted."""

    def __init__(self, cache: Location, name: str) -> None:
        self.directory = cache.child(name)
        self.manifest = cache.child(f"{name}.json")  # its time is that of the last use
        self.lock_file = LockFile(cache.child(f".{name}.lock"))

    def content(self) -> dict[str, list[int]]:
        """Gives the size and the time of each file that it has now."""
        return {name: [found.length, found.mtime_nsec] for name, found in walking.scan(self.directory).files.items()}

    def use(self) -> bool:
        """Whether every file is as it was downloaded. If so, the entry is marked as just used."""
        try:
            downloaded = json.loads(read_bytes(self.manifest))
            is_unchanged = downloaded.items() <= self.content().items()  # a file that was added since does no harm
            if not is_unchanged:
                return False
        except (FileNotFoundError, ValueError):
            return False
        with contextlib.suppress(OSError):  # it may be another user's
            os.utime(self.manifest.path)
        return True

    def remove(self) -> None:
        """Deletes the manifest, and then the files."""
        basic.discard(self.manifest)
        with contextlib.suppress(FileNotFoundError):
            TreeRemoval().run(self.directory)

    def download(self, wanted: _Wanted, meter: Meter) -> None:
        """Copies the wanted files into its directory."""
        for directory in {"", *map(posixpath.dirname, wanted.files)}:
            basic.create_dirs(self.directory.child(directory) if directory else self.directory)
        copies = {
            name: FileCopy(wanted.top.child(name), self.directory.child(name), version.stat)
            for name, version in wanted.files.items()
        }
        try:
            copy_many(copies, meter=meter)
        except FileNotFoundError:
            wanted.require_current()
            raise

    def commit(self) -> None:
        """Writes the manifest, which makes the entry usable."""
        with StagedFile(self.manifest) as file:
            file.append(json.dumps(self.content()).encode())
        fsync.sync_dir(self.manifest.parent)


def _evict(entry: _Entry, *, if_unfinished: bool = False) -> None:
    """Removes an entry, unless it is being downloaded or is another user's."""
    with contextlib.suppress(BusyError, PermissionError):
        try:
            entry.lock_file.take(timeout=0)
            if not (if_unfinished and basic.find(entry.manifest)):
                _log.info("removing %s from the cache", entry.directory)
                entry.remove()
        finally:
            entry.lock_file.lock.release()


def _make_room(cache: Location, room: int, spared: _Entry) -> None:
    """Removes what killed downloads have left, and then the entries that were used longest ago."""
    listing = basic.list_dir(cache)
    sizes = {match[0]: int(match[1]) for match in map(_ENTRY.fullmatch, listing.directories) if match}
    sizes.pop(spared.directory.name, None)
    for name in sizes.keys() - {file.removesuffix(".json") for file in listing.files}:
        _evict(_Entry(cache, name), if_unfinished=True)
        del sizes[name]
    if (excess := sum(sizes.values()) - room) > 0:
        used = {name: found.mtime_nsec if (found := basic.find(cache.child(f"{name}.json"))) else 0 for name in sizes}
        for name in sorted(sizes, key=used.__getitem__):
            if excess > 0:
                _evict(_Entry(cache, name))
                excess -= sizes[name]


class _Cache(NamedTuple):
    """A cache directory, with its size limit in bytes."""

    directory: Location
    limit: int
    progress: Progress

    def fetch(self, location: Location) -> Location:
        """Gives the local copy of all that a URL names."""
        return self._fetch(location, self._look(location))

    def _look(self, location: Location) -> _Wanted:
        """Finds the files that a URL names: a directory's, a checkpoint's, or one file."""
        found, name, top = basic.find(location), location.name, location.parent
        if found and found.is_directory:
            return _Wanted.directory(location)
        files = see_all(top, {name: found}) if found else {}
        for record in _records_for(location, found):
            whole = files if record is location else see_all(top, {record.name: basic.stat(record)})
            if version := whole.get(record.name):
                whole |= see_all(
                    top, layouts.shards_beside(record, self._cheaper_to_read(record, version), with_needs=True)
                )
            if name in whole or not found:  # else it is only named as a part
                files |= whole
        return _Wanted(top, files or see_all(top, {name: basic.stat(location)}), name)

    def _cheaper_to_read(self, record: Location, version: FileVersion) -> Location:
        """Gives the place from which to read a record: the store, or for a large one, the cache.

        Hopping through a large ONNX model would take many requests, at every call. It is to be downloaded anyway.
        """
        if version.stat.length <= _LARGEST_READ_IN_PLACE or not version.proof:
            return record
        return self._fetch(record, _Wanted(record.parent, {record.name: version}, record.name))

    def _fetch(self, location: Location, wanted: _Wanted) -> Location:
        entry = _Entry(self.directory, f"{digest_of(location.real())}-{wanted.version or new_token()}-{wanted.size}")
        if not entry.use():
            os.makedirs(self.directory.path, 0o700, exist_ok=True)
            entry.lock_file.run(lambda: self._fill(entry, wanted, f"downloading {location.name}"))
        return entry.directory.child(wanted.name) if wanted.name else entry.directory

    def _fill(self, entry: _Entry, wanted: _Wanted, label: str) -> None:
        """Makes room for an entry, downloads it and commits it. The caller holds its lock."""
        if entry.use():  # another process has just downloaded it
            return
        if wanted.size > self.limit:
            cause = f"its {format_size(wanted.size)} are above the cache's limit of {format_size(self.limit)}"
            raise ResourceExhaustedError(f"{cause}; raise max_size or ${_SIZE_VARIABLE}")
        entry.remove()
        _make_room(self.directory, self.limit - wanted.size, entry)
        wait_out(wanted.files.values())
        try:
            with Meter(self.progress, wanted.size, label) as meter:
                entry.download(wanted, meter)
            wanted.require_current()
            entry.commit()
        except BaseException:
            with contextlib.suppress(OpError):
                entry.remove()
            raise
        _make_room(self.directory, self.limit - wanted.size, entry)  # others may have downloaded meanwhile


def cached(
    url: PathArg, directory: PathArg | None = None, *, max_size: float | str | None = None, progress: Progress = None
) -> str:
    """Gives a local path that holds the current version of a file, a directory, or all the files of a checkpoint.

    Args:
        directory: where the cache is; by default `~/.cache/tensorenv/files`.
        max_size: its limit, in bytes or as in "20GB"; by default `$TENSORENV_CACHE_SIZE`, or 100 GB.
        progress: True for a bar on stderr, or a function of (bytes done, bytes in all).
    """
    location = locate_expanded(url)
    cache = user_cache("files") if directory is None else locate_expanded(directory).absolute()
    with reporting("cache", location):
        require_progress(progress)
        limit = parse_size((os.environ.get(_SIZE_VARIABLE) or _USUAL_SIZE) if max_size is None else max_size)
        if cache.backend is not LOCAL or not cache.path:
            raise InvalidArgumentError(f"the cache must be a directory on a local disk, not {cache}")
        require_meant(cache if directory is None else directory)
        if location.backend is LOCAL:
            if not any(basic.find(location.sibling(record)) for record in layouts.records_for(location.name)):
                basic.stat(location)
            return location.path
        return rereading(lambda: _Cache(cache, limit, progress).fetch(location.at_one_commit()), _TRIES).path
