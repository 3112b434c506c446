"""Reads files over HTTP. A directory is a URL that ends in a slash, and its listing is the links on that page."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import email.utils
import gzip
import re
import shutil
import tempfile
import threading
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable
from html.parser import HTMLParser
from typing import IO, Any, TypeVar
from urllib.parse import quote, unquote, urljoin, urlsplit

import aiohttp
import yarl
from fsspec.implementations.http import HTTPFileSystem

from ..core.backend import DIRECTORY, Backend, FileStat, Guarantees, Listing, Reader, Stamp
from ..core.logs import logger
from ..errors import (
    DataLossError,
    InvalidArgumentError,
    IsDirectoryError,
    NotFoundError,
    OpError,
    OutOfRangeError,
    PermissionDeniedError,
    UnavailableError,
    UnimplementedError,
)
from .shared.drivers import PerProcess
from .shared.http_errors import http_error, strong_etag
from .shared.ranges import RemoteReader, fill, is_whole, replaced_while_read, require_range
from .shared.redirects import session_options
from .shared.requests import Requests
from .shared.switches import for_driver, switches_in

_log = logger(__name__)
_LOOKS_ENCODED = re.compile(r"\?.+=|%[0-9A-Fa-f]{2}")
_UNKNOWN_LENGTH = -1
_ENCODINGS = ("gzip", "x-gzip", "deflate", "br", "zstd", "compress")

T = TypeVar("T")


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.targets += [value for name, value in attrs if tag == "a" and name == "href" and value]


def _is_encoded(response: Any) -> bool:
    """Whether the body is compressed, although we ask for no encoding.

    The length and the ranges are then of other bytes than the file's.
    """
    return response.headers.get("Content-Encoding", "").lower() in _ENCODINGS


def _decoded(body: IO[bytes]) -> IO[bytes]:
    """Decompresses a gzip body into a temporary file. aiohttp would take a stream that breaks off for a whole one."""
    body.seek(0)
    plain = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        with body, gzip.open(body) as stream:
            shutil.copyfileobj(stream, plain)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        plain.close()
        raise DataLossError(f"the body does not match its Content-Encoding, gzip: {error}") from error
    return plain


def _stat(response: Any) -> FileStat:
    if response.url.path.endswith("/"):
        return DIRECTORY
    headers = response.headers
    of_whole_body = "" if response.status == 206 else headers.get("Content-Length", "")
    length = headers.get("Content-Range", "").rpartition("/")[2] or of_whole_body
    modified = email.utils.parsedate_tz(headers.get("Last-Modified", ""))
    mtime = email.utils.mktime_tz(modified) * 10**9 if modified else 0
    if _is_encoded(response):  # which some servers add to the ETag, too
        return FileStat(_UNKNOWN_LENGTH, mtime, False)
    version = strong_etag(headers.get("ETag", "")) or None
    return FileStat(int(length) if length.isdigit() else _UNKNOWN_LENGTH, mtime, False, version)


class HttpBackend(Backend):
    """One web server, read-only."""

    guarantees = Guarantees(writable=False)

    def __init__(self, protocol: str, authority: str, options: dict[str, Any]) -> None:
        self.requests = Requests(options)
        self.root = f"{protocol}://{authority}"
        yarl.URL(self.root)  # refuses a malformed host or port
        self._encoded = bool(switches_in(protocol, options).get("encoded"))
        self._query = ""
        self._driver = PerProcess(lambda: self._connect(options))

    def with_query(self, query: str) -> HttpBackend:
        """Gives a backend that shares this one's session, and adds the query to its URLs if `encoded` is set."""
        other = copy.copy(self)
        other._query = query
        return other

    def _connect(self, options: dict[str, Any]) -> Any:
        # aiohttp's own limit is on the whole transfer, and would end any that takes over 300 s.
        patience = aiohttp.ClientTimeout(total=None, sock_read=self.requests.seconds_for())
        session = session_options(self.root, options, timeout=patience)
        return HTTPFileSystem(**for_driver(HTTPFileSystem, options) | session | {"skip_instance_cache": True})

    def _url(self, path: str) -> str:
        if self._encoded:
            return self.root + path + ("?" + self._query if self._query else "")
        return self.root + quote(path, errors="surrogateescape")

    @contextlib.asynccontextmanager
    async def request(
        self, method: str, path: str, span: str | None = None, decoding: bool = False
    ) -> AsyncIterator[Any]:
        """Makes one attempt and yields the response, or raises for a status of 300 or more.

        `span` is a range of bytes, such as `0-9`.
        """
        driver = self._driver.get()
        session = await driver.set_session()
        options = {"allow_redirects": True, **driver.kwargs, "auto_decompress": decoding}
        options["headers"] = {**options.get("headers", {}), "Accept-Encoding": "identity"}
        if span:
            options["headers"]["Range"] = f"bytes={span}"
        async with session.request(method, yarl.URL(self._url(path), encoded=True), **options) as response:
            if response.status >= 300:
                error = http_error(response.status, response.reason or "", response.headers)
                if not self._encoded and _LOOKS_ENCODED.search(path):
                    error.message += "; for a query or %-escapes, configure this URL with encoded=True"
                raise error
            yield response

    def run(self, method: str, path: str, request: Callable[[], Awaitable[T]], size: int = 0) -> T:
        """Runs `request` with the deadline and retries. `method` and `path` name it in the log."""
        return self.requests.run(f"{method} {self.root}{path}", request, size=size)

    def probe(self, path: str) -> FileStat:
        """Gives the stat that the headers alone show, in which the length may be unknown."""

        async def ask(method: str, span: str | None) -> FileStat:
            async with self.request(method, path, span) as response:
                return _stat(response)

        try:
            return self.run("HEAD", path, lambda: ask("HEAD", None))
        except (PermissionDeniedError, UnimplementedError, InvalidArgumentError):  # a signed URL allows only GET
            try:
                return self.run("GET", path, lambda: ask("GET", "0-0"))
            except OutOfRangeError:
                return FileStat(0, 0, False)

    def stat(self, path: str) -> FileStat:
        found = self.probe(path)
        if found.length != _UNKNOWN_LENGTH:
            return found
        with contextlib.closing(_HttpReader(self, path, found)) as reader:
            return reader.stat

    def stamp(self, path: str, found: FileStat) -> Stamp | None:
        """Allows for a change within the same second, since nginx makes its ETag of the time in whole seconds."""
        text = f"{found.length} {found.mtime_nsec} {found.version}"
        return Stamp.by_clock(text, found.mtime_nsec, 1) if found.version or found.mtime_nsec else None

    def list_dir(self, path: str, prefix: str = "") -> Listing:
        async def page() -> tuple[str, str]:
            async with self.request("GET", path.rstrip("/") + "/", decoding=True) as response:
                return str(response.url), await response.text(errors="replace")

        base, text = self.run("GET", path, page)
        links = _Links()
        links.feed(text)
        here = urlsplit(base)
        files: set[str] = set()
        directories: set[str] = set()
        for target in (urlsplit(urljoin(base, link)) for link in links.targets):
            entry = target.path.removeprefix(here.path)
            name = entry.rstrip("/") if self._encoded else unquote(entry.rstrip("/"), errors="surrogateescape")
            if target.netloc == here.netloc and target.path.startswith(here.path) and "/" not in name:
                if entry.endswith("/"):
                    directories.add(name)
                else:
                    files.add(name)
        own = {"", ".", ".."}
        below = sorted(directories - own)
        return Listing(sorted(files - directories - own), below, links=below)  # for all that a page tells

    def is_directory(self, path: str) -> bool:
        try:
            return self.probe(path).is_directory
        except NotFoundError:
            return False

    def open_reader(self, path: str) -> Reader:
        found = self.probe(path)
        if found.is_directory:
            raise IsDirectoryError("path is a directory")
        return _HttpReader(self, path, found)


