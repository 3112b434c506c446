"""Moves objects' bytes directly between a socket and the caller's own memory.

A driver sends everything through one event loop, which copies each byte several times, encrypts on one core, and holds
the GIL meanwhile. Here each request has a thread and a blocking socket, which do none of that. The driver still says
where a request goes and signs it, and the loop still waits for it, with the usual deadline, retries and log.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import functools
import http.client
import os
import queue
import selectors
import socket
import ssl
import threading
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias
from urllib.parse import urlsplit

from ...errors import OpError, UnavailableError
from .http_errors import UnreachableError
from .ranges import more_than_asked

MOST_CONNECTIONS = 64
_LONGEST_IDLE = 5  # seconds; servers soon close a connection that is not used
_LONGEST_OTHER_BODY = 1 << 20  # of an answer that is not an object's bytes
_WORTH_A_CALL = 1 << 18  # bytes, which stay in the processor's cache
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)  # which costs no system call to set up

Views: TypeAlias = Sequence[memoryview]


class DeclinedError(Exception):
    """The request has had no effect, and must go the driver's way."""


class Route(NamedTuple):
    """The driver's settings for reaching its store."""

    trusted: str | None = None  # the file of certificates; None for the system's
    connect_timeout: float | None = None
    read_timeout: float | None = None


class Answer(NamedTuple):
    """An HTTP response."""

    status: int
    headers: dict[str, str]  # by their names in lower case
    body: bytes = b""  # unless it has gone into the request's room


class Request(NamedTuple):
    """An HTTP request. Its two functions run in the sending thread, so they may go through all the bytes."""

    method: str
    url: str
    headers: Callable[[], Mapping[str, str]]
    body: Views | None = None
    # Given a successful answer, it gives the memory that the body must fill exactly. It may raise, to turn it down.
    room: Callable[[Answer], Views] | None = None


def gathered(views: Views) -> Iterator[memoryview]:
    """Yields the same bytes, with small neighbours joined as they are needed, so that each is worth a system call."""
    small: list[memoryview] = []
    size = 0
    for view in views:
        if small and (size >= _WORTH_A_CALL or len(view) >= _WORTH_A_CALL):
            yield memoryview(b"".join(small))
            small, size = [], 0
        if len(view) >= _WORTH_A_CALL:
            yield view
        elif view:
            small.append(view)
            size += len(view)
    if small:
        yield memoryview(b"".join(small))


def has_proxy(url: str) -> bool:
    """Whether the environment names a proxy for the URL."""
    scheme, host = urlsplit(url)[:2]
    return bool(urllib.request.getproxies().keys() & {scheme, "all"}) and not urllib.request.proxy_bypass(host)


@functools.lru_cache(maxsize=4)
def _tls(trusted: str | None, changed_at: object) -> ssl.SSLContext:
    """Gives the TLS context for a file of certificates.

    `changed_at` only keeps a renewed file from getting the old context.
    """
    if trusted is None:
        return ssl.create_default_context()
    # As botocore's. From Python 3.13 the default one also refuses a private CA as `openssl req` makes it.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(trusted)
    return context


class _Origin(NamedTuple):
    scheme: str
    host: str
    port: int | None
    route: Route


class _Exchange:
    """One request and its answer. Another thread may `abort` it."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._socket: socket.socket | None = None
        self._is_aborted = False
        self._filling = threading.Lock()

    def abort(self) -> None:
        """Cuts the exchange short. Once this returns, nothing more is sent, or written into the request's room."""
        self._is_aborted = True
        if self._socket:
            with contextlib.suppress(OSError):  # TLS's own method would pull its state from under the other thread
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
        with self._filling:
            pass

    def _require_wanted(self) -> None:
        if self._is_aborted:
            raise ConnectionAbortedError("nobody waits for it any more")

    def carry_out(self, connection: http.client.HTTPConnection, route: Route) -> Answer:
        """Sends the request and reads its answer, connecting first if need be."""
        headers = self._request.headers()
        try:
            _connect(connection, route)
        except OSError as error:
            raise UnreachableError(f"{type(error).__name__}: {error}") from error
        self._socket = connection.sock
        try:
            self._require_wanted()
            is_sent = self._send(connection, headers)
            with connection.getresponse() as response:
                answer = self._receive(response, is_sent)
                if not (is_sent and response.isclosed()):
                    connection.close()
                return answer
        except OpError:  # some of which are ConnectionErrors too
            raise
        except (ConnectionError, TimeoutError, ssl.SSLError, http.client.HTTPException) as error:
            # http.client takes 100 headers, and each entry of an object's metadata is one.
            if type(error) is http.client.HTTPException and self._request.method == "GET":
                raise DeclinedError from error
            raise UnavailableError(f"{type(error).__name__}: {error}") from error
        finally:
            self._socket = None  # the connection may go on to serve another
            # The request views the caller's memory, and this thread holds us until after the caller has woken.
            del self._request

    def _send(self, connection: http.client.HTTPConnection, headers: Mapping[str, str]) -> bool:
        """Sends the headers and the body. False if the server has stopped listening, as it may once it has refused."""
        request, url = self._request, urlsplit(self._request.url)
        names = {name.lower() for name in headers}
        target = url.path + (url.query and f"?{url.query}")
        try:
            connection.putrequest(request.method, target, "host" in names, "accept-encoding" in names)
            for name, value in headers.items():
                connection.putheader(name, value.encode())
        except (ValueError, http.client.InvalidURL):  # whose text may quote a token. The driver has its own refusal
            raise DeclinedError from None
        if request.body is not None and "content-length" not in names:
            connection.putheader("Content-Length", str(sum(map(len, request.body))))
        connection.endheaders()
        try:
            for view in gathered(request.body or ()):
                while view:  # `sendall` would give the timeout to all of it, however well it moves
                    view = view[connection.sock.send(view) :]
        except (ConnectionError, ssl.SSLError):
            return False
        return True

    def _receive(self, response: http.client.HTTPResponse, is_sent: bool) -> Answer:
        answer = Answer(response.status, {name.lower(): value for name, value in response.getheaders()})
        if answer.status < 300 and not is_sent:
            raise ConnectionError("the server answered before it had the whole request")
        if answer.status >= 300 or not self._request.room:
            body = response.read(_LONGEST_OTHER_BODY)
            if response.length and len(body) < _LONGEST_OTHER_BODY:
                raise ConnectionError("the answer broke off")
            return answer._replace(body=body)
        views = self._request.room(answer)
        size = sum(map(len, views))
        if (response.length or 0) > size:
            raise more_than_asked()
        with self._filling:
            for view in views:
                self._require_wanted()
                while view:
                    if not (count := response.readinto(view)):
                        raise ConnectionError(f"the answer ended before its {size} bytes")
                    view = view[count:]
        if response.read(1):
            raise more_than_asked()
        return answer


