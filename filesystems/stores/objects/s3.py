"""Serves S3 and its imitators. s3fs supplies the session and the settings; keys never pass through its path parsing."""

from __future__ import annotations

import contextlib
import copy
import io
import itertools
import math
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

import s3fs
from botocore.exceptions import ClientError, FlexibleChecksumError

from ...core.backend import CONTENT_HEADERS, Backend, FileStat, SignedMethod
from ...core.logs import logger
from ...errors import (
    AbortedError,
    InvalidArgumentError,
    NotFoundError,
    OpError,
    OutOfRangeError,
    UnauthenticatedError,
    UnimplementedError,
    UnknownError,
)
from ..shared.direct import DeclinedError, Views
from ..shared.http_errors import (
    RefusedError,
    applying_options,
    classify_driver_error,
    empty_answer,
    http_error,
    quoted_etag,
    with_asked_wait,
)
from ..shared.ranges import Room, Scattered, fill, require_range, views_of
from ..shared.switches import for_driver
from . import s3_signing
from .changes import Publication
from .client import Head, Page, Put
from .imitations import TriedConditions
from .s3_direct import CONNECTIONS, DirectCalls
from .store import ObjectStore

_log = logger(__name__)
_COPY_PART_BYTES = 1 << 29  # S3 allows 5 GiB, but a long request outlasts timeouts
_ETAG_OF_NOTHING = '"d41d8cd98f00b204e9800998ecf8427e"'  # the MD5 of no bytes
_COPY_REFUSALS = (UnimplementedError, InvalidArgumentError, PermissionError)
_AMAZON = (".amazonaws.com", ".amazonaws.com.cn")
_HEADERS = {name: name.replace("-", "") for name in (*CONTENT_HEADERS, "Expires")}  # and botocore's names for them


class _ExpiredError(UnauthenticatedError):
    pass


_BY_ERROR_CODE: dict[str, type[OpError]] = {
    code: kind
    for kind, codes in [
        (UnauthenticatedError, "InvalidAccessKeyId SignatureDoesNotMatch"),
        (_ExpiredError, "ExpiredToken TokenRefreshRequired InvalidToken"),
        (RefusedError, "SlowDown InternalError RequestTimeout ConditionalRequestConflict BadDigest"),
        (RefusedError, "Throttling ThrottlingException RequestThrottled RequestLimitExceeded"),
    ]
    for code in codes.split()
}


def _stat(size: int, answer: dict[str, Any]) -> FileStat:
    return FileStat(size, int(answer["LastModified"].timestamp()) * 10**9, False, quoted_etag(answer["ETag"]))


def _head(size: int, answer: dict[str, Any]) -> Head:
    sent = answer["ResponseMetadata"]["HTTPHeaders"]
    content = {name: sent.get(name.lower()) for name in _HEADERS}
    content["Expires"] = answer.get("Expires") and content["Expires"]  # botocore sends only a valid date
    metadata = {name.lower(): value for name, value in answer.get("Metadata", {}).items()}
    has_tags = sent.get("x-amz-tagging-count", "0") != "0"  # which an older botocore does not parse
    return Head.of(_stat(size, answer), content, metadata, has_tags=has_tags)


def _object_length(answer: dict[str, Any]) -> int:
    """Gives the whole object's length from the answer to a GET, which may hold only a range."""
    return int(answer.get("ContentRange", "").rpartition("/")[2] or answer["ContentLength"])


def _require_range(answer: dict[str, Any], offset: int, count: int) -> None:
    require_range(answer["ResponseMetadata"]["HTTPStatusCode"], answer.get("ContentRange"), offset, count)


def _conditions(put: Put) -> dict[str, str]:
    return {"IfNoneMatch": "*"} if put.if_absent else {"IfMatch": put.if_version} if put.if_version else {}


def _description(put: Put) -> dict[str, Any]:
    content = {_HEADERS[name]: value for name, value in put.content().items()}
    tags = {"Tagging": urlencode(put.headers.tags, quote_via=quote)} if put.headers.tags else {}
    metadata = put.metadata(2 << 10, "[A-Za-z0-9_!#$%&'*+.^`|~-]+")
    return {"Key": put.key, "Metadata": metadata, **content, **tags}


