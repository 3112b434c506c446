"""Serves Google Cloud Storage by its JSON API.

gcsfs supplies only the session and the credentials, since its retries cannot be set.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote, urlencode

import aiohttp
import gcsfs
import yarl

from ...core.backend import CONTENT_HEADERS, FileStat, SignedMethod
from ...errors import AbortedError, NotFoundError, OpError, UnauthenticatedError, UnavailableError
from ..shared.direct import Answer, DeclinedError, Request, Route, Views
from ..shared.http_errors import TRANSIENT, RefusedError, classify_driver_error, empty_answer, http_error
from ..shared.ranges import Room, Scattered, fill, require_range, views_of
from ..shared.switches import for_driver
from .changes import Publication
from .client import Head, Page, Put
from .gcs_composition import MOST_SOURCES, Composition, Source, drop_parts, may_compose
from .store import ObjectStore

_CHUNK_BYTES = 256 << 10  # every chunk of a resumable upload but the last is a multiple of this
_RESUME_INCOMPLETE = 308
_FIELDS = {name: name[0].lower() + name[1:].replace("-", "") for name in CONTENT_HEADERS}


def _stat(item: dict[str, Any]) -> FileStat:
    microseconds = round(datetime.fromisoformat(item["updated"]).timestamp() * 1e6)
    return FileStat(int(item["size"]), microseconds * 1000, False, str(item["generation"]))


def _describe(put: Put) -> tuple[dict[str, Any], dict[str, Any]]:
    """An upload's resource and query."""
    content = {field: put.headers.content[name] for name, field in _FIELDS.items() if name in put.headers.content}
    generation = 0 if put.if_absent else put.if_version
    return {"name": put.key, "metadata": put.metadata(8 << 10), **content}, {"ifGenerationMatch": generation}


def _as_json(resource: Any) -> tuple[dict[str, str], Views | None]:
    """A request's headers and body."""
    if resource is None:
        return {}, None
    return {"Content-Type": "application/json"}, [memoryview(json.dumps(resource).encode())]


def _parsed(answer: Answer) -> Any:
    """Gives the resource in an answer, and refuses a gateway's own page.

    Each of the API's resources names its kind, but an imitation's object may have only a generation.
    """
    with contextlib.suppress(ValueError, AttributeError):
        resource = json.loads(answer.body)
        if resource.get("kind", "").startswith("storage#") or "generation" in resource:
            return resource
    raise empty_answer()


def _payer(driver: Any) -> dict[str, str]:
    """The query that a bucket needs whose requester pays."""
    if not driver.requester_pays:
        return {}
    return {"userProject": driver.requester_pays if isinstance(driver.requester_pays, str) else driver.project}


def _require_finished(answer: Answer) -> None:
    """Raises unless the last answer of a resumable upload describes the object, which alone shows that it is there."""
    if answer.status == _RESUME_INCOMPLETE:
        raise UnavailableError("the server lacks part of the upload")
    _parsed(answer)


def _route(driver: Any, session: Any) -> Route | None:
    """Gives the direct transport's settings. None if the user has set up the session, or limited a request's time."""
    limits = driver.requests_timeout or aiohttp.ClientTimeout()
    is_users_own = driver.session_kwargs or session.trust_env or getattr(driver, "_use_client_cert", False)
    if is_users_own or not isinstance(limits, aiohttp.ClientTimeout) or limits.total:
        return None
    return Route(None, limits.sock_connect or limits.connect, limits.sock_read)


async def _through_session(session: Any, request: Request, timeout: Any) -> Answer:
    method, url, headers, body, room = request
    options = {"timeout": timeout, "allow_redirects": False, "auto_decompress": room is None}
    data = None if body is None else b"".join(body)
    async with session.request(
        method, yarl.URL(url, encoded=True), headers=headers(), data=data, **options
    ) as response:
        answer = Answer(response.status, {name.lower(): value for name, value in response.headers.items()})
        if room is None or answer.status >= 300:
            return answer._replace(body=await response.read())
        await fill(Scattered(room(answer)), response.content.iter_any())
        return answer


