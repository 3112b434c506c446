"""Walks directory trees. `descend` is the one walker, and `walk` and `scan` are built straight on it."""

from __future__ import annotations

import collections
import contextlib
import functools
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from ...core import parallel
from ...core.backend import UNNAMED, FileStat, Listing, listing_of_keys
from ...core.failures import described, reporting
from ...core.location import Location
from ...core.paths import child_url
from ...errors import FailedPreconditionError, NotFoundError, OpError
from .. import basic

WalkRow = tuple[str, list[str], list[str]]
# Is asked of each link to a directory, by its name within the top. One that is not followed counts as a file.
Follows = Callable[[str], bool]

DANGLING = FileStat(0, 0, False, "a link that leads nowhere")
_MOST_LINKS = 32  # on the way to one directory; Linux gives up at 40


def always(link: str) -> bool:
    """The `Follows` that follows every link."""
    return True


def never(link: str) -> bool:
    """The `Follows` that follows no link."""
    return False


class _CycleError(FailedPreconditionError):
    pass


def is_passed_over(error: OpError) -> bool:
    """Whether a walk's failure only means that there is nothing, or nothing new, to visit there."""
    return isinstance(error, NotFoundError | NotADirectoryError | _CycleError)


class Directory(NamedTuple):
    """A directory that a walk has reached."""

    location: Location
    url: str  # extends the spelling that the walk was given
    name: str = ""  # within the top, such as `a/b`
    parent: Directory | None = None
    links_followed: int = 0  # to get here
    level: int = 1  # of its entries: 1 in the top, 2 in a directory there

    def child(self, name: str, is_link: bool) -> Directory:
        """Gives a directory in this one. It refuses to go through so many links that they must form a cycle."""
        if is_link and self.links_followed == _MOST_LINKS:  # on a store that cannot say where they lead
            cause = f"it is {_MOST_LINKS} links deep, so they must form a cycle"
            raise described(FailedPreconditionError(cause), "walk", self.location)
        url = child_url(self.url, name, self.location.syntax)
        links_followed = self.links_followed + (1 if is_link else 0)
        return Directory(self.location.child(name), url, self.name_of(name), self, links_followed, self.level + 1)

    def name_of(self, entry: str) -> str:
        """The name within the top of something in this directory."""
        return f"{self.name}/{entry}" if self.name else entry


class _Links:
    """Decides which links one walk follows, and refuses those that would make it endless."""

    def __init__(self, follows: Follows) -> None:
        self._follows = follows
        self._real_path = functools.lru_cache(maxsize=256)(lambda location: location.real().path)
        self._reached: set[str] = set()  # where links have led so far
        self._has_met_cycle = False

    def sort_out(self, directory: Directory, listing: Listing) -> Listing:
        """Moves the links that are not followed from the directories to the files."""
        place = directory.location
        unwanted = (name for name in listing.links if not self._follows(directory.name_of(name)))
        # A web server's pages have every directory for a link, and there only `is_link` tells the truth.
        if not (left := {name: None for name in unwanted if basic.is_link(place.child(name))}):
            return listing
        return listing._replace(
            files=[*listing.files, *left], directories=[name for name in listing.directories if name not in left]
        )

    def require_progress(self, directory: Directory) -> None:
        """Raises `_CycleError` if links have led the walk back to a directory that it has been in."""
        if not directory.links_followed:
            return
        with reporting("walk", directory.location):
            real, above = self._real_path(directory.location), directory.parent
            while above and self._real_path(above.location) != real:
                above = above.parent
            if above:
                self._has_met_cycle = True
                raise _CycleError(f"a link leads back to {above.location}")
            # Directories that all link to each other have more paths between them than could ever be walked.
            if self._has_met_cycle and real in self._reached:
                raise _CycleError(f"a link leads back to {real}, where another has led before")
            self._reached.add(real)


def _reraise(error: OpError) -> None:
    raise error


def descend(
    top: Location,
    spelling: str = "",
    *,
    follows: Follows = always,
    on_error: Callable[[OpError], object] = _reraise,
    known: Mapping[str, Listing] | None = None,
    lazy: bool = False,
    depth: int | None = None,
) -> Iterator[tuple[Directory, Listing, list[str]]]:
    """Gives each directory of a tree after its parent, with its listing and the names of those to be entered next.

    The caller may change that last list, to prune. A directory that cannot be listed, or that a link leads back to,
    goes to `on_error` instead. `known` has listings that the caller holds already, by URL. With a `depth`, only so
    many levels are listed, one by one.

    A store with a flat listing gives the whole tree at once, and any other remote store lists several directories at
    a time. A `lazy` walk is for a caller who may prune or stop: it takes no flat listing, lists ahead only a few
    directories whose parents the caller has seen, and keeps the depth-first order of `os.walk`.
    """
    if known is None:
        known = {} if lazy or depth else whole_tree(top, spelling)

    def listed(directory: Directory) -> Listing | OpError:
        try:
            return known.get(directory.url) or basic.list_dir(directory.location)
        except OpError as error:  # which counts only once the walk gets there
            return error

    links, threads = _Links(follows), parallel.for_requests(top)
    pending = [Directory(top, spelling)]  # a stack, so that a cycle shows before the walk has grown wide
    ahead: dict[str, Listing | OpError] = {}  # for some of those, by name
    while pending:
        directory = pending.pop()
        if directory.name not in ahead and threads > 1 and directory.url not in known:
            batch = [directory, *(each for each in pending[1 - threads :] if each.name not in ahead)]
            ahead.update(zip((each.name for each in batch), parallel.mapped(listed, batch, threads), strict=True))
        found = ahead.pop(directory.name, None)
        try:
            links.require_progress(directory)
            found = found or listed(directory)
            if isinstance(found, OpError):
                raise found
            listing = links.sort_out(directory, found)
        except OpError as error:
            on_error(error)
            continue
        below = [] if directory.level == depth else list(listing.directories)
        yield directory, listing, below
        linked = set(listing.links)
        # Where order is free, those listed already go first, so that the children of them all make the next batch.
        position = len(pending) if lazy else len(pending) - len(ahead)
        pending[position:position] = [directory.child(name, name in linked) for name in reversed(below)]


