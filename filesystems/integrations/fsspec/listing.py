"""Has the part of our fsspec filesystem that finds many paths: trees and patterns."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from math import inf
from typing import Any, NamedTuple

from fsspec.implementations.local import trailing_sep
from fsspec.utils import glob_translate

from ...core import parallel
from ...core.backend import DIRECTORY, FileStat, Listing
from ...core.failures import described, reporting
from ...core.paths import as_text
from ...errors import InvalidArgumentError, NotFoundError, OpError
from ...operations import basic
from ...operations.trees import walking
from .single import Info, SinglePaths, info_of, joined, require_only_hints

_LINK = FileStat(0, 0, False)  # one that is not followed

# The characters that make a pattern of a path that does not exist. fsspec's suite asks for all three in a copy.
ALL_WILDCARDS = "*?["
# Libraries read and remove paths that may be missing, such as a chunk of `run[1].zarr`, and never mean `run1.zarr`.
ONLY_STAR = "*"


class _Pattern(NamedTuple):
    top: str  # literal, with its last slash
    rest: str  # in the syntax of `glob`


def _escaped(text: str, but: str = "") -> str:
    return "".join(f"[{each}]" if each in ALL_WILDCARDS and each not in but else each for each in text)


def _require_depth(maxdepth: int | None) -> None:
    if maxdepth is not None and maxdepth < 1:
        raise InvalidArgumentError("maxdepth must be at least 1")


def _raise_unless_missing(error: OpError) -> None:
    if not walking.is_passed_over(error):
        raise error


def _raise(error: OpError) -> None:
    raise error


def _refuse_unnamed(directory: walking.Directory, listing: Listing, maxdepth: int | None, prefix: str) -> None:
    """Raises for keys that no path can name, such as `d//a`, if they would have been among the results."""
    keys = walking.unnamed_in(directory.location, listing)
    in_reach = (key for key in keys if maxdepth is None or directory.level + key.count("/") <= maxdepth)
    with reporting("list", directory.location):
        walking.refuse_unnamed(
            directory.location, (key for key in in_reach if directory.name_of(key).startswith(prefix))
        )


def is_directory(info: Info) -> bool:
    """Whether an `info` dict describes a directory."""
    return bool(info["type"] == "directory")


def as_list(paths: Any) -> list[Any]:
    """Gives one path, or a list, tuple or set of them, as a list."""
    return list(paths) if isinstance(paths, list | tuple | set) else [paths]


class Listings(SinglePaths):
    """Adds `walk`, `find`, `glob` and the expansion of patterns.

    It does not use fsspec's own walk, which takes a directory that it cannot list for an empty one.
    """

    def _levels(
        self, name: str, maxdepth: int | None, on_error: Callable[[OpError], object], prefix: str = "", **how: Any
    ) -> Iterator[tuple[str, dict[str, Info], dict[str, Info], list[str]]]:
        """Each directory's path, its directories and its files by name, and the names of those to be entered next.

        It enters only directories that may hold something whose name within the top begins with `prefix`.
        """
        _require_depth(maxdepth)
        top = self._locate(name)
        if prefix and maxdepth is None:
            how["known"] = walking.whole_tree(top, "", prefix.partition("/")[0])
        for directory, listing, below in walking.descend(top, depth=maxdepth, on_error=on_error, **how):
            try:
                _refuse_unnamed(directory, listing, maxdepth, prefix)
            except OpError as error:
                on_error(error)
            here, stats = joined(name, directory.name), walking.with_stats(directory.location, listing)
            directories = {each: info_of(joined(here, each), DIRECTORY) for each in sorted(listing.directories)}
            files = {
                each: info_of(joined(here, each), _LINK if stats[each].is_directory else stats[each])
                for each in sorted(stats)
            }
            inner = {each: directory.name_of(each) + "/" for each in sorted(below)}
            below[:] = [each for each, start in inner.items() if start.startswith(prefix) or prefix.startswith(start)]
            yield here, directories, files, below

    def walk(
        self,
        path: Any,
        maxdepth: int | None = None,
        topdown: bool = True,
        on_error: str | Callable[[OpError], object] = "omit",
        detail: bool = False,
        **options: Any,
    ) -> Iterator[tuple[str, Any, Any]]:
        """Walks a tree as `os.walk` does.

        With "omit" it passes over only what is missing: an outage or a denial raises.
        """
        require_only_hints(options)
        handle = on_error if callable(on_error) else _raise if on_error == "raise" else _raise_unless_missing
        rows = []
        levels = self._levels(self._strip_protocol(path), maxdepth, on_error=handle, lazy=topdown)
        for here, directories, files, below in levels:
            row = (here, directories, files) if detail else (here, list(directories), list(files))
            if topdown:
                yield row
                kept = set(row[1])  # which the caller may have pruned
                below[:] = [name for name in below if name in kept]
            else:
                rows.append(row)
        yield from reversed(rows)

    def find(
        self,
        path: Any,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        prefix: str | None = "",
        follows: walking.Follows = walking.always,
        _for_glob: bool = False,
        **options: Any,
    ) -> Any:
        """Lists the files at or below a path.

        With a `prefix`, it gives only paths that begin with `path/prefix`, as s3fs does.
        """
        require_only_hints(options)
        name, start = self._strip_protocol(path), prefix or ""
        if not _for_glob:  # which has checked by its pattern
            self._require_none_held(name, lambda held: held.startswith(start) and held.count("/") < (maxdepth or inf))
        is_listed = False
        found: dict[str, Info] = {}
        levels = self._levels(name, maxdepth, _raise_unless_missing, start, follows=follows)
        for _, directories, files, _ in levels:
            is_listed = True
            if withdirs:
                found.update((info["name"], info) for info in directories.values())
            found.update((info["name"], info) for info in files.values())
        if prefix:
            found = {each: info for each, info in found.items() if each.startswith(joined(name, prefix))}
        else:
            top = DIRECTORY if is_listed else basic.find(self._locate(name))
            if top and (withdirs or not top.is_directory):
                found[name] = info_of(name, top)
        return {each: found[each] for each in sorted(found)} if detail else sorted(found)

    def glob(self, path: Any, maxdepth: int | None = None, **options: Any) -> Any:
        if parts := re.fullmatch(r"([^*?[]*/)?([^/]*[*?[].*)", self._strip_protocol(path), re.S):
            self._require_no_match_held(_Pattern(parts[1] or "", parts[2]))
            options["_for_glob"] = True
        return super().glob(as_text(path), maxdepth, **options)

    def _require_no_match_held(self, pattern: _Pattern) -> None:
        at_or_below = "|".join(glob_translate(pattern.rest.rstrip("/") + each) for each in ("", "/**"))
        self._require_none_held(pattern.top, re.compile(at_or_below).match)

    def du(
        self, path: Any, total: bool = True, maxdepth: int | None = None, withdirs: bool = False, **options: Any
    ) -> Any:
        found = self.find(path, maxdepth, withdirs, detail=True, **options)
        sizes = {name: info["size"] for name, info in found.items()}
        return sum(sizes.values()) if total else sizes

    def _mapped(self, work: Callable[[Any], Any], items: list[Any], example: Any) -> list[Any]:
        """Maps `work` over `items` in the caller's transaction, several at a time if the path `example` is remote."""
        work = self.transaction.shared_with(work)
        return parallel.mapped(work, items, parallel.for_requests(self._locate(example))) if items else []

    def _for_paths(self, work: Callable[[Any], Any], paths: list[Any]) -> list[Any]:
        return self._mapped(work, paths, paths[0]) if paths else []

    def sizes(self, paths: Any) -> list[int]:
        return self._for_paths(self.size, list(paths))

    def _pattern_in(self, name: str, wildcards: str) -> _Pattern | None:
        """Splits a name into its literal top and its pattern, or gives None if it is all literal.

        A name that exists means itself, and so does each leading directory that exists.
        """
        if set(wildcards).isdisjoint(name) or self.lexists(name):
            return None
        top, rest = "", name
        while not set(wildcards).isdisjoint(rest):
            first, slash, after = rest.partition("/")
            if not set(wildcards).isdisjoint(first) and not (slash and self.isdir(top + first)):
                return _Pattern(top, _escaped(rest, but=wildcards))
            top, rest = top + first + slash, after
        return None

    def _glob(self, pattern: _Pattern, maxdepth: int | None, follows: walking.Follows) -> dict[str, Info]:
        """As fsspec's `glob`, which could keep `top` literal only by listing all that is beside it."""
        before, any_depth, _ = pattern.rest.partition("**")
        depth = (maxdepth and before.count("/") + maxdepth) if any_depth else before.count("/") + 1
        regex = re.compile(glob_translate(_escaped(pattern.top) + pattern.rest))
        ending = "/" if pattern.rest.endswith("**") else ""  # `d/**` matches `d` too
        self._require_no_match_held(pattern)
        found = self.find(pattern.top, depth, withdirs=True, detail=True, follows=follows, _for_glob=True)
        return {
            name: info for name, info in found.items() if regex.match(name + ending if is_directory(info) else name)
        }

    def _literal(self, name: str, follows: walking.Follows) -> dict[str, Info]:
        location = self._locate(name)
        found = _LINK if not follows(name) and basic.is_link(location) else basic.find(location)
        return {name: info_of(name, found)} if found else {}

    def _matches(
        self,
        path: Any,
        recursive: bool,
        maxdepth: int | None,
        wildcards: str,
        follows: walking.Follows = walking.always,
    ) -> dict[str, Info]:
        """All that exists of what a path or a pattern stands for."""
        _require_depth(maxdepth)
        name = self._strip_protocol(path)
        if pattern := self._pattern_in(name, wildcards):
            tops = self._glob(pattern, maxdepth, follows)
            if trailing_sep(as_text(path)):
                tops = {top: info for top, info in tops.items() if is_directory(info)}
            maxdepth = maxdepth and maxdepth - 1  # the pattern has taken one level
        else:
            tops = self._literal(name, follows)
        below: dict[str, Info] = {}
        for top, info in tops.items():
            is_covered = top in below and maxdepth is None
            if recursive and is_directory(info) and maxdepth != 0 and not is_covered:
                below |= self.find(top, maxdepth, withdirs=True, detail=True, follows=follows)
        return below | tops

    def _nothing_at(self, path: Any, operation: str) -> OpError:
        return described(NotFoundError("no such file or directory"), operation, self._locate(path))

    def expand_path(
        self,
        path: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        assume_literal: bool = False,
        **options: Any,
    ) -> list[str]:
        """Gives the paths that paths or patterns stand for.

        Without `recursive`, a path that is no pattern is given back unseen.
        """
        require_only_hints(options)
        return self._expanded(path, recursive, maxdepth, "" if assume_literal else ALL_WILDCARDS)

    def _expanded(self, paths: Any, recursive: bool, maxdepth: int | None, wildcards: str) -> list[str]:
        _require_depth(maxdepth)
        names: set[str] = set()
        given = as_list(paths)
        for path in given:
            name = self._strip_protocol(path)
            if self._pattern_in(name, wildcards):
                names.update(self._matches(path, recursive, maxdepth, wildcards))
            else:
                names.update(self.find(name, maxdepth, withdirs=True) if recursive else [name])
        if not names:
            raise self._nothing_at(given[0], "expand") if given else NotFoundError("no path was given")
        return sorted(names)
