"""Builds files and directories over the flat keys of an object store."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ...core.backend import (
    DIRECTORY,
    UNNAMED,
    FileStat,
    Guarantees,
    Headers,
    Listing,
    Reader,
    Stamp,
    WriteMode,
    Writer,
    listing_of_keys,
)
from ...core.logs import logger
from ...errors import (
    InvalidArgumentError,
    MissingBucketError,
    NotFoundError,
    OutOfRangeError,
    PermissionDeniedError,
    UnseenError,
)
from .changes import Deletion, Publication
from .client import Client, Head, ObjectReader, Page
from .writer import ObjectWriter

_log = logger(__name__)
_START_BYTES = 128 << 10  # which come with the opening, so that a small file takes one request
_Entries = tuple[dict[str, FileStat], dict[str, None]]


class _TooManyError(Exception):
    """A listing has more pages than its caller wants."""


class ObjectStore(Client):
    """One bucket. A directory is a prefix that has keys; one that was made has the empty key `name/`.

    Other tools mark it with the empty key `name`, which is a file only while nothing is below it.
    """

    guarantees = Guarantees(atomic_upload=True, append=True, exclusive_create=True, conditional_replace=True)
    reads_by_version = True
    marker_headers = Headers()
    lists_any_prefix = True  # S3's directory buckets list only those that end in a slash

    def _pages(self, prefix: str, limit: int, is_flat: bool = False) -> Iterator[Page]:
        token = None
        while True:
            try:
                page: Page = self.run(self.list_page, prefix, token, limit, is_flat)
            except NotFoundError as error:
                raise MissingBucketError(f"there is no bucket {self.bucket!r}") from error
            except PermissionDeniedError as error:
                raise UnseenError(f"listing was refused: {error.message}") from error
            yield page
            if not (token := page.next_token):
                return

    def _has_keys_below(self, path: str) -> bool:
        try:
            return any(page.files or page.directories or path == "/" for page in self._pages(_as_prefix(path), 1))
        except NotFoundError:
            return False

    def is_real_directory(self, key: str) -> bool:
        """Whether the store keeps a directory of that name apart from any key below it."""
        return False

    def is_directory(self, path: str) -> bool:
        return self._has_keys_below(path) or (path != "/" and self.is_real_directory(path[1:]))

    def _find(self, path: str) -> Head | None:
        """Describes the object at a path. None if there is none, or only the empty key that marks a directory."""
        found = self.find_head(path[1:]) if path != "/" else None
        if found and not found.stat.length and not found.stat.is_directory:
            with contextlib.suppress(UnseenError):
                return None if self._has_keys_below(path) else found
        return found

    def stat(self, path: str) -> FileStat:
        try:
            if found := self._find(path):
                return found.stat
        except UnseenError:  # credentials for `name/` do not reach `name`, which to them can only be a directory
            pass
        if self.is_directory(path):
            return DIRECTORY
        raise NotFoundError("no such file or directory")

    def _entries(self, base: str, prefix: str = "", is_flat: bool = False, most_pages: int | None = None) -> _Entries:
        """Files and directories, by their names within `base`."""
        stats: dict[str, FileStat] = {}
        directories: dict[str, None] = {}
        for number, page in enumerate(self._pages(base + prefix, 1000, is_flat), 1):
            if number == most_pages and page.next_token:
                raise _TooManyError
            stats |= {key[len(base) :]: found for key, found in page.files.items()}
            directories |= dict.fromkeys(key[len(base) : -1] for key in page.directories)
        return stats, directories

    def _entries_from(self, base: str, prefix: str, is_flat: bool = False, most_pages: int | None = None) -> _Entries:
        """Gives `_entries` that begin with `prefix`, or all of them where the store cannot list by that prefix."""
        # MinIO takes dots for a path segment, and refuses them.
        if not (self.lists_any_prefix and prefix.strip(". ")):
            return self._entries(base, "", is_flat, most_pages)
        with contextlib.suppress(InvalidArgumentError):
            return self._entries(base, prefix, is_flat, most_pages)
        entries = self._entries(base, "", is_flat, most_pages)
        _log.info("listing whole directories of %s from now on, since it has refused a prefix", self.bucket)
        self.lists_any_prefix = False
        return entries

    def list_dir(self, path: str, prefix: str = "") -> Listing:
        stats, directories = self._entries_from(_as_prefix(path), prefix)
        if path != "/" and not (stats or directories or prefix) and not self.is_real_directory(path[1:]):
            raise NotFoundError("no such directory")
        if (listing := listing_of_keys(stats, directories)).has_unnamed:
            _log.info("the listing of %s%s leaves out keys with an empty segment or dots", self.bucket, path)
        return listing

    def list_few(self, path: str, prefix: str = "") -> Listing | None:
        try:
            return listing_of_keys(*self._entries_from(_as_prefix(path), prefix, most_pages=1))
        except _TooManyError:
            return None

    def list_flat(self, path: str, prefix: str = "") -> dict[str, FileStat]:
        stats, directories = self._entries_from(_as_prefix(path), prefix, is_flat=True)
        return {f"{name}/": DIRECTORY for name in directories} | stats

    def unnamed_files(self, path: str) -> dict[str, FileStat]:
        base = _as_prefix(path)
        stats, directories = self._entries(base)
        found = {name: stat for name, stat in stats.items() if name in UNNAMED and (name or stat.length)}
        for below in (f"{name}/" for name in UNNAMED if name in directories):
            found |= {below + name: stat for name, stat in self._entries(base + below, is_flat=True)[0].items()}
        return found

    def stamp(self, path: str, found: FileStat) -> Stamp:
        return Stamp(f"{found.length} {found.version}")

    def open_reader(self, path: str) -> Reader:
        try:
            if path != "/":
                found, start = self.run(self.get_start, path[1:], _START_BYTES)
                if found.stat.length:
                    return ObjectReader(self, path[1:], found, start)
        except NotFoundError as error:
            raise NotFoundError("no such file") from error
        except (OutOfRangeError, PermissionDeniedError):  # it may be missing, or mark a directory
            pass
        return self.open_unread(path, None)

    def open_unread(self, path: str, seen: FileStat | None) -> Reader:
        found = Head(seen, None) if seen else self._find(path)
        if found is None or found.stat.is_directory:
            raise NotFoundError("no such file")
        return ObjectReader(self, path[1:], found)

    def open_writer(self, path: str, mode: WriteMode) -> Writer:
        return ObjectWriter(self, path[1:], mode)

    def swap(self, path: str, expected: FileStat, data: bytes) -> None:
        Publication(self, path[1:], if_version=expected.version).send(self.put, data)

    def delete_file(self, path: str) -> None:
        Deletion(self, path[1:], None).send()

    def delete_version(self, path: str, seen: FileStat) -> None:
        Deletion(self, path[1:], seen.version).send()

    def make_dir(self, path: str) -> None:
        Publication(self, _as_prefix(path), headers=self.marker_headers).send(self.put, b"")

    def remove_marker(self, path: str) -> None:
        """Deletes the key `name/` that marks a directory."""
        self.delete_file(path + "/")

    def remove_dir(self, path: str) -> None:
        self.remove_marker(path)
        with contextlib.suppress(UnseenError):
            if (found := self.find_object(path[1:])) and not found.length:
                self.delete_version(path, found)


def _as_prefix(path: str) -> str:
    return "" if path == "/" else path[1:] + "/"
