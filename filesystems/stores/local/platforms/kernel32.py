"""Wraps the calls of Windows that Python does not offer."""

from __future__ import annotations

import contextlib
import ntpath
import os
from collections.abc import Iterator
from typing import Any

# From winnt.h and winbase.h.
READ, WRITE, APPEND, ADD_FILE, ADD_DIRECTORY, DELETE = 0x8000_0000, 0x4000_0000, 0x4, 0x2, 0x4, 0x1_0000
_SHARE_ALL = 7
CREATE_NEW, CREATE_ALWAYS, OPEN_EXISTING, OPEN_ALWAYS = 1, 2, 3, 4
ALSO_DIRECTORIES, DELETE_ON_CLOSE, LINK_ITSELF = 0x200_0000, 0x400_0000, 0x20_0000
_RENAME_INFO, _DISPOSITION_INFO_EX, _RENAME_INFO_EX = 3, 21, 22
_AS_POSIX = 0x3  # to either of the last two: do it, and free the name although the file is open
_EXCLUSIVE_AT_ONCE = 0x3
DELETE_PENDING, _STATUS_DELETE_PENDING = 303, 0xC000_0056
_LOCKED_BYTE = 1 << 62  # these locks bar reads, so ours lies where nobody reads


class Kernel32:
    """Calls kernel32.dll on Python's file descriptors. A failure is an OSError."""

    def __init__(self) -> None:
        import ctypes
        import msvcrt
        from ctypes import wintypes

        class Overlapped(ctypes.Structure):
            _fields_ = (("internal", ctypes.c_void_p * 2), ("offset", ctypes.c_uint64), ("event", wintypes.HANDLE))

        class RenameInfo(ctypes.Structure):  # the name follows, from `name` on
            _fields_ = (
                ("flags", wintypes.DWORD),
                ("root", wintypes.HANDLE),
                ("name_bytes", wintypes.DWORD),
                ("name", wintypes.WCHAR),
            )

        self._c: Any = ctypes
        self._runtime: Any = msvcrt
        self._overlapped, self._rename_info = Overlapped, RenameInfo
        pointer, number = ctypes.c_void_p, wintypes.DWORD
        self._dll = dll = self._c.WinDLL("kernel32", use_last_error=True)
        dll.CreateFileW.argtypes = (wintypes.LPCWSTR, number, number, pointer, number, number, pointer)
        dll.CreateFileW.restype = ctypes.c_ssize_t
        dll.ReadFile.argtypes = (pointer, pointer, number, pointer, pointer)
        dll.LockFileEx.argtypes = (pointer, number, number, number, number, pointer)
        dll.SetFileInformationByHandle.argtypes = (pointer, ctypes.c_int, pointer, number)
        dll.FlushFileBuffers.argtypes = (pointer,)
        self._last_status = self._c.WinDLL("ntdll").RtlGetLastNtStatus
        self._last_status.restype = number

    def _require(self, succeeded: object) -> None:
        if not succeeded:
            raise self._c.WinError(self._c.get_last_error())

    def _call(self, function: Any, descriptor: int, *arguments: Any) -> None:
        self._require(function(self._runtime.get_osfhandle(descriptor), *arguments))

    def open(self, path: str, access: int, disposition: int = OPEN_EXISTING, flags: int = 0) -> int:
        """Opens a binary descriptor. Unlike Python's own, it lets others rename and delete the file meanwhile."""
        handle = self._dll.CreateFileW(path, access, _SHARE_ALL, None, disposition, flags, None)
        if handle == -1 and self._last_status() == _STATUS_DELETE_PENDING:  # which would pass for a denial
            raise self._c.WinError(DELETE_PENDING)
        self._require(handle != -1)
        return int(self._runtime.open_osfhandle(handle, os.O_NOINHERIT))  # type: ignore[attr-defined,unused-ignore]

    @contextlib.contextmanager
    def opened(self, path: str, access: int, flags: int = 0) -> Iterator[int]:
        """Opens an existing file for the length of a `with` block."""
        descriptor = self.open(path, access, flags=flags)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def read(self, descriptor: int, buffer: memoryview, offset: int) -> int:
        """Reads at an offset, and gives the count."""
        c, count = self._c, self._c.c_uint32()
        start, place = c.byref(c.c_char.from_buffer(buffer)), c.byref(self._overlapped(offset=offset))
        self._call(self._dll.ReadFile, descriptor, start, len(buffer), c.byref(count), place)
        return int(count.value)

    def lock(self, descriptor: int) -> None:
        """Takes an exclusive lock, or fails at once."""
        place = self._c.byref(self._overlapped(offset=_LOCKED_BYTE))
        self._call(self._dll.LockFileEx, descriptor, _EXCLUSIVE_AT_ONCE, 0, 1, 0, place)

    def flush(self, descriptor: int) -> None:
        """Writes the file's buffers to the disk, as fsync does."""
        self._call(self._dll.FlushFileBuffers, descriptor)

    def delete_as_posix(self, descriptor: int) -> None:
        """Deletes the file so that its name is freed although others have it open."""
        self._set(descriptor, _DISPOSITION_INFO_EX, _AS_POSIX.to_bytes(4, "little"))

    def rename(self, descriptor: int, target: str, *, as_posix: bool) -> None:
        """Renames the open file. With `as_posix` it replaces a target, even one that is open."""
        name = ntpath.abspath(target).encode("utf-16-le", "surrogatepass")
        header = self._rename_info(flags=_AS_POSIX if as_posix else 0, name_bytes=len(name))
        information = bytes(header)[: self._rename_info.name.offset] + name + bytes(2)
        self._set(descriptor, _RENAME_INFO_EX if as_posix else _RENAME_INFO, information)

    def _set(self, descriptor: int, kind: int, information: bytes) -> None:
        self._call(self._dll.SetFileInformationByHandle, descriptor, kind, information, len(information))
