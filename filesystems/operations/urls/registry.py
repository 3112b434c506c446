"""Finds the backend for a URL, and keeps the backends that the user has registered."""

from __future__ import annotations

import copyreg
import hashlib
import itertools
import re
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from ...core import lifecycle
from ...core.backend import Backend
from ...core.commits import BackendWithCommits, OneCommitBackend
from ...core.failures import described, reporting, require_type
from ...core.location import Location
from ...core.paths import (
    LOCAL_SCHEMES,
    PathArg,
    as_text,
    expand_home,
    flattened_scheme,
    options_of,
    split_authority,
    split_chain,
    split_scheme,
    tidy,
    with_options,
)
from ...core.redaction import is_secret_option, remember_secrets, without_credentials
from ...errors import InvalidArgumentError
from ...stores.local.disk import LOCAL
from ...stores.local.platforms import SYNTAX
from ...stores.shared.switches import switches_in
from .options import ALIASES, OWN_OPTIONS, Options, configure_if_unset, fixed_to, options_for, protocol_of

_WEB = ("http", "https")
_KEPT = 32  # idle backends, each with its sockets; one for S3 takes 13 MiB
_KEPT_FOR_A_ROOT = 4  # which differ in their options


class _Origin(NamedTuple):
    protocol: str
    authority: str
    options: Options


_registered: dict[str, Backend] = {}
_origins: weakref.WeakKeyDictionary[Backend, _Origin] = weakref.WeakKeyDictionary()
_recent: list[tuple[Backend, _Origin]] = []  # the last used at the end
_lock = threading.RLock()


@lifecycle.after_fork
def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


def register(scheme: str, backend: Backend | None) -> None:
    """Serves `scheme://...` from `backend`, in place of any fsspec protocol of that name. None undoes it."""
    require_type("scheme", scheme, str, "text such as 'myfs'")
    name, rest = split_scheme(scheme.removesuffix("://") + "://")
    if name in ("", "file") or rest:
        raise InvalidArgumentError(f"register {scheme!r}: give a scheme such as 'myfs', other than 'file'")
    if backend is None:
        _registered.pop(name, None)
    elif isinstance(backend, Backend):
        _registered[name] = backend
    else:
        raise InvalidArgumentError(f"register {scheme!r}: {type(backend).__name__} is not a filesystems.Backend")


def registered_schemes() -> list[str]:
    """Gives the schemes that `register` has been given a backend for."""
    return list(_registered)


def split_root(url: str) -> tuple[str, str]:
    """Splits a URL or a path into its root, such as `s3://bucket/`, and the rest."""
    if chain := split_chain(url):
        if chain.is_archive:
            return f"{chain.protocol}://::{chain.outer}", chain.member
        root, rest = split_root(chain.outer)
        return url.removesuffix(chain.outer) + root, rest
    scheme, rest = split_scheme(url)
    if not scheme:
        drive, rest = SYNTAX.module.splitdrive(url)
        return (drive + "/" if rest.startswith("/") else drive), rest
    if scheme in ("memory", "ram"):
        return url.removesuffix(rest), rest
    rest = split_authority(scheme, rest)[1]
    if scheme in LOCAL_SCHEMES:
        rest = rest.lstrip("/")  # which the root keeps, since two of them begin a share
    return url.removesuffix(rest), rest


def locate(path: PathArg | Location) -> Location:
    """Gives the `Location` of a path or a URL: its backend, and its tidy path there. A `~` is taken literally."""
    if isinstance(path, Location):
        return path
    url = as_text(path)
    location = _locate(url)
    location.head = location.head and with_options(location.head, options_of(url))
    return location


def locate_as_system_does(path: PathArg) -> Location:
    """`locate`, except that a local `link/..` is the parent of where the link leads, as it is to `open` and pathlib."""
    url = as_text(path)
    if ".." in url and not (split_scheme(url)[0] or split_chain(url)):
        url = SYNTAX.through_links(url)
    return locate(url)


def locate_expanded(path: PathArg | Location) -> Location:
    """`locate`, after expanding the `~` that begins a local path. `./~` stays literal."""
    return path if isinstance(path, Location) else locate(expand_home(path))


def one_commit_locator() -> Callable[[PathArg], Location]:
    """Gives a `locate` for one piece of work on several URLs. All that it finds in one store is on one commit."""
    commits: dict[Backend, Backend] = {}

    def locate_at_one_commit(path: PathArg) -> Location:
        location = locate(path)
        if isinstance(store := location.backend, BackendWithCommits):
            return location.on(commits.setdefault(store, store.at_one_commit()))
        return location

    return locate_at_one_commit


def is_known_scheme(scheme: str) -> bool:
    """Whether we or fsspec know a scheme."""
    import fsspec

    return scheme.lower() in {*ALIASES, *_registered, *fsspec.registry, *fsspec.available_protocols()}


def _lost_scheme(path: str) -> str:
    """The scheme of the URL that a local path once was, if any."""
    scheme = flattened_scheme(path)
    return scheme if scheme and is_known_scheme(scheme) else ""


