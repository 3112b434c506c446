"""Spares botocore's copies, passes and round trips, and leaves every setting and signature to it."""

from __future__ import annotations

import base64
import contextvars
import io
import os
import urllib.request
from typing import Any
from urllib.parse import urlsplit

import fastcrc
from botocore.httpsession import get_cert_path

_LARGE_BODY = 1 << 20
_TRANSPORT_SETTINGS = ("proxies", "client_cert", "connector_args", "http_session_cls")
only_signing = contextvars.ContextVar("only_signing", default=False)


class NotSentError(Exception):
    """Has the signed request, under `only_signing`."""


class Body(io.BytesIO):
    def getbuffer(self) -> memoryview:
        """aiohttp calls this only to learn the size. The inherited one would copy the bytes, to make them writable."""
        return memoryview(self.getvalue())

    def read(self, size: int | None = -1) -> Any:
        """Without a copy. It is read for each checksum, and again to be sent."""
        data = memoryview(self.getvalue())[self.tell() :][: None if size is None or size < 0 else size]
        self.seek(len(data), io.SEEK_CUR)
        return data or b""


def _skip_handshake(params: dict[str, Any], **event: Any) -> None:
    """Waiting for a 100 Continue costs a round trip, which only a large body is worth."""
    if isinstance(body := params.get("body"), Body) and len(body.getvalue()) < _LARGE_BODY:
        params["headers"].pop("Expect", None)


def own_checksum(client: Any, settings: dict[str, Any], body: Body) -> dict[str, str]:
    """Without TLS, botocore would go through the body beforehand for this very header, but many times as slowly."""
    is_due = getattr(client.meta.config, "request_checksum_calculation", None) == "when_supported"
    if not (is_due and client.meta.endpoint_url.startswith("http:")) or any("Checksum" in name for name in settings):
        return {}
    return {"ChecksumCRC32": base64.b64encode(fastcrc.crc32.iso_hdlc(body.getvalue()).to_bytes(4, "big")).decode()}


def _keep_back(request: Any, **event: Any) -> None:
    if only_signing.get():
        raise NotSentError(request)


def tune(client: Any) -> None:
    client.meta.events.register_last("before-call.s3", _skip_handshake)
    client.meta.events.register_last("before-send.s3.GetObject", _keep_back)


def trusted_for(driver: Any, url: str) -> str | None:
    """The certificates that botocore trusts. None if the user has set up the way to the store in any other way."""
    scheme, host = urlsplit(url)[:2]
    has_proxy = urllib.request.getproxies().keys() & {scheme, "all"} and not urllib.request.proxy_bypass(host)
    if has_proxy or any(map(driver.config_kwargs.get, _TRANSPORT_SETTINGS)) or driver.storage_options.get("session"):
        return None
    if (verify := driver.client_kwargs.get("verify")) is None:
        verify = driver.session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE") or True
    return str(get_cert_path(verify)) if verify else None
