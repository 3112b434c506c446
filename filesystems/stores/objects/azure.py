"""Serves Azure Blob Storage. adlfs supplies the client and the credentials.

There is no server-side copy: Azure's runs in the background, and a target is visible, and empty, until it ends.
"""

from __future__ import annotations

import base64
import contextlib
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import Any

import adlfs
from azure.core import MatchConditions
from azure.core.exceptions import HttpResponseError, ResourceNotFoundError
from azure.storage.blob import BlobType, ContentSettings

from ...core.backend import CONTENT_HEADERS, DIRECTORY, FileStat, Headers, SignedMethod
from ...errors import (
    AbortedError,
    InvalidArgumentError,
    NotFoundError,
    OpError,
    PermissionDeniedError,
    UnauthenticatedError,
    UnavailableError,
    UnseenError,
)
from ..shared.direct import Answer, DeclinedError, Views
from ..shared.http_errors import classify_driver_error, empty_answer, http_error, quoted_etag
from ..shared.ranges import Room, Scattered, fill, require_range, views_of
from ..shared.switches import for_driver
from . import azure_signing
from .azure_direct import DirectCalls
from .client import Head, OtherKindError, Page, Put
from .store import ObjectStore

_ONCE = {"retry_total": 0}
_ACCOUNT_HOST = re.compile(r"(?P<container>.+)@(?P<account>[\w-]+)\.(?:dfs|blob)\.(?P<cloud>.+)", re.I)
# The URL chooses where a token is sent, so only to Microsoft's own clouds, and to OneLake.
_CLOUDS = ("core.windows.net", "core.chinacloudapi.cn", "core.usgovcloudapi.net", "fabric.microsoft.com")
_SETTINGS = {name: name.lower().replace("-", "_") for name in CONTENT_HEADERS}
_NAMES = "[A-Za-z_][A-Za-z0-9_]*"  # of metadata
_NAMES_FOR_A_FILE = f"(?!(?i:hdi_isfolder|is_directory)$){_NAMES}"
_BLOCK_ID_LENGTH = 32
_MOST_BLOCKS = 2000  # a blob may have 50,000, but each append receives and sends their list
_BY_ERROR_CODE: dict[str, tuple[type[OpError], str]] = {
    "BlobAlreadyExists": (AbortedError, "the blob exists"),
    "InvalidBlockList": (AbortedError, "another writer's commit has discarded this upload's blocks"),
    "InvalidBlobType": (OtherKindError, "an append or page blob cannot be replaced in one step; remove it first"),
    "AuthenticationFailed": (UnauthenticatedError, "AuthenticationFailed: the key is wrong, or the SAS has expired"),
}


def _stat(blob: Any) -> FileStat:
    marks = {name.lower(): value.lower() for name, value in (blob.metadata or {}).items() if value}
    if "true" in (marks.get("hdi_isfolder"), marks.get("is_directory")):  # as Data Lake accounts mark a directory
        return DIRECTORY
    return FileStat(blob.size, int(blob.last_modified.timestamp()) * 10**9, False, quoted_etag(blob.etag))


def _head(blob: Any) -> Head:
    content = {name: blob.content_settings[setting] for name, setting in _SETTINGS.items()}
    is_append_blob = blob.blob_type == BlobType.APPENDBLOB
    return Head.of(_stat(blob), content, blob.metadata, has_tags=bool(blob.tag_count), grows_in_place=is_append_blob)


def _commit_options(put: Put) -> dict[str, Any]:
    content = {setting: put.content().get(name) for name, setting in _SETTINGS.items()}
    options: dict[str, Any] = {
        "metadata": put.metadata(8 << 10, _NAMES if put.key.endswith("/") else _NAMES_FOR_A_FILE),
        "content_settings": ContentSettings(**content),
        "tags": put.headers.tags or None,
        **_ONCE,
    }
    if put.if_absent:
        options["match_condition"] = MatchConditions.IfMissing
    elif put.if_version:
        options |= {"etag": put.if_version, "match_condition": MatchConditions.IfNotModified}
    return options


def _error_of(status: int, code: str, headers: Mapping[str, str] | None) -> OpError:
    known = _BY_ERROR_CODE.get(code)
    return known[0](known[1]) if known else http_error(status, code, headers)


def _require_version(headers: Mapping[str, str], version: Any) -> None:
    """Raises ABORTED if the answer is of another version. A cache on the way may ignore the request's condition."""
    if version and quoted_etag(headers.get("etag", version)) != version:
        raise AbortedError("the ETag changed")


def _download(blob: Any, offset: int, count: int, version: Any = None) -> Any:
    """Starts the SDK's download, checking each answer: the SDK may make several requests, and trusts their ranges."""

    def check(exchange: Any) -> None:
        asked, answer = exchange.http_request.headers, exchange.http_response
        if answer.status_code >= 300 or not (span := asked.get("x-ms-range") or asked.get("Range")):
            return
        first, last = map(int, span.removeprefix("bytes=").split("-"))
        try:
            _require_version(answer.headers, version)
            if answer.headers.get("content-length") != "0" or first:  # an empty blob has no range to name
                # Whatever its status, it counts as a part: the SDK cannot use an answer that names no range.
                require_range(206, answer.headers.get("content-range"), first, last + 1 - first)
        except OpError:
            answer.internal_response.close()
            raise

    condition = {"etag": version, "match_condition": MatchConditions.IfNotModified} if version else {}
    return blob.download_blob(offset, count, decompress=False, raw_response_hook=check, **condition, **_ONCE)


