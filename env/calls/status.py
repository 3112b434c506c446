"""Implements tf_status.h, and is the one place where an exception becomes a status."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from filesystems.errors import Code, code_for_errno, error_for_code
from filesystems.internal import FailsWith, as_status

from ..core.values import as_str
from .handles import Handle, delete, live

P = ParamSpec("P")
T = TypeVar("T")

TF_Code = Code
TF_OK = Code.OK
TF_CANCELLED = Code.CANCELLED
TF_UNKNOWN = Code.UNKNOWN
TF_INVALID_ARGUMENT = Code.INVALID_ARGUMENT
TF_DEADLINE_EXCEEDED = Code.DEADLINE_EXCEEDED
TF_NOT_FOUND = Code.NOT_FOUND
TF_ALREADY_EXISTS = Code.ALREADY_EXISTS
TF_PERMISSION_DENIED = Code.PERMISSION_DENIED
TF_RESOURCE_EXHAUSTED = Code.RESOURCE_EXHAUSTED
TF_FAILED_PRECONDITION = Code.FAILED_PRECONDITION
TF_ABORTED = Code.ABORTED
TF_OUT_OF_RANGE = Code.OUT_OF_RANGE
TF_UNIMPLEMENTED = Code.UNIMPLEMENTED
TF_INTERNAL = Code.INTERNAL
TF_UNAVAILABLE = Code.UNAVAILABLE
TF_DATA_LOSS = Code.DATA_LOSS
TF_UNAUTHENTICATED = Code.UNAUTHENTICATED


class TF_Status(Handle):
    """The outcome of a call: a code, a message and any payloads."""

    def __init__(self) -> None:
        self._set(Code.OK, "")

    def _set(self, code: int, message: str) -> None:
        self._code = Code(code) if 0 <= code < len(Code) else Code.UNKNOWN
        self._message = message if code else ""
        self._payloads: dict[str, str | bytes] = {}

    def __repr__(self) -> str:
        return f"<TF_Status {self._code.name}{self._message and ': ' + self._message}>"


def sets_status(call: Callable[P, T]) -> Callable[P, T | Any]:
    """Puts the call's outcome in its `status`, and gives None on failure. Only a bad status, or an interrupt, raises.

    A call declares `status`, so that type checkers and `help` see it, and leaves it alone. Its result is `T | Any` and
    not `T | None`, since a caller checks the status and not the result.
    """

    @functools.wraps(call)
    def wrapper(*arguments: Any, status: Any = None, **keywords: Any) -> Any:
        if status is None and arguments and type(arguments[-1]) is TF_Status:
            status, arguments = arguments[-1], arguments[:-1]
        elif status is None and arguments:  # TFE_HandleFromDLPack is the one call in which it is not last
            at = next((n for n, each in enumerate(arguments) if isinstance(each, TF_Status)), len(arguments) - 1)
            status, arguments = arguments[at], arguments[:at] + arguments[at + 1 :]
        if type(status) is not TF_Status or status._deleted:
            live(status, TF_Status, f"the last argument of {call.__name__}")
        try:
            result = unchecked(*arguments, status=status, **keywords)
        except Exception as error:
            status._set(*as_status(call.__name__, error))
            return error.result if isinstance(error, FailsWith) else None
        if status._code:
            status._set(Code.OK, "")
        return result

    unchecked: Callable[..., T] = call
    return wrapper


def raising(call: Callable[..., T]) -> Callable[..., T]:
    """Gives the same call without a status: it raises what it would have put there."""
    return functools.partial(call.__wrapped__, status=None) if hasattr(call, "__wrapped__") else call


def called_back(callback: Callable[[TF_Status], T]) -> T:
    """Calls a user's function with a new status, and raises any error that it puts there."""
    status = TF_Status()
    result = callback(status)
    if status._code:
        raise error_for_code(status._code, status._message)
    return result


def TF_NewStatus() -> TF_Status:
    """Makes a status whose code is OK."""
    return TF_Status()


def TF_DeleteStatus(s: TF_Status | None) -> None:
    """Frees the status."""
    delete(s, TF_Status)


def TF_SetStatus(s: TF_Status, code: int, msg: str | bytes) -> None:
    """Sets the code and the message, and drops the payloads. OK keeps no message."""
    live(s, TF_Status)._set(code, as_str(msg))


def TF_SetStatusFromIOError(s: TF_Status, error_code: int, context: str | bytes) -> None:
    """Sets the code that fits an `errno` value, with `context` and the system's text as the message."""
    live(s, TF_Status)._set(code_for_errno(error_code), f"{as_str(context)}; {os.strerror(error_code)}")


def TF_SetPayload(s: TF_Status, key: str, value: str | bytes) -> None:
    """Attaches a value to the status, under a key. It does nothing to a status that is OK."""
    if live(s, TF_Status)._code:
        s._payloads[key] = value


def TF_ForEachPayload(s: TF_Status, visitor: Callable[[str, Any, Any], object], capture: Any) -> None:
    """Calls `visitor(key, value, capture)` for each payload."""
    for key, value in list(live(s, TF_Status)._payloads.items()):
        visitor(key, value, capture)


def TF_GetCode(s: TF_Status) -> Code:
    """Gives the status's code."""
    return live(s, TF_Status)._code


def TF_Message(s: TF_Status) -> str:
    """Gives the status's message, which is empty for OK."""
    return live(s, TF_Status)._message