def flat_listings(top: Location, prefix: str = "") -> dict[str, Listing] | None:
    """Gives the listing of each directory of a tree, by name, from one flat listing. None if the store has none.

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


def by_url(spelling: str, listings: Mapping[str, Listing]) -> dict[str, Listing]:
    """Turns the result of `flat_listings` into the `known` of `descend`."""
    return {child_url(spelling, name) if name else spelling: listing for name, listing in listings.items()}


def whole_tree(top: Location, spelling: str, prefix: str = "") -> dict[str, Listing]:
    """Gives the `known` of `descend` from one flat listing, for the top's entries that start with `prefix`.

    It is empty where the tree must be listed level by level, which is all that some credentials allow.
    """
    with contextlib.suppress(PermissionError, FileNotFoundError, NotADirectoryError), reporting("list", top):
        if not top.backend.has_keyless_directories(top.path):
            return by_url(spelling, flat_listings(top, prefix) or {})
    return {}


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

    def raise_unless_passed_over(error: OpError) -> None:
        if not is_passed_over(error):
            raise error

    on_error = raise_unless_passed_over if onerror is None else onerror
    unfinished: list[tuple[Directory, WalkRow]] = []  # the directories that a bottom-up walk is in
    for directory, listing, below in descend(top, spelling, follows=follows, on_error=on_error, lazy=True):
        row = (directory.url, below, list(listing.files))
        if topdown:
            yield row
            continue
        while unfinished and unfinished[-1][0] is not directory.parent:
            yield unfinished.pop()[1]
        unfinished.append((directory, row))
    yield from (row for _, row in reversed(unfinished))


def unnamed_in(directory: Location, listing: Listing) -> Mapping[str, FileStat]:
    """The keys that its listing has left out, since no tidy path names them: `/a` for the key `d//a` below `d`."""
    with reporting("list", directory):
        return directory.backend.unnamed_files(directory.path) if listing.has_unnamed else {}


def is_unnamed(name: str) -> bool:
    """Whether a file's name within a tree is that of such a key. Only `Location.untidy_child` reaches one."""
    return any(segment in UNNAMED for segment in name.split("/"))


def refuse_unnamed(directory: Location, names: Iterable[str]) -> None:
    """Raises FAILED_PRECONDITION if there is any such key, for work on a whole tree that would leave it out."""
    name = next(iter(names), None)
    if name is not None:
        raise FailedPreconditionError(f"it holds the key {directory}/{name}, which no path can name")


class Tree(NamedTuple):
    """All that is below a directory, by names such as `a/b`."""

    files: dict[str, FileStat]
    directories: list[str]  # each after its parent
    links: list[str]  # to directories. Each is among `directories` if it was followed, and otherwise among `files`


def _entry(file: Location) -> FileStat | None:
    """Gives a file's stat, `DANGLING` for a link that leads nowhere, or None if it has gone."""
    return basic.find(file) or (DANGLING if file.backend.is_link(file.path) else None)


def with_stats(directory: Location, listing: Listing) -> dict[str, FileStat]:
    """Gives the stat of each file of a listing, and asks for those that it lacks. Files that have gone are left out."""
    known = listing.stats or {}
    unknown = [name for name in listing.files if name not in known]
    found = parallel.mapped(lambda name: _entry(directory.child(name)), unknown, parallel.for_requests(directory))
    return {**known, **{name: stat for name, stat in zip(unknown, found, strict=True) if stat}}


def scan(top: Location, follows: Follows = always, *, with_unnamed: bool = False) -> Tree:
    """Lists a whole tree. Any failure or cycle raises.

    So does a key that no tidy path names, unless `with_unnamed` has it put among the files: see `is_unnamed`.
    """
    tree = Tree({}, [], [])
    for directory, listing, _ in descend(top, follows=follows):
        unnamed = unnamed_in(directory.location, listing)
        if not with_unnamed:
            with reporting("list", directory.location):
                refuse_unnamed(directory.location, unnamed)
        files = {**with_stats(directory.location, listing), **unnamed}
        tree.files.update((directory.name_of(name), found) for name, found in files.items())
        tree.directories.extend(map(directory.name_of, listing.directories))
        tree.links.extend(map(directory.name_of, listing.links))
    return tree
