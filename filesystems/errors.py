"""TensorFlow's status codes, as exceptions that are also the builtins a Python user would catch."""

from __future__ import annotations

import enum
import errno
import io
from typing import Any, Final

__all__ = [
    "ABORTED",
    "ALREADY_EXISTS",
    "CANCELLED",
    "DATA_LOSS",
    "DEADLINE_EXCEEDED",
    "FAILED_PRECONDITION",
    "INTERNAL",
    "INVALID_ARGUMENT",
    "NOT_FOUND",
    "OK",
    "OUT_OF_RANGE",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "UNAUTHENTICATED",
    "UNAVAILABLE",
    "UNIMPLEMENTED",
    "UNKNOWN",
    "AbortedError",
    "AlreadyExistsError",
    "CancelledError",
    "Code",
    "DataLossError",
    "DeadlineExceededError",
    "FailedPreconditionError",
    "InternalError",
    "InvalidArgumentError",
    "NotFoundError",
    "OpError",
    "OutOfRangeError",
    "PermissionDeniedError",
    "ResourceExhaustedError",
    "UnauthenticatedError",
    "UnavailableError",
    "UnimplementedError",
    "UnknownError",
    "code_for_errno",
    "error_for_code",
]


class Code(enum.IntEnum):
    """The status codes, with TensorFlow's numbers."""

    OK = 0
    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16


# As `tf.errors` has them.
OK: Final = Code.OK
CANCELLED: Final = Code.CANCELLED
UNKNOWN: Final = Code.UNKNOWN
INVALID_ARGUMENT: Final = Code.INVALID_ARGUMENT
DEADLINE_EXCEEDED: Final = Code.DEADLINE_EXCEEDED
NOT_FOUND: Final = Code.NOT_FOUND
ALREADY_EXISTS: Final = Code.ALREADY_EXISTS
PERMISSION_DENIED: Final = Code.PERMISSION_DENIED
RESOURCE_EXHAUSTED: Final = Code.RESOURCE_EXHAUSTED
FAILED_PRECONDITION: Final = Code.FAILED_PRECONDITION
ABORTED: Final = Code.ABORTED
OUT_OF_RANGE: Final = Code.OUT_OF_RANGE
UNIMPLEMENTED: Final = Code.UNIMPLEMENTED
INTERNAL: Final = Code.INTERNAL
UNAVAILABLE: Final = Code.UNAVAILABLE
DATA_LOSS: Final = Code.DATA_LOSS
UNAUTHENTICATED: Final = Code.UNAUTHENTICATED

_TENSORFLOW_ARGUMENTS = ("node_def", "op", "message", "error_code")


class OpError(OSError):
    """A failure with a status code. `message` names the operation, the path and the cause.

    The last two are also in `filename` and `strerror`. `errno` is the system's, or the one that a disk would give.
    Make one from a message, or from TensorFlow's `(node_def, op, message)`.
    """

    error_code: int = Code.UNKNOWN
    _usual_errno = errno.EIO

    def __init__(self, *arguments: Any, **named: Any) -> None:
        is_bare_message = len(arguments) == 1 and not named
        given = dict(zip(("message",) if is_bare_message else _TENSORFLOW_ARGUMENTS, arguments, strict=False)) | named
        if unknown := given.keys() - set(_TENSORFLOW_ARGUMENTS):
            raise TypeError(f"{type(self).__name__}() has no argument {unknown.pop()!r}")
        if given and "message" not in given:
            raise TypeError(f"{type(self).__name__}() takes a message, or (node_def, op, message)")
        self.message: str = given.get("message", "")
        super().__init__(self.message)
        self.node_def, self.op = given.get("node_def"), given.get("op")
        self.errno, self.strerror = self._usual_errno, self.message
        if type(self) is OpError:
            self.error_code = given.get("error_code", Code.UNKNOWN)

    def __str__(self) -> str:
        return str(self.message)

    def _state(self) -> dict[str, Any]:
        return self.__dict__ | {name: getattr(self, name) for name in ("errno", "strerror", "filename", "filename2")}

    def __copy__(self) -> OpError:
        twin = type(self)(self.message)
        twin.__setstate__(self._state() | {"__cause__": self.__cause__})
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        import pickle

        state = self._state()
        if self.__cause__ is not None:
            # A driver's exception may hold a socket, or fail only when it is rebuilt.
            try:
                state["__cause__"] = pickle.loads(pickle.dumps(self.__cause__))
            except Exception:
                state["__cause__"] = RuntimeError(f"{type(self.__cause__).__name__}, which cannot be pickled")
        return type(self), (self.message,), state


class CancelledError(OpError):
    """The operation was cancelled."""

    error_code = Code.CANCELLED
    _usual_errno = errno.ECANCELED


class UnknownError(OpError):
    """A failure that no other code describes."""

    error_code = Code.UNKNOWN


class InvalidArgumentError(OpError, ValueError):
    """An argument is wrong, whatever the state of the store."""

    error_code = Code.INVALID_ARGUMENT
    _usual_errno = errno.EINVAL


class DeadlineExceededError(OpError, TimeoutError):
    """The operation ran out of time."""

    error_code = Code.DEADLINE_EXCEEDED
    _usual_errno = errno.ETIMEDOUT


class NotFoundError(OpError, FileNotFoundError):
    """A file, a directory or something else that was asked for does not exist."""

    error_code = Code.NOT_FOUND
    _usual_errno = errno.ENOENT


class AlreadyExistsError(OpError, FileExistsError):
    """What was to be created exists already."""

    error_code = Code.ALREADY_EXISTS
    _usual_errno = errno.EEXIST


class PermissionDeniedError(OpError, PermissionError):
    """The caller is not allowed to do that."""

    error_code = Code.PERMISSION_DENIED
    _usual_errno = errno.EACCES


