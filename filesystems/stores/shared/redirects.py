"""Controls aiohttp's redirects: a URL keeps its exact text, and nothing that was configured reaches another origin."""

from __future__ import annotations

import functools
import string
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import quote

import aiohttp
import fsspec.config
import yarl
from fsspec.implementations.http import HTTPFileSystem

from ...errors import InvalidArgumentError

_ABOUT_THE_FILE = ("range", "accept-encoding")  # the headers that we set ourselves

_Origin = tuple[str, str | None, int | None]


def _origin(url: yarl.URL) -> _Origin:
    return url.scheme, url.host, url.port


def _as_written(url: yarl.URL) -> yarl.URL:
    """Escapes only the characters that cannot be sent, since a signature covers a URL's exact text."""
    path, query = (
        quote(part, string.punctuation, errors="surrogateescape") for part in (url.raw_path, url.raw_query_string)
    )
    return yarl.URL.build(scheme=url.scheme, authority=url.raw_authority, path=path, query_string=query, encoded=True)


def _for_another_origin(request: dict[str, Any]) -> dict[str, Any]:
    """Gives a request's arguments without the headers, cookies and `auth` that were configured.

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
def _request_class(home: _Origin, base: Any) -> Any:
    """Makes a subclass of aiohttp's request class that sends what was configured only to the origin `home`."""

    class Request(base):  # type: ignore[misc]
        """aiohttp makes one for the first URL, and one for each redirect."""

        home_origin = home

        def __init__(self, method: str, url: yarl.URL, **request: Any) -> None:
            super().__init__(
                method, _as_written(url), **request if _origin(url) == home else _for_another_origin(request)
            )

    Request.__qualname__ = f"Request{home}"  # fsspec tells options apart by their text
    return Request


async def _users_client(get_client: Callable[..., Awaitable[Any]], home: _Origin, /, **keywords: Any) -> Any:
    """Calls the user's `get_client`, and gives its session our request class even if it has ignored that keyword."""
    client = await get_client(**keywords)
    parts = [client, *getattr(client, "__dict__", {}).values()]  # it may be a wrapper, as aiohttp-retry's is
    sessions = [part for part in parts if isinstance(part, aiohttp.ClientSession)]
    for session in sessions:  # aiohttp has no public way to see or to change that class
        its_own: Any = session._request_class
        if not hasattr(its_own, "home_origin"):
            session._request_class = _request_class(home, its_own)
    if {getattr(session._request_class, "home_origin", None) for session in sessions} != {home}:
        raise InvalidArgumentError(
            "get_client must give a new aiohttp.ClientSession, or its headers could follow a redirect to another host"
        )
    return client


def session_options(url: str, options: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    """Gives the options to lay over `options`, so that their headers, `auth` and cookies go only to `url`'s origin.

    `defaults` are keywords for the session.
    """
    home, given = _origin(yarl.URL(url)), fsspec.config.apply_config(HTTPFileSystem, options)
    keywords = {"requote_redirect_url": False, **defaults, **(given.get("client_kwargs") or {})}
    keywords["request_class"] = _request_class(home, keywords.get("request_class", aiohttp.ClientRequest))
    if get_client := given.get("get_client"):
        return {"client_kwargs": keywords, "get_client": functools.partial(_users_client, get_client, home)}
    return {"client_kwargs": keywords}
