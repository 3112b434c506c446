"""From the paths and patterns on a command line to files, directories and whole checkpoints."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import NamedTuple

from filesystems import internal as fs
from filesystems.errors import InvalidArgumentError, NotFoundError
from filesystems.internal import FileStat, Location, described, locate, parallel

from .. import formats
from ..core.notices import why_unexpanded
from ..storage import records, removal
from ..storage.steps import is_step_name


class Kind(enum.Enum):
    FILE = enum.auto()
    DIRECTORY = enum.auto()
    CHECKPOINT = enum.auto()


class Item(NamedTuple):
    kind: Kind
    location: Location
    parts: tuple[Location, ...] = ()  # of a checkpoint
    size: int = 0  # of a file

    def files(self) -> list[tuple[Location, int]]:
        """With their sizes. No link is followed."""
        if self.kind is Kind.DIRECTORY:
            return [
                (self.location.child(n), found.length) for n, found in fs.scan(self.location, fs.never).files.items()
            ]
        if self.kind is Kind.CHECKPOINT:
            stats = parallel.mapped(fs.find, self.parts, parallel.for_requests(self.location))
            return [(file, found.length) for file, found in zip(self.parts, stats, strict=True) if found]
        return [(self.location, self.size)]


def _checkpoint(location: Location, found: FileStat | None) -> Item | None:
    """A lone file needs no more care than any other, unless it may be a step of a run."""
    name = records.checkpoint_name(location.name) or location.name
    if found and name == location.name and not is_step_name(name):
        return None
    files = removal.files_of(whole := location.sibling(name))
    if found and (location.path not in (file.path for file in files) or not (files[1:] or is_step_name(name))):
        return None
    return Item(Kind.CHECKPOINT, whole, tuple(files)) if files else None


def _item(location: Location, follow_links: bool) -> Item | None:
    found = fs.find(location)
    if not follow_links and (not found or found.is_directory) and fs.is_link(location):
        return Item(Kind.FILE, location)
    if found and found.is_directory:
        return Item(Kind.DIRECTORY, location)
    if location.is_root:
        return None
    return _checkpoint(location, found) or (found and Item(Kind.FILE, location, size=found.length))


def matching(pattern: str, follow_links: bool) -> list[Item]:
    """A checkpoint matches by its name, or by its record's."""
    suffixes = {"", *(each.record_suffix or "" for each in formats.WRITABLE.values())}
    paths = {path for suffix in suffixes for path in fs.glob(pattern + suffix, recursive=True)}
    locations = [locate(path).absolute() for path in sorted(paths)]
    threads = parallel.for_requests(locations[0]) if locations else 1
    return list(filter(None, parallel.mapped(lambda each: _item(each, follow_links), locations, threads)))


def _is_within(location: Location, directories: set[str]) -> bool:
    while not location.is_root:
        if (location := location.parent).url in directories:
            return True
    return False


def distinct(items: Iterable[Item]) -> list[Item]:
    """Without those that are part of another."""
    once = list({(item.kind, item.location.url): item for item in items}.values())
    parts = {file.url for item in once for file in item.parts}
    directories = {item.location.url for item in once if item.kind is Kind.DIRECTORY}
    return [
        item
        for item in once
        if not (item.kind is Kind.FILE and item.location.url in parts) and not _is_within(item.location, directories)
    ]


class Selection(NamedTuple):
    items: list[Item]
    is_many: bool  # it came from several paths or a pattern, however many items there are


def select(texts: Iterable[str], verb: str, *, follow_links: bool = False, missing_ok: bool = False) -> Selection:
    """A text is a pattern only if nothing has that very name."""
    items: list[Item] = []
    is_many = False
    for text in texts:
        if not text:  # most likely a variable that is not set
            raise InvalidArgumentError(f"{verb}: a path is empty")
        literal = _item(location := locate(text).absolute(), follow_links)
        found = [literal] if literal else matching(text, follow_links) if is_pattern(text) else []
        if not (found or missing_ok):
            cause = "nothing matches it" if is_pattern(text) else "no such file, directory or checkpoint"
            raise described(NotFoundError("; ".join(filter(None, [cause, why_unexpanded(text)]))), verb, location)
        is_many = is_many or bool(items) or not literal
        items += found
    return Selection(distinct(items), is_many)


def is_pattern(text: str) -> bool:
    return any(sign in text for sign in "*?[")