class GcsBackend(ObjectStore):
    """One bucket. An object's version is its generation."""

    reuses_from = 1 << 20
    parts_in_any_order = False
    seconds_between_writes = 1.0
    _has_folders: bool | None = None  # as a bucket with a hierarchical namespace does
    _composes: bool | None = None  # whether a large file may go as a `Composition`

    def connect(self, options: dict[str, Any]) -> Any:
        return gcsfs.core.GCSFileSystem(**for_driver(gcsfs.core.GCSFileSystem, options))

    def translate(self, error: BaseException) -> OpError:
        # gcsfs could not refresh. An older one lets google-auth's own error through.
        if type(error).__name__ in ("NonRetryableError", "RefreshError") or getattr(error, "code", None) == 401:
            return UnauthenticatedError(f"the token has expired, and cannot be renewed: {error}")
        return classify_driver_error(error)

    async def refresh_credentials(self, driver: Any, error: OpError) -> bool:
        """Marks the token as expired, since gcsfs goes only by the time at which it should expire."""
        if credentials := driver.credentials.credentials:
            credentials.expiry = datetime.now(UTC).replace(tzinfo=None)
        return credentials is not None

    def _url(self, driver: Any, path: str, service: str = "", **query: Any) -> str:
        query |= _payer(driver)
        root = driver.base.removesuffix("storage/v1/")
        text = urlencode({name: value for name, value in query.items() if value not in (None, "")}, quote_via=quote)
        return f"{root}{service}storage/v1/b/{quote(self.bucket, safe='')}/{path}?{text}"

    def _object_url(self, driver: Any, key: str, service: str = "", **query: Any) -> str:
        return self._url(driver, "o/" + quote(key, safe=""), service, **query)

    async def _request(
        self,
        driver: Any,
        method: str,
        url: str,
        headers: dict[str, str],
        body: Views | None = None,
        room: Callable[[Answer], Views] | None = None,
        *,
        is_bulk: bool = False,
    ) -> Answer:
        """Sends one request, and raises for an answer that is a failure.

        With `is_bulk`, for an object's bytes, it takes the direct transport if the settings allow.
        """
        session = await driver._set_session()
        driver.credentials.apply(headers)
        request, answer = Request(method, url, lambda: headers, body, room), None
        if is_bulk and (route := _route(driver, session)):
            with contextlib.suppress(DeclinedError):
                answer = await self.direct.get().send(request, route)
        answer = answer or await _through_session(session, request, driver.requests_timeout)
        # Only for a resumable upload is this status an answer. Anywhere else it is a redirect.
        if answer.status >= 300 and not (answer.status == _RESUME_INCOMPLETE and "Content-Range" in headers):
            detail = answer.body.decode(errors="replace")
            with contextlib.suppress(ValueError, LookupError, TypeError):
                detail = json.loads(detail)["error"]["message"]
            error = http_error(answer.status, detail, answer.headers)
            if isinstance(error, RefusedError) and answer.status == 429:
                error.retry_after = max(error.retry_after, self.seconds_between_writes)
            raise error
        return answer

    async def _json(self, driver: Any, method: str, url: str, resource: Any = None) -> Any:
        answer = await self._request(driver, method, url, *_as_json(resource))
        return {} if method == "DELETE" else _parsed(answer)

    async def head(self, driver: Any, key: str) -> Head:
        item = await self._json(driver, "GET", self._object_url(driver, key))
        return Head.of(_stat(item), {name: item.get(field) for name, field in _FIELDS.items()}, item.get("metadata"))

    async def list_page(self, driver: Any, prefix: str, token: str | None, limit: int, is_flat: bool) -> Page:
        one_level: dict[str, Any] = {} if is_flat else {"delimiter": "/", "includeFoldersAsPrefixes": "true"}
        url = self._url(driver, "o", prefix=prefix, maxResults=limit, pageToken=token, **one_level)
        answer = await self._json(driver, "GET", url)
        files = {item["name"]: _stat(item) for item in answer.get("items", ())}
        return Page(files, answer.get("prefixes", []), answer.get("nextPageToken"))

    async def _layout(self, driver: Any, prefix: str) -> Any:
        return await self._json(driver, "GET", self._url(driver, "storageLayout", prefix=prefix))

    async def _folder(self, driver: Any, key: str, method: str) -> None:
        await self._json(driver, method, self._url(driver, "folders/" + quote(key + "/", safe="")))

    def has_keyless_directories(self, path: str) -> bool:
        if self._has_folders is None:
            try:
                layout = self.run(self._layout, f"{path}/".lstrip("/"))
            except TRANSIENT:
                raise
            except OpError:  # an emulator, or credentials that may not list
                layout = {}
            self._has_folders = layout.get("hierarchicalNamespace", {}).get("enabled", False)
        return bool(self._has_folders)

    def _ask_folder(self, key: str, method: str) -> bool:
        """Sends GET or DELETE for a folder of a hierarchical bucket. False if there is no such folder."""
        with contextlib.suppress(NotFoundError):
            if self.has_keyless_directories(f"/{key}"):
                self.run(self._folder, key, method)
                return True
        return False

    def is_real_directory(self, key: str) -> bool:
        return self._ask_folder(key, "GET")

    def remove_dir(self, path: str) -> None:
        super().remove_dir(path)
        self._ask_folder(path[1:], "DELETE")

    async def get(self, driver: Any, key: str, version: Any, offset: int, buffer: Room) -> None:
        url = self._object_url(driver, key, "download/", alt="media", ifGenerationMatch=version)
        # Accepting gzip gets an object that is stored compressed as it is stored, which is what its size counts.
        headers = {"Range": f"bytes={offset}-{offset + len(buffer) - 1}", "Accept-Encoding": "gzip"}

        def room(answer: Answer) -> Views:
            if answer.headers.get("x-goog-generation", version) != version:
                raise AbortedError("the generation changed")
            require_range(answer.status, answer.headers.get("content-range"), offset, len(buffer))
            return views_of(buffer)

        answer = await self._request(driver, "GET", url, headers, room=room, is_bulk=True)
        if "x-goog-generation" not in answer.headers and (await self.head(driver, key)).stat.version != version:
            raise AbortedError("the generation changed")

    async def insert(self, driver: Any, put: Put, data: Views) -> Any:
        """Writes a whole object by one request, and gives its resource."""
        resource, query = _describe(put)
        boundary = f"--{put.write_id}"
        head = f"{boundary}\r\nContent-Type: application/json; charset=UTF-8\r\n\r\n{json.dumps(resource)}\r\n"
        head += f"{boundary}\r\nContent-Type: {resource.get('contentType', 'application/octet-stream')}\r\n\r\n"
        body = [memoryview(head.encode()), *data, memoryview(f"\r\n{boundary}--".encode())]
        headers = {"Content-Type": f'multipart/related; boundary="{put.write_id}"'}
        url = self._url(driver, "o", "upload/", uploadType="multipart", **query)
        return _parsed(await self._request(driver, "POST", url, headers, body, is_bulk=True))

    async def put(self, driver: Any, put: Put, data: bytes) -> Any:
        return str((await self.insert(driver, put, [memoryview(data)])).get("generation", "")) or None

    # An upload in parts is resumable, and then has a URL, or else it is a `Composition`.

    async def begin_upload(self, driver: Any, put: Put) -> str:
        resource, query = _describe(put)
        url = self._url(driver, "o", "upload/", uploadType="resumable", **query)
        if not (upload := (await self._request(driver, "POST", url, *_as_json(resource))).headers.get("location")):
            raise empty_answer()
        return upload

    async def _send(self, driver: Any, upload: str, offset: int, data: Scattered, total: int | None) -> None:
        """Sends one chunk of a resumable upload. Only the last has a `total`, and commits the object."""
        span = f"bytes {offset}-{offset + len(data) - 1}/{'*' if total is None else total}"
        answer = await self._request(driver, "PUT", upload, {"Content-Range": span}, data.views, is_bulk=True)
        kept = int(answer.headers.get("range", "-1").rpartition("-")[2] or 0) + 1
        if total is not None:
            _require_finished(answer)
        elif answer.status != _RESUME_INCOMPLETE or kept < offset + len(data):
            raise UnavailableError("the server kept only part of a chunk")

    def begin_after(self, put: Put, old: FileStat, parts: int) -> tuple[Any, list[Any]] | None:
        return (Composition(put, (put.key, str(old.version))), [None]) if parts < MOST_SOURCES else None

    def begin_unordered(self, put: Put) -> Composition | None:
        if self._composes is None:
            self._composes = may_compose(self, put)
        return Composition(put) if self._composes else None

    async def compose(self, driver: Any, put: Put, sources: list[Source], consumes: bool) -> None:
        """Joins objects into the one that `put` describes. With `consumes`, it asks the store to delete them too."""
        resource, query = _describe(put)
        objects = [
            {"name": key, **({"objectPreconditions": {"ifGenerationMatch": generation}} if generation else {})}
            for key, generation in sources
        ]
        request = {
            "sourceObjects": objects,
            "destination": resource,
            **({"deleteSourceObjects": True} if consumes else {}),
        }
        await self._json(driver, "POST", self._url(driver, f"o/{quote(put.key, safe='')}/compose", **query), request)

    async def put_part(self, driver: Any, put: Put, upload: Any, number: int, offset: int, data: Scattered) -> Any:
        if isinstance(upload, Composition):
            return await upload.send_part(number, lambda part: self.insert(driver, part, data.views))
        # Sending the last chunk commits, so a short part is left for `finish_upload`.
        if len(data) % _CHUNK_BYTES:
            return data
        await self._send(driver, upload, offset, data, None)
        return b""

    def before_finish(self, upload: Any) -> None:
        if isinstance(upload, Composition):
            upload.reduce(self)

    async def finish_upload(self, driver: Any, put: Put, upload: Any, receipts: list[Any], size: int) -> None:
        if isinstance(upload, Composition):
            return await self.compose(driver, put, upload.sources(), upload.consumes)
        if tail := receipts[-1]:
            return await self._send(driver, upload, size - len(tail), tail, size)
        _require_finished(await self._request(driver, "PUT", upload, {"Content-Range": f"bytes */{size}"}))

    async def cancel_upload(self, driver: Any, put: Put, upload: Any) -> None:
        if not isinstance(upload, Composition):
            await self._json(driver, "DELETE", upload)

    def after_upload(self, put: Put, upload: Any, is_finished: bool) -> None:
        if isinstance(upload, Composition):
            upload.clear_up(self, is_finished)

    def drop_unfinished(self, paths: Sequence[str]) -> None:
        drop_parts(self, paths)

    async def delete(self, driver: Any, key: str, version: Any) -> None:
        await self._json(driver, "DELETE", self._object_url(driver, key, ifGenerationMatch=version))

    def signed_url(self, path: str, method: SignedMethod, seconds: int) -> str:
        from . import gcs_signing  # whose libraries are slow to import

        driver = self._driver.get()
        signer = gcs_signing.Signer(driver, self.requests, f"sign {self._root}{path[1:]}")
        return signer.url(self.bucket, path[1:], method, seconds, _payer(driver))

    async def _rewrite(self, driver: Any, put: Put, source: str, version: Any, progress: dict[str, Any]) -> None:
        """Copies an object within the bucket. `progress` lets a retry go on where this attempt stopped."""
        resource, query = _describe(put)  # which replaces all that the copy would inherit
        query["ifSourceGenerationMatch"] = version
        path = "o/{}/rewriteTo/b/{}/o/{}".format(*(quote(name, safe="") for name in (source, self.bucket, put.key)))
        answer = progress.get(str(query), {})
        while not answer.get("done"):
            url = self._url(driver, path, rewriteToken=answer.get("rewriteToken"), **query)
            answer = progress[str(query)] = await self._json(driver, "POST", url, resource)

    def copy_if(self, source: str, target: str, overwrite: bool, seen: FileStat | None) -> bool:
        found: Head = self.run(self.head, source[1:])
        condition = {"if_absent": not overwrite, "if_version": seen and seen.version}
        publication = Publication(self, target[1:], headers=found.headers, **condition)
        publication.send_repeatable(self._rewrite, source[1:], found.stat.version, {}, size=found.stat.length)
        return True