class _HttpReader(RemoteReader):
    """Reads by ranges.

    A server that ignores Range, or that encodes, sends the whole file, which is then kept in a temporary file.
    """

    def __init__(self, backend: HttpBackend, path: str, found: FileStat) -> None:
        self._backend = backend
        self._path = path
        self._copy: IO[bytes] | None = None
        self._has_ranges = False
        self._lock = threading.Lock()
        self.stat = found
        if found.length == _UNKNOWN_LENGTH:
            backend.run("GET", path, lambda: self._get(0, memoryview(b"")), size=1 << 30)

    async def _get(self, offset: int, buffer: memoryview) -> None:
        """Fills `buffer`, or else gets a copy of the whole file, which is what an empty `buffer` asks for."""
        span = f"{offset}-{offset + len(buffer) - 1}" if buffer else None
        async with self._backend.request("GET", self._path, span) as response:
            found = _stat(response)
            unstated = (None, 0, _UNKNOWN_LENGTH)  # what a field is when the answer has no header for it
            if span and any(new != old for new, old in zip(found, self.stat, strict=True) if new not in unstated):
                raise replaced_while_read()
            sent = response.headers.get("Content-Range")
            if is_whole(response.status, sent):
                return await self._download(response)
            if not span:
                raise UnavailableError(f"the server sent a range ({sent}), and was asked for the whole file")
            if _is_encoded(response):
                response.close()
                return await self._get(0, buffer[:0])
            require_range(response.status, sent, offset, len(buffer))
            await fill(buffer, response.content.iter_any())
            self._has_ranges = True

    async def _download(self, response: Any) -> None:
        url = self._backend.root + self._path
        _log.info("downloading all of %s, since the server encodes it, or gives no range or no length", url)
        encoding = response.headers["Content-Encoding"].lower() if _is_encoded(response) else None
        if encoding and not encoding.endswith("gzip"):
            raise UnimplementedError(f"the server sends it with the Content-Encoding {encoding}, and only gzip is read")
        with contextlib.ExitStack() as on_failure:
            body: IO[bytes] = on_failure.enter_context(tempfile.TemporaryFile())
            async for chunk in response.content.iter_any():
                body.write(chunk)
            if encoding:
                body = on_failure.enter_context(await asyncio.to_thread(_decoded, body))
            if self.stat.length not in (body.tell(), _UNKNOWN_LENGTH):
                raise replaced_while_read()
            on_failure.pop_all()
        self.stat = self.stat._replace(length=body.tell())
        self._copy = body

    def fetch(self, offset: int, buffer: memoryview) -> None:
        # One request at a time until the server has shown that it has ranges.
        with contextlib.nullcontext() if self._has_ranges else self._lock:
            if self._copy is None:
                size = len(buffer) if self._has_ranges else self.stat.length
                self._backend.run("GET", self._path, lambda: self._get(offset, buffer), size=size)
        if self._copy is not None:
            with self._lock:
                self._copy.seek(offset)
                buffer[:] = self._copy.read(len(buffer))

    def close(self) -> None:
        if self._copy is not None:
            with contextlib.suppress(OpError):
                self._copy.close()
