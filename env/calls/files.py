"""Works on files and directories of any store, by the calls of env.h and some more in the same style."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from filesystems import internal as fs
from filesystems.errors import OutOfRangeError
from filesystems.internal import (
    FailsWith,
    PathArg,
    RandomAccessFile,
    TreeRemoval,
    WritableFile,
    WriteMode,
    as_text,
    locate,
)

from ..core.values import Data, Memory
from .handles import Handle, delete, first_bytes, live
from .status import TF_Status, sets_status


class TF_FileStatistics(NamedTuple):
    """A path's length in bytes, its modification time in nanoseconds, and whether it is a directory."""

    length: int
    mtime_nsec: int
    is_directory: bool


class TF_StringStream(Handle):
    """A sequence of strings, to be read by `TF_StringStreamNext` or by iterating over it."""

    def __init__(self, strings: Iterable[str]) -> None:
        self._strings = iter(strings)

    def __iter__(self) -> Iterator[str]:
        return live(self, TF_StringStream)._strings


class TF_WritableFileHandle(Handle):
    """A file that is open for writing, from `TF_NewWritableFile` or `TF_NewAppendableFile`."""

    def __init__(self, file: WritableFile) -> None:
        self._file = file

    def _release(self) -> None:
        self._file.close()


class TF_RandomAccessFileHandle(Handle):
    """A file that is open for reading at any offset, from `TF_NewRandomAccessFile`."""

    def __init__(self, file: RandomAccessFile) -> None:
        self._file = file

    def _release(self) -> None:
        self._file.close()


def TF_StringStreamNext(list: TF_StringStream) -> str | None:
    """Gives the next string, or None at the end."""
    return next(iter(live(list, TF_StringStream)), None)


def TF_StringStreamDone(list: TF_StringStream | None) -> None:
    """Frees the stream."""
    delete(list, TF_StringStream)


@sets_status
def TF_CreateDir(dirname: PathArg, status: TF_Status) -> None:
    """Makes one directory. It gives ALREADY_EXISTS if anything has that name."""
    fs.create_dir(locate(dirname))


@sets_status
def TF_RecursivelyCreateDir(dirname: PathArg, status: TF_Status) -> None:
    """Makes a directory and its missing parents."""
    fs.create_dirs(locate(dirname))


@sets_status
def TF_DeleteDir(dirname: PathArg, status: TF_Status) -> None:
    """Removes an empty directory."""
    fs.delete_dir(locate(dirname))


@sets_status
def TF_DeleteFile(filename: PathArg, status: TF_Status) -> None:
    """Removes a file."""
    fs.delete_file(locate(filename))


@sets_status
def TF_DeleteRecursively(dirname: PathArg, status: TF_Status) -> tuple[int, int]:
    """Removes a whole tree. Gives how many files and how many directories were not deleted, on failure too."""
    return TreeRemoval().run_counting(locate(dirname), file_as_parent_is_missing=True)


@sets_status
def TF_FileStat(filename: PathArg, status: TF_Status) -> TF_FileStatistics:
    """Gives a path's length and modification time, and whether it is a directory."""
    return TF_FileStatistics(*fs.stat(locate(filename))[:3])


@sets_status
def TF_FileExists(filename: PathArg, status: TF_Status) -> bool:
    """Gives True if the path exists. Otherwise the status has the reason, which for a missing path is NOT_FOUND."""
    fs.stat(locate(filename))
    return True


@sets_status
def TF_IsDirectory(filename: PathArg, status: TF_Status) -> bool:
    """Tells whether the path is a directory. A missing path is NOT_FOUND."""
    return fs.stat(locate(filename)).is_directory


@sets_status
def TF_GetFileSize(filename: PathArg, status: TF_Status) -> int:
    """Gives a file's length in bytes. It refuses a directory."""
    return fs.file_size(locate(filename))


@sets_status
def TF_GetChildren(filename: PathArg, status: TF_Status) -> TF_StringStream:
    """Gives the names of a directory's files and subdirectories. On failure it gives an empty stream."""
    try:
        return TF_StringStream(fs.children(locate(filename)))
    except Exception as error:
        raise FailsWith(TF_StringStream(())) from error


