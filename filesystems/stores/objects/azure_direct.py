"""Sends Azure's requests for blobs' bytes over the direct transport.

The SDK builds and signs each as usual, for a client whose transport hands it back unsent. No signature covers a body.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from azure.core.pipeline.transport import AsyncHttpTransport
from azure.storage.blob.aio import BlobServiceClient

from ..shared.direct import Answer, DeclinedError, Direct, Request, Route, Views, has_proxy

_IN_ONE_REQUEST = {"max_single_get_size": 1 << 40, "max_single_put_size": 1 << 40}  # the callers cut their own parts


class _NotSentError(Exception):
    """Has the signed request."""


class _HandingBack(AsyncHttpTransport):  # type: ignore[misc]
    async def send(self, request: Any, **options: Any) -> Any:
        raise _NotSentError(request)

    async def open(self) -> None:
        pass

    async def close(self) -> None:
        pass

    async def __aexit__(self, *exception: object) -> None:
        pass


class DirectCalls:
    """Makes the direct requests of one of adlfs's clients. Without `timeouts` of the user's, it has the SDK's."""

    def __init__(self, service: Any, timeouts: Mapping[str, float]) -> None:
        self.service = service
        self._route = Route(None, timeouts.get("connection_timeout", 20), timeouts.get("read_timeout", 60))
        self._signing = None
        if not has_proxy(service.url) and service.location_mode == "primary":
            self._signing = BlobServiceClient(
                service.url, service.credential, transport=_HandingBack(), **_IN_ONE_REQUEST
            )

    async def call(
        self,
        transport: Direct,
        blob: tuple[str, str],
        ask: Callable[[Any], Awaitable[object]],
        body: Views | None = None,
        room: Callable[[Answer], Views] | None = None,
    ) -> Answer:
        """Sends the first request that `ask` makes of the blob's client, with this body in place of its own."""
        if self._signing is None:
            raise DeclinedError
        try:
            await ask(self._signing.get_blob_client(*blob))
        except _NotSentError as error:
            signed = error.args[0]
        else:
            raise DeclinedError
        headers = {name: str(value) for name, value in signed.headers.items()}
        answer = await transport.send(Request(signed.method, signed.url, lambda: headers, body, room), self._route)
        # The SDK follows a redirect, and a challenge that names the token's tenant.
        if 300 <= answer.status < 400 or (answer.status == 401 and "www-authenticate" in answer.headers):
            self._signing = None
            raise DeclinedError
        return answer
