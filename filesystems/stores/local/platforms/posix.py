"""Gives the local backend its system calls on Linux and macOS."""

from __future__ import annotations

import _io
import errno
import functools
import os
import sys
from typing import Any

_KERNELS_ENOTSUPP = 524  # which is not meant to reach programs, and does from NFS and some FUSE mounts
UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, _KERNELS_ENOTSUPP)
MAX_BUFFERS = 1024  # IOV_MAX on Linux and the BSDs
_KEEP_SIZE = 1  # FALLOC_FL_KEEP_SIZE
_START_WRITING = 2  # SYNC_FILE_RANGE_WRITE
_SIDESTEP = 64


def has_descriptor(file: object) -> bool:
    """Whether the file is the kernel's own, and not one that a program has put in the place of `open`'s."""
    return type(file) is _io.FileIO


def has_vectored_calls() -> bool:
    """Whether `os` can read and write several buffers in one call."""
    return hasattr(os, "preadv") and hasattr(os, "writev")


@functools.cache
def _linux_libc() -> Any:
    if sys.platform != "linux" or sys.maxsize < 2**32:
        return None
    import ctypes

    libc = ctypes.CDLL(None, use_errno=True)
    libc.fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)
    libc.sync_file_range.argtypes = (ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)
    return libc


def preallocate(descriptor: int, size: int) -> None:
    """Reserves space for a file, on Linux alone. It is a hint: if space is short, the writes say so.

    `posix_fallocate`, which macOS lacks, would emulate it by writing the file twice.
    """
    if libc := _linux_libc():
        libc.fallocate(descriptor, _KEEP_SIZE, 0, size)


def start_write_back(descriptor: int, offset: int, size: int) -> None:
    """Starts writing a range to the disk, on Linux alone, to shorten the next sync.

    It does not wait, so it consumes no error that the sync must report.
    """
    if libc := _linux_libc():
        libc.sync_file_range(descriptor, offset, size, _START_WRITING)


@functools.cache
def _is_amd() -> bool:
    try:
        with open("/proc/cpuinfo", "rb") as description:
            return b"AuthenticAMD" in description.read(200)
    except OSError:
        return False


def _read_within_file(descriptor: int, buffer: memoryview, offset: int) -> int:
    """One positional read. It may be short, and use the rest of `buffer` as scratch: so, not for the end of a file.

    On AMD's processors the kernel copies five times as slowly to 1 to 31 bytes further into a page than it copies
    from. malloc puts a large array 16 bytes into a page, so that is common; reading further on and moving back is not.
    """
    if len(buffer) >= 1 << 16 and _is_amd():
        import ctypes

        address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
        if 0 < (address - offset) % 4096 < 32:
            count = os.preadv(descriptor, [buffer[_SIDESTEP:]], offset)
            ctypes.memmove(address, address + _SIDESTEP, count)
            return count
    return os.preadv(descriptor, [buffer], offset)


class Posix:
    """The file operations that differ between platforms. Those without a docstring do as their namesakes in `os` do."""

    has_modes = True  # an owner, a group and permission bits
    has_locks = True
    renames_exclusively = False  # `rename` refuses a target that exists

    def stat(self, path: str) -> os.stat_result:
        return os.stat(path)

    def scan(self, path: str) -> Any:
        """Gives a context manager for the directory's entries, as `os.scandir` does."""
        return os.scandir(path)

    def real_path(self, path: str) -> str:
        return os.path.realpath(path)

    def is_link(self, path: str | os.DirEntry[str]) -> bool:
        return os.path.islink(path) if isinstance(path, str) else path.is_symlink()

    def open(self, path: str, mode: str) -> Any:
        """Opens an unbuffered file."""
        return open(path, mode, buffering=0)

    def open_descriptor(self, path: str, flags: int) -> int:
        """Opens a descriptor, with the flags of `os.open`."""
        return os.open(path, flags, 0o666)

    def can_read_at(self) -> bool:
        """Whether `read_at` works here."""
        return has_vectored_calls()

    def read_at(self, descriptor: int, buffer: memoryview, offset: int, length: int) -> int:
        """One read, which may be short, of a file that had `length` bytes."""
        if offset + len(buffer) <= length:
            return _read_within_file(descriptor, buffer[: 1 << 30], offset)
        return os.preadv(descriptor, [buffer[: 1 << 30]], offset)

    def lock(self, descriptor: int) -> None:
        """Locks the file until the descriptor is closed. Raises BlockingIOError if another has the lock."""
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def sync(self, descriptor: int) -> None:
        """Waits until the file's bytes are on the disk."""
        if sys.platform == "darwin":  # where fsync stops at the drive's cache
            import fcntl

            try:
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
                return
            except OSError as error:
                if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):
                    raise
        os.fsync(descriptor)

    def sync_directory(self, path: str) -> None:
        """Waits until the directory's entries are on the disk, where the mount has a way to."""
        descriptor = os.open(path, os.O_RDONLY)
        try:
            self.sync(descriptor)
        except OSError as error:
            if error.errno not in (*UNSUPPORTED, errno.EINVAL):  # some mounts have no such operation
                raise
        finally:
            os.close(descriptor)

    def make_dir(self, path: str) -> None:
        os.mkdir(path)

    def remove_dir(self, path: str) -> None:
        os.rmdir(path)

    def unlink(self, path: str) -> None:
        os.unlink(path)

    def link(self, source: str, target: str) -> None:
        os.link(source, target)

    def rename(self, source: str, target: str, overwrite: bool) -> None:
        """Renames a file or a directory. `overwrite=False` is obeyed only where `renames_exclusively`."""
        os.replace(source, target)
