"""Implements `atomic_write`, whose file appears whole or not at all."""

from __future__ import annotations

import enum
import os
import sys
from collections.abc import Hashable
from typing import IO, Any, BinaryIO, Literal, Self, TextIO, TypeAlias, overload

from ...core import checks, fsync
from ...core.backend import FileStat
from ...core.conditions import ANY, Condition, DiskVersion, if_allowed
from ...core.failures import described, reporting
from ...core.location import Location
from ...core.locks import LockFile
from ...core.paths import PathArg, hidden_name
from ...errors import AbortedError, InvalidArgumentError, UnimplementedError
from ...streams import layers
from ...streams.drafts import staged_draft
from ...streams.duplex import StagedDuplex
from ...streams.writing import StagedFile
from ..urls.registry import locate_as_system_does
from .open_file import Layering, Mode, name_for

AtomicTextMode: TypeAlias = Literal["w", "wt", "w+", "w+t", "wt+", "x", "xt", "x+", "x+t", "xt+"]
AtomicBinaryMode: TypeAlias = Literal["wb", "w+b", "wb+", "xb", "x+b", "xb+"]


class _Default(enum.Enum):
    ANY_VERSION = "None is what a store without versions gives, so it cannot stand for no condition"

    def __repr__(self) -> str:
        return "<any>"


class _Commit:
    """One atomic write: its staged file, and the steps by which that takes its name."""

    def __init__(self, target: Location, mode: Mode, over: Condition, durable: bool) -> None:
        self._target, self._durable = target, durable
        self._version = over.version if isinstance(over, FileStat) else None
        # Where the store has no condition of its own, we check under a lock that other such writers take too.
        self._needs_lock = self._version is not None and not target.backend.guarantees.conditional_replace
        if self._version is not None:
            over = self._require_version()
        self._file = StagedFile(target, over=ANY if self._needs_lock else over, durable=durable)
        if self._version is not None:  # even beside a store's own condition: MinIO's passes if the file has gone
            self._file.before_commit = self._check_and_outdate
        self.raw = StagedDuplex(target, mode.for_raw_stream, staged_draft(self._file, will_read=mode.has_plus))

    def _require_version(self) -> FileStat:
        found = checks.find(self._target)
        if found is None or found.version != self._version:
            raise AbortedError("another writer has changed or removed the file since that version")
        return found

    def _check_and_outdate(self) -> None:
        """Checks the old file's version once more, and on a disk gives the new file a later time than the old.

        The new file may get the inode number of an older one, and only its time then tells their versions apart.
        """
        old = self._require_version()
        if isinstance(old.version, DiskVersion):
            staged, step = self._file.written.path, 1000
            while (found := os.stat(staged)).st_mtime_ns <= old.mtime_nsec and step <= 10**10:
                os.utime(staged, ns=(found.st_atime_ns, old.mtime_nsec + step))
                step *= 10  # until it outlasts the rounding of this disk's clock

    def finish(self) -> None:
        """Gives the file its name, under the lock if one is needed, and syncs the directory if it is to be durable."""
        if self._needs_lock:
            LockFile(self._target.sibling(hidden_name(self._target.name, ".lock"))).run(self.raw.commit)
        else:
            self.raw.commit()
        if self._durable:
            fsync.sync_dir(self._target.parent)