def _block_prefix(put: Put, id_length: int) -> str:
    return (put.write_id * 3)[: max(0, id_length - 4)]


class _SentOnce:
    """A body that can be sent only once.

    aiohttp sends a PUT again, unseen, when a connection drops. The refusal of that would pass for a lost race.
    """

    def __init__(self, data: bytes) -> None:
        self._unsent = [data]

    def __aiter__(self) -> AsyncIterator[bytes]:
        if not self._unsent:
            raise UnavailableError("the connection dropped")
        return self._chunks(self._unsent.pop())

    async def _chunks(self, data: bytes) -> AsyncIterator[bytes]:
        yield data


class AzureBackend(ObjectStore):
    """One container. An upload in parts stages blocks, and then commits their list."""

    reuses_from, reuses_only_parts = 1 << 20, True
    marker_headers = Headers(metadata={"hdi_isfolder": "true"})  # which on a Data Lake account makes a real directory
    _direct_calls: DirectCalls | None = None

    def __init__(self, protocol: str, authority: str, options: dict[str, Any]) -> None:
        if match := _ACCOUNT_HOST.fullmatch(authority):
            authority, account, cloud = match["container"], match["account"].lower(), match["cloud"].lower()
            if cloud not in _CLOUDS and options.keys().isdisjoint(("account_host", "connection_string")):
                raise InvalidArgumentError(f"{cloud} is no Azure cloud that is known here; configure account_host")
            options.setdefault("account_name", "onelake" if cloud == "fabric.microsoft.com" else account)
            if cloud != _CLOUDS[0]:
                options.setdefault("account_host", f"{account}.blob.{cloud}")
        super().__init__(protocol, authority, options)

    def connect(self, options: dict[str, Any]) -> Any:
        return adlfs.AzureBlobFileSystem(**for_driver(adlfs.AzureBlobFileSystem, options))

    def translate(self, error: BaseException) -> OpError:
        if not isinstance(error, HttpResponseError):
            return classify_driver_error(error)
        code = getattr(error, "error_code", None)
        code = getattr(code, "value", code)
        if error.response is not None and (status := error.response.status_code) >= 300:
            return _error_of(status, code or error.reason or "", getattr(error.response, "headers", None))
        ours = classify_driver_error(error)
        return ours if isinstance(ours, PermissionError) else UnavailableError(ours.message)  # a body that broke off

    async def _directly(self, driver: Any, key: str, ask: Callable[[Any], Awaitable[object]], **bytes_: Any) -> Answer:
        """Sends the request that `ask` makes over the direct transport, and raises for an answer that is a failure."""
        if self._direct_calls is None or self._direct_calls.service is not driver.service_client:
            self._direct_calls = DirectCalls(driver.service_client, getattr(driver, "_timeout_kwargs", {}))
        answer = await self._direct_calls.call(self.direct.get(), (self.bucket, key), ask, **bytes_)
        if answer.status >= 300:
            raise _error_of(answer.status, answer.headers.get("x-ms-error-code", ""), answer.headers)
        if "body" in bytes_ and answer.status != 201:  # a gateway's own page may have an ETag too
            raise empty_answer()
        return answer

    def _blob(self, driver: Any, key: str) -> Any:
        return driver.service_client.get_blob_client(self.bucket, key)

    async def head(self, driver: Any, key: str) -> Head:
        return _head(await self._blob(driver, key).get_blob_properties(**_ONCE))

    async def get_start(self, driver: Any, key: str, size: int) -> tuple[Head, bytearray]:
        download = await _download(self._blob(driver, key), 0, size)
        blob = download.properties
        blob.size = int(blob.content_range.rpartition("/")[2])  # in place of the range's
        start = bytearray(min(size, blob.size))
        await fill(memoryview(start), download.chunks())
        return _head(blob), start

    async def tags(self, driver: Any, key: str) -> dict[str, str]:
        return dict(await self._blob(driver, key).get_blob_tags(**_ONCE))

    async def list_page(self, driver: Any, prefix: str, token: str | None, limit: int, is_flat: bool) -> Page:
        container = driver.service_client.get_container_client(self.bucket)
        walk = container.list_blobs if is_flat else container.walk_blobs
        pages = walk(prefix or None, include=["metadata"], results_per_page=limit, **_ONCE).by_page(token)
        files, directories = {}, []
        async for item in await anext(pages):
            if not hasattr(item, "size"):
                directories.append(item.name)
            elif (found := _stat(item)).is_directory and item.name != prefix:
                directories.append(item.name.rstrip("/") + "/")
            else:
                files[item.name] = found
        return Page(files, directories, pages.continuation_token)

    def is_real_directory(self, key: str) -> bool:
        with contextlib.suppress(UnseenError):
            return self.find_object(key) == DIRECTORY
        return False

    def remove_marker(self, path: str) -> None:
        with contextlib.suppress(InvalidArgumentError):  # on a Data Lake account no name ends in a slash
            super().remove_marker(path)

    async def get(self, driver: Any, key: str, version: Any, offset: int, buffer: Room) -> None:
        def ask(blob: Any) -> Any:
            return _download(blob, offset, len(buffer), version)

        def room(answer: Answer) -> Views:
            _require_version(answer.headers, version)
            require_range(answer.status, answer.headers.get("content-range"), offset, len(buffer))
            return views_of(buffer)

        try:
            await self._directly(driver, key, ask, room=room)
        except DeclinedError:
            await fill(buffer, (await ask(self._blob(driver, key))).chunks())

    async def put(self, driver: Any, put: Put, data: bytes) -> Any:
        def ask(blob: Any) -> Any:
            return blob.upload_blob(data, overwrite=True, **_commit_options(put))

        try:
            headers = (await self._directly(driver, put.key, ask, body=[memoryview(data)])).headers
        except DeclinedError:
            headers = await ask(self._blob(driver, put.key))
        if not headers.get("etag"):  # as from a gateway that has answered by itself
            raise empty_answer()
        return quoted_etag(headers["etag"])

    async def append_in_place(self, driver: Any, key: str, offset: int, data: bytes) -> None:
        await self._blob(driver, key).append_block(_SentOnce(data), len(data), appendpos_condition=offset, **_ONCE)

    async def _blocks(self, driver: Any, key: str, kind: str = "uncommitted") -> list[bytes]:
        """Lists a blob's block ids, from the raw answer: the SDK silently leaves one encoded if it is not text."""
        answers: list[Any] = []
        try:
            await self._blob(driver, key).get_block_list(kind, raw_response_hook=answers.append, **_ONCE)
            return list(map(base64.b64decode, re.findall("<Name>(.*?)</Name>", answers[-1].http_response.text())))
        except HttpResponseError as error:
            if isinstance(self.translate(error), NotFoundError | PermissionDeniedError | OtherKindError):
                return []
            raise

    async def begin_upload(self, driver: Any, put: Put) -> str:
        """Chooses the prefix of the block ids, which must be as long as any that an aborted upload has left."""
        staged = await self._blocks(driver, put.key)
        return _block_prefix(put, len(staged[0]) if staged else _BLOCK_ID_LENGTH)

    def begin_after(self, put: Put, old: FileStat, parts: int) -> tuple[Any, list[Any]] | None:
        """Begins with the blob's committed blocks.

        The commit's condition proves that these were still the blob's blocks.
        """
        blocks = self.run(self._blocks, put.key, "committed")
        is_fit = all(len(block) == _BLOCK_ID_LENGTH and block.isascii() for block in blocks)
        if not (blocks and is_fit and len(blocks) + parts <= _MOST_BLOCKS):
            return None
        return _block_prefix(put, _BLOCK_ID_LENGTH), [block.decode() for block in blocks]

    async def put_part(self, driver: Any, put: Put, upload: str, number: int, offset: int, data: Scattered) -> Any:
        block = f"{upload}{number:04x}"

        def ask(blob: Any) -> Any:
            return blob.stage_block(block, iter(data.views), len(data), **_ONCE)

        try:
            await self._directly(driver, put.key, ask, body=data.views)
        except DeclinedError:
            await self._blob(driver, put.key).stage_block(block, bytes(data), **_ONCE)
        return block

    async def finish_upload(self, driver: Any, put: Put, upload: str, receipts: list[Any], size: int) -> None:
        await self._blob(driver, put.key).commit_block_list(receipts, **_commit_options(put))

    async def cancel_upload(self, driver: Any, put: Put, upload: str) -> None:
        """Deletes a blob that has nothing but this upload's blocks.

        Blocks are freed only with their blob. Those beside a committed one go at its next write, or in a week.
        """
        staged = await self._blocks(driver, put.key)
        blob = self._blob(driver, put.key)
        if staged and all(block.startswith(upload.encode()) for block in staged) and not await blob.exists(**_ONCE):
            with contextlib.suppress(ResourceNotFoundError):
                await blob.delete_blob(match_condition=MatchConditions.IfMissing, **_ONCE)

    async def _sign(self, driver: Any, key: str, method: SignedMethod, seconds: int) -> str:
        return await azure_signing.with_signature(driver.service_client, self._blob(driver, key), method, seconds)

    def signed_url(self, path: str, method: SignedMethod, seconds: int) -> str:
        return str(self.run(self._sign, path[1:], method, seconds))

    def drop_unfinished(self, paths: Sequence[str]) -> None:
        self.run_each(self.cancel_upload, [(Put(path[1:], ""), "") for path in paths])

    async def delete(self, driver: Any, key: str, version: Any) -> None:
        condition = {"etag": version, "match_condition": MatchConditions.IfNotModified} if version else {}
        await self._blob(driver, key).delete_blob(**condition, **_ONCE)
