"""Turns whatever a backend raised into an OpError that names the operation and the path, and no credential."""

from __future__ import annotations

import errno
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar, overload

from .. import errors
from ..errors import OpError
from .redaction import without_secrets

E = TypeVar("E", bound=OpError)

_BY_BUILTIN: tuple[tuple[type[BaseException], type[OpError]], ...] = (
    (FileNotFoundError, errors.NotFoundError),
    (FileExistsError, errors.AlreadyExistsError),
    (PermissionError, errors.PermissionDeniedError),
    (IsADirectoryError, errors.IsDirectoryError),
    (NotADirectoryError, errors.NotDirectoryError),
    (TimeoutError, errors.DeadlineExceededError),
    (ConnectionError, errors.UnavailableError),
    (NotImplementedError, errors.UnimplementedError),
    (MemoryError, errors.ResourceExhaustedError),
    (UnicodeError, errors.InvalidArgumentError),
)


def classify(error: BaseException) -> OpError:
    """An OpError for any exception, with the bare cause as its message."""
    if isinstance(error, OpError):
        return error
    number = error.errno if isinstance(error, OSError) else None
    text = error.strerror if isinstance(error, OSError) and error.strerror else f"{type(error).__name__}: {error}"
    if number and number not in (errno.EISDIR, errno.ENOTDIR):
        result = errors.error_for_code(errors.code_for_errno(number), text)
    else:
        result = next((ours for builtin, ours in _BY_BUILTIN if isinstance(error, builtin)), errors.UnknownError)(text)
    result.errno = number or result.errno
    result.__cause__ = error
    return result


class FailsWith(Exception):
    """Carries the result of a call that has one even when it fails. It is raised from the real error."""

    def __init__(self, result: object) -> None:
        self.result = result


def as_status(call: str, error: BaseException) -> tuple[int, str]:
    """Gives the status code and the message of an exception, for a caller who gets no exceptions."""
    if isinstance(error, FailsWith):
        error = error.__cause__ or error
    if isinstance(error, TypeError | ValueError | OverflowError) and not isinstance(error, OpError):
        error = errors.InvalidArgumentError(f"{call}: {error}")
    ours = classify(error)
    return ours.error_code, ours.message


@overload
def described(error: E, operation: str, subject: object, target: object = None) -> E: ...
@overload
def described(error: BaseException, operation: str, subject: object, target: object = None) -> OpError: ...
def described(error: BaseException, operation: str, subject: object, target: object = None) -> OpError:
    """Classifies `error` and says what was being done, to which path or paths. The innermost description stays."""
    result = classify(error)
    if not result.__dict__.get("_described"):
        result.strerror = without_secrets(result.message)
        result.filename = paths = str(subject)
        if target is not None:
            result.filename2 = str(target)
            paths += f" to {result.filename2}"
        result.message = f"{operation} {paths}: {result.strerror}"
        result.args = (result.message,)
        result.__dict__["_described"] = True
    return result


class reporting:
    """`with reporting("delete", location):` lets only described OpErrors, and interrupts, out of the block."""

    __slots__ = ("_description",)

    def __init__(self, operation: str, subject: object, target: object = None) -> None:
        self._description = (operation, subject, target)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, Warning):  # which a filter has made an error
            result = described(error, *self._description)
            if result is not error:
                raise result from error


def require_type(name: str, value: object, kind: Any, wanted: str) -> None:
    """Raises `WrongTypeError` unless an argument is of that kind, which `wanted` says in words.

    Keeps a caller's mistake from surfacing further in, as a failure of the store or of our own code.
    """
    if not isinstance(value, kind):
        raise errors.WrongTypeError(f"{name} must be {wanted}, not {type(value).__name__}")


def require_options(options: Iterable[str], known: Sequence[str]) -> None:
    """Raises `WrongTypeError` for an option that is not known.

    For `**options` that are handed on, where Python's own error would name a function that the caller never saw.
    """
    for name in options:
        if name not in known:
            raise errors.WrongTypeError(f"there is no option {name!r}, only {', '.join(known)}")
