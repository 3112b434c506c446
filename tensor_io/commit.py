"""The one commit rule: data first, then one small record that makes it visible.

Whatever the instant of a crash, the name opens as the old checkpoint or the new one. So a file that a visible record
refers to is never changed, and each step is durable before a later one relies on it.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Self

from filesystems import checks, locks, moving, operations
from filesystems.errors import (
    AlreadyExistsError,
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    IsDirectoryError,
    OpError,
    UnimplementedError,
)
from filesystems.failures import reporting
from filesystems.location import Location
from filesystems.paths import hidden_name, staged_for
from filesystems.reading import open_if_file
from filesystems.writing import StagedFile

from . import formats, limits, parallel, records
from .formats.base import Create, Format

LOCK_SUFFIX = ".lock"

# By URL. A thread that waited for a claim of its own would wait for ever.
_holders: weakref.WeakValueDictionary[str, Claim] = weakref.WeakValueDictionary()


def _this_thread() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()


class Claim:
    """The sole right to change the checkpoint of one name, from `__enter__` to `__exit__`."""

    def __init__(
        self, location: Location, *, durable: bool = True, overwrite: bool = True, wait: float | None = None
    ) -> None:
        self.location = location.absolute()
        self._directory = self.location.parent
        self._durable = durable
        self._overwrite = overwrite
        self._wait = wait
        self._owner = _this_thread()
        self._records = dict(records.candidates(location.name))
        self._patterns = [p for each in formats.FORMATS.values() if (p := each.shard_pattern(location.name))]
        self._files: set[str] = set()  # the records and shards of this name that exist
        self._live: list[str] = []  # the records among them, the winner first
        self._used: set[str] = set()  # the shards that those refer to
        self._directories: set[str] = set()
        self._in_doubt = False  # a record was sent and not confirmed, so it may yet land

    def __enter__(self) -> Self:
        with reporting("save", self.location):
            self.location.require_writable()
            if self.location.backend.guarantees.real_directories:
                operations.create_dirs(self._directory)
            else:
                checks.require_parent(self.location)
        if self._wait is None and (holder := _holders.get(self.location.url)) and holder._owner == _this_thread():
            raise FailedPreconditionError(f"save {self.location}: this thread has an unfinished writer for it")
        self._lock = locks.acquire(self._directory.child(hidden_name(self.location.name, LOCK_SUFFIX)), self._wait)
        try:
            # A writer that was killed may have left a record that is visible, but not yet durable.
            self._sync()
            self._survey()
            if self._durable and not self._live:
                operations.sync_ancestors(self._directory)
        except BaseException:
            self._lock.release(leave_file=True)
            raise
        _holders[self.location.url] = self
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        tidy = error is None
        try:
            if error is not None and not self._in_doubt:
                with contextlib.suppress(OpError):
                    self._sync()
                    self._survey()
                    self.clear_leftovers()
                    tidy = True
        finally:
            if _holders.get(self.location.url) is self:
                del _holders[self.location.url]
            self._lock.release(leave_file=not tidy)

    def _sync(self) -> None:
        if self._durable:
            operations.sync_dir(self._directory)

    def _is_ours(self, name: str) -> bool:
        return name in self._records or any(pattern.fullmatch(name) for pattern in self._patterns)

    def _survey(self) -> None:
        name = self.location.name
        has_staging_files = not self.location.backend.guarantees.atomic_upload
        listing = operations.list_if_present(
            self._directory, "" if has_staging_files else name.rpartition(".")[0] or name
        )
        self._directories = set(listing.directories)
        self._files = {each for each in listing.files if self._is_ours(each) or self._is_ours(staged_for(each) or "")}
        self._live = [each for each in self._records if each in self._files]
        if name in self._live and not formats.by_suffix(name) and not self._is_checkpoint(name):
            self._live.remove(name)

    def _is_checkpoint(self, name: str) -> bool:
        if (file := open_if_file(self._directory.child(name))) is None:
            return False
        with file:
            return formats.opener_for(file) is not None

    def _shards_in_use(self) -> set[str]:
        shards = {name for name in self._files if name not in self._records and staged_for(name) is None}
        used: set[str] = set()
        for name in self._live:
            if shards and self._records[name] and (file := open_if_file(self._directory.child(name))):
                try:
                    with records.open_record(file, self._records[name]) as reader:
                        used |= {each.name for each in reader.data_files}
                except (DataLossError, UnimplementedError):
                    return shards  # someone may still want to salvage them
        return used

    def _delete(self, names: Iterable[str]) -> None:
        if names := sorted(names):
            self._lock.check()
            self._each(lambda name: operations.discard(self._directory.child(name)), names)
            self._files.difference_update(names)
            self._sync()

    def _each(self, work: Callable[[str], object], names: list[str]) -> None:
        parallel.for_each(work, names, 4 if self.location.head and len(names) > 2 else 1)

    def clear_leftovers(self) -> None:
        """Deletes the files of this name that no record refers to."""
        self._used = self._shards_in_use()
        self._delete(self._files - self._used - set(self._records))

    def remove(self) -> None:
        for name in reversed(self._live):  # the winner last, so that an older one never shows
            self._delete([name])
        self._live = []
        self.clear_leftovers()

    def _check_target(self, record: str) -> None:
        if {self.location.name, record} & self._directories:
            raise IsDirectoryError(f"save {self.location}: target path is a directory; name a checkpoint inside it")
        if not self._overwrite and (self._live or record in self._files):
            raise AlreadyExistsError(f"save {self.location}: it exists, and overwrite is off")

    def _staged(self, name: str, size: int | None, overwrite: bool = True) -> StagedFile:
        file = StagedFile(
            self._directory.child(name), overwrite=overwrite, durable=self._durable, size=size, checked=False
        )
        file.before_commit = self._lock.check
        return file

    def commit_file(self, write: Callable[[Create], object]) -> None:
        """For a checkpoint that is one file, and so its own record."""
        name = self.location.name
        self._check_target(name)
        self.clear_leftovers()
        write(lambda size: self._staged(name, size, self._overwrite))
        self._sync()
        self._retire(name, set())

    def choose_count(self, format: Format, count: int) -> int:
        """The shard count to write under: the true one, unless the old checkpoint has those names."""
        name = self.location.name
        self._check_target(f"{name}{format.record_suffix}")
        self.clear_leftovers()
        for chosen in itertools.count(count):
            if chosen > limits.SHARDS:
                raise InvalidArgumentError(
                    f"save {self.location}: {count} shards are above the limit of {limits.SHARDS}"
                )
            if not any(format.shard_name(name, number, chosen) in self._used for number in range(chosen)):
                break
        return chosen

    def shard(self, format: Format, number: int, count: int) -> Location:
        return self._directory.child(format.shard_name(self.location.name, number, count))

    def create_shard(self, format: Format, number: int, count: int) -> Create:
        return lambda size: self._staged(self.shard(format, number, count).name, size)

    def commit_shards(self, format: Format, count: int, chosen: int, encode_record: Callable[[int], bytes]) -> None:
        """The `count` shards are written, under the count from `choose_count`. `encode_record` is given a count."""
        record = f"{self.location.name}{format.record_suffix}"
        written = [self.shard(format, number, chosen).name for number in range(chosen)]
        for name in written[count:] if format.always_has_record else ():  # so that the set of files is complete
            self._staged(name, None).close()
        self._write_record(record, encode_record(chosen), self._overwrite)
        self._files.update(written)
        self._retire(record, set(written))
        if chosen != count:
            usual = {self.shard(format, number, count).name: written[number] for number in range(count)}
            self._each(lambda name: self._duplicate(usual[name], name), list(usual))
            self._write_record(record, encode_record(count), True)
            self._retire(record, set(usual))

    def _duplicate(self, source: str, target: str) -> None:
        self._lock.check()
        moving.duplicate(self._directory.child(source), self._directory.child(target), durable=self._durable)

    def _write_record(self, name: str, content: bytes, overwrite: bool) -> None:
        self._sync()
        try:
            with self._staged(name, None, overwrite) as file:
                file.append(content)
                self._in_doubt = bool(self.location.head)
        except OpError as error:
            self._in_doubt = self._in_doubt and isinstance(error, ConnectionError | TimeoutError)
            raise
        self._in_doubt = False
        self._sync()

    def _retire(self, record: str, shards: set[str]) -> None:
        """Removes other formats' records of this name, and then all data that is no longer referred to."""
        for name in reversed(self._live):
            if name != record:
                self._delete([name])
        self._live = [record]
        self._delete(self._files - shards - set(self._records))
