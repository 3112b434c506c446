"""Sends S3's requests for objects' bytes over the direct transport.

botocore spends milliseconds on each request, most of it on finding out what is the same for all: the endpoint, the way
to sign, and the headers that the user's settings make. So it builds one request of each kind, which is never sent. That
is the pattern for the rest, which its own serializer, signer and parser then complete.
"""

from __future__ import annotations

import base64
import contextlib
import contextvars
import email.utils
import functools
import hashlib
import os
from collections.abc import Callable, Mapping
from typing import Any

import botocore
import fastcrc
from botocore import parsers, serialize
from botocore.awsrequest import AWSRequest, HeadersDict
from botocore.exceptions import ClientError
from botocore.httpsession import get_cert_path
from botocore.utils import percent_encode, percent_encode_sequence

from ...errors import DataLossError
from ..shared.direct import Answer, DeclinedError, Direct, Request, Route, Views, gathered, has_proxy
from ..shared.http_errors import empty_answer

CONNECTIONS = 32  # of botocore's own. A lower limit is the user's, which only botocore can keep
_TRANSPORT_SETTINGS = ("proxies", "client_cert", "connector_args", "http_session_cls")
_SIGNATURES = ("s3v4", "v4-s3express", botocore.UNSIGNED)
_SAMPLE_KEY = "sample-key"
_SAMPLES: dict[str, dict[str, Any]] = {
    "get_object": {},
    "put_object": {"Body": b"x"},
    "upload_part": {"Body": b"x", "UploadId": "x", "PartNumber": 1},
}
# These describe the sample's own body, or a way of sending it that needs no pass beforehand, which we can afford.
_OF_THE_SAMPLE = (
    "content-length", "expect", "transfer-encoding", "x-amz-trailer", "x-amz-decoded-content-length",
    "amz-sdk-invocation-id", "amz-sdk-request",
)  # fmt: skip
_OF_ANOTHER_REGION = ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException")
_CHECKSUM = "x-amz-checksum-"

_is_sampling = contextvars.ContextVar("is_sampling", default=False)


def _crc(update: Callable[[Any, int | None], int], size: int, views: Views) -> bytes:
    crc = update(b"", None)
    for view in views:
        crc = update(view, crc)
    return crc.to_bytes(size, "big")


def _hash(name: str, views: Views) -> bytes:
    digest = hashlib.new(name, usedforsecurity=False)
    for view in gathered(views):
        digest.update(view)
    return digest.digest()


_DIGESTS: dict[str, Callable[[Views], bytes]] = {  # by their headers
    "content-md5": functools.partial(_hash, "md5"),
    f"{_CHECKSUM}crc32": functools.partial(_crc, fastcrc.crc32.iso_hdlc, 4),
    f"{_CHECKSUM}crc32c": functools.partial(_crc, fastcrc.crc32.iscsi, 4),
    f"{_CHECKSUM}sha1": functools.partial(_hash, "sha1"),
    f"{_CHECKSUM}sha256": functools.partial(_hash, "sha256"),
}


_OF_A_RECEIPT = {"etag": "ETag"} | {
    header: f"Checksum{header.removeprefix(_CHECKSUM).upper()}" for header in _DIGESTS if header.startswith(_CHECKSUM)
}


def _checksum(header: str, views: Views) -> str:
    return base64.b64encode(_DIGESTS[header](views)).decode()


class _SampledError(Exception):
    """Has the arguments of botocore's event, for a request that is about to be signed."""


def _keep_back(**event: Any) -> None:
    if _is_sampling.get():
        raise _SampledError(event)


class _Unsigned(AWSRequest):  # type: ignore[misc]
    """A request for botocore's signer, which reads and hashes the body if the user's settings say so.

    The signer takes any size of read.
    """

    def __init__(self, method: str, url: str, headers: Mapping[str, str], context: dict[str, Any], body: Views) -> None:
        super().__init__(method, url, headers)
        self.context, self._views = context, gathered(body)

    @property
    def body(self) -> _Unsigned:
        return self

    def read(self, size: int) -> memoryview | bytes:
        return next(self._views, b"")

    def tell(self) -> int:
        return 0

    def seek(self, position: int) -> None:
        """It is read only once."""


