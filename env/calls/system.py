"""Implements the rest of env.h: clocks, temporary files, threads and shared libraries."""

from __future__ import annotations

import ctypes
import dataclasses
import os
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any

from filesystems.errors import NotFoundError
from filesystems.internal import PathArg, as_text, reporting

from ..core.values import as_str
from .files import TF_StringStream
from .handles import Handle, delete
from .status import TF_Status, sets_status

_setting_stack_size = threading.Lock()


def TF_NowNanos() -> int:
    """Gives the nanoseconds since the Unix epoch."""
    return time.time_ns()


def TF_NowMicros() -> int:
    """Gives the microseconds since the Unix epoch."""
    return time.time_ns() // 1000


def TF_NowSeconds() -> int:
    """Gives the seconds since the Unix epoch."""
    return time.time_ns() // 10**9


def _temp_directory() -> str:
    named = (os.environ.get(variable) for variable in ("TEST_TMPDIR", "TMPDIR", "TMP"))
    return next((path for path in named if path and os.path.isdir(path)), None) or tempfile.gettempdir()


def TF_GetLocalTempDirectories() -> TF_StringStream:
    """Gives one directory: the first that exists of $TEST_TMPDIR, $TMPDIR and $TMP, or else Python's."""
    return TF_StringStream([os.path.join(_temp_directory(), "")])


def TF_GetTempFileName(extension: str | bytes | None) -> str:
    """Creates an empty file of a new name in the temporary directory, and gives its path."""
    directory = _temp_directory()
    with reporting("create a file in", directory):
        descriptor, name = tempfile.mkstemp(f".{as_text(extension)}" if extension else "", "tmp_file_", directory)
    os.close(descriptor)
    return name


@dataclasses.dataclass
class TF_ThreadOptions:
    """The settings for `TF_StartThread`. Only `stack_size` has an effect, since Python can set no other."""

    stack_size: int = 0
    guard_size: int = 0
    numa_node: int = -1


class TF_Thread(Handle):
    """A thread that has been started, for `TF_JoinThread`."""

    def __init__(self, thread: threading.Thread) -> None:
        self._thread = thread

    def _release(self) -> None:
        self._thread.join()


def TF_DefaultThreadOptions() -> TF_ThreadOptions:
    """Gives options that leave every setting to the system."""
    return TF_ThreadOptions()


def TF_StartThread(
    options: TF_ThreadOptions | None, thread_name: str | bytes, work_func: Callable[[Any], object], param: Any
) -> TF_Thread:
    """Starts a thread that calls `work_func(param)`."""
    thread = threading.Thread(target=work_func, name=as_str(thread_name), args=(param,))
    with _setting_stack_size:
        usual = threading.stack_size(options.stack_size if options else 0)
        try:
            thread.start()
        finally:
            threading.stack_size(usual)
    return TF_Thread(thread)


def TF_JoinThread(thread: TF_Thread | None) -> None:
    """Waits for the thread, and frees the handle."""
    delete(thread, TF_Thread)


@sets_status
def TF_LoadSharedLibrary(library_filename: PathArg, status: TF_Status) -> ctypes.CDLL:
    """Loads a shared library through ctypes. Any failure to load it is NOT_FOUND."""
    name = as_text(library_filename)
    try:
        return ctypes.CDLL(name)
    except OSError as error:
        raise NotFoundError(f"load {name}: {error}") from error


@sets_status
def TF_GetSymbolFromLibrary(
    handle: ctypes.CDLL, symbol_name: str | bytes, status: TF_Status
) -> ctypes._NamedFuncPointer:
    """Gives a library's symbol as a ctypes function pointer, or NOT_FOUND."""
    if not isinstance(handle, ctypes.CDLL):
        raise TypeError(f"the handle must come from TF_LoadSharedLibrary, not be a {type(handle).__name__}")
    try:
        return handle[as_str(symbol_name)]
    except AttributeError as error:
        raise NotFoundError(f"look up {symbol_name!r}: {error}") from error
