"""Turns whatever a backend raised into an OpError that names the operation and the path, and no credential."""

from __future__ import annotations

import errno
import re
from collections.abc import Mapping
from typing import Any

from . import errors
from .errors import OpError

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
_SECRET_OPTION = re.compile(r"secret|passw|passphrase|token|key|credential|connection_string|authorization", re.I)
_URL_PASSWORD = re.compile(r"(://[^/:@\s]*):[^/\s]*@")
_SECRET_PARAMETER = re.compile(r"((?:sig|signature|token|credential|accountkey|accesskeyid)=)[^&;\s'\"]+", re.I)
_SHORTEST_SECRET = 6  # hiding anything shorter would garble ordinary words
_secrets: set[str] = set()


def is_secret_option(name: str) -> bool:
    return _SECRET_OPTION.search(name) is not None


def remember_secrets(options: Mapping[str, Any]) -> None:
    """Notes the credentials among storage options, so that a driver's message cannot repeat them."""
    for name, value in options.items():
        if isinstance(value, Mapping):
            remember_secrets(value)
        elif isinstance(value, str) and len(value) >= _SHORTEST_SECRET and is_secret_option(str(name)):
            _secrets.add(value)


def without_credentials(url: str) -> str:
    return _SECRET_PARAMETER.sub(r"\1***", _URL_PASSWORD.sub(r"\1:***@", url))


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
    result.errno = number
    result.__cause__ = error
    return result


def described(error: BaseException, operation: str, subject: object) -> OpError:
    """Classifies `error` and says what was being done. The innermost description stays."""
    result = classify(error)
    if not result.__dict__.get("_described"):
        cause = without_credentials(result.message)
        for secret in tuple(_secrets):
            cause = cause.replace(secret, "***")
        result.message = f"{operation} {subject}: {cause}"
        result.args = (result.message,)
        result.__dict__["_described"] = True
    return result


class reporting:
    """`with reporting("delete", location):` lets only described OpErrors, and interrupts, out of the block."""

    __slots__ = ("_operation", "_subject")

    def __init__(self, operation: str, subject: object) -> None:
        self._operation = operation
        self._subject = subject

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            result = described(error, self._operation, self._subject)
            if result is not error:
                raise result from error
