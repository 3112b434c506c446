"""Has the Hub's backends: a bucket, a repository as its branch has it at each call, and one commit of that.

The Hub allows far fewer calls to its API than downloads. So a file is looked at and opened by its download URL alone.
"""

from __future__ import annotations

import contextlib
import posixpath
import re
import threading
from collections.abc import Iterator
from typing import Any

from ...core.backend import DIRECTORY, Backend, FileStat, Guarantees, Listing, Reader
from ...core.commits import BackendWithCommits, OneCommitBackend
from ...errors import (
    FailedPreconditionError,
    IsDirectoryError,
    MissingBucketError,
    NotFoundError,
    ReplacedError,
)
from .address import Address
from .client import Client
from .downloads import Download, HubReader, Resolved, resolve

_COMMIT = re.compile(r"[0-9a-f]{40}")


def create(protocol: str, authority: str, options: dict[str, Any]) -> Backend:
    """Makes the backend for one repository or bucket, so that looking beside a path never asks for another."""
    address = Address.parse(authority)
    backend_class = _Bucket if address.is_bucket else _Repository
    return backend_class(Client(options), address)


def _missing() -> NotFoundError:
    return NotFoundError("no such file or directory")


def _stat_in(listing: Listing, name: str) -> FileStat:
    if found := (listing.stats or {}).get(name):
        return found
    if name not in listing.directories:
        raise _missing()
    return DIRECTORY


class _Files(Backend):
    """Asks the Hub anew at each call. A file has no time, and its version is a hash of its content."""

    guarantees = Guarantees(writable=False)

    def __init__(self, client: Client, address: Address) -> None:
        self._client = client
        self._address = address

    def _entries(self, path: str) -> Iterator[tuple[str, FileStat]]:
        """What a directory holds, by name. A bucket matches its prefix as text, and so also sends `ab` for `a`."""
        prefix = posixpath.join(path, "")[1:]
        for page in self._client.pages(self._address.tree_route(path)):
            for entry in page:
                name, is_deeper, _ = entry["path"].removeprefix(prefix).partition("/")
                if not entry["path"].startswith(prefix) or name in ("", ".", ".."):
                    continue
                if is_deeper or entry["type"] == "directory":
                    yield name, DIRECTORY
                else:  # the `oid` of a file in LFS is only its pointer's
                    version = entry["xetHash"] if self._address.is_bucket else (entry.get("lfs") or entry)["oid"]
                    yield name, FileStat(entry["size"], 0, False, version)

    def list_dir(self, path: str, prefix: str = "") -> Listing:
        entries = list(self._entries(path))
        if not entries and path != "/":
            raise _missing()
        stats = {name: found for name, found in entries if not found.is_directory}
        directories = {name: None for name, found in entries if found.is_directory}
        return Listing(list(stats), list(directories), (), stats)

    def _require_directory(self, path: str) -> None:
        if next(self._entries(path), None) is None and path != "/":
            raise _missing()

    def _as_listed(self, path: str) -> FileStat:
        """The stat that the listing of its parent has for a path."""
        parent, name = posixpath.split(path)
        return _stat_in(self.list_dir(parent), name)

    def _resolve(self, path: str) -> Resolved:
        return resolve(self._client, self._address, path)

    def _download(self, path: str) -> Download:
        resolved = self._resolve(path)
        length = self._as_listed(path).length if resolved.length is None else resolved.length
        return Download(self._client, self._address, path, resolved, FileStat(length, 0, False, resolved.version))

    def stat(self, path: str) -> FileStat:
        if path != "/":
            try:
                return self._download(path).stat
            except PermissionError:  # anyone may list a gated repository
                return self._as_listed(path)
            except MissingBucketError:
                raise
            except NotFoundError:
                pass
        self._require_directory(path)
        return DIRECTORY

    def open_reader(self, path: str) -> Reader:
        if path == "/":
            raise IsDirectoryError("path is a directory")
        return HubReader(self._download(path))