def _with_settings(parameters: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    metadata = {"Metadata": parameters["Metadata"] | settings.get("Metadata", {})} if "Metadata" in parameters else {}
    return settings | parameters | metadata


def _result(answer: dict[str, Any]) -> dict[str, Any]:
    """Gives the answer back if it has an ETag. botocore notices an error within a 200, but not an empty one."""
    if "ETag" not in answer:
        raise empty_answer()
    return answer


def _receipt(driver: Any, number: int, answer: dict[str, Any]) -> dict[str, Any]:
    receipt = {"PartNumber": number, "ETag": _result(answer)["ETag"]}
    checksum = f"Checksum{driver.s3_additional_kwargs.get('ChecksumAlgorithm', '').upper()}"
    return receipt | ({checksum: answer[checksum]} if checksum in answer else {})


async def _note_body(http_response: Any, parsed: dict[str, Any], **event: Any) -> None:
    """Records whether an answer has a body, since botocore drops the body of one that should have none."""
    parsed["HasBody"] = bool((await http_response.content).strip())


class S3Backend(ObjectStore):
    """One bucket. An object's version is its ETag."""

    reuses_from = 5 << 20  # the smallest part that another may follow

    def __init__(self, protocol: str, authority: str, options: dict[str, Any]) -> None:
        super().__init__(protocol, authority, options)
        self._direct_calls: weakref.WeakKeyDictionary[Any, DirectCalls] = weakref.WeakKeyDictionary()  # by client
        self._region: str | None = None  # the bucket's own, once known; empty if the store names none
        self._copies_parts = True  # until it has shown otherwise
        self._keeps_markers: bool | None = None
        self._conditions = TriedConditions()
        self._is_imitation = True  # unless its client turns out to have Amazon's own address

    def connect(self, options: dict[str, Any]) -> Any:
        import fsspec.config

        config = fsspec.config.apply_config(s3fs.S3FileSystem, options).get("config_kwargs") or {}
        ours = {"retries": {"total_max_attempts": 1, "mode": "standard"}, "max_pool_connections": CONNECTIONS}
        return s3fs.S3FileSystem(**for_driver(s3fs.S3FileSystem, options) | {"config_kwargs": ours | config})

    def translate(self, error: BaseException) -> OpError:
        if not isinstance(error, ClientError):
            return classify_driver_error(error)
        details = error.response.get("Error", {})
        text = f"{details.get('Code', '')}: {details.get('Message', '')}"
        answer = error.response.get("ResponseMetadata", {})
        if kind := _BY_ERROR_CODE.get(details.get("Code", "")):
            return with_asked_wait(kind(text), answer.get("HTTPHeaders"))
        status = answer.get("HTTPStatusCode", 500)
        return http_error(status, text.removeprefix(f"{status}: "), answer.get("HTTPHeaders"))

    async def refresh_credentials(self, driver: Any, error: OpError) -> bool:
        """After a token expires, starts a new session, which rereads the environment, files and credential process."""
        if may_help := isinstance(error, _ExpiredError) and not driver.key:
            driver.session = driver.storage_options.get("session")  # an older s3fs would keep its own
            await driver.set_session(refresh=True)
        return may_help

    async def _client(self, driver: Any) -> Any:
        with applying_options():
            await driver.set_session()
        if (client := await driver.get_s3(self.bucket)) not in self._direct_calls:
            self._direct_calls[client] = DirectCalls(client)
            for operation in ("PutObject", "UploadPart"):
                client.meta.events.register(f"after-call.s3.{operation}", _note_body, f"tensorenv-{operation}")
            self._is_imitation = not (urlsplit(client.meta.endpoint_url).hostname or "").endswith(_AMAZON)
        return client

    def _settings(self, driver: Any, client: Any, method: str) -> dict[str, Any]:
        """The bucket, and those of the user's parameters for every request that this kind takes."""
        known = client.meta.service_model.operation_model(client.meta.method_to_api_mapping[method]).input_shape.members
        given = driver.s3_additional_kwargs | driver.req_kw
        source_key = {f"CopySource{name}": value for name, value in given.items() if name.startswith("SSECustomer")}
        return {name: value for name, value in (source_key | given).items() if name in known} | {"Bucket": self.bucket}

    async def _call(self, driver: Any, method: str, **parameters: Any) -> Any:
        client = await self._client(driver)
        settings = self._settings(driver, client, method)
        return await getattr(client, method)(**_with_settings(parameters, settings))

    async def _call_directly(self, driver: Any, method: str, parameters: dict[str, Any], **bytes_: Any) -> Any:
        client = await self._client(driver)
        settings = self._settings(driver, client, method)
        own = {name: value for name, value in _with_settings(parameters, settings).items() if name in parameters}
        return await self._direct_calls[client].call(self.direct.get(), driver, client, method, settings, own, **bytes_)

    async def _upload(self, driver: Any, method: str, body: Views, **parameters: Any) -> Any:
        with contextlib.suppress(DeclinedError):
            return await self._call_directly(driver, method, parameters, body=body)
        with io.BytesIO(b"".join(body)) as file:  # the request outlives the call, until a garbage collection
            answer = await self._call(driver, method, Body=file, **parameters)
        if answer.get("HasBody"):  # S3's has none, so it is a gateway's own page
            raise empty_answer()
        return answer

    async def _download(self, driver: Any, room: Callable[[Any], Views], **parameters: Any) -> Any:
        """Fills the `room` that is made for the answer."""
        with contextlib.suppress(DeclinedError):
            return await self._call_directly(driver, "get_object", parameters, room=room)
        answer = await self._call(driver, "get_object", **parameters)
        async with answer["Body"]:
            await fill(Scattered(room(answer)), self._chunks(answer))
        return answer

    async def head(self, driver: Any, key: str) -> Head:
        try:
            answer = await self._call(driver, "head_object", Key=key)
        except ClientError as error:
            if not isinstance(self.translate(error), InvalidArgumentError):
                raise
            # Only a GET has a body, to say why. If it works, another request has just refreshed the token.
            (await self._call(driver, "get_object", Key=key))["Body"].close()
            answer = await self._call(driver, "head_object", Key=key)
        return _head(answer["ContentLength"], answer)

    async def _chunks(self, answer: dict[str, Any]) -> AsyncIterator[bytes]:
        """The body of a GET. rclone sends the whole object's checksum with a part of it, which says nothing of that."""
        try:
            async for chunk in answer["Body"].iter_chunks(1 << 18):
                yield chunk
        except FlexibleChecksumError:
            if not (self._is_imitation and answer["ContentLength"] < _object_length(answer)):
                raise

    async def get_start(self, driver: Any, key: str, size: int) -> tuple[Head, bytearray]:
        start = bytearray()

        def room(answer: dict[str, Any]) -> Views:
            nonlocal start
            if length := _object_length(answer):  # an empty object has no range to name
                _require_range(answer, 0, size)
            if answer.get("ContentLength", 0) > size:  # Range was ignored, which does no harm to a read of it all
                raise OutOfRangeError("the start cannot be had alone")
            start = bytearray(min(size, length))
            return [memoryview(start)]

        answer = await self._download(driver, room, Key=key, Range=f"bytes=0-{size - 1}")
        return _head(_object_length(answer), answer), start

    async def tags(self, driver: Any, key: str) -> dict[str, str]:
        answer = await self._call(driver, "get_object_tagging", Key=key)
        return {tag["Key"]: tag["Value"] for tag in answer["TagSet"]}

    async def list_page(self, driver: Any, prefix: str, token: str | None, limit: int, is_flat: bool) -> Page:
        more = ({"ContinuationToken": token} if token else {}) | ({} if is_flat else {"Delimiter": "/"})
        answer = await self._call(driver, "list_objects_v2", Prefix=prefix, MaxKeys=limit, **more)
        if answer.keys() == {"ResponseMetadata"}:
            raise empty_answer()
        return Page(
            {item["Key"]: _stat(item["Size"], item) for item in answer.get("Contents", ())},
            [item["Prefix"] for item in answer.get("CommonPrefixes", ())],
            answer.get("NextContinuationToken"),
        )

    async def get(self, driver: Any, key: str, version: Any, offset: int, buffer: Room) -> None:
        def room(answer: dict[str, Any]) -> Views:
            if quoted_etag(answer["ETag"]) != version:
                raise AbortedError("the ETag changed")
            _require_range(answer, offset, len(buffer))
            return views_of(buffer)

        await self._download(driver, room, Key=key, Range=f"bytes={offset}-{offset + len(buffer) - 1}", IfMatch=version)

    async def put(self, driver: Any, put: Put, data: bytes) -> Any:
        answer = await self._upload(driver, "put_object", [memoryview(data)], **_description(put), **_conditions(put))
        if not answer.get("ETag"):  # as from a gateway that has answered by itself
            raise empty_answer()
        return quoted_etag(answer["ETag"])

    async def begin_upload(self, driver: Any, put: Put) -> str:
        answer = await self._call(driver, "create_multipart_upload", **_description(put))
        if "UploadId" not in answer:
            raise empty_answer()
        return str(answer["UploadId"])

    async def put_part(self, driver: Any, put: Put, upload: str, number: int, offset: int, data: Scattered) -> Any:
        answer = await self._upload(driver, "upload_part", data.views, Key=put.key, UploadId=upload, PartNumber=number)
        return _receipt(driver, number, answer)

    async def finish_upload(self, driver: Any, put: Put, upload: str, receipts: list[Any], size: int) -> None:
        parameters = {"Key": put.key, "UploadId": upload, "MultipartUpload": {"Parts": receipts}, **_conditions(put)}
        _result(await self._call(driver, "complete_multipart_upload", **parameters))

    async def cancel_upload(self, driver: Any, put: Put, upload: str) -> None:
        await self._call(driver, "abort_multipart_upload", Key=put.key, UploadId=upload)

    def make_dir(self, path: str) -> None:
        """Writes the directory's marker, unless the store has shown that it cannot keep one.

        rclone drops a marker's slash, and the file that it makes would keep out all that belongs below it. So an
        imitation's first marker is looked at. Without markers, a directory exists only while it holds a file.
        """
        if self._keeps_markers is False:
            return
        marker = Publication(self, f"{path[1:]}/")
        marker.send(self.put, b"")
        if not self._keeps_markers and self._is_imitation:
            found = None
            with contextlib.suppress(PermissionError):
                found = self.find_head(path[1:])
            self._keeps_markers = not (found and found.write_id == marker.put.write_id)
            if not self._keeps_markers:
                _log.info("%s cannot keep an empty directory", self._root)
                self.delete_file(path)

    async def _sign(self, driver: Any, key: str, method: SignedMethod, seconds: int) -> str:
        client, operation = await self._client(driver), f"{method.lower()}_object"
        parameters = self._settings(driver, client, operation) | {"Key": key}
        s3_signing.require_signable(client, self.bucket, seconds)
        if self._region is None:
            self._region = await s3_signing.region_of(client, self.bucket)
        return await s3_signing.presigned(client, operation, parameters, seconds, self._region or "")

    def signed_url(self, path: str, method: SignedMethod, seconds: int) -> str:
        return str(self.run(self._sign, path[1:], method, seconds))

    def may_ignore(self, put: Put, in_parts: bool) -> bool:
        if not self._direct_calls:  # this is the first request, so the address is not known yet
            self.run(self._client)
        return self._is_imitation and not self._conditions.is_obeyed(self, put, in_parts)

    def without_checks(self) -> Backend:
        bare = copy.copy(self)
        bare._is_imitation = False
        return bare

    async def _cancel_uploads(self, driver: Any, prefix: str, keys: set[str]) -> None:
        resume: dict[str, str] = {}
        while True:
            answer = await self._call(driver, "list_multipart_uploads", Prefix=prefix, **resume)
            for upload in answer.get("Uploads", ()):
                if upload["Key"] in keys:
                    _log.info("cancelling an unfinished upload of %s", upload["Key"])
                    await self.cancel_upload(driver, Put(upload["Key"], ""), upload["UploadId"])
            resume = {
                name: answer[f"Next{name}"] for name in ("KeyMarker", "UploadIdMarker") if answer.get(f"Next{name}")
            }
            if not (answer.get("IsTruncated") and resume):
                return

    def drop_unfinished(self, paths: Sequence[str]) -> None:
        """Cancels these files' multipart uploads.

        MinIO lists the uploads of a whole key only, and a directory bucket those of a whole directory.
        """
        keys = {path[1:] for path in paths}
        try:
            self.run_each(self._cancel_uploads, [(key, keys) for key in keys])
        except InvalidArgumentError:
            self.run(self._cancel_uploads, paths[0][1 : paths[0].rindex("/") + 1], keys)

    async def delete(self, driver: Any, key: str, version: Any) -> None:
        await self._call(driver, "delete_object", Key=key, **{"IfMatch": version} if version else {})

    async def _delete_batch(self, driver: Any, objects: list[dict[str, Any]]) -> None:
        answer = await self._call(driver, "delete_objects", Delete={"Objects": objects, "Quiet": True})
        if refused := answer.get("Errors"):  # each is then tried alone, which gives its own error
            raise UnknownError(f"{refused[0].get('Key')}: {refused[0].get('Message')}")

    def delete_files(self, paths: Iterable[str]) -> bool:
        seen = paths if isinstance(paths, Mapping) else {}
        objects = ({"Key": path[1:], **({"ETag": seen[path].version} if seen else {})} for path in paths)
        while batch := list(itertools.islice(objects, 1000)):
            self.run(self._delete_batch, batch)
        return True

    async def _copy_part(
        self, driver: Any, put: Put, upload: str, number: int, source: dict[str, Any], empty_answers: set[int]
    ) -> Any:
        """Copies a range of an object into a part.

        `empty_answers` has the parts that have had an empty answer: S3 itself may fail so, but not time after time.
        """
        answer = await self._call(driver, "upload_part_copy", Key=put.key, UploadId=upload, PartNumber=number, **source)
        result = answer.get("CopyPartResult", {})
        # A store that does not know the request takes it for the upload of a part with no bytes, as rclone does.
        etag = result.get("ETag") or answer["ResponseMetadata"]["HTTPHeaders"].get("etag", "")
        if quoted_etag(etag) == _ETAG_OF_NOTHING or ("ETag" not in result and number in empty_answers):
            raise UnimplementedError("it answers without having copied anything")
        if "ETag" not in result:
            empty_answers.add(number)
        return _receipt(driver, number, result)

    def _begin_with_copy(self, put: Put, key: str, found: FileStat) -> tuple[str, list[Any]]:
        """Begins an upload with that object, in parts as equal as can be, so that none is too small to be followed."""
        size = found.length
        origin = {"CopySource": {"Bucket": self.bucket, "Key": key}, "CopySourceIfMatch": found.version}
        step = math.ceil(size / math.ceil(size / _COPY_PART_BYTES))
        spans = [{"CopySourceRange": f"bytes={at}-{min(at + step, size) - 1}"} for at in range(0, size, step)]
        upload, empty_answers = self.run(self.begin_upload, put), set[int]()
        if len(spans) == 1:  # S3 refuses a range of a small object
            spans = [{}]
        parts = [(put, upload, number, origin | span, empty_answers) for number, span in enumerate(spans, 1)]
        with self._copying_into(put, upload):
            return upload, self.run_each(self._copy_part, parts, size=step)

    @contextlib.contextmanager
    def _copying_into(self, put: Put, upload: str) -> Iterator[None]:
        """Any failure cancels the upload, and a refusal of the request as such is remembered."""
        try:
            yield
        except BaseException as error:
            self.start(self.cancel_upload, put, upload, retry=False).exception()
            if isinstance(error, UnimplementedError | InvalidArgumentError):
                self._copies_parts = False
            raise

    def begin_after(self, put: Put, old: FileStat, parts: int) -> tuple[Any, list[Any]] | None:
        if not self._copies_parts:
            return None
        try:
            return self._begin_with_copy(put, put.key, old)
        except NotFoundError as error:
            raise AbortedError("another writer removed the file") from error
        except _COPY_REFUSALS as error:
            _log.info("rewriting %s, since the store has refused to copy it into a part: %s", put.key, error)
            return None

    def copy_if(self, source: str, target: str, overwrite: bool, seen: FileStat | None) -> bool:
        """Copies in parts, since the end of an upload takes a condition and no store ends an upload twice.

        CopyObject is no way out where that is refused: those stores ignore its conditions too, so it could replace a
        file that it must not, or land late over a later write.
        """
        if not self._copies_parts:
            return False
        found: Head = self.run(self.head, source[1:])
        if not (size := found.stat.length):
            return False
        condition = {"if_absent": not overwrite, "if_version": seen and seen.version}
        publication = Publication(self, target[1:], headers=self.all_headers(source[1:], found), **condition)
        try:
            upload, receipts = self._begin_with_copy(publication.put, source[1:], found.stat)
            with self._copying_into(publication.put, upload):
                publication.send(self.finish_upload, upload, receipts, size, size=size)
        except _COPY_REFUSALS as error:
            _log.info("copying to %s through this machine, since the store cannot copy in parts: %s", target[1:], error)
            return False
        return True