class _Committing(layers.Layer):
    """The layer that the caller holds. Only it commits, so that no wrapper's `close` can."""

    _commit: _Commit | None = None  # until it has ended, one way or the other
    _blocks = 0  # how many `with` blocks it is in
    _is_wrapper_dying = False
    _was_aborted = False

    def __enter__(self) -> Self:
        self._blocks += 1
        return self

    def _dealloc_warn(self, wrapper: object) -> None:
        """`io`'s wrappers call this just before they close a file because they are being collected."""
        self._is_wrapper_dying = True

    def close(self) -> None:
        """Commits. Inside a `with` block that waits for the block's end: a wrapper closes on an exception too."""
        is_by_collector, self._is_wrapper_dying = self._is_wrapper_dying, False
        if self._blocks or is_by_collector:
            return None
        # As in a `finally`, or a wrapper's own block. Raising it again changes nothing there, and elsewhere tells.
        if self._commit and (error := sys.exception()) is not None and error is not self._error_at_start:
            self._abort()
            error.add_note(f"The atomic write of {self._raw.location} was dropped, as it was closed during this.")
            raise error
        return self._commit_and_close()

    def _commit_and_close(self) -> None:
        commit, self._commit = self._commit, None
        if commit is None or self._pid != self._owner_pid:
            return super().close()
        try:
            super().close()
            commit.finish()
        finally:
            commit.raw.abort()

    def _abort(self) -> None:
        if self._commit is not None:
            self._commit.raw.abort()
            self._commit, self._was_aborted = None, True
        self._commit_and_close()

    def detach(self) -> Any:
        raise UnimplementedError("an atomic write cannot be detached, since nothing could commit it then")

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._blocks = max(self._blocks - 1, 0)
        if error is not None:
            self._abort()
        elif not self._blocks:
            if self._was_aborted:
                raise described(
                    AbortedError("an inner block has raised, so it is dropped"), "commit", self._raw.location
                )
            self._commit_and_close()

    def begin(self, commit: _Commit) -> None:
        """Takes charge of a commit, and notes any exception that was being handled already."""
        self._commit, self._owner_pid = commit, os.getpid()
        self._error_at_start = sys.exception()


class _AtomicWriter(_Committing, layers.BufferedWriter):
    pass


class _AtomicRandom(_Committing, layers.BufferedRandom):
    pass


class _AtomicText(_Committing, layers.TextIOWrapper):
    pass


class _AtomicLayering(Layering):
    writer_class, random_class, text_class = _AtomicWriter, _AtomicRandom, _AtomicText


def _condition(mode: Mode, overwrite: bool, if_version: Hashable) -> Condition:
    if mode.letter not in ("w", "x"):
        raise InvalidArgumentError("an atomic write makes a new file, so its mode begins with w or x")
    may_replace = overwrite and mode.letter == "w"
    if if_version is _Default.ANY_VERSION:
        return if_allowed(may_replace)
    if not may_replace:
        raise InvalidArgumentError("if_version replaces a file, which overwrite=False and mode x forbid")
    if isinstance(if_version, FileStat | os.stat_result):
        raise InvalidArgumentError("if_version takes gfile.stat(path).version, not the whole stat")
    if if_version is None:
        raise UnimplementedError(
            "if_version is None, which is what a store without versions gives; to need that there is no file, "
            "give overwrite=False"
        )
    return FileStat(0, 0, False, if_version)


@overload
def atomic_write(
    path: PathArg,
    mode: AtomicBinaryMode = "wb",
    *,
    overwrite: bool = True,
    durable: bool = True,
    if_version: Hashable = ...,
) -> BinaryIO: ...
@overload
def atomic_write(
    path: PathArg,
    mode: AtomicTextMode,
    *,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    overwrite: bool = True,
    durable: bool = True,
    if_version: Hashable = ...,
) -> TextIO: ...
def atomic_write(
    path: PathArg,
    mode: str = "wb",
    *,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    overwrite: bool = True,
    durable: bool = True,
    if_version: Hashable = _Default.ANY_VERSION,
) -> IO[Any]:
    """Opens a file that appears whole when its `with` block ends, or not at all if the block raises.

    The mode and the text options are those of `open`, for `w` and `x`. With `if_version`, from `gfile.stat`, it
    replaces only that version, and gives ABORTED if another writer has come first.
    """
    location = locate_as_system_does(path)
    with reporting("open", location):
        layering = _AtomicLayering(mode, -1, encoding, errors, newline)
        over = _condition(layering.mode, overwrite, if_version)
        location.require_writable()
        commit = _Commit(location.following_links().absolute(), layering.mode, over, durable)
    commit.raw.name = name_for(path, location)
    file = layering.over(commit.raw, commit.raw.location)
    file.begin(commit)
    return file  # type: ignore[no-any-return]
