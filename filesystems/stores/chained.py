"""Serves chained URLs, which are read-only: `zip://member::s3://bucket/a.zip`, `simplecache::https://host/file`."""

from __future__ import annotations

import functools
import gzip
import io
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import fsspec

from ..core import checks
from ..core.backend import DIRECTORY, Backend, FileStat
from ..core.failures import reporting
from ..core.location import Location
from ..core.paths import Chain, options_of, split_authority, split_chain, split_scheme, tidy
from ..errors import DataLossError, OpError
from ..streams.raw import Source
from ..streams.reading import RandomAccessFile
from .chained_tar import TarDriver
from .generic import FsspecBackend
from .shared.drivers import has_stand_in
from .shared.http_errors import classify_driver_error
from .shared.requests import Requests
from .shared.spellings import merged, without_blanks
from .shared.switches import for_driver

T = TypeVar("T")
OptionsFor = Callable[[str], dict[str, Any]]  # the storage options of a URL


def locate_chained(chain: Chain, locate: Callable[[str], Location], options_for: OptionsFor) -> Location:
    """Gives the location of a chained URL.

    We read an archive through our own layer, and leave other chains to fsspec.
    """
    protocol, member, outer = chain
    if chain.is_archive:
        archive = locate(outer).absolute()
        with reporting("stat", archive):
            version = checks.require(archive)
        backend = _archive(protocol, archive.backend, archive.path, archive.head, archive.tail, version)
        return Location(backend, tidy("/" + member), f"{protocol}:/", f"::{outer}", unwrap=lambda _: archive)
    if member or split_chain(outer):
        backend = _wrapped(f"{protocol}://x::{outer}", options_for, options_of(outer))
        return Location(backend, tidy("/" + member), f"{protocol}:/", f"::{outer}", unwrap=lambda _: locate(outer))
    inner = locate(outer).absolute()
    drive, path = inner.syntax.module.splitdrive(inner.syntax.spelled_like("/", inner.path))
    head = f"{protocol}::{inner.head or 'file://' + drive}"
    # The sample's path is not the file's, so it would miss what is configured for a longer prefix.
    of_inner = options_for(outer) if inner.is_remote else options_of(outer)
    return Location(_wrapped(head + "/x", options_for, of_inner), path, head, unwrap=inner.resolve)


def _classify(error: BaseException) -> OpError:
    if isinstance(error.__context__, OpError) and isinstance(error.__context__, ConnectionError | TimeoutError):
        return error.__context__  # zipfile takes any OSError for a bad file
    if isinstance(error, zipfile.BadZipFile | tarfile.TarError | gzip.BadGzipFile | zlib.error | EOFError):
        return DataLossError(f"the archive is damaged, or is not one: {error}")
    return classify_driver_error(error)


class _ArchiveBackend(FsspecBackend):
    def _fresh(self, driver: Any) -> Any:
        return driver  # a changed archive gets a new backend

    def stat(self, path: str) -> FileStat:
        return DIRECTORY if path == "/" else super().stat(path)

    def run(self, verb: str, path: str, request: Callable[[Any], T], *, retry: bool = True) -> T:
        return super().run(verb, path, request, retry=False)  # the archive's own store has retried


@functools.lru_cache(maxsize=8)
def _archive(protocol: str, store: Backend, path: str, head: str, tail: str, version: FileStat) -> FsspecBackend:
    """Gives the backend for the members of one version of an archive.

    The archive is read through our own layer. Its location comes in parts, to key the cache with `version`.
    """

    def connect() -> Any:
        file = io.BufferedReader(Source(RandomAccessFile(Location(store, path, head, tail))))
        if protocol == "tar":
            return TarDriver(file)
        return fsspec.filesystem(protocol, fo=file, skip_instance_cache=True)

    return _ArchiveBackend(connect, "", Requests({}, _classify), writable=False)


def _safeguards(url: str, options: dict[str, Any]) -> dict[str, Any]:
    """Gives the options with which fsspec's own driver keeps credentials from other hosts, as our backend does."""
    scheme, rest = split_scheme(url)
    if scheme in ("http", "https"):
        from .shared.redirects import session_options

        return session_options(url, options)
    if scheme in ("sftp", "ssh"):
        from .sftp.session import host_key_options

        return host_key_options(split_authority(scheme, rest)[0], options)
    return {}


def _build(sample: str, options: dict[str, dict[str, Any]]) -> Any:
    settled = {scheme: for_driver(fsspec.get_filesystem_class(scheme), each) for scheme, each in options.items()}
    return fsspec.core.url_to_fs(sample, **settled)


def _wrapped(sample: str, options_for: OptionsFor, of_innermost: Mapping[str, Any]) -> FsspecBackend:
    """Gives a backend that leaves the chain to fsspec. `sample` is its URL with the harmless name `x` for the path."""
    options = {}
    for link in sample.split("::"):
        url = link if "://" in link else link + "://"
        if scheme := split_scheme(url)[0]:
            options[scheme] = options_for(url)
    # From here on, `scheme` and `url` are those of the last link, which is the store that has the bytes.
    protocol = "s3" if scheme == "s3a" else scheme
    options[scheme] = merged(protocol, [options[scheme], without_blanks(protocol, of_innermost)])
    # Our own layer, once registered with fsspec, guards and retries for itself, and takes our two options.
    is_ours = has_stand_in(scheme)
    if not is_ours:
        options[scheme] |= _safeguards(url, options[scheme])
    for name, each in options.items():
        requests = Requests({"attempts": 1} if has_stand_in(name) else each)
    driver, name = requests.run_blocking(f"set up {sample}", lambda: _build(sample, options))
    return _backend_for(driver, name[:-1], is_ours)


@functools.lru_cache(maxsize=8)
def _backend_for(driver: Any, root: str, has_retried: bool) -> FsspecBackend:
    return FsspecBackend(lambda: driver, root, Requests({"attempts": 1} if has_retried else {}), writable=False)
