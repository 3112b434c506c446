"""Downloads a file's bytes.

The Hub limits how often it is asked where they are, so its answer is used until it expires.
"""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable

from ...core.backend import FileStat
from ...errors import PermissionDeniedError, UnavailableError
from ..shared.http_errors import strong_etag
from ..shared.ranges import RemoteReader, is_whole, replaced_while_read, require_range
from .address import Address
from .client import Answer, Client, redirect_in

_PLAIN = {"Accept-Encoding": "identity"}  # or lengths and ranges would be of other bytes than the file's
_HASH_HEADERS = ("X-Linked-ETag", "ETag", "X-Xet-Hash")
_EXPIRED = (400, 401, 403, 404, 410)  # CDNs and object stores differ in what they say of an old signature
_LARGEST_IN_GIT = 10 << 20  # the Hub takes a larger file only into LFS or Xet, and so serves it from its CDN


def _is_link(answer: Answer) -> bool:
    """Whether it redirects to the bytes of one version, rather than to another name for the file."""
    return redirect_in(answer) is not None and "X-Linked-Size" in answer.headers


def _header_in(answers: list[Answer], name: str) -> str:
    return next((each.headers[name] for each in answers if name in each.headers), "")


def _hashes_in(answers: list[Answer]) -> dict[str, str]:
    """Gives the content's hashes by header, spelled as a listing spells them."""
    found = {name: strong_etag(_header_in(answers, name)).strip('"') for name in _HASH_HEADERS}
    return {name: value for name, value in found.items() if value}


@dataclasses.dataclass(frozen=True)
class Resolved:
    """What the Hub says of a file."""

    length: int | None
    version: str | None  # a hash of the content: the one that a listing has
    hashes: frozenset[str]  # all by which the Hub knows that content
    is_linked: bool  # its bytes lie elsewhere, and reading them does not count against the rate limit
    url: str = dataclasses.field(repr=False)  # of this version only, and maybe signed. Empty if the Hub named none


def resolve(
    client: Client, address: Address, path: str, on_commit: Callable[[str], object] = lambda commit: None
) -> Resolved:
    """Asks the Hub about a file. `on_commit` is told which commit the answer is of, even if the file is missing."""
    route = address.file_route(path)

    def ask() -> Resolved:
        answers = client.send("HEAD", client.url(route), _PLAIN, is_enough=_is_link)
        last, hashes = answers[-1], _hashes_in(answers)
        if commit := _header_in(answers, "X-Repo-Commit"):
            on_commit(commit)
        if is_linked := _is_link(last):
            length, url = last.headers["X-Linked-Size"], redirect_in(last) or ""
        elif last.status_code < 300:
            is_encoded = last.headers.get("Content-Encoding", "identity") != "identity"
            length = "" if is_encoded else last.headers.get("Content-Length", "")
            url = str(last.url) if commit and f"/{commit}/" in str(last.url) else ""
        else:
            raise client.failure_in(last)
        version = (hashes.get("X-Xet-Hash") if address.is_bucket else None) or next(iter(hashes.values()), None)
        return Resolved(int(length) if length.isdigit() else None, version, frozenset(hashes.values()), is_linked, url)

    return client.run("HEAD", route, ask)


@dataclasses.dataclass
class _Source:
    """A URL that serves the bytes."""

    url: str = dataclasses.field(repr=False)
    etag: str = ""  # a CDN has its own, which only its first answer tells


class _ExpiredError(PermissionDeniedError):
    """Ends the retries of a request whose URL has to be renewed first."""