def _connect(connection: http.client.HTTPConnection, route: Route) -> None:
    if connection.sock:
        with _Selector() as selector:
            selector.register(connection.sock, selectors.EVENT_READ)
            if selector.select(0):  # between requests, that can only be the server's goodbye
                connection.close()
    if not connection.sock:
        connection.connect()
        connection.sock.settimeout(route.read_timeout)


class _Line:
    """A thread with a connection. It joins `idle` after each request, and ends when it has been there for long."""

    def __init__(self, origin: _Origin, idle: collections.deque[_Line]) -> None:
        self._origin, self._idle = origin, idle
        self.jobs: queue.SimpleQueue[tuple[_Exchange, asyncio.Future[Answer]]] = queue.SimpleQueue()
        threading.Thread(target=self._run, name="tensorenv-transport", daemon=True).start()

    @functools.cached_property
    def _connection(self) -> http.client.HTTPConnection:
        scheme, host, port, route = self._origin
        if scheme == "https":
            context = _tls(route.trusted, route.trusted and os.stat(route.trusted).st_mtime_ns)
            return http.client.HTTPSConnection(host, port or 443, timeout=route.connect_timeout, context=context)
        return http.client.HTTPConnection(host, port or 80, timeout=route.connect_timeout)

    def _run(self) -> None:
        while True:
            try:
                self._serve(*self.jobs.get(timeout=_LONGEST_IDLE))
            except queue.Empty:
                with contextlib.suppress(ValueError):  # it has just been taken, and a job is on its way
                    self._idle.remove(self)
                    return self._disconnect()

    def _disconnect(self) -> None:
        if "_connection" in vars(self):
            self._connection.close()

    def _serve(self, exchange: _Exchange, waiting: asyncio.Future[Answer]) -> None:
        outcome: Answer | Exception
        try:
            outcome = exchange.carry_out(self._connection, self._origin.route)
        except Exception as error:
            self._disconnect()
            outcome = error
        try:
            waiting.get_loop().call_soon_threadsafe(self._deliver, waiting, outcome)
        finally:
            del outcome, waiting  # or an error and this frame would keep each other, and the caller's memory

    def _deliver(self, waiting: asyncio.Future[Answer], outcome: Answer | Exception) -> None:
        """Hands over the outcome. It runs on the loop, as `abort` does, which so never cuts off the next request."""
        self._idle.append(self)
        if waiting.done():
            return
        if isinstance(outcome, Exception):
            waiting.set_exception(outcome)
        else:
            waiting.set_result(outcome)


class Direct:
    """The connections to one store, in one process."""

    def __init__(self) -> None:
        self._idle: dict[_Origin, collections.deque[_Line]] = collections.defaultdict(collections.deque)
        self._room = asyncio.Semaphore(MOST_CONNECTIONS)

    def _take_line(self, origin: _Origin) -> _Line:
        idle = self._idle[origin]
        with contextlib.suppress(IndexError):
            return idle.pop()
        try:
            return _Line(origin, idle)
        except RuntimeError as error:  # no new threads at exit
            raise DeclinedError from error

    async def send(self, request: Request, route: Route) -> Answer:
        """Makes one attempt. Any status is an answer; a failure to connect or to get one is UNAVAILABLE."""
        url, exchange = urlsplit(request.url), _Exchange(request)
        async with self._room:
            waiting: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
            origin = _Origin(url.scheme, url.hostname or "", url.port, route)
            self._take_line(origin).jobs.put((exchange, waiting))
            try:
                return await waiting
            except asyncio.CancelledError:  # by the deadline, or by Ctrl-C
                exchange.abort()
                raise
            finally:
                del waiting
