"""An HTTP proxy on loopback that records requests, and can drop, delay or refuse them."""

import contextlib
import dataclasses
import functools
import http.client
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlencode


@dataclasses.dataclass(frozen=True)
class Message:
    """A request. The names of its headers are in lower case."""

    method: str
    target: str
    headers: dict = dataclasses.field(default_factory=dict)
    body: bytes = b""

    @property
    def path(self):
        return unquote(self.target.partition("?")[0])

    @property
    def query(self):
        return dict(parse_qsl(self.target.partition("?")[2], keep_blank_values=True))

    def asking(self, **changes):
        """The same with another query. None leaves a parameter out."""
        query = {name: value for name, value in (self.query | changes).items() if value is not None}
        return dataclasses.replace(self, target=f"{self.target.partition('?')[0]}?{urlencode(query, quote_via=quote)}")

    def without(self, *names):
        return dataclasses.replace(self, headers={name: v for name, v in self.headers.items() if name not in names})


class Answer(NamedTuple):
    status: int
    headers: dict = {}  # noqa: RUF012
    body: bytes = b""


class Request(NamedTuple):
    method: str
    url: str
    answered_bytes: int
    sent_bytes: int


class Proxy(ThreadingHTTPServer):
    """`fault(method, url)` returns None, an HTTP status, "drop", "stall", "lose answer", "cut answer" or "late".

    A late request is answered 504, and reaches the server at `deliver`. `fault` may also give a whole `Answer`.
    """

    daemon_threads = True
    request_queue_size = 64

    def __init__(self, upstream_port=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_port = upstream_port
        self.port = self.server_address[1]
        self.requests = []
        self.late = []
        self.fault = lambda method, url: None
        self.stopping = threading.Event()
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()

    def fail(self, fault, times=10**9, method=None, containing=""):
        left = [times]

        def decide(their_method, url):
            if left[0] and method in (None, their_method) and containing in url:
                left[0] -= 1
                return fault

        self.fault = decide

    def forward(self, message):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.upstream_port)) as upstream:
            sent = message.without("expect", "content-length")
            upstream.request(sent.method, sent.target, sent.body or None, sent.headers)
            response = upstream.getresponse()
            return Answer(response.status, {name.lower(): v for name, v in response.getheaders()}, response.read())

    def answer(self, message):
        return self.forward(message)

    def deliver(self):
        assert self.late
        while self.late:
            self.late.pop()()

    def handle_error(self, request, client_address):
        pass  # a client that hangs up

    def __exit__(self, *exception):
        self.stopping.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def forward(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault(self.command, self.path)
        status, headers, answer = fault if isinstance(fault, Answer) else Answer(fault)
        message = Message(self.command, self.path, {name.lower(): value for name, value in self.headers.items()}, body)
        send = functools.partial(self.server.answer, message)
        if fault in (None, "lose answer", "cut answer"):
            status, headers, answer = send()
        elif fault == "late":
            status = 504
            self.server.late.append(send)
        self.server.requests.append(Request(self.command, self.path, len(answer), len(body)))
        if fault == "stall":
            self.server.stopping.wait(30)
        if fault in ("drop", "stall", "lose answer"):
            self.close_connection = True
            return
        self.send_response_only(status)
        dropped = ("connection", "transfer-encoding") + ("content-length",) * (self.command != "HEAD")
        for name, value in ({"content-length": len(answer)} | headers).items():
            if name.lower() not in dropped:
                self.send_header(name, value)
        if self.command != "HEAD":
            self.send_header("Content-Length", len(answer))
        self.end_headers()
        if fault == "cut answer":
            answer = answer[: len(answer) // 2]
            self.close_connection = True
            time.sleep(0.01)
        self.wfile.write(b"" if self.command == "HEAD" else answer)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward


class Server(Proxy):
    """Has no upstream: `answer(message)` gives an `Answer`."""

    def __init__(self, answer):
        super().__init__()
        self.answer = answer
        self.url = f"http://127.0.0.1:{self.port}"


def ranged(message, data, headers):
    if "range" not in message.headers:
        return Answer(200, headers, data)
    first, last = map(int, message.headers["range"].removeprefix("bytes=").split("-"))
    part = data[first : last + 1]
    return Answer(206, headers | {"content-range": f"bytes {first}-{first + len(part) - 1}/{len(data)}"}, part)
