"""Redirects under aiohttp: a URL keeps its exact text, and nothing that was configured reaches another origin."""

from __future__ import annotations

import functools
import string
from typing import Any
from urllib.parse import quote

import aiohttp
import yarl

_ABOUT_THE_FILE = ("range", "accept-encoding")  # the headers that we set ourselves


def _origin(url: yarl.URL) -> tuple[str, str | None, int | None]:
    return url.scheme, url.host, url.port


def _as_written(url: yarl.URL) -> yarl.URL:
    """A signature covers a URL's exact text, so that is kept, but for characters that cannot be sent."""
    path, query = (
        quote(part, string.punctuation, errors="surrogateescape") for part in (url.raw_path, url.raw_query_string)
    )
    return yarl.URL.build(scheme=url.scheme, authority=url.raw_authority, path=path, query_string=query, encoded=True)


def _for_a_stranger(request: dict[str, Any]) -> dict[str, Any]:
    """A request's arguments without what was configured.

    aiohttp itself drops only a few headers by name, so not an `X-Api-Key`, and adds its session's `auth` and `cookies`
    again. Cookies that a server has set stay, since they name the domain that they are for.
    """
    session = request["session"]
    from_servers = {(cookie.key, cookie.value) for cookie in session.cookie_jar if cookie["domain"]}
    cookies = request.get("cookies") or {}
    return request | {
        "headers": {name: value for name, value in request["headers"].items() if name.lower() in _ABOUT_THE_FILE},
        "cookies": {name: cookie for name, cookie in cookies.items() if (name, cookie.value) in from_servers},
        "auth": None if request.get("auth") is session.auth else request.get("auth"),
    }


@functools.lru_cache(maxsize=64)
def _request_class(home: tuple[str, str | None, int | None], base: Any) -> Any:
    class Request(base):  # type: ignore[misc]
        """aiohttp makes one for the first URL, and one for each redirect."""

        def __init__(self, method: str, url: yarl.URL, **request: Any) -> None:
            super().__init__(method, _as_written(url), **request if _origin(url) == home else _for_a_stranger(request))

    Request.__qualname__ = f"Request{home}"  # fsspec tells options apart by their text
    return Request


def session_options(url: str, given: dict[str, Any]) -> dict[str, Any]:
    """The user's `client_kwargs`, for a session whose headers, `auth` and cookies are meant for the origin of `url`."""
    request_class = _request_class(_origin(yarl.URL(url)), given.get("request_class", aiohttp.ClientRequest))
    return {"requote_redirect_url": False, **given, "request_class": request_class}
