"""Gives the behaviour and the error numbers of `Posix`, by Windows' own means."""

from __future__ import annotations

import contextlib
import errno
import functools
import ntpath
import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

from ....core.logs import logger
from ....core.paths import new_token
from ....errors import MissingBucketError, UnavailableError
from .kernel32 import (
    ADD_DIRECTORY,
    ADD_FILE,
    ALSO_DIRECTORIES,
    APPEND,
    CREATE_ALWAYS,
    CREATE_NEW,
    DELETE,
    DELETE_ON_CLOSE,
    DELETE_PENDING,
    LINK_ITSELF,
    OPEN_ALWAYS,
    READ,
    WRITE,
    Kernel32,
)
from .posix import Posix
from .windows_paths import WindowsSyntax, is_device

_log = logger(__name__)
T = TypeVar("T")

# From winnt.h and winerror.h.
_LINK_TAGS = (0xA000_000C, 0xA000_0003)  # symbolic links and junctions
_ACCESS_DENIED, _SHARING_VIOLATION, _LOCK_VIOLATION, _END_OF_FILE, _FILE_IS_MAPPED = 5, 32, 33, 38, 1224
_NO_SUCH_CALL = (1, 50, 87)  # an invalid function, not supported, an invalid parameter
_NO_SUCH_FILE = 2
_IN_USE = (_SHARING_VIOLATION, DELETE_PENDING)
_OUT_OF_REACH = (21, 51, 53, 54, 55, 59, 64, 67, 121, 1222, 1231, 1232)  # a drive not ready, or a share not answering
_BAD_PATH = (3, 123, 206, 267)  # not found, an invalid name, too long, not a directory

_LONGEST_READ = 1 << 25
_PATIENCE = 2.0  # seconds; virus scanners and indexers hold a new file for a moment
_MOST_LOOKS = 100
_ASIDE = ".tensorenv-replaced"
_MAX_PATH, _LONGEST_NAME = 260, 255
_kernel = functools.cache(Kernel32)


def _code(error: OSError) -> int | None:
    return getattr(error, "winerror", None)


def _error(number: int, cause: str = "") -> OSError:
    return OSError(number, cause or os.strerror(number))


def _as_posix_fails(call: Callable[[], T], *paths: str) -> T:
    """Waits a moment for a file that is in use, and gives a failure the number that it would have on POSIX."""
    ends, pause = time.monotonic() + _PATIENCE, 0.001
    while True:
        try:
            return call()
        except OSError as error:
            if _code(error) not in _IN_USE or time.monotonic() > ends:
                if better := _posix_error(error, paths):
                    try:
                        raise better from error
                    finally:
                        del better  # or this frame and the error would keep each other, and our callers' frames, alive
                raise
        time.sleep(pause := min(2 * pause, 0.1))


def _posix_error(error: OSError, paths: tuple[str, ...]) -> OSError | None:
    """Gives the error to raise in place of Windows' own, or None if that will do."""
    if _code(error) in _OUT_OF_REACH:  # some of which Python takes for a missing file
        return UnavailableError(error.strerror or "the drive or share does not answer")
    if _code(error) in (*_IN_USE, _FILE_IS_MAPPED):
        return _error(errno.EBUSY, "it is open or mapped in a way that Windows will not share; close it, and try again")
    if _code(error) not in (_NO_SUCH_FILE, *_BAD_PATH):
        return None
    if any(len(name) > _LONGEST_NAME for path in paths for name in path.split("\\")):
        return _error(errno.ENAMETOOLONG)
    for path in paths if _code(error) in _BAD_PATH else ():
        nearest = path
        while not os.path.exists(nearest) and nearest != ntpath.dirname(nearest):
            nearest = ntpath.dirname(nearest)
        if nearest and not os.path.exists(nearest):
            return MissingBucketError("no such drive or share")
        if os.path.isfile(nearest) and (nearest != path or len(paths) == 1):
            return _error(errno.ENOTDIR)
    return _error(errno.ENOENT)


def _create(call: Callable[[], T], *paths: str) -> T:
    """Runs a call that makes the last of `paths`, and explains a name that is forbidden or too long."""
    directory, name = ntpath.split(paths[-1])
    if any(character in WindowsSyntax.forbidden or character < " " for character in name):
        cause = f"a name on Windows cannot hold any of {' '.join(WindowsSyntax.forbidden)} or a control character"
        raise _error(errno.EINVAL, cause)
    _await_replacement(paths[-1])
    try:
        return _as_posix_fails(call, *paths)
    except FileNotFoundError as error:
        is_all_there = all(map(os.path.exists, (*paths[:-1], directory or ".")))
        if is_all_there and len(ntpath.abspath(paths[-1])) >= _MAX_PATH - 12:  # a directory keeps room for an 8.3 name
            raise _error(
                errno.ENAMETOOLONG, "the path is too long; enable long paths, or begin it with \\\\?\\"
            ) from error
        raise


def _require_no_device(path: str) -> None:
    if is_device(path):
        raise _error(errno.EINVAL, "Windows keeps that name for a device")


