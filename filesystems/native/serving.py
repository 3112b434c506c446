"""Answers the calls that `bridge.c` makes from C into Python."""

from __future__ import annotations

import ctypes
import gc
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from ..core import lifecycle
from ..core.failures import FailsWith, as_status
from ..errors import ClosedFileError, OpError
from ..streams.writing import WritableFile
from .forking import refuse_half_imported_modules

_WRITING = (".append_some", ".flush", ".sync", ".close")


class _Reply(NamedTuple):
    """The result of a call, in the fixed fields that C reads."""

    is_kept: bool = False
    kept: object = None
    data: bytes | memoryview = b""
    first: int = 0
    second: int = 0
    third: int = 0


def _lay_out(result: Any) -> _Reply:
    """Puts a function's result into the fields of a `_Reply`, according to its type."""
    match result:
        case None:
            return _Reply()
        case int():
            return _Reply(first=result)
        case tuple():
            return _Reply(False, None, b"", *result[:3])
        case memoryview():
            return _Reply(True, result, result)
        case str():
            return _lay_out([result])
        case list():  # of texts, which C gets end to end
            texts = b"".join(os.fsencode(text).partition(b"\0")[0] + b"\0" for text in result)
            return _Reply(True, texts, texts, len(result))
    return _Reply(True, result, first=result.tell() if isinstance(result, WritableFile) else 0)


class Server:
    """Runs the calls that come from C, and turns their results and exceptions into plain values.

    `find` gives the function for a name. `flush` and `shut_gate` are the addresses of two functions in C.
    """

    def __init__(self, find: Callable[[str], Callable[..., Any]], flush: int, shut_gate: int, is_embedded: int) -> None:
        self._find = find
        self._flush_writers = ctypes.CFUNCTYPE(None, ctypes.c_bool)(flush)
        self._shut_gate = ctypes.CFUNCTYPE(None)(shut_gate)
        self._late_write: threading.Thread | None = None
        self._is_embedded = is_embedded
        self._is_exiting = False
        lifecycle.settle_at_exit(self)
        lifecycle.after_fork(refuse_half_imported_modules)
        lifecycle.after_fork(lambda: lifecycle.settle_at_exit(self))

    def main_thread(self) -> tuple[int | None]:
        """Gives the id of Python's main thread."""
        return (threading.main_thread().ident,)

    def answer(self, name: str, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """Runs one call, and gives its status code, its message, and the fields of a `_Reply`.

        A name that begins with a dot is a method of the first argument.
        """
        try:
            return 0, b"", *_lay_out(self._perform(name, arguments))
        except Exception as error:
            code, message = as_status(name.lstrip("."), error)
            loses_data = name in _WRITING and not isinstance(error, ClosedFileError)
            if loses_data and self._is_exiting:  # nobody is left to look at a status
                print(f"tensorenv: failed at exit: {message}", file=sys.stderr)
            text = message.replace("\0", "\\0").encode(errors="backslashreplace")
            return code, text, *_lay_out(error.result if isinstance(error, FailsWith) else None)

    def _perform(self, name: str, arguments: tuple[Any, ...]) -> Any:
        if name == "exit":  # of a program in which Python never shuts down
            return lifecycle.settle_all(last_round=True)
        if name in _WRITING and lifecycle.is_store_thread():
            return self._write_later(name[1:], arguments[0], [bytes(data) for data in arguments[1:]])
        if name.startswith("."):
            return getattr(arguments[0], name[1:])(*arguments[1:])
        return self._find(name)(*arguments)

    def _write_later(self, method: str, file: WritableFile, data: list[bytes]) -> int:
        """Hands a write to a new thread, which keeps the order of such writes, and gives the count of bytes.

        It is needed when garbage collection finds TensorFlow's writer on the thread that would have to make the
        request.
        """

        def write(earlier: threading.Thread | None) -> None:
            if earlier:
                earlier.join()
            try:
                getattr(file, method.removesuffix("_some"))(*data)
            except OpError as error:
                print(f"tensorenv: failed to write a file that was left open: {error}", file=sys.stderr)

        thread = threading.Thread(target=write, args=(self._late_write,), daemon=False)
        thread.start()
        self._late_write = thread
        return sum(map(len, data))

    def settle(self, last_round: bool) -> None:
        """At exit, has C flush its writers. The last round also stops further calls, unless Python is embedded."""
        self._is_exiting = True
        was_collecting = gc.isenabled()
        gc.disable()  # or a writer could be freed while C goes through them
        try:
            self._flush_writers(last_round)
        finally:
            if was_collecting:
                gc.enable()
        if last_round and not self._is_embedded:
            self._shut_gate()
