"""Makes presigned URLs with botocore.

Left alone, it would use version 2 of the signature, which newer buckets refuse, and the client's region in place of the
bucket's. Nobody could correct that later, as a redirect does for our own requests.
"""

from __future__ import annotations

import contextvars
import logging
from collections.abc import Iterable
from typing import Any
from urllib.parse import parse_qs, urlsplit

import botocore
from botocore.exceptions import ClientError

from ...errors import FailedPreconditionError
from .signing import WEEK, cannot_sign, require_at_most

_SESSION_SECONDS = 300  # a directory bucket's URLs are signed by a session, and end with it
_PAYER = "x-amz-request-payer"

# While a URL is being signed: the bucket's region, or nothing if the store names none.
_signing_for: contextvars.ContextVar[str | None] = contextvars.ContextVar("signing_for", default=None)
logging.getLogger("botocore.auth").addFilter(lambda record: _signing_for.get() is None)  # it logs each signature


def require_signable(client: Any, bucket: str, seconds: int) -> None:
    """Refuses anonymous access, and a time that is longer than a signature can last. It makes no request."""
    if client.meta.config.signature_version is botocore.UNSIGNED:
        raise cannot_sign("anonymous access", "a key and a secret")
    if bucket.endswith("--x-s3"):
        require_at_most(_SESSION_SECONDS, seconds, "a directory bucket's URL")
    require_at_most(WEEK, seconds, "S3's signature")


async def region_of(client: Any, bucket: str) -> str | None:
    """Asks for a bucket's region, which S3 tells even with a refusal.

    Empty if the store names none; None if it may yet, as for a future bucket.
    """
    try:
        answer = await client.head_bucket(Bucket=bucket)
    except ClientError as error:
        answer = error.response
        if (status := answer["ResponseMetadata"]["HTTPStatusCode"]) in (408, 429) or (status >= 500 and status != 501):
            raise
    region: str | None = answer["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region")
    return region or ("" if answer["ResponseMetadata"]["HTTPStatusCode"] < 300 else None)


def _use_regional_address(builtins: dict[str, Any], **event: Any) -> None:
    """Makes botocore use the region's endpoint. The global one does not reach regions opened after March 2019."""
    if region := _signing_for.get():
        builtins |= {"AWS::Region": region, "AWS::S3::UseGlobalEndpoint": False}


def _keep_version_4(signature_version: Any, **event: Any) -> str | None:
    return "s3v4-query" if signature_version in ("s3v4-query", "v4-query") and _signing_for.get() is not None else None


def _refuse_headers(names: Iterable[str], but: str) -> None:
    if needed := sorted({name.lower() for name in names} - {but}):
        cause = f"s3_additional_kwargs asks for headers that a URL cannot carry ({', '.join(needed)})"
        raise FailedPreconditionError(f"{cause}: configure this file's prefix without them")


def _complete(request: Any, signature_version: Any, **event: Any) -> None:
    if (region := _signing_for.get()) is None:
        return
    if signature_version == "s3-query":  # version 2 lists no headers in the URL, and itself puts the payer there
        return _refuse_headers(request.headers, but=_PAYER)
    if region:
        request.context["signing"] = request.context.get("signing", {}) | {"region": region}
    if payer := request.headers.get(_PAYER):  # which S3 also takes from the query
        del request.headers[_PAYER]
        request.params = {_PAYER: payer}


async def presigned(client: Any, operation: str, parameters: dict[str, Any], seconds: int, region: str) -> str:
    """Gives a signed URL that works with no header beside it."""
    events = client.meta.events
    events.register_last("before-endpoint-resolution.s3", _use_regional_address, "tensorenv-address")
    events.register_first("choose-signer.s3", _keep_version_4, "tensorenv-version")
    events.register_first("before-sign.s3", _complete, "tensorenv-signing")
    # A checksum is of one request's body, and so the business of whoever sends that.
    parameters = {name: value for name, value in parameters.items() if not name.startswith("Checksum")}
    token = _signing_for.set(region)
    try:
        url: str = await client.generate_presigned_url(operation, parameters, seconds)
    finally:
        _signing_for.reset(token)
    signed = parse_qs(urlsplit(url).query).get("X-Amz-SignedHeaders", ["host"])[0].split(";")
    _refuse_headers(signed, but="host")
    return url