class Download:
    """One version of a file, and where its bytes are for now. Any number of readers and threads may share it."""

    def __init__(self, client: Client, address: Address, path: str, resolved: Resolved, stat: FileStat) -> None:
        self.stat = stat
        # The Hub serves these itself, so each range would count as a download.
        self.is_best_read_whole = not resolved.is_linked and stat.length <= _LARGEST_IN_GIT
        self._client, self._address, self._path, self._resolved = client, address, path, resolved
        self._route = address.file_route(path)
        self._source = _Source(resolved.url or client.url(self._route))
        self._renewing = threading.Lock()

    def fetch(self, offset: int, count: int) -> bytes:
        """Gives that range, or the whole file from a server that has no ranges. ABORTED if the version has gone."""
        source = self._source
        try:
            return self._client.run("GET", self._route, lambda: self._get(source, offset, count, may_renew=True))
        except _ExpiredError:
            self._renew(source)
        return self._client.run("GET", self._route, lambda: self._get(self._source, offset, count, may_renew=False))

    def _renew(self, expired: _Source) -> None:
        with self._renewing:
            if self._source is expired:  # else another thread has done it
                now = resolve(self._client, self._address, self._path)
                if (now.length, now.version) != (self._resolved.length, self._resolved.version):
                    raise replaced_while_read()
                self._source = _Source(now.url or self._client.url(self._route))

    def _get(self, source: _Source, offset: int, count: int, *, may_renew: bool) -> bytes:
        span = f"{offset}-{offset + count - 1}"
        headers = _PLAIN if count == self.stat.length else _PLAIN | {"Range": f"bytes={span}"}
        answers = self._client.send("GET", source.url, headers, size=count)
        last, is_by_name = answers[-1], source.url == self._client.url(self._route)
        if last.status_code in _EXPIRED and may_renew and not is_by_name:
            raise _ExpiredError("the link has expired")
        if last.status_code >= 300:
            raise self._client.failure_in(last)
        if self._address.is_bucket and "/resolve/" in source.url:  # which leads to whatever was written last
            self._require_same_hash(answers)
        if is_by_name and len(answers) > 1:  # later ranges need not ask the Hub
            source = self._source = _Source(str(last.url))
        self._require_same_etag(source, last)
        return self._content_of(last, offset, count)

    def _require_same_hash(self, answers: list[Answer]) -> None:
        """Asks the Hub again, unless the answers themselves show that they are of this version."""
        is_shown = not self._resolved.hashes.isdisjoint(_hashes_in(answers).values())
        if not is_shown and resolve(self._client, self._address, self._path).version != self._resolved.version:
            raise replaced_while_read()

    def _require_same_etag(self, source: _Source, answer: Answer) -> None:
        etag = strong_etag(answer.headers.get("ETag", ""))
        source.etag = source.etag or etag
        if etag and etag != source.etag:
            raise replaced_while_read()

    def _content_of(self, answer: Answer, offset: int, count: int) -> bytes:
        content: bytes = answer.content
        sent = answer.headers.get("Content-Range", "")
        if is_whole(answer.status_code, sent):
            if len(content) != self.stat.length:
                raise replaced_while_read()
            return content
        length = sent.partition("/")[2]
        if length.isdigit() and int(length) != self.stat.length:
            raise replaced_while_read()
        require_range(answer.status_code, sent, offset, count)
        if len(content) != count:
            raise UnavailableError(f"the response had {len(content)} of {count} bytes")
        return content


class HubReader(RemoteReader):
    """Reads by ranges, or from a copy in memory where the whole file has come in one answer."""

    def __init__(self, download: Download) -> None:
        self.stat = download.stat
        self._download = download
        self._whole = b""
        self._fetching_whole = threading.Lock()

    def fetch(self, offset: int, buffer: memoryview) -> None:
        if self._download.is_best_read_whole:
            with self._fetching_whole:
                self._whole = self._whole or self._download.fetch(0, self.stat.length)
        content = self._whole or self._download.fetch(offset, len(buffer))
        if len(content) > len(buffer):
            self._whole = content
            buffer[:] = memoryview(content)[offset : offset + len(buffer)]
        else:
            buffer[:] = content

    def close(self) -> None:
        self._whole = b""
