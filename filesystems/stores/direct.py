"""A signed GET, sent from the caller's thread so that the socket fills the caller's memory.

The drivers' one event loop copies each byte three times, and decrypts on one core. This is only a first try: whatever
goes wrong is left to the driver's own way, which knows how to explain, refresh and retry.
"""

from __future__ import annotations

import contextlib
import functools
import http.client
import ssl
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

from ..core.logs import logger

_log = logger(__name__)
_REST_SECONDS = 60  # after a failure
_LONGEST_IDLE = 5  # servers soon close a connection that is not used
_STEP = 1 << 20


class Signed(NamedTuple):
    url: str
    headers: Mapping[str, str | bytes]
    trusted: str  # the file of the certificates that the driver trusts
    connect_timeout: float | None
    read_timeout: float | None


class _Idle(NamedTuple):
    root: tuple[str, str]
    since: float
    connection: http.client.HTTPConnection


@functools.lru_cache(maxsize=4)
def _tls(trusted: str) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=trusted)


def _close_all(idle: list[_Idle]) -> None:
    while idle:
        idle.pop().connection.close()


class Direct:
    def __init__(self) -> None:
        self._idle: list[_Idle] = []
        self._resting_until = 0.0
        weakref.finalize(self, _close_all, self._idle)

    @property
    def is_ready(self) -> bool:
        return time.monotonic() >= self._resting_until

    def _connection(self, root: tuple[str, str], trusted: str, timeout: float) -> http.client.HTTPConnection:
        with contextlib.suppress(IndexError):
            while (idle := self._idle.pop()).root != root or time.monotonic() - idle.since > _LONGEST_IDLE:
                idle.connection.close()
            return idle.connection
        if root[0] == "https":
            return http.client.HTTPSConnection(root[1], timeout=timeout, context=_tls(trusted))
        return http.client.HTTPConnection(root[1], timeout=timeout)

    def get(
        self, what: str, request: Signed, expected: Mapping[str, str], views: Sequence[memoryview], seconds: float
    ) -> bool:
        """Whether a partial answer came, whose headers start as `expected`, and filled the views."""
        url, started = urlsplit(request.url), time.monotonic()
        with contextlib.ExitStack() as on_failure:
            try:
                connection = self._connection(
                    url[:2], request.trusted, min(seconds, request.connect_timeout or seconds)
                )
                on_failure.callback(connection.close)
                connection.request("GET", url.path + (url.query and f"?{url.query}"), headers=request.headers)
                connection.sock.settimeout(min(seconds, request.read_timeout or seconds))
                response = on_failure.enter_context(connection.getresponse())
                is_as_asked = all(response.getheader(name, "").startswith(text) for name, text in expected.items())
                if not (response.status == 206 and is_as_asked and response.length == sum(map(len, views))):
                    raise ConnectionError(f"the answer is {response.status}, and not the range")
                for part in (view[at : at + _STEP] for view in views for at in range(0, len(view), _STEP)):
                    if response.readinto(part) < len(part) or time.monotonic() - started > seconds:
                        raise ConnectionError("the answer broke off, or is too slow")
            except (OSError, ValueError, http.client.HTTPException) as error:
                _log.info("%s goes through the driver, as will others for a while: %s", what, error)
                self._resting_until = time.monotonic() + _REST_SECONDS
                return False
            on_failure.pop_all()
        self._idle.append(_Idle(url[:2], time.monotonic(), connection))
        _log.debug("%s: done after %.0f ms", what, 1000 * (time.monotonic() - started))
        return True
