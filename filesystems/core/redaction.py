"""Keeps credentials out of messages, reprs and pickles."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

_SHORTEST_SECRET = 6  # hiding anything shorter would garble ordinary words
_SECRET_OPTION = re.compile(r"secret|passw|passphrase|token|key|credential|connection_string|authorization", re.I)
_SECRET_PARAMETER = re.compile(
    r"((?:sig|signature|token|credential|accountkey|accesskeyid|[?&][\w-]*(?:key|secret|passw|auth)\w*)=)[^&;\s'\"]+",
    re.I,
)
# A password may hold a space, or a slash that should have been escaped; a port is all digits.
_USER_AND_PASSWORD = re.compile(
    r"([\w+.-]+)://([^/:\s\[]*)(:(?!:|\d+[/\s:]|/)(?:[^@\s]*|[^@/\n]*)(?:@[^/@\s]*)*|:\d*)?@"
)
# Here the part before the @ names a user or a container. Anywhere else it may be a token.
_NAMES_A_USER = ("az", "abfs", "abfss", "wasb", "wasbs", "sftp", "ssh", "ftp", "smb", "hdfs", "webhdfs")
_WEB_QUERY = re.compile(r"(https?://[^?#\n]*?(?:[?#]|%3F))([^\s'\"]*[^\s'\":,;)])", re.I)
_QUERY_ITEM = re.compile(rf"(^|[&#])([\w.-]*=)?+[^&#]{{{_SHORTEST_SECRET},}}")
_OPAQUE_OPTIONS = ("headers", "cookies", "params", "auth")  # whose values may be credentials under any name
_WAYS_TO_LOG_IN = ("anon", "cloud", "google_default", False)  # which GCS and the Hub take in place of a token
_WITHOUT_LOGINS = ("hf", "memory", "ram", "file", "local", "zip", "tar")  # there an @ is part of a name
_WRAPPER_END = re.compile(r"::(?=[\w+.-]+://)")  # in a chained URL
_secrets: set[str] = set()


def is_secret_option(name: str) -> bool:
    """Whether a storage option's name suggests that its value is a credential."""
    return _SECRET_OPTION.search(name) is not None


def remember_secrets(options: Mapping[str, Any]) -> None:
    """Notes the credentials among storage options, so that a driver's message cannot repeat them."""
    for name, value in options.items():
        if isinstance(value, Mapping):
            remember_secrets(value)
        elif isinstance(value, str) and len(value) >= _SHORTEST_SECRET and is_secret_option(str(name)):
            _secrets.add(value)


def _hide_user(match: re.Match[str]) -> str:
    scheme, user, password = match.groups()
    return f"{scheme}://{user}{':***' if password else ''}@" if scheme.lower() in _NAMES_A_USER else f"{scheme}://***@"


def without_credentials(text: str) -> str:
    """Replaces the credentials in a URL, or in any text that has URLs, by `***`.

    A web server may take a token under any name, so no long value of a query shows.
    """
    if "://" in text:
        text = _USER_AND_PASSWORD.sub(_hide_user, text)
        text = _WEB_QUERY.sub(lambda query: query[1] + _QUERY_ITEM.sub(r"\1\2***", query[2]), text)
    return _SECRET_PARAMETER.sub(lambda item: f"{item[1]}***", text)  # a template takes an import, which fails at exit


def without_secrets(text: str) -> str:
    """Like `without_credentials`, and also hides the secret storage options, which a driver's words may repeat."""
    text = without_credentials(text)
    for secret in tuple(_secrets):
        text = text.replace(secret, "***")
    return text


def without_login(url: str) -> str:
    """The same place, for whoever has credentials of their own: without the password or the token before its host."""
    match = _USER_AND_PASSWORD.match(url, max((each.end() for each in _WRAPPER_END.finditer(url)), default=0))
    if not match or match[1].lower() in _WITHOUT_LOGINS:
        return url
    user = f"{match[2]}@" if match[1].lower() in _NAMES_A_USER else ""
    return f"{url[: match.start()]}{match[1]}://{user}{url[match.end() :]}"


def without_secret_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Gives the options that say where a store is and how it is used, without any that may hold a credential.

    An object may hold anything, so only plain values stay.
    """
    kept: dict[str, Any] = {}
    for name, value in options.items():
        is_harmless = name.lower().endswith("kmskeyid") or (name == "token" and value in _WAYS_TO_LOG_IN)
        if name in _OPAQUE_OPTIONS or (is_secret_option(name) and not is_harmless):
            continue
        if isinstance(value, Mapping):
            kept[name] = without_secret_options(value)
        elif isinstance(value, str | int | float):
            kept[name] = without_login(value) if isinstance(value, str) else value
    return kept
