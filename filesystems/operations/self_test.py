"""Tries each guarantee on a user's own store, since what it declares is only what its kind usually does."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import NamedTuple

from ..core import checks
from ..core.backend import Backend, WriteMode, write_and_close
from ..core.failures import classify
from ..core.location import Location
from ..core.locks import BusyError, LockFile
from ..errors import AbortedError, AlreadyExistsError, FailedPreconditionError
from ..streams.reading import RandomAccessFile, read_bytes
from ..streams.writing import StagedFile, WritableFile
from . import basic
from .copying import renaming, transfer

_TWO_PARTS = 17 << 20
_ONLY_A_CHECK = "so there is only a check: keep to one writer for each path"


class Trial(NamedTuple):
    """The test of one guarantee."""

    guarantee: str
    run: Callable[[Location], None]  # on a name that is free. An OpError says why the guarantee does not hold
    is_needed: bool  # for a safe save


def expect(condition: object, otherwise: str) -> None:
    """Fails a trial with the message `otherwise`, unless the condition holds."""
    if not condition:
        raise FailedPreconditionError(otherwise)


def _write(file: Location, data: bytes, mode: WriteMode = WriteMode.CREATE) -> None:
    with WritableFile(file, mode) as opened:
        opened.append(data)


def _is_refused(kind: type[Exception], change: Callable[[], object]) -> bool:
    try:
        change()
    except OSError as error:
        if isinstance(classify(error), kind):
            return True
        raise
    return False


def _basics(file: Location) -> None:
    _write(file, b"0123456789")
    expect(read_bytes(file) == b"0123456789", "a file read back as other bytes")
    with RandomAccessFile(file) as opened:
        expect(opened.read(3, 4) == b"3456", "a range read back as other bytes")
    expect(file.name in basic.list_dir(file.parent, file.name).files, "a new file was not listed")
    basic.delete_file(file)
    expect(file.name not in basic.list_if_present(file.parent).files, "a deleted file was still listed")


def _replace(file: Location) -> None:
    _write(file, b"old")
    for commits in (False, True):
        with StagedFile(file) as staged:
            staged.append(b"newer")
            expect(read_bytes(file) == b"old", "the new bytes showed before the commit")
            if not commits:
                staged.abort()
    expect(read_bytes(file) == b"newer", "the old bytes showed after the commit")
    guarantees = file.backend.guarantees
    expect(guarantees.atomic_upload or guarantees.atomic_rename, "it takes two steps, and a crash may come between")


def _large_file(file: Location) -> None:
    data = os.urandom(_TWO_PARTS)
    with StagedFile(file, size=len(data)) as staged:
        staged.append(data)
    expect(read_bytes(file) == data, "it read back as other bytes")


def _create_only_if_new(file: Location, size: int = 1) -> None:
    _write(file, b"first")
    backend = file.backend.without_checks()  # nobody races here, so a check would pass for the condition

    def create() -> None:
        write_and_close(backend.open_writer(file.path, WriteMode.EXCLUSIVE), bytes(size))

    is_refused = backend.guarantees.exclusive_create and _is_refused(AlreadyExistsError, create)
    expect(backend.guarantees.exclusive_create, f"the store has no such condition, {_ONLY_A_CHECK}")
    expect(is_refused and read_bytes(file) == b"first", f"the store ignores the condition, {_ONLY_A_CHECK}")


def _change_only_version_seen(file: Location, *, deleting: bool) -> None:
    _write(file, b"first")
    backend, stale = file.backend.without_checks(), checks.require(file)
    backend.swap(file.path, stale, b"second")
    if deleting:
        is_refused = _is_refused(AbortedError, lambda: backend.delete_version(file.path, stale))
    else:
        is_refused = _is_refused(AbortedError, lambda: backend.swap(file.path, stale, b"late"))
        expect(backend.guarantees.conditional_replace, "the store has no such condition")
    expect(is_refused, "the store ignores the condition, so a late request can undo a later write")


def _lock(file: Location) -> None:
    second = LockFile(file)
    with contextlib.ExitStack() as held:
        held.callback(second.lock.release)
        is_refused = LockFile(file).run(lambda: _is_refused(BusyError, lambda: second.take(timeout=0)))
    expect(is_refused, "two writers held it at once")


def _read_one_version(file: Location) -> None:
    _write(file, b"old bytes")
    with RandomAccessFile(file) as opened:
        opened.read(0, 3)
        with StagedFile(file) as staged:
            staged.append(b"new words")
        with contextlib.suppress(AbortedError):
            expect(opened.read(4, 5) == b"bytes", "an open file gave bytes of its replacement")


def _append(file: Location) -> None:
    _write(file, b"one")
    _write(file, b"two", WriteMode.APPEND)
    expect(read_bytes(file) == b"onetwo", "the file does not hold the old bytes and then the new")


def _copy_and_rename(file: Location) -> None:
    _write(file, b"moved")
    copy, moved = file.plus("-copy"), file.plus("-moved")
    transfer.copy_file(file, copy, overwrite=False)
    renaming.rename(copy, moved, overwrite=False)
    expect(read_bytes(moved) == b"moved" and not checks.find(copy), "the file did not move")


def _copy_in_store(file: Location) -> None:
    _write(file, b"copied")
    copy = file.plus("-copy")
    is_copied = file.backend.copy_if(file.path, copy.path, False, None)
    expect(is_copied, "it has no safe way to, so the bytes of a copy, a rename or an append go through this machine")
    expect(read_bytes(copy) == b"copied", "the copy has other bytes")


def _empty_directory(directory: Location) -> None:
    basic.create_dir(directory)
    expect(basic.is_directory(directory), "a directory exists only while it holds a file")


def trials_for(location: Location) -> list[Trial]:
    """Gives the trials that suit a location's store. If the first fails, no other can run."""
    trials = [
        Trial("a file is written, read, listed and deleted", _basics, True),
        Trial("a file is replaced whole or not at all", _replace, True),
        Trial("a large file reads back", _large_file, True),
        Trial("a file is created only if it is new", _create_only_if_new, True),
    ]
    if type(location.backend).guarantees.conditional_replace:  # whatever this one has since withdrawn
        trials += [
            Trial(
                "a file in parts is created only if it is new",
                lambda file: _create_only_if_new(file, _TWO_PARTS),
                False,
            ),
            Trial("only the version seen is replaced", lambda f: _change_only_version_seen(f, deleting=False), True),
            Trial("only the version seen is deleted", lambda f: _change_only_version_seen(f, deleting=True), False),
        ]
    if type(location.backend).copy_if is not Backend.copy_if:
        trials.append(Trial("the store copies a file by itself", _copy_in_store, False))
    return [
        *trials,
        Trial("a lock keeps out a second writer", _lock, True),
        Trial("a read never mixes two versions", _read_one_version, False),
        Trial("an append keeps the old bytes", _append, False),
        Trial("a file can be copied and renamed", _copy_and_rename, False),
        Trial("an empty directory can be made", _empty_directory, False),
    ]
