"""Makes a shared access signature for one blob, with the account's key or one delegated to an identity."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import urlsplit

from azure.storage.blob import generate_blob_sas

from ...core.backend import SignedMethod
from .signing import HOUR, WEEK, cannot_sign, require_at_most

_PERMISSIONS: dict[SignedMethod, str] = {"GET": "r", "HEAD": "r", "PUT": "cw", "DELETE": "d"}
_CLOCK_SKEW = timedelta(minutes=15)
_LAST_DATE = datetime(9999, 12, 31, tzinfo=UTC)


async def with_signature(service: Any, blob: Any, method: SignedMethod, seconds: int) -> str:
    """Gives the blob's signed URL, with the least permission that allows `method`."""
    credential, address, now = service.credential, urlsplit(blob.primary_endpoint), datetime.now(UTC)
    if getattr(credential, "account_key", None):
        require_at_most(int((_LAST_DATE - now).total_seconds()), seconds, "Azure's signature")
        key = {"account_key": credential.account_key}
    elif hasattr(credential, "get_token") or hasattr(credential, "get_token_info"):
        longest = HOUR if service.account_name == "onelake" else WEEK
        require_at_most(longest, seconds, "a signature without the account's key")
        start = now - min(_CLOCK_SKEW, timedelta(seconds=longest - seconds))
        delegated = await service.get_user_delegation_key(start, now + timedelta(seconds=seconds), retry_total=0)
        key = {"user_delegation_key": delegated}
    else:
        given = "a SAS token" if credential or address.query else "anonymous access"
        raise cannot_sign(given, "account_key, or an identity as credential")
    signature = generate_blob_sas(
        service.account_name,
        blob.container_name,
        blob.blob_name,
        permission=_PERMISSIONS[method],
        expiry=now + timedelta(seconds=seconds),
        protocol="https" if address.scheme == "https" else None,
        **key,
    )
    return str(address._replace(query=signature).geturl())