class _Bucket(_Files):
    why_read_only = (
        "the Hub's API for buckets puts no condition on a write or a delete, so a second writer or a late request "
        "could undo one unnoticed; write to another store, and upload from there with huggingface_hub"
    )


class _Repository(_Files, BackendWithCommits):
    def at_one_commit(self, commit: str = "") -> OneCommitBackend:
        return _Commit(self, self._client, self._address, commit)

    def open_reader(self, path: str) -> Reader:
        return self.at_one_commit().open_reader(path)


class _Commit(_Files, OneCommitBackend):
    """One commit of a repository. It learns which from the first answer, and then names that in each request.

    A commit never changes, so nothing is asked twice.
    """

    def __init__(self, repository: _Repository, client: Client, address: Address, commit: str) -> None:
        super().__init__(client, address._replace(revision=commit or address.revision))
        self.repository = repository
        self._asked_for = address.revision
        self._learning_commit = threading.RLock()  # or two first requests could get two commits
        self._has_asked_api = False
        self._listings: dict[str, Listing] = {}
        self._downloads: dict[str, Download] = {}

    @property
    def _knows_commit(self) -> bool:
        return _COMMIT.fullmatch(self._address.revision) is not None

    def _learn_commit(self, commit: str) -> None:
        if not self._knows_commit and _COMMIT.fullmatch(commit):
            self._address = self._address._replace(revision=commit)

    def commit(self) -> str:
        with self._learning_commit:
            if not (self._knows_commit or self._has_asked_api):
                self._learn_commit(next(self._client.pages(self._address.revision_route())).get("sha") or "")
                self._has_asked_api = True
        return self._address.revision if self._knows_commit else ""

    @contextlib.contextmanager
    def _replaced_if_gone(self) -> Iterator[None]:
        """Reports a commit that has gone since it was chosen as a replacement.

        A branch's history can be rewritten, and its old commits are then dropped.
        """
        try:
            yield
        except MissingBucketError as error:
            if self._address.revision == self._asked_for:
                raise
            raise ReplacedError("the commit that was opened is no longer on the Hub") from error

    def list_dir(self, path: str, prefix: str = "") -> Listing:
        if path not in self._listings:
            self.commit()
            with self._replaced_if_gone():
                self._listings[path] = super().list_dir(path)
        known = self._listings[path]  # of which a caller gets a copy, to change as it likes
        return Listing(list(known.files), list(known.directories), (), dict(known.stats or {}))

    def _require_directory(self, path: str) -> None:
        self.list_dir(path)

    def _known(self, path: str) -> FileStat | None:
        """What a listing has already told of a path. NOT_FOUND if that lacks it."""
        parent, name = posixpath.split(path)
        if name and parent in self._listings:
            return _stat_in(self._listings[parent], name)
        return DIRECTORY if path in self._listings else None

    def _resolve(self, path: str) -> Resolved:
        with self._learning_commit:
            if not self._knows_commit:
                resolved = resolve(self._client, self._address, path, self._learn_commit)
                if self._knows_commit:
                    return resolved
                if not self.commit():
                    cause = "the server does not say which commit it serves, so files of two could be mixed"
                    raise FailedPreconditionError(f"{cause}: name a commit, as in hf://owner/name@COMMIT/path")
        with self._replaced_if_gone():
            return super()._resolve(path)

    def _download(self, path: str) -> Download:
        if path not in self._downloads:
            listed = self._known(path)
            if listed is DIRECTORY:
                raise IsDirectoryError("path is a directory")
            download = super()._download(path)
            # A mirror may have ETags of its own, and a file with two versions would seem to have been replaced.
            if listed and listed.length == download.stat.length:
                download.stat = listed
            self._downloads.setdefault(path, download)
        return self._downloads[path]

    def stat(self, path: str) -> FileStat:
        download = self._downloads.get(path)
        return download.stat if download else self._known(path) or super().stat(path)
