"""Turns a server's answer or a driver's exception into one of our errors."""

from __future__ import annotations

import contextlib
import email.utils
import re
import time
from collections.abc import Iterator, Mapping

from ... import errors
from ...core.failures import classify
from ...errors import DeadlineExceededError, OpError, UnavailableError


class ServerError(UnavailableError):
    """The server is there, and says that it cannot serve now."""


class RefusedError(ServerError):
    """The request was turned away or never sent. After any other transient failure it may still land."""

    retry_after = 0.0  # the seconds that the server has asked for


class UnreachableError(RefusedError):
    """No connection could be made."""


_BY_HTTP_STATUS: dict[int, type[OpError]] = {
    400: errors.InvalidArgumentError,
    401: errors.UnauthenticatedError,
    403: errors.PermissionDeniedError,
    404: errors.NotFoundError,
    405: errors.UnimplementedError,
    408: ServerError,
    409: errors.FailedPreconditionError,
    410: errors.NotFoundError,
    412: errors.AbortedError,
    413: errors.OutOfRangeError,
    414: errors.InvalidArgumentError,
    416: errors.OutOfRangeError,
    429: RefusedError,
    501: errors.UnimplementedError,
    503: RefusedError,
    507: errors.ResourceExhaustedError,
}
# By name, since most of these libraries are optional. The first that a class or its bases match decides.
_BY_CLASS_NAME: dict[str, type[OpError]] = {
    name: kind
    for kind, names in [
        (errors.UnauthenticatedError, "NoCredentialsError PartialCredentialsError CredentialRetrievalError"),
        (errors.UnauthenticatedError, "TokenRetrievalError RefreshError DefaultCredentialsError"),
        (errors.UnauthenticatedError, "ClientAuthenticationError HostKeyNotVerifiable"),
        (errors.InvalidArgumentError, "ParamValidationError InvalidURL"),
        (errors.FailedPreconditionError, "TooManyRedirects"),
        (UnavailableError, "ClientConnectionError ClientPayloadError ClientResponseError"),  # aiohttp
        (UnavailableError, "ConnectionError HTTPClientError IncompleteReadError"),  # botocore
        (UnavailableError, "ServiceRequestError ServiceResponseError"),  # Azure
        (UnavailableError, "TransportError"),  # httpx and google-auth
        (UnavailableError, "Timeout ChunkedEncodingError"),  # requests, under huggingface_hub before 1.0
    ]
    for name in names.split()
}
_UNKNOWN_KEYWORD = re.compile(r"unexpected keyword argument ('\w+')")
_RATE_LIMIT_RESET = re.compile(r"\br=0\s*;\s*t=(\d+)")  # the Hub's `RateLimit: "api";r=0;t=55`
TRANSIENT = (UnavailableError, DeadlineExceededError)


def _asked_wait(headers: Mapping[str, str]) -> float:
    """Gives the seconds that the headers ask a client to wait, or 0."""
    fields = {name.lower(): value for name, value in headers.items()}
    asked = fields.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", asked):
        return float(asked)
    if until := email.utils.parsedate_tz(asked):
        now = email.utils.parsedate_tz(fields.get("date", ""))  # the server's clock, since ours may differ
        return email.utils.mktime_tz(until) - (email.utils.mktime_tz(now) if now else time.time())
    return float(reset[1]) if (reset := _RATE_LIMIT_RESET.search(fields.get("ratelimit", ""))) else 0


def with_asked_wait(error: OpError, headers: Mapping[str, str] | None) -> OpError:
    """Gives the error back. If it is a refusal, its `retry_after` is set from the headers."""
    if isinstance(error, RefusedError) and headers:
        with contextlib.suppress(ValueError, OverflowError):  # a date that cannot be
            error.retry_after = _asked_wait(headers)
    return error


def http_error(status: int, detail: str = "", headers: Mapping[str, str] | None = None) -> OpError:
    """Makes the error that an HTTP status means."""
    kind = _BY_HTTP_STATUS.get(status, ServerError if status >= 500 else errors.UnknownError)
    return with_asked_wait(kind(f"the server answered {status} {' '.join(detail.split())[:300]}".rstrip()), headers)


def empty_answer() -> OpError:
    """Makes the error for a success that has no result. A store may send 200 first, and fail after that."""
    return ServerError("the server answered 200, and then gave no result")


def strong_etag(etag: str) -> str:
    """Drops the `W/` of a weak ETag. A CDN adds it on some answers only, and such an ETag never satisfies If-Match."""
    return etag.removeprefix("W/")


def quoted_etag(etag: str) -> str:
    """Gives an object's ETag as a header has it. Azure and rclone list it without its quotes."""
    return '"' + strong_etag(etag).strip('"') + '"'


def _could_not_connect(error: BaseException) -> bool:
    """Whether the error or its cause is a failure to connect. Each driver wraps that in an error of its own."""
    kinds = {kind.__name__ for each in (error, error.__cause__, error.__context__) for kind in type(each).__mro__}
    return not kinds.isdisjoint(("ConnectionRefusedError", "gaierror", "ClientConnectorError", "ConnectError"))


def classify_driver_error(error: BaseException) -> OpError:
    """Gives our error for a driver's exception, going by its HTTP status, its cause or its class."""
    if not isinstance(error, OpError):
        response = getattr(error, "response", None)
        if status := getattr(response, "status_code", None):
            return http_error(status, str(error), getattr(response, "headers", None))
        if _could_not_connect(error):
            return UnreachableError(f"{type(error).__name__}: {error}")
        for base in type(error).__mro__:
            if kind := _BY_CLASS_NAME.get(base.__name__):
                return kind(f"{type(error).__name__}: {error}")
        if unknown := _UNKNOWN_KEYWORD.search(str(error)):  # drivers hand on their options, and find out late
            return errors.WrongTypeError(f"this store has no option {unknown[1]}")
        if isinstance(error, TypeError):
            return errors.WrongTypeError(f"a storage option may have the wrong type: {error}")
    return classify(error)


@contextlib.contextmanager
def applying_options() -> Iterator[None]:
    """Reports an unexplained TypeError, ValueError or AttributeError as a wrong storage option.

    It goes around the making of a driver or its session, where only the user's settings can be wrong.
    """
    try:
        yield
    except (TypeError, ValueError, AttributeError) as error:
        if isinstance(classify_driver_error(error), errors.UnknownError):
            raise errors.InvalidArgumentError(f"a storage option is wrong or missing: {error}") from error
        raise
