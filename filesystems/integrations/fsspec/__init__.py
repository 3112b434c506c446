"""Offers our stores as fsspec filesystems, for pandas, pyarrow, zarr, xarray, datasets, Lightning and the like.

The filesystem is built in three layers, best read in this order: `single` (one path), `listing` (trees and patterns)
and `bulk` (many files). `files` has its open files and `transactions` its transactions. `arrow` and `spawning` carry a
registration into pyarrow and into worker processes.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

from ... import gfile
from ...core.failures import described, require_type
from ...core.paths import LOCAL_SCHEMES, PathArg, as_text, split_chain, split_scheme
from ...core.redaction import without_credentials
from ...errors import InvalidArgumentError, UnimplementedError
from ...operations.urls.options import protocol_of
from ...operations.urls.registry import is_known_scheme
from ...stores.shared import drivers
from . import arrow, spawning
from .bulk import FileSystem

__all__ = ["filesystem", "register", "unregister"]

_CLASS_PREFIX = "FileSystem_"
_registered: set[str] = set()


def _spellings(scheme: str) -> list[str]:
    """Gives a scheme's usual name, and then its others: `s3` and `s3a`."""
    protocol = protocol_of(scheme)
    others = (each for each in gfile.get_registered_schemes() if protocol_of(each) == protocol and each != protocol)
    return [protocol, *others]


@functools.cache
def _class_for(protocol: str) -> type[FileSystem]:
    """Gives the protocol's own filesystem class. fsspec asks a class, and no instance, what a URL's path is."""
    if protocol in ("", *LOCAL_SCHEMES):
        return FileSystem
    members = {"protocol": tuple(_spellings(protocol)), "root_marker": "/" if protocol == "memory" else ""}
    name = _CLASS_PREFIX + protocol.replace(".", "%2E")
    return type(name, (FileSystem,), members | {"__module__": __name__})


def __getattr__(name: str) -> type[FileSystem]:
    """Makes a protocol's class on demand, since a pickle or fsspec's JSON may name one that this process lacks."""
    if not name.startswith(_CLASS_PREFIX):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _class_for(unquote(name.removeprefix(_CLASS_PREFIX)))


def filesystem(url: PathArg, **storage_options: Any) -> tuple[Any, str]:
    """Gives an fsspec filesystem for a URL's store, and the URL's path in it. It needs no `register`.

    `storage_options` win over those of `configure`, option by option.
    """
    text = as_text(url)
    if split_chain(text):
        cause = "a chained URL is fsspec's to open: register its last scheme, and call fsspec.url_to_fs"
        raise described(InvalidArgumentError(cause), "open", without_credentials(text))
    fs = _class_for(protocol_of(split_scheme(text)[0]))._for_url(text, **storage_options)
    fs._locate(text).require_intact_url()  # and an unknown scheme or a missing driver shows now
    return fs, fs._strip_protocol(text)


def _all_spellings(schemes: str | Iterable[str]) -> list[str]:
    names = [schemes] if isinstance(schemes, str) else list(schemes)
    for name in names:
        require_type("a scheme", name, str, "text such as 's3'")
    return list(dict.fromkeys(each for name in names for each in _spellings(name.removesuffix("://"))))


def register(schemes: str | Iterable[str]) -> list[str]:
    """Serves these schemes to all that use fsspec or pyarrow in this process and its workers, and gives their names.

    The other spellings of a scheme come with it, such as `s3a` with `s3`. Call it before those libraries open anything.
    """
    names = _all_spellings(schemes)
    for name in names:
        if name in ("", *LOCAL_SCHEMES):
            raise InvalidArgumentError(f"register {name!r}: libraries tell a local disk by fsspec's own class for it")
        if split_chain(f"{name}::url"):
            raise InvalidArgumentError(f"register {name!r}: it wraps another store; register that one's scheme")
        if not is_known_scheme(name):
            raise UnimplementedError(f"register {without_credentials(name)!r}: no filesystem is known for that scheme")
    if names:
        _serve(names)
    return names


def _serve(names: list[str]) -> None:
    for name in names:
        drivers.displace(name, _class_for(protocol_of(name)))
    _registered.update(names)
    arrow.redirect()
    spawning.hand_down(_registered, _serve)


def unregister(schemes: str | Iterable[str] | None = None) -> None:
    """Gives these schemes, or all that were registered, back to the drivers that had them."""
    for name in _registered & set(_registered if schemes is None else _all_spellings(schemes)):
        drivers.reinstate(name)
        _registered.remove(name)
        spawning.hand_down(_registered, _serve)
    if not _registered:
        arrow.restore()