def _route(driver: Any, client: Any, url: str) -> Route:
    """Gives the direct transport's settings, or raises DeclinedError for one that only botocore can honour."""
    config = client.meta.config
    is_users_own = any(map(driver.config_kwargs.get, _TRANSPORT_SETTINGS)) or driver.storage_options.get("session")
    if is_users_own or has_proxy(url) or config.max_pool_connections < CONNECTIONS:
        raise DeclinedError
    if (verify := driver.client_kwargs.get("verify")) is None:
        verify = driver.session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE") or True
    if not verify or os.path.isdir(trusted := str(get_cert_path(verify))):
        raise DeclinedError
    return Route(trusted, config.connect_timeout, config.read_timeout)


class _Pattern:
    """What all requests of one kind have in common. Gives DeclinedError for a setting that only botocore can honour."""

    def __init__(self, driver: Any, client: Any, method: str, event: dict[str, Any]) -> None:
        sample, self._signer, self._signature = event["request"], event["request_signer"], event["signature_version"]
        address, _, query = sample.url.partition("?")
        has_settings_in_query = bool(query) and method != "upload_part"  # as a VersionId is
        if has_settings_in_query or self._signature not in _SIGNATURES or not address.endswith(_SAMPLE_KEY):
            raise DeclinedError
        self.route, self._method = _route(driver, client, address), sample.method
        self._root = address.removesuffix(_SAMPLE_KEY)
        self._operation = client.meta.service_model.operation_model(client.meta.method_to_api_mapping[method])
        self._serializer = serialize.create_serializer("rest-xml", include_validation=False)
        self._parser = parsers.create_parser("rest-xml")
        self._headers = {name.lower(): str(value) for name, value in sample.headers.items()}
        self._context = dict(sample.context)
        self._take_checksum()
        signing = self._context.get("signing", {})
        self._signing = {
            "signature_version": self._signature,
            "signing_name": signing.get("signing_name") or event["signing_name"],
            "region_name": signing.get("region") or event["region_name"],
        }
        if signing.get("identity_cache") is not None:  # a directory bucket's sessions
            self._signing |= {name: signing[name] for name in ("identity_cache", "cache_key")}

    def _take_checksum(self) -> None:
        """Arranges to send the same checksums as botocore would, but always as headers."""
        if trailer := self._headers.get("x-amz-trailer", "").lower():
            encoding = self._headers.pop("content-encoding").removesuffix("aws-chunked").rstrip(",")
            self._headers |= {trailer: ""} | ({"content-encoding": encoding} if encoding else {})
            checksum = self._context["checksum"]
            self._context["checksum"] = checksum | {
                "request_algorithm": checksum["request_algorithm"] | {"in": "header"}
            }
        self._headers = {name: value for name, value in self._headers.items() if name not in _OF_THE_SAMPLE}
        names = self._headers.keys() - {f"{_CHECKSUM}mode"}
        self._checksums = [name for name in names if name == "content-md5" or name.startswith(_CHECKSUM)]
        if any(name not in _DIGESTS for name in self._checksums):  # only botocore can compute it
            raise DeclinedError

    async def request(self, parameters: dict[str, Any], body: Views | None) -> Request:
        """Makes a request from the pattern. Its checksums and signature are computed later, in the sending thread."""
        own = self._serializer.serialize_to_request(parameters, self._operation)
        query = percent_encode_sequence(own["query_string"])
        url = self._root + percent_encode(parameters["Key"], safe="/~") + (query and f"?{query}")
        auth = None if self._signature is botocore.UNSIGNED else await self._signer.get_auth_instance(**self._signing)

        def signed_headers() -> dict[str, str]:
            headers = self._headers | {name.lower(): str(value) for name, value in own["headers"].items()}
            headers |= {name: _checksum(name, body or ()) for name in self._checksums}
            if auth is None:
                return headers
            request = _Unsigned(self._method, url, headers, dict(self._context), body or ())
            auth.add_auth(request)
            return dict(request.headers.items())

        return Request(self._method, url, signed_headers, body)

    def parsed(self, answer: Answer) -> dict[str, Any]:
        """Parses an answer, or raises its error, as botocore would. Of an upload's, it gives only the receipt."""
        is_late_error = answer.status == 200 and b"<Error>" in answer.body
        if answer.status == 200 and self._method == "PUT" and not is_late_error:  # a tenth of a small upload's time
            if answer.body.strip():  # S3's has none, and a gateway's own page may have an ETag too
                raise empty_answer()
            return {name: answer.headers[header] for header, name in _OF_A_RECEIPT.items() if header in answer.headers}
        headers = HeadersDict({name: value for name, value in answer.headers.items() if name != "expires"})
        response = {"status_code": 500 if is_late_error else answer.status, "headers": headers, "body": answer.body}
        result: dict[str, Any] = self._parser.parse(response, self._operation.output_shape)
        result["ResponseMetadata"]["HTTPHeaders"] = answer.headers
        if is_late_error or answer.status >= 300:
            raise ClientError(result, self._operation.name)
        return result | {"Expires": email.utils.parsedate(answer.headers.get("expires"))}  # which may be any text

    def verify(self, answer: Answer, views: Views) -> None:
        """Checks a whole object against the checksum that it was stored with, if the settings ask for that."""
        length = answer.headers.get("content-range", "").rpartition("/")[2]
        is_whole = not length or length == str(sum(map(len, views)))
        if not (is_whole and f"{_CHECKSUM}mode" in self._headers):
            return
        for name in answer.headers.keys() & _DIGESTS.keys():
            sent = answer.headers[name]
            is_of_parts = "-" in sent  # it is made of the parts' checksums, and not of the bytes
            if name.startswith(_CHECKSUM) and not is_of_parts and sent != _checksum(name, views):
                raise DataLossError(f"its bytes do not have the store's own checksum, {name}")


