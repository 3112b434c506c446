"""Lays storage options over one another. s3fs takes its endpoint and keys under several names, which count as one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ...errors import InvalidArgumentError

_IN_CLIENT_KWARGS = {
    "endpoint_url": "endpoint_url",
    "key": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "token": "aws_session_token",
}
_SYNONYMS = {"key": "username", "secret": "password"}
S3_SPELLINGS = ("client_kwargs", *_IN_CLIENT_KWARGS, *_SYNONYMS.values())


def _by_usual_names(layer: Mapping[str, Any]) -> dict[str, Any]:
    """Gives one layer of S3's options under their usual names. `client_kwargs` keeps only what has no other name."""
    options = dict(layer)
    if not isinstance(client := options.pop("client_kwargs", None) or {}, Mapping):
        raise InvalidArgumentError(f"the storage option client_kwargs must be a dict, not {type(client).__name__}")
    client = dict(client)
    for name, inner in _IN_CLIENT_KWARGS.items():
        spelled = {each: options.pop(each) for each in (name, _SYNONYMS.get(name)) if each and each in options}
        if inner in client:
            spelled[f"client_kwargs[{inner!r}]"] = client.pop(inner)
        given = {each: value for each, value in spelled.items() if value is not None}
        first = next(iter(given.values()), None)
        if any(value != first for value in given.values()):
            raise InvalidArgumentError(f"the storage options {' and '.join(given)} differ: give only one of them")
        if spelled:
            options[name] = first
    return options | ({"client_kwargs": client} if client else {})


def merged(protocol: str, layers: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Merges layers of options.

    A later layer wins, option by option. On S3 that holds in any spelling, and for each of the `client_kwargs`.
    """
    result: dict[str, Any] = {}
    for layer in layers:
        if protocol == "s3":
            layer = _by_usual_names(layer)
            if result.get("token") and result.get("key") and layer.get("key", result["key"]) != result["key"]:
                result["token"] = None  # which is good only with the key that it was issued for
            if "client_kwargs" in layer:
                layer["client_kwargs"] = result.get("client_kwargs", {}) | layer["client_kwargs"]
        result.update(layer)
    return result


def without_blanks(protocol: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the Nones among S3's endpoint, keys and `client_kwargs`.

    Libraries pass None for what they were not given, which must not undo a configured value.
    """
    if protocol != "s3":
        return dict(options)
    said = {name: value for name, value in options.items() if value is not None or name not in S3_SPELLINGS}
    if isinstance(client := said.get("client_kwargs"), Mapping):
        said["client_kwargs"] = {name: value for name, value in client.items() if value is not None}
    return said
