"""Signs URLs of version 4 with Google's own client. A service account signs with its key, or else through IAM."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import requests
from google.auth import credentials as kinds
from google.auth import iam
from google.auth.transport.requests import Request
from google.cloud import storage
from google.oauth2 import service_account

from ...core.backend import SignedMethod
from ..shared.http_errors import http_error
from ..shared.requests import Requests
from .signing import HOUR, WEEK, cannot_sign, require_at_most

_KEPT_BY_GOOGLE = 12 * HOUR  # after that, the key with which IAM has signed may have been rotated away
_IAM_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_INSTEAD = "token with a service account's key file, or with credentials that impersonate one"


@contextlib.contextmanager
def _as_signer(credentials: Any, timeout: float) -> Iterator[Any]:
    """Those credentials if they can sign, and otherwise some that have IAM sign for their service account."""
    if isinstance(credentials, kinds.Signing):
        yield credentials
        return
    email = credentials.service_account_email
    if isinstance(credentials, kinds.Scoped):  # gcsfs asks for a token that is good only for storage
        credentials = credentials.with_scopes([_IAM_SCOPE])
    with requests.Session() as session:

        def send(url: str, *arguments: Any, **options: Any) -> Any:
            """google-auth would retry by itself, and report a missing permission as a failure of the network."""
            answer = Request(session)(url, *arguments, **{"timeout": timeout} | options)
            if url.endswith(":signBlob") and answer.status != 200:
                advice = f"from IAM, where {email} needs iam.serviceAccounts.signBlob on itself:"
                raise http_error(answer.status, f"{advice} {answer.data.decode(errors='replace')}", answer.headers)
            return answer

        signer = iam.Signer(send, credentials, email)
        yield service_account.Credentials(signer, email, token_uri="", universe_domain=credentials.universe_domain)


class Signer:
    """Signs URLs with the credentials of one of gcsfs's drivers. `what` names the work in the log."""

    def __init__(self, driver: Any, requests: Requests, what: str) -> None:
        self._driver, self._requests, self._what = driver, requests, what

    def url(self, bucket: str, key: str, method: SignedMethod, seconds: int, query: dict[str, str]) -> str:
        """Gives an object's signed URL. Refuses credentials that cannot sign, and a time that they cannot sign for."""
        credentials = self._driver.credentials.credentials
        if credentials is None or isinstance(credentials, kinds.AnonymousCredentials):
            raise cannot_sign("anonymous access", _INSTEAD)
        can_sign = isinstance(credentials, kinds.Signing)
        if not (can_sign or getattr(credentials, "service_account_email", None)):
            raise cannot_sign("a user's credentials or a bare token", _INSTEAD)
        require_at_most(WEEK, seconds, "GCS's signature")
        if not isinstance(credentials, service_account.Credentials):
            require_at_most(_KEPT_BY_GOOGLE, seconds, "a signature without the service account's own key")

        def sign() -> str:
            if not can_sign:
                self._driver.credentials.maybe_refresh()  # until then, a machine's account is called "default"
            with _as_signer(credentials, self._requests.seconds_for()) as signer:
                options = {"universe_domain": signer.universe_domain}
                blob = storage.Client(None, signer, client_options=options).bucket(bucket).blob(key)
                endpoint = self._driver.base.removesuffix("/storage/v1/")
                return str(blob.generate_signed_url(seconds, endpoint, method, version="v4", query_parameters=query))

        return self._requests.run_blocking(self._what, sign, retry=not can_sign)  # which have retries of their own
