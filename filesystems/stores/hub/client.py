"""Sends requests to the Hub, through huggingface_hub's session and with its settings.

Its own calls are not used. They retry by themselves, some wait for ever, their errors quote signed URLs, and
`get_hf_file_metadata` does not tell where the bytes of a Xet file are.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar
from urllib.parse import urljoin, urlsplit

from huggingface_hub import HfFileSystem
from huggingface_hub.utils import build_hf_headers, get_session

from ...core.redaction import without_credentials
from ...errors import FailedPreconditionError, MissingBucketError, OpError
from ..shared.drivers import PerProcess
from ..shared.http_errors import classify_driver_error, http_error
from ..shared.requests import Requests
from ..shared.switches import for_driver

T = TypeVar("T")
Answer = Any  # httpx's response; before huggingface_hub 1.0, requests'

_MOST_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)
_USUAL_PORTS = {"http": 80, "https": 443}


def _origin(url: str) -> tuple[str, str | None, int | None]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or _USUAL_PORTS.get(parts.scheme)


def redirect_in(answer: Answer) -> str | None:
    """The whole URL that an answer redirects to, if any."""
    if answer.status_code in _REDIRECTS and "Location" in answer.headers:
        return str(urljoin(str(answer.url), answer.headers["Location"]))
    return None


class Client:
    """Sends one backend's requests.

    It follows redirects itself, so that the token stays with the Hub, and a signed URL can be used again.
    """

    def __init__(self, options: dict[str, Any]) -> None:
        self._requests = Requests(options)
        options["skip_instance_cache"] = True
        self._settings = PerProcess(lambda: HfFileSystem(**for_driver(HfFileSystem, options)))

    def url(self, route: str) -> str:
        """Gives the whole URL of a route at the configured endpoint."""
        return str(self._settings.get().endpoint.rstrip("/")) + route

    def _is_hub(self, url: str) -> bool:
        return _origin(url) == _origin(self.url("/"))

    def run(self, method: str, route: str, request: Callable[[], T]) -> T:
        """Runs `request` with retries. The log shows `route`, wherever that has led."""
        return self._requests.run_blocking(f"{method} {without_credentials(self.url(route))}", request)

    def _send_one(self, method: str, url: str, headers: Mapping[str, str], size: int) -> Answer:
        own = build_hf_headers(token=self._settings.get().token) if self._is_hub(url) else {}
        session = get_session()
        redirects = "follow_redirects" if hasattr(session, "follow_redirects") else "allow_redirects"
        options = {"headers": {**own, **headers}, "timeout": self._requests.seconds_for(size), redirects: False}
        try:
            return session.request(method, url, **options)
        except Exception as error:
            if self._is_hub(url) and not urlsplit(url).query:
                raise
            # The session's own words may quote the URL, and so its signature.
            cause = f"{type(error).__name__} in a request to {urlsplit(url).hostname}"
            failure = type(classify_driver_error(error))(cause)
        raise failure  # out here, it has no context for a traceback to show

    def send(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        *,
        size: int = 0,
        is_enough: Callable[[Answer], bool] = lambda answer: False,
    ) -> list[Answer]:
        """Makes one attempt, and gives each answer along the redirects, up to the first that `is_enough`."""
        answers = []
        for _ in range(_MOST_REDIRECTS):
            answer = self._send_one(method, url, headers, size)
            answers.append(answer)
            if (target := redirect_in(answer)) is None or is_enough(answer):
                return answers
            url = target
        raise FailedPreconditionError(f"the server redirected {_MOST_REDIRECTS} times in a row")

    def failure_in(self, answer: Answer) -> OpError:
        """The error for an answer that is no success. A missing repository or revision is a `MissingBucketError`."""
        status, headers = answer.status_code, answer.headers
        if not self._is_hub(str(answer.url)):
            return http_error(status, headers=headers)
        code, message = headers.get("X-Error-Code"), headers.get("X-Error-Message", "")
        if code == "RevisionNotFound":
            return MissingBucketError("the repository has no such revision")
        # Without a token, the Hub says 401 of what does not exist, so as not to give away what is private.
        is_anonymous = "Authorization" not in answer.request.headers
        if code == "RepoNotFound" or (status == 401 and is_anonymous and code != "GatedRepo"):
            return MissingBucketError("there is no such repository or bucket, or it is private and needs a token")
        return http_error(status, without_credentials(message), headers)

    def pages(self, route: str) -> Iterator[Any]:
        """The JSON of each page that the API has for a route. A page is asked for only when it is needed."""
        url = self.url(route)

        def get() -> tuple[Any, str]:
            answer = self.send("GET", url, {})[-1]
            if answer.status_code >= 300:
                raise self.failure_in(answer)
            following = answer.links.get("next")
            return answer.json(), urljoin(str(answer.url), following["url"]) if following else ""

        while url:
            page, url = self.run("GET", route, get)
            yield page