def _is_read_only(path: str) -> bool:
    with contextlib.suppress(OSError):
        return not os.stat(path).st_mode & 0o200
    return False


def _aside(path: str) -> str:
    """Gives the hidden name under which the old file waits during a replacement in two steps."""
    directory, name = ntpath.split(path)
    return ntpath.join(directory, f".{name}{_ASIDE}")


def _await_replacement(path: str) -> bool:
    """Waits for a replacement's second step. If its writer stopped, the old file comes back; False if it cannot."""
    ends, aside = time.monotonic() + _PATIENCE, _aside(path)
    while os.path.exists(aside) and not os.path.exists(path):
        if time.monotonic() > ends:
            _log.info("putting back %s, whose replacement did not finish", path)
            with contextlib.suppress(OSError):
                os.rename(aside, path)
            return os.path.exists(path)
        time.sleep(0.002)
    return True


def _look_up(call: Callable[[], T], path: str) -> T:
    """Runs a call on an existing file, and tries again if the file is missing only because it is being replaced."""
    for _ in range(_MOST_LOOKS):
        try:
            return _as_posix_fails(call, path)
        except FileNotFoundError:
            # A replacement may end, and another begin, between any two looks: either name is a sign of the file.
            if not (any(map(os.path.exists, (_aside(path), path) * 2)) and _await_replacement(path)):
                raise
    return _as_posix_fails(call, path)


