"""Works on paths as text: their accepted types, tidying, the parts of a URL, and the names of staging files."""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
import secrets
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

from ..errors import InvalidArgumentError
from .redaction import without_credentials, without_secret_options


@runtime_checkable
class _UPath(Protocol):
    @property
    def protocol(self) -> str: ...
    @property
    def storage_options(self) -> Mapping[str, Any]: ...


class OwnPath:
    """The base of our `Path`. `os.fspath` refuses a remote one, so our calls ask it for its URL instead."""

    __slots__ = ()

    def _as_url(self) -> str:
        raise NotImplementedError


PathArg: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes] | _UPath

LOCAL_SCHEMES = ("file", "local")
HUB_KINDS = ("models", "datasets", "spaces", "kernels", "buckets")  # what may follow hf://; the first by default
_ARCHIVE_PROTOCOLS = ("zip", "tar")
_WRAPPER_PROTOCOLS = (*_ARCHIVE_PROTOCOLS, "libarchive", "simplecache", "filecache", "blockcache", "cached", "dir")
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+._-]+)://")
_CHAIN = re.compile(rf"({'|'.join(_WRAPPER_PROTOCOLS)})(?:://(.*?))?::(.+)", re.S)
_FLATTENED_URL = re.compile(r"([A-Za-z][A-Za-z0-9+._-]+):/")
# Only these two kinds of revision keep their slashes. Any other has %2F for one.
_HUB_REVISION = r"@refs/(?:pr/\d+|convert/[\w.-]+)(?![^/])|@[^/]*"
_HUB_REPOSITORY = re.compile(rf"(?:(?:{'|'.join(HUB_KINDS)})/)?+/*[^/@]+/[^/@]+(?:{_HUB_REVISION})?")
_STAGED = re.compile(r"\.(.*)\.tmp-[0-9a-f]{16}", re.S)
_LONGEST_STEM = 230  # bytes; leaves room for our affixes within the usual 255