class DirectCalls:
    """Makes the direct requests of one of botocore's clients, and keeps the pattern for each kind."""

    def __init__(self, client: Any) -> None:
        self._patterns: dict[str, _Pattern | None] = {}
        client.meta.events.register_last("before-sign.s3", _keep_back)

    async def _pattern(self, driver: Any, client: Any, method: str, settings: dict[str, Any]) -> _Pattern:
        if method not in self._patterns:
            token, pattern = _is_sampling.set(True), None
            try:
                await getattr(client, method)(**settings | _SAMPLES[method], Key=_SAMPLE_KEY)
            except _SampledError as sampled:
                with contextlib.suppress(DeclinedError):
                    pattern = _Pattern(driver, client, method, sampled.args[0])
            finally:
                _is_sampling.reset(token)
            self._patterns[method] = pattern
        if (found := self._patterns[method]) is None:
            raise DeclinedError
        return found

    async def call(
        self,
        transport: Direct,
        driver: Any,
        client: Any,
        method: str,
        settings: dict[str, Any],
        parameters: dict[str, Any],
        body: Views | None = None,
        room: Callable[[dict[str, Any]], Views] | None = None,
    ) -> dict[str, Any]:
        """Does `client.method(**settings, **parameters)`. A GET's body goes into the `room` for its parsed answer."""
        pattern = await self._pattern(driver, client, method, settings)
        request = await pattern.request(parameters | {"Bucket": settings["Bucket"]}, body)
        taken: list[tuple[dict[str, Any], Views]] = []

        def take(answer: Answer) -> Views:
            assert room is not None
            result = pattern.parsed(answer)
            views = room(result)
            taken.append((result, views))
            return views

        answer = await transport.send(request._replace(room=take if room else None), pattern.route)
        if taken:
            pattern.verify(answer, taken[0][1])
            return taken[0][0]
        try:
            return pattern.parsed(answer)
        except ClientError as error:
            if 300 <= answer.status < 400 or error.response.get("Error", {}).get("Code") in _OF_ANOTHER_REGION:
                self._patterns.clear()  # botocore now finds the bucket's region, and the next pattern has that
                raise DeclinedError from error
            raise