class Windows(Posix):
    """The file operations on Windows, where a file that is in use cannot always be replaced or deleted."""

    has_modes = False
    renames_exclusively = True

    def stat(self, path: str) -> os.stat_result:
        return _look_up(lambda: os.stat(path), path)

    def scan(self, path: str) -> Any:
        for _ in range(_MOST_LOOKS):
            entries = {entry.name: entry for entry in _as_posix_fails(lambda: list(os.scandir(path)), path)}
            stems = (name[1:].removesuffix(_ASIDE) for name in entries if name.endswith(_ASIDE))
            replaced = [name for name in stems if _aside(name) in entries]
            missed = [ntpath.join(path, name) for name in replaced if name not in entries]
            if not [file for file in missed if _await_replacement(file)]:
                break
        for name in entries.keys() & replaced:
            with contextlib.suppress(OSError):
                self._drop_aside(ntpath.join(path, name))
                del entries[_aside(name)]
        return contextlib.nullcontext(entries.values())

    def real_path(self, path: str) -> str:
        """Resolves links. Python leaves the extended prefix on if the file is replaced between its two looks."""
        real = os.path.realpath(path)
        return real if path.startswith("\\\\?\\") else real.replace("\\\\?\\UNC\\", "\\\\").removeprefix("\\\\?\\")

    def is_link(self, path: str | os.DirEntry[str]) -> bool:
        """Counts a junction too. Python takes one for a plain directory, which removing a tree would then empty."""
        try:
            found: Any = os.lstat(path) if isinstance(path, str) else path.stat(follow_symlinks=False)
        except OSError:
            return False
        return found.st_reparse_tag in _LINK_TAGS

    def open(self, path: str, mode: str) -> Any:
        return open(path, mode, buffering=0, opener=self.open_descriptor)

    def open_descriptor(self, path: str, flags: int) -> int:
        access = READ | WRITE if flags & os.O_RDWR else WRITE if flags & os.O_WRONLY else READ
        try:
            if not flags & os.O_CREAT:
                return _look_up(lambda: _kernel().open(path, access), path)
            if flags & os.O_APPEND:  # with no other right, each write goes to the end in one step
                return _create(lambda: _kernel().open(path, APPEND, OPEN_ALWAYS), path)
            disposition = CREATE_NEW if flags & os.O_EXCL else CREATE_ALWAYS
            return _create(lambda: _kernel().open(path, access, disposition), path)
        except PermissionError as error:
            if os.path.isdir(path):
                raise _error(errno.EISDIR) from error
            raise

    def can_read_at(self) -> bool:
        return True

    def read_at(self, descriptor: int, buffer: memoryview, offset: int, length: int) -> int:
        try:
            return _as_posix_fails(lambda: _kernel().read(descriptor, buffer[:_LONGEST_READ], offset)) if buffer else 0
        except OSError as error:
            if _code(error) != _END_OF_FILE:
                raise
            return 0

    def lock(self, descriptor: int) -> None:
        try:
            _as_posix_fails(lambda: _kernel().lock(descriptor))
        except OSError as error:
            if _code(error) == _LOCK_VIOLATION:
                raise _error(errno.EAGAIN) from error
            if error.errno == errno.EINVAL and _code(error) not in _NO_SUCH_CALL:  # Python's word for any other code
                raise _error(errno.EIO, error.strerror or "") from error
            raise

    def sync(self, descriptor: int) -> None:
        try:
            _as_posix_fails(lambda: _kernel().flush(descriptor))
        except OSError as error:
            if _code(error) in _NO_SUCH_CALL:
                raise _error(errno.ENOTSUP) from error
            raise

    def sync_directory(self, path: str) -> None:
        """Flushes a directory, which takes a right to add to it. At the top of C: a user may add only directories."""
        try:
            descriptor = _as_posix_fails(lambda: _kernel().open(path, ADD_FILE, flags=ALSO_DIRECTORIES), path)
        except PermissionError:
            descriptor = _kernel().open(path, ADD_DIRECTORY, flags=ALSO_DIRECTORIES)
        try:
            self.sync(descriptor)
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EACCES):  # only NTFS promises it
                raise
        finally:
            os.close(descriptor)

    def make_dir(self, path: str) -> None:
        _require_no_device(path)
        _create(lambda: os.mkdir(path), path)

    def remove_dir(self, path: str) -> None:
        if self.is_link(path):
            raise _error(errno.ENOTDIR)
        _as_posix_fails(lambda: os.rmdir(path), path)

    def unlink(self, path: str) -> None:
        _await_replacement(path)
        self._drop_aside(path)
        _as_posix_fails(lambda: self._unlink(path), path)

    def _drop_aside(self, path: str) -> None:
        """Deletes the old file that a replacement has set aside, or it would come back once the new one has gone."""
        if os.path.exists(aside := _aside(path)) and os.path.exists(path):
            with contextlib.suppress(FileNotFoundError):
                _as_posix_fails(lambda: self._unlink(aside), aside)

    def _unlink(self, path: str) -> None:
        """Frees the name at once, although a reader may have the file open or mapped."""
        import tempfile

        kernel, flags = _kernel(), LINK_ITSELF | (ALSO_DIRECTORIES if self.is_link(path) else 0)
        if flags == LINK_ITSELF and _is_read_only(path):  # which on POSIX does not keep a file from being deleted
            os.chmod(path, 0o666)
        with kernel.opened(path, DELETE, flags) as descriptor, contextlib.suppress(OSError):
            return kernel.delete_as_posix(descriptor)
        # That needs NTFS, and no mapping. Otherwise the file stays until its last reader closes it: so, out of the way.
        with kernel.opened(path, DELETE, flags | DELETE_ON_CLOSE) as descriptor:
            for directory in (tempfile.gettempdir(), ntpath.dirname(path)):  # the first, if it is on the same volume
                try:
                    return kernel.rename(descriptor, ntpath.join(directory, f".deleted-{new_token()}"), as_posix=False)
                except OSError as error:
                    if _code(error) == _NO_SUCH_FILE:  # another deleter was first, and the name may be a new file's
                        return

    def link(self, source: str, target: str) -> None:
        _create(lambda: os.link(source, target), source, target)

    def rename(self, source: str, target: str, overwrite: bool) -> None:
        _require_no_device(target)
        self._drop_aside(source)
        try:
            _create(lambda: (self._replace if overwrite else os.rename)(source, target), source, target)
        except PermissionError as error:
            if os.path.isdir(source):
                raise _error(
                    errno.EACCES, "access is denied, as it is while any file in the directory is open"
                ) from error
            raise

    def _replace(self, source: str, target: str) -> None:
        ends, kernel = time.monotonic() + _PATIENCE, _kernel()
        while True:
            try:
                return os.replace(source, target)
            except OSError as error:
                # It says that of a target which is open, mapped or a directory, and rightly of a read-only one.
                if _code(error) != _ACCESS_DENIED or _is_read_only(target) or time.monotonic() > ends:
                    raise
            if os.path.isdir(target) and not self.is_link(target):
                return self._replace_directory(source, target)
            with kernel.opened(source, DELETE, LINK_ITSELF | ALSO_DIRECTORIES) as file, contextlib.suppress(OSError):
                return kernel.rename(file, target, as_posix=True)
            if self._replace_in_two_steps(source, target):
                return
            time.sleep(0.002)

    def _replace_directory(self, source: str, target: str) -> None:
        if not os.path.isdir(source):
            raise _error(errno.EISDIR)
        os.rmdir(target)
        try:
            os.rename(source, target)
        except OSError:
            os.mkdir(target)
            raise

    def _replace_in_two_steps(self, source: str, target: str) -> bool:
        """A file in use that cannot be replaced can still be renamed. False if another writer got in the way."""
        if len(ntpath.basename(aside := _aside(target))) > _LONGEST_NAME:
            raise _error(errno.EBUSY, "it is in use, and its name is too long to set aside; close it, and try again")
        self._drop_aside(target)
        try:
            os.rename(target, aside)
        except (FileNotFoundError, FileExistsError):
            return False
        try:
            _log.info("replacing %s in two steps, since it is in use", target)
            os.replace(source, target)
        except BaseException as error:
            with contextlib.suppress(OSError):
                os.rename(aside, target)
            if isinstance(error, OSError) and _code(error) == _ACCESS_DENIED:
                return False
            raise
        with contextlib.suppress(OSError):
            self._drop_aside(target)
        return True


class FakeOnWindows(Posix):
    """A disk that a program has put in the place of `os`, as pyfakefs does. No other call may reach the real one."""

    has_locks = False

    def sync_directory(self, path: str) -> None:
        pass