@sets_status
def TF_GetMatchingPaths(pattern: PathArg, status: TF_Status) -> TF_StringStream:
    """Gives the paths that match a glob pattern."""
    return TF_StringStream(fs.glob(as_text(pattern)))


@sets_status
def TF_RenameFile(src: PathArg, dst: PathArg, status: TF_Status) -> None:
    """Moves a file. It replaces a file at `dst`, and refuses a directory on either side."""
    fs.rename(locate(src), locate(dst))


@sets_status
def TF_CopyFile(src: PathArg, dst: PathArg, status: TF_Status) -> None:
    """Copies a file. It replaces a file at `dst`, and refuses a directory on either side."""
    fs.copy_file(locate(src), locate(dst))


@sets_status
def TF_NewWritableFile(filename: PathArg, status: TF_Status) -> TF_WritableFileHandle:
    """Opens a file for writing from its start, in place of any file of that name."""
    return TF_WritableFileHandle(WritableFile(locate(filename)))


@sets_status
def TF_NewAppendableFile(filename: PathArg, status: TF_Status) -> TF_WritableFileHandle:
    """Opens a file for writing at its end. It gives UNIMPLEMENTED on a store that cannot append."""
    return TF_WritableFileHandle(WritableFile(locate(filename), WriteMode.APPEND))


@sets_status
def TF_AppendWritableFile(handle: TF_WritableFileHandle, data: Data | None, length: int, status: TF_Status) -> None:
    """Writes the first `length` bytes of `data` at the end of the file."""
    live(handle, TF_WritableFileHandle)._file.append(first_bytes(data, length))


@sets_status
def TF_TellWritableFile(handle: TF_WritableFileHandle, status: TF_Status) -> int:
    """Gives the offset at which the next write will go."""
    return live(handle, TF_WritableFileHandle)._file.tell()


@sets_status
def TF_FlushWritableFile(handle: TF_WritableFileHandle, status: TF_Status) -> None:
    """Lets other clients see what was written."""
    live(handle, TF_WritableFileHandle)._file.flush()


@sets_status
def TF_SyncWritableFile(handle: TF_WritableFileHandle, status: TF_Status) -> None:
    """Flushes the file, and makes what was written survive a power cut."""
    live(handle, TF_WritableFileHandle)._file.sync()


@sets_status
def TF_CloseWritableFile(handle: TF_WritableFileHandle, status: TF_Status) -> None:
    """Finishes and closes the file. It frees the handle even if that fails."""
    delete(live(handle, TF_WritableFileHandle), TF_WritableFileHandle)


@sets_status
def TF_NewRandomAccessFile(filename: PathArg, status: TF_Status) -> TF_RandomAccessFileHandle:
    """Opens a file for reading at any offset."""
    return TF_RandomAccessFileHandle(RandomAccessFile(locate(filename)))


@sets_status
def TF_ReadRandomAccessFile(
    handle: TF_RandomAccessFileHandle, offset: int, n: int, buffer: Memory | None, status: TF_Status
) -> int:
    """Reads into `buffer` and gives the count. Fewer than `n` bytes is OUT_OF_RANGE, and they are still delivered."""
    file, view = live(handle, TF_RandomAccessFileHandle)._file, first_bytes(buffer, n)
    if view.readonly:
        raise TypeError("the buffer must be writable")
    if (count := file.read_into(operator.index(offset), view)) < n:
        raise FailsWith(count) from OutOfRangeError(
            f"read {file.location}: only {count} of {n} bytes are at offset {offset}"
        )
    return count


@sets_status
def TF_CloseRandomAccessFile(handle: TF_RandomAccessFileHandle, status: TF_Status) -> None:
    """Closes the file, and frees the handle."""
    delete(live(handle, TF_RandomAccessFileHandle), TF_RandomAccessFileHandle)


@sets_status
def TF_NewReadOnlyMemoryRegionFromFile(filename: PathArg, status: TF_Status) -> memoryview:
    """Gives a read-only view of a whole file: mapped where the store can, downloaded elsewhere."""
    return fs.memory_region(locate(filename))
