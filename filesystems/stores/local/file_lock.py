"""Provides the local disk's lock, which the kernel frees when its holder dies."""

from __future__ import annotations

import contextlib
import errno
import os

from ...core import lifecycle
from ...core.backend import Lock
from ...errors import UnimplementedError
from .platforms import UNSUPPORTED, system

_descriptors: set[int] = set()


@lifecycle.after_fork
def _forget_parent_locks() -> None:
    # A forked data loader would otherwise keep its dead parent's flock alive.
    while _descriptors:
        os.close(_descriptors.pop())


class FileLock(Lock):
    """An exclusive kernel lock on a file, which is created to take the lock and removed to release it."""

    _descriptor = -1

    def __init__(self, path: str) -> None:
        self._path = os.path.abspath(path)
        self._pid = os.getpid()

    def try_acquire(self) -> bool:
        """Takes the lock if it is free.

        It holds the file open only for reading where it can: a mounted bucket can neither reopen nor remove one being
        written.
        """
        self.was_abandoned = False
        try:
            os.close(system().open_descriptor(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL))
        except FileExistsError:
            self.was_abandoned = True
        try:
            return self._lock(os.O_RDONLY)
        except OSError as error:
            if error.errno != errno.EBADF:
                raise
        return self._lock(os.O_RDWR)  # which NFS demands for an exclusive lock

    def _lock(self, access: int) -> bool:
        try:
            descriptor = system().open_descriptor(self._path, access)
        except FileNotFoundError:
            if os.path.islink(self._path):
                raise
            return False  # its holder has just let go
        try:
            system().lock(descriptor)
            # The last holder may have removed the file between our open and our lock.
            if os.fstat(descriptor).st_ino == os.stat(self._path).st_ino:
                self._descriptor = descriptor
                _descriptors.add(descriptor)
                return True
        except (BlockingIOError, FileNotFoundError):
            pass
        except OSError as error:
            if error.errno not in (*UNSUPPORTED, errno.ENOLCK, errno.EINVAL):
                raise
            if not os.fstat(descriptor).st_size:  # ours, not a lease
                with contextlib.suppress(FileNotFoundError):
                    system().unlink(self._path)
            raise UnimplementedError("this mount has no locks") from error
        finally:
            if self._descriptor != descriptor:
                os.close(descriptor)
        return False

    def release(self, *, leave_file: bool = False) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor in _descriptors and self._pid == os.getpid():
            try:
                if not leave_file:
                    with contextlib.suppress(OSError):
                        system().unlink(self._path)
            finally:
                _descriptors.remove(descriptor)
                os.close(descriptor)

    def __del__(self) -> None:
        self.release(leave_file=True)