def _locate(url: str) -> Location:
    if chain := split_chain(url):
        from ...stores.chained import locate_chained

        with reporting("open", without_credentials(url)):
            return locate_chained(chain, locate, options_for)
    scheme, rest = split_scheme(url)
    if not scheme:
        return Location(LOCAL, SYNTAX.tidy(url), lost_scheme=_lost_scheme(url))
    if scheme in _registered:
        return Location(_registered[scheme], tidy("/" + rest), f"{scheme}:/")
    if scheme in LOCAL_SCHEMES:
        with reporting("open", without_credentials(url)):
            return Location(LOCAL, *SYNTAX.from_file_url(rest))
    return _locate_remote(scheme, rest, options_for(url))


def _locate_remote(scheme: str, rest: str, options: Options) -> Location:
    protocol = protocol_of(scheme)
    if protocol == "memory":  # one namespace, with no host or bucket
        return Location(_connect(protocol, "", options), tidy("/" + rest), f"{scheme}:/")
    tail = ""
    if protocol in _WEB and switches_in(protocol, options).get("encoded"):
        rest, mark, query = rest.partition("?")
        tail = mark + query
        options = {**options, "query": query}
    authority, inner = split_authority(protocol, rest)
    if "@" in inner and re.fullmatch(r"[^@:\[]*:\d*[^@\d][^@]*", authority):  # it has no port after its colon
        cause = "a slash in a password must be written %2F"
        raise described(InvalidArgumentError(cause), "open", without_credentials(f"{scheme}://{rest}"))
    return Location(_connect(protocol, authority, options), tidy("/" + inner), f"{scheme}://{authority}", tail)


def _connect(protocol: str, authority: str, options: Options) -> Backend:
    """Gives the one backend of an origin, which lives while it is in use or among the last few that were."""
    origin = _Origin(protocol, authority, options)
    with _lock:
        if protocol in _WEB and "query" in options:
            host: Any = _connect(protocol, authority, {name: each for name, each in options.items() if name != "query"})
            backend: Backend = host.with_query(options["query"])
        else:
            alive = (each for each, known in itertools.chain(reversed(_recent), _origins.items()) if known == origin)
            backend = next(alive, None) or _create(origin)
            _keep(backend, origin)
        _origins.setdefault(backend, origin)
        return backend


def _create(origin: _Origin) -> Backend:
    from ...stores import create

    with reporting("open", without_credentials(f"{origin.protocol}://{origin.authority}")):
        backend = create(*origin)
    remember_secrets(origin.options)
    return backend


def _keep(backend: Backend, origin: _Origin) -> None:
    """Notes a backend as the last used, and lets go of the oldest beyond the limits."""
    if not (_recent and _recent[-1][0] is backend):
        others = [entry for entry in _recent if entry[0] is not backend]
        outdated = [each for each, known in others if known[:2] == origin[:2]][: 1 - _KEPT_FOR_A_ROOT]
        _recent[:] = [*(entry for entry in others if entry[0] not in outdated), (backend, origin)][-_KEPT:]


def _origin_of(location: Location) -> _Origin | None:
    backend = location.backend.repository if isinstance(location.backend, OneCommitBackend) else location.backend
    return _origins.get(backend) if isinstance(backend, Hashable) else None  # a user's may not be


def url_with_options(location: Location) -> str:
    """Its URL, carrying the options that it was found with, so that it names the same store whatever is configured."""
    if (origin := _origin_of(location)) is None:
        return location.url
    return fixed_to(location.url, {name: value for name, value in origin.options.items() if name != "query"})


def digest_of(location: Location) -> str:
    """Gives a hash that tells places apart, even those of one URL on two endpoints, and outlasts new credentials."""
    origin = _origin_of(location)
    settings = _settings(origin.options) if origin else []
    return hashlib.sha256(ascii((location.absolute().url, settings)).encode()).hexdigest()[:32]


def _settings(options: Options) -> list[tuple[str, Any]]:
    return [
        (name, _settings(value) if isinstance(value, dict) else value)
        for name, value in sorted(options.items())
        if isinstance(value, str | int | dict) and not is_secret_option(name) and name not in OWN_OPTIONS
    ]


def _reduce_location(location: Location) -> tuple[Any, ...]:
    """A pickled location carries its own stores' options and no others, so a worker needs no configuration."""
    location = location.absolute()
    if origin := _origin_of(location):
        return _rebuild_location, (origin, location.path, location.head, location.tail, location.commit())
    if split_chain(location.url):
        return _reduce_chained(location.url)
    return Location, (location.backend, location.path, location.head, location.tail, location.lost_scheme)


def _rebuild_location(origin: _Origin, path: str, head: str, tail: str, commit: str = "") -> Location:
    backend = _connect(*origin)
    if commit and isinstance(backend, BackendWithCommits):
        backend = backend.at_one_commit(commit)
    return Location(backend, path, head, tail)


def _reduce_chained(url: str) -> tuple[Any, ...]:
    """The innermost store's options go with the URL, as a UPath's do. Those of the wrappers around it go beside."""
    wrappers, innermost = {}, url
    while chain := split_chain(innermost):
        wrappers[chain.protocol] = options_for(f"{chain.protocol}://{chain.member}")
        innermost = chain.outer
    return _rebuild_chained, ("".join(url), options_for(innermost), wrappers)


def _rebuild_chained(url: str, innermost: Options, wrappers: dict[str, Options]) -> Location:
    for protocol, options in wrappers.items():
        if options:
            configure_if_unset(protocol, options)
    return locate(with_options(url, innermost))


copyreg.pickle(Location, _reduce_location)