class ResourceExhaustedError(OpError):
    """Space, memory, a quota or another resource has run out."""

    error_code = Code.RESOURCE_EXHAUSTED
    _usual_errno = errno.ENOSPC


class FailedPreconditionError(OpError):
    """Things are not in the state that the operation needs, as when a path is a directory and not a file."""

    error_code = Code.FAILED_PRECONDITION
    _usual_errno = errno.EBUSY


class AbortedError(OpError):
    """The operation was given up, most often because another writer came between."""

    error_code = Code.ABORTED
    _usual_errno = errno.EDEADLK


class OutOfRangeError(OpError):
    """A position or a size is beyond the valid range, as past the end of a file."""

    error_code = Code.OUT_OF_RANGE
    _usual_errno = errno.ERANGE


class UnimplementedError(OpError, NotImplementedError):
    """The store or the format does not support the operation."""

    error_code = Code.UNIMPLEMENTED
    _usual_errno = errno.ENOTSUP


class InternalError(OpError):
    """Something that should always hold does not."""

    error_code = Code.INTERNAL


class UnavailableError(OpError, ConnectionError):
    """The store cannot be reached, or cannot serve the request for now."""

    error_code = Code.UNAVAILABLE
    _usual_errno = errno.ECONNABORTED


class DataLossError(OpError):
    """Stored data is damaged or incomplete."""

    error_code = Code.DATA_LOSS


class UnauthenticatedError(OpError, PermissionError):
    """The store has got no valid credentials."""

    error_code = Code.UNAUTHENTICATED
    _usual_errno = errno.EACCES


_CLASS_BY_CODE = {cls.error_code: cls for cls in OpError.__subclasses__()}


# FAILED_PRECONDITION covers several situations for which Python has builtins of their own.
class IsDirectoryError(FailedPreconditionError, IsADirectoryError):
    """A path is a directory, where a file is needed."""

    _usual_errno = errno.EISDIR


class NotDirectoryError(FailedPreconditionError, NotADirectoryError):
    """A path is a file, where a directory is needed."""

    _usual_errno = errno.ENOTDIR


class NotEmptyError(FailedPreconditionError):
    """A directory has entries, where an empty one is needed."""

    _usual_errno = errno.ENOTEMPTY


class ClosedFileError(FailedPreconditionError, ValueError):
    """A file was used after it had been closed."""

    _usual_errno = errno.EBADF


class WrongModeError(PermissionDeniedError, io.UnsupportedOperation):
    """A read of a file that was opened for writing, or the reverse."""

    _usual_errno = errno.EBADF


class UnknownCodecError(InvalidArgumentError, LookupError):
    """An `encoding` or an `errors` that Python does not know."""


class WrongTypeError(InvalidArgumentError, TypeError):
    """An argument of the wrong type, or an option that does not exist."""


class ReplacedError(AbortedError):
    """What was being read has been replaced or removed, so reading it again from the start may work."""


class UnseenError(PermissionDeniedError):
    """The credentials may not learn whether a file exists, though they may be allowed to write it."""


class MissingBucketError(NotFoundError):
    """The bucket itself does not exist, as opposed to a file in it."""


class StoreWarning(UserWarning):
    """Work goes on, though the store may not be what the user takes it for."""


_ERRNO_NAMES = {
    Code.CANCELLED: "ECANCELED",
    Code.INVALID_ARGUMENT: "E2BIG EDESTADDRREQ EDOM EFAULT EILSEQ EINVAL ENAMETOOLONG ENOPROTOOPT ENOSTR ENOTSOCK "
    "ENOTTY EPROTOTYPE ESPIPE",
    Code.DEADLINE_EXCEEDED: "ETIME ETIMEDOUT",
    Code.NOT_FOUND: "ENODEV ENOENT ENXIO ESRCH",
    Code.ALREADY_EXISTS: "EADDRNOTAVAIL EALREADY EEXIST",
    Code.PERMISSION_DENIED: "EACCES EPERM EROFS",
    Code.RESOURCE_EXHAUSTED: "EDQUOT EMFILE EMLINK ENFILE ENOBUFS ENODATA ENOMEM ENOSPC ENOSR EUSERS",
    Code.FAILED_PRECONDITION: "EADDRINUSE EBADF EBUSY ECHILD EISCONN EISDIR ENOTBLK ENOTCONN ENOTDIR ENOTEMPTY EPIPE "
    "ESHUTDOWN ETXTBSY",
    Code.ABORTED: "EDEADLK EDEADLOCK ESTALE",
    Code.OUT_OF_RANGE: "EFBIG EOVERFLOW ERANGE",
    Code.UNIMPLEMENTED: "EAFNOSUPPORT ENOSYS ENOTSUP EOPNOTSUPP EPFNOSUPPORT EPROTONOSUPPORT ESOCKTNOSUPPORT EXDEV",
    Code.UNAVAILABLE: "EAGAIN ECONNABORTED ECONNREFUSED ECONNRESET EHOSTDOWN EHOSTUNREACH EINTR ENETDOWN ENETRESET "
    "ENETUNREACH ENOLCK ENOLINK ENONET EWOULDBLOCK",
}
_CODE_BY_ERRNO = {
    getattr(errno, name): code for code, names in _ERRNO_NAMES.items() for name in names.split() if hasattr(errno, name)
}


def code_for_errno(number: int) -> Code:
    """The status code that TensorFlow gives for a system error number."""
    return _CODE_BY_ERRNO.get(number, Code.UNKNOWN) if number else Code.OK


def error_for_code(code: int, message: str) -> OpError:
    """The exception for a status code other than OK."""
    return _CLASS_BY_CODE.get(code, UnknownError)(message)
