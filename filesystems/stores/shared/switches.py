"""Parses the storage options that are on or off, which may come as text from a variable or a file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...errors import InvalidArgumentError
from .spellings import S3_SPELLINGS, merged

# Options that their drivers only test for truth, so that any text, "no" too, would switch them on.
_SWITCHES = (
    *("anon", "use_listings_cache", "skip_instance_cache", "check_files", "auto_mkdir", "kerberos", "tls", "use_https"),
    *("cache_regions", "check_connection", "fixed_upload_size", "requester_pays", "use_ssl", "version_aware"),
    *("allow_redirects", "encoded"),
    *("agent_forwarding", "gss_auth", "host_based_auth", "kbdint_auth", "password_auth", "public_key_auth"),
)
# These may name the project that pays, and a way to connect.
_ALSO_TEXT = (("gs", "requester_pays"), ("gcs", "requester_pays"), ("ftp", "tls"))
YES_OR_NO = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def _as_switch(scheme: str, name: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    words = YES_OR_NO | {"1": True, "y": True, "0": False, "n": False, "": False}
    if (word := value.strip().lower()) in words:
        return words[word]
    if (scheme, name) in _ALSO_TEXT:
        return value
    raise InvalidArgumentError(f"{name} must be true or false, not {value!r}")


def switches_in(scheme: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Gives the switches among `options`, with text turned into the bool that it says."""
    return {name: _as_switch(scheme, name, options[name]) for name in _SWITCHES if name in options}


def for_driver(driver: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Gives the keywords for a driver class: `options`, and as bools the switches that they or fsspec's config set.

    fsspec lays its config under these by name alone, so for S3 each spelling of the endpoint and keys is settled here.
    """
    import fsspec.config

    scheme = driver.protocol if isinstance(driver.protocol, str) else driver.protocol[0]
    if scheme == "s3":
        settled = merged(scheme, [*(fsspec.config.conf.get(each, {}) for each in ("s3", "s3a")), options])
        options = options | {name: settled.get(name) for name in S3_SPELLINGS}
    return options | switches_in(scheme, fsspec.config.apply_config(driver, options))