class _UrlWithOptions(str):
    """A UPath's URL means another store without its options, so they go with it, and with all that is made from it."""

    options: Mapping[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle may be kept and passed on, so it says where the store is and holds no credential."""
        return with_options, ("".join(self), without_secret_options(self.options))

    def __copy__(self) -> str:
        return self

    def __deepcopy__(self, memo: object) -> str:
        return self


def pickle_for_workers(cls: type, reduce: Callable[[Any], tuple[Any, ...]]) -> None:
    """Has multiprocessing use `reduce`. Its pickles go only to the program's workers, so may hold credentials."""
    from multiprocessing.reduction import ForkingPickler

    ForkingPickler.register(cls, reduce)


def _reduce_whole(url: _UrlWithOptions) -> tuple[Any, ...]:
    return with_options, ("".join(url), url.options)


def options_of(url: str) -> Mapping[str, Any]:
    """Gives the storage options that a URL carries, if any."""
    return url.options if isinstance(url, _UrlWithOptions) else {}


def with_options(url: str, options: Mapping[str, Any]) -> str:
    """Gives the URL as a `str` that carries these storage options, if there are any."""
    if options:
        pickle_for_workers(_UrlWithOptions, _reduce_whole)
        url = _UrlWithOptions(url)
        url.options = options
    return url


def _from_upath(path: _UPath) -> str:
    """Gives a UPath's URL with its options. A UPath moves a URL's host, and an archive's own path, into those."""
    url, options = str(path), dict(path.storage_options)
    if path.protocol in _ARCHIVE_PROTOCOLS and not split_chain(url):
        url += f"::{options.get('fo', '')}"
    if split_chain(url):
        return with_options(url, options.get("target_options") or {})
    if ":" not in (host := options.get("host", ":")):
        url = url.replace(":///", f"://{host}/", 1)
    return with_options(url, options)


def is_path(value: object) -> bool:
    """Whether a value is of a type that our calls take as a path."""
    return isinstance(value, str | bytes | os.PathLike | _UPath)


def fspath(path: Any) -> Any:
    """`os.fspath`, which also takes a path that names a URL."""
    if isinstance(path, OwnPath):
        return path._as_url()
    return _from_upath(path) if hasattr(path, "storage_options") and isinstance(path, _UPath) else os.fspath(path)


def as_text(path: PathArg) -> str:
    """Gives any accepted kind of path as a `str`. It refuses one with a NUL character."""
    text = path if isinstance(path, str) else os.fsdecode(fspath(path))
    if "\0" in text:
        raise InvalidArgumentError(f"path {without_credentials(text)!r} contains a NUL character")
    return text


def split_scheme(url: str) -> tuple[str, str]:
    """Splits a URL into its scheme and the rest: ("s3", "bucket/key"), or ("", url) for a plain path."""
    match = _SCHEME.match(url)
    return (match[1].lower(), url[match.end() :]) if match else ("", url)


def split_authority(scheme: str, rest: str) -> tuple[str, str]:
    """Splits what follows `://` into the bucket, host or Hugging Face repository, and the path within it."""
    repository = _HUB_REPOSITORY.match(rest) if scheme == "hf" else None
    authority = repository[0] if repository else rest.partition("/")[0]
    return authority, rest[len(authority) + 1 :]


def hub_hierarchy(rest: str) -> str:
    """What follows `hf://`, so spelled that a repository is a prefix of all its URLs: `models/owner/name/@v1/path`."""
    authority, path = split_authority("hf", rest)
    has_kind = not rest.strip("/") or rest.partition("/")[0] in HUB_KINDS
    return f"{'' if has_kind else 'models/'}{authority.replace('@', '/@', 1)}/{path}"


class Chain(NamedTuple):
    """The parts of a chained URL, such as `zip://member::s3://bucket/a.zip`."""

    protocol: str
    member: str
    outer: str

    @property
    def is_archive(self) -> bool:
        return self.protocol in _ARCHIVE_PROTOCOLS


def split_chain(url: str) -> Chain | None:
    """Splits a chained URL at its first `::`. None if it is not chained, so that any `::` is part of a name."""
    match = _CHAIN.fullmatch(url) if "::" in url else None
    return Chain(match[1], match[2] or "", with_options(match[3], options_of(url))) if match else None


def expand_home(path: PathArg) -> str:
    """Replaces the `~` or `~user` that begins a local path, as a shell does. A URL and `./~` stay as they are."""
    text = as_text(path)
    if (chain := split_chain(text)) and chain.outer.startswith("~"):
        return text.removesuffix(chain.outer) + os.path.expanduser(chain.outer)
    return os.path.expanduser(text) if text.startswith("~") else text


def flattened_scheme(path: str) -> str | None:
    """The `s3` of a local path that may be what pathlib, which drops a slash, has made of `s3://bucket/key`.

    That is `s3:/bucket/key`, or once it has been made absolute, the same below the working directory. The second
    counts only while there is no directory `s3:`, since a real file in one has no other absolute path.
    """
    if ":" not in path:
        return None
    path = path.replace(os.sep, "/")
    if match := _FLATTENED_URL.match(path):
        return match[1]
    with contextlib.suppress(OSError):  # the working directory may have been deleted
        here = os.path.join(os.getcwd(), "").replace(os.sep, "/")
        match = _FLATTENED_URL.match(path, len(here)) if path.startswith(here) else None
    return match[1] if match and not os.path.isdir(path[: match.end()]) else None


def kept_literal(path: str) -> str:
    """Puts `./` before a relative local path that would otherwise be taken for a home directory or a URL."""
    return "./" + path if path.startswith("~") or _FLATTENED_URL.match(path + "/") else path


def tidy(path: str) -> str:
    """Removes `.`, `..` and spare slashes as text, without asking the store."""
    if not path:
        return path
    path = posixpath.normpath(path)
    return path[1:] if path.startswith("//") else path


class Syntax:
    """How a store spells its paths. All use this one, except the local disk on Windows."""

    module: Any = posixpath
    separators: tuple[str, ...] = ("/",)
    ignores_case = False
    forbidden = ""  # in a name

    def tidy(self, path: str) -> str:
        """Removes `.`, `..` and spare separators as text."""
        return tidy(path)

    def through_links(self, path: str) -> str:
        """Resolves a local path as far as its last `..`, if tidying would take that back over a link."""
        names = path.split("/")
        if ".." not in names:
            return path
        end = len(names) - names[::-1].index("..")
        head = "/".join(names[:end])
        real = os.path.realpath(head)
        return path if real == os.path.realpath(tidy(head)) else "/".join([real, *names[end:]])

    def absolute(self, path: str) -> str:
        """Puts the working directory before a relative path."""
        return os.path.abspath(path)

    def child(self, directory: str, name: str) -> str:
        """Joins a directory and a name.

        `name` may have several parts with slashes between them, and may come from a file or another store.
        """
        return posixpath.join(directory, name)

    def extend(self, spelling: str, name: str) -> str:
        """Like `child`, for a directory as the user spelled it."""
        return spelling + name if not spelling or spelling.endswith("/") else f"{spelling}/{name}"

    def spelled_like(self, example: str, path: str) -> str:
        """`path` with the separator that `example` has."""
        return path

    def from_file_url(self, rest: str) -> tuple[str, str]:
        """For what follows `file://`: the path, and what must stand before it to make the URL again."""
        host, _, absolute = rest.partition("/")
        if host not in ("", "localhost"):
            raise InvalidArgumentError("a file URL needs an absolute path, as in file:///data")
        return tidy("/" + absolute), "file://"


SLASHES = Syntax()


def child_url(url: str, name: str, syntax: Syntax = SLASHES) -> str:
    """Extends a URL as the user spelled it."""
    if (chain := split_chain(url)) and chain.is_archive:
        return with_options(f"{chain.protocol}://{posixpath.join(chain.member, name)}::{chain.outer}", options_of(url))
    return with_options(syntax.extend(url, name), options_of(url))


def hidden_name(name: str, suffix: str) -> str:
    """The name of a helper file that belongs to `name`."""
    return "." + os.fsencode(name)[:_LONGEST_STEM].decode(errors="ignore") + suffix


def new_token() -> str:
    """Gives 16 random hex digits, to make a name unique."""
    return secrets.token_hex(8)


def staging_name(name: str, token: str | None = None) -> str:
    """Gives the hidden name under which a file waits until it is complete: `.NAME.tmp-TOKEN`."""
    return hidden_name(name, f".tmp-{token or new_token()}")


def staged_for(name: str) -> str | None:
    """The name that a staging file was meant to get; None for any other file."""
    match = _STAGED.fullmatch(name)
    return match[1] if match else None
