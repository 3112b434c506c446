"""Walking directory trees."""

from __future__ import annotations

import collections
import functools
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ..core import parallel
from ..core.backend import UNNAMED, FileStat, Listing, listing_of_keys
from ..core.failures import described, reporting
from ..core.location import Location
from ..core.paths import child_url
from ..errors import FailedPreconditionError, NotFoundError, OpError
from . import basic

WalkRow = tuple[str, list[str], list[str]]
Follows = Callable[[str], bool]  # is asked of each link to a directory. One that is not followed counts as a file

DANGLING = FileStat(0, 0, False, "a link that leads nowhere")
_MOST_LINKS = 32  # on the way to one directory; Linux gives up at 40


def always(link: str) -> bool:
    return True


def never(link: str) -> bool:
    return False


class _CycleError(FailedPreconditionError):
    pass


class _Visit(NamedTuple):
    location: Location
    url: str = ""
    name: str = ""  # within the top
    above: _Visit | None = None
    links: int = 0  # how many were followed to get here

    def below(self, names: Sequence[str], listing: Listing) -> Iterator[_Visit]:
        """In reverse, for a stack."""
        links = set(listing.links)
        if self.links == _MOST_LINKS and not links.isdisjoint(names):  # on a store that cannot say where they lead
            cause = f"it is {_MOST_LINKS} links deep, so they must form a cycle"
            raise described(FailedPreconditionError(cause), "walk", self.location)
        for name in reversed(names):
            url = child_url(self.url, name, self.location.syntax)
            yield _Visit(
                self.location.child(name), url, posixpath.join(self.name, name), self, self.links + (name in links)
            )


class _Lister:
    """Lists the directories of one walk, and refuses those that would make it endless."""

    def __init__(self, follows: Follows, known: Mapping[str, Listing] = {}) -> None:
        self._known = known
        self._follows = follows
        self._real_path = functools.lru_cache(maxsize=256)(lambda location: location.real().path)
        self._linked: set[str] = set()  # where links have led so far
        self._has_met_cycle = False

    def list(self, visit: _Visit) -> Listing:
        if visit.links:
            with reporting("walk", visit.location):
                self._require_progress(visit, self._real_path(visit.location))
        listing, place = self._known.get(visit.name) or basic.list_dir(visit.location), visit.location
        # A web server's pages have every directory for a link, and there only `is_link` tells the truth.
        unwanted = (name for name in listing.links if not self._follows(posixpath.join(visit.name, name)))
        if not (left := {name for name in unwanted if place.backend.is_link(place.child(name).path)}):
            return listing
        directories, links = (
            [name for name in names if name not in left] for names in (listing.directories, listing.links)
        )
        return listing._replace(files=[*listing.files, *left], directories=directories, links=links)

    def _require_progress(self, visit: _Visit, real: str) -> None:
        above = visit.above
        while above and self._real_path(above.location) != real:
            above = above.above
        if above:
            self._has_met_cycle = True
            raise _CycleError(f"a link leads back to {above.location}")
        # Directories that all link to each other have more paths between them than could ever be walked.
        if self._has_met_cycle and real in self._linked:
            raise _CycleError(f"a link leads back to {real}, where another has led before")
        self._linked.add(real)


def is_passed_over(error: OpError) -> bool:
    return isinstance(error, NotFoundError | NotADirectoryError | _CycleError)


def walk(
    top: Location,
    spelling: str,
    topdown: bool = True,
    onerror: Callable[[OpError], object] | None = None,
    follows: Follows = always,
) -> Iterator[WalkRow]:
    """Like `os.walk`, following links, but not back into a directory that it is in. Rows extend `spelling`.

    Without `onerror`, such a link is passed over, as is what is missing or not a directory; other failures raise.
    """
    pending: list[_Visit | WalkRow] = [_Visit(top, spelling)]
    lister = _Lister(follows)
    while pending:
        visit = pending.pop()
        if not isinstance(visit, _Visit):
            yield visit
            continue
        try:
            listing = lister.list(visit)
        except OpError as error:
            if onerror is not None:
                onerror(error)
            elif not is_passed_over(error):
                raise
            continue
        row = (visit.url, below := list(listing.directories), list(listing.files))
        if topdown:
            yield row
        else:
            pending.append(row)
        pending += visit.below(below, listing)


def refuse_unnamed(directory: Location, names: Iterable[str]) -> None:
    """For work on a whole tree that would leave them out."""
    for name in names:
        raise FailedPreconditionError(f"it holds the key {directory}/{name}, which no path can name")


def flat_listings(top: Location, prefix: str = "") -> dict[str, Listing] | None:
    """Those of a whole tree, by each directory's name within it, from one listing. None where a store has no such one.

    It is empty if there is no such directory, or nothing in it starts with `prefix`.
    """
    with reporting("list", top):
        if (keys := top.backend.list_flat(top.path, prefix)) is None:
            return None
    levels: dict[str, tuple[dict[str, FileStat], dict[str, None]]] = collections.defaultdict(lambda: ({}, {}))
    for key, found in keys.items():
        *above, name = key.split("/")
        directory = ""
        for each in above:
            levels[directory][1][each] = None
            if each in UNNAMED:
                break
            directory = posixpath.join(directory, each)
        else:
            levels[directory][0][name] = found
    return {directory: listing_of_keys(*level) for directory, level in levels.items()}


def listings(top: Location, follows: Follows = always) -> Iterator[tuple[str, Listing]]:
    """Each directory's name within `top`, and its listing. Any failure or cycle raises."""
    pending, lister = [_Visit(top)], _Lister(follows, flat_listings(top) or {})
    while pending:
        visit = pending.pop()
        if (listing := lister.list(visit)).has_unnamed:
            with reporting("list", visit.location):
                refuse_unnamed(visit.location, visit.location.backend.unnamed_files(visit.location.path))
        yield visit.name, listing
        pending += visit.below(listing.directories, listing)


class Tree(NamedTuple):
    """All that is below a directory, by names such as `a/b`."""

    files: dict[str, FileStat]
    directories: list[str]  # each after its parent
    links: list[str]  # those of `directories` that are symbolic links


def _entry(file: Location) -> FileStat | None:
    """A link that leads nowhere is listed, with no length and no time."""
    return basic.find(file) or (DANGLING if file.backend.is_link(file.path) else None)


def with_stats(directory: Location, listing: Listing) -> dict[str, FileStat]:
    """Its files, without those that have gone since."""
    known = listing.stats or {}
    unknown = [name for name in listing.files if name not in known]
    found = parallel.mapped(lambda name: _entry(directory.child(name)), unknown, parallel.for_requests(directory))
    return {**known, **{name: stat for name, stat in zip(unknown, found, strict=True) if stat}}


def scan(top: Location, follows: Follows = always) -> Tree:
    tree = Tree({}, [], [])
    for name, listing in listings(top, follows):
        base, files = name and name + "/", with_stats(top.child(name) if name else top, listing)
        tree.files.update((base + file, found) for file, found in files.items())
        tree.directories.extend(base + each for each in listing.directories)
        tree.links.extend(base + each for each in listing.links)
    return tree
