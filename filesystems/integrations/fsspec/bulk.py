"""Has the part of our fsspec filesystem that reads, writes, copies, moves and removes many files in a call."""

from __future__ import annotations

import collections
import contextlib
import itertools
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from fsspec.callbacks import DEFAULT_CALLBACK
from fsspec.implementations.local import trailing_sep
from fsspec.utils import isfilelike, other_paths

from ...core.failures import described
from ...core.paths import as_text, is_path
from ...core.redaction import without_credentials
from ...errors import InvalidArgumentError, IsDirectoryError, UnimplementedError
from ...operations import basic
from ...operations.copying import renaming, transfer
from ...operations.trees import removal, walking
from ...streams.reading import RandomAccessFile
from .listing import ALL_WILDCARDS, ONLY_STAR, Listings, as_list, is_directory
from .single import Info, may_overwrite, read_range, require_only_hints

_MISSING = (FileNotFoundError, IsADirectoryError, NotADirectoryError)


class _Pair(NamedTuple):
    source: str
    target: str
    is_directory: bool = False


def _pairs(
    here: Listings,
    sources: Any,
    there: Listings,
    targets: Any,
    recursive: bool,
    maxdepth: int | None,
    follows: walking.Follows = walking.always,
    may_lack: bool = False,
    wildcards: str = ALL_WILDCARDS,
) -> list[_Pair]:
    """Where each source goes, by fsspec's rules, which are those of `cp`. Each directory is before what it holds."""
    if not (is_path(sources) or is_path(targets)):
        names = here._strip_protocol(list(sources)), there._strip_protocol(list(targets))
        return _without_clashes(there, [_Pair(*each) for each in zip(*names, strict=True)])
    found: dict[str, Info] = {}
    for name in as_list(sources):
        if not (matches := here._matches(name, recursive, maxdepth, wildcards, follows)) and not may_lack:
            raise here._nothing_at(name, "copy")
        found |= matches
    takes_directories = not is_path(sources) or (recursive and maxdepth is None)
    chosen = sorted(name for name, info in found.items() if takes_directories or not is_directory(info))
    if not chosen:
        return []
    if is_path(targets):
        placed = _placed(here, sources, there, targets, chosen, wildcards)
    else:
        placed = there._strip_protocol(list(targets))
    pairs = [_Pair(name, target, is_directory(found[name])) for name, target in zip(chosen, placed, strict=True)]
    return _without_clashes(there, pairs)


def _placed(here: Listings, sources: Any, there: Listings, target: Any, chosen: list[str], wildcards: str) -> list[str]:
    """The paths at or below one target for the sources that were `chosen`."""
    top = there._strip_protocol(target)
    if not is_path(sources):
        keeps_own_name = False
    elif here._pattern_in(here._strip_protocol(sources), wildcards):
        keeps_own_name = len(chosen) == 1
    else:
        keeps_own_name = not trailing_sep(as_text(sources)) and (trailing_sep(as_text(target)) or there.isdir(top))
    placed: list[str] = other_paths(chosen, top, exists=keeps_own_name, flatten=not is_path(sources))
    for name in placed:  # a key may hold what another store takes for a way up, such as `..\\` on Windows
        if ".." in there._strip_protocol(name).removeprefix(top).split("/"):
            raise described(InvalidArgumentError(f"{name[len(top) :]} leads out of it"), "copy to", there._locate(top))
    return placed


def _without_clashes(there: Listings, pairs: list[_Pair]) -> list[_Pair]:
    """Drops repeated pairs, and refuses two files with one target."""
    sources: dict[str, str] = {}
    for source, target, is_a_directory in pairs:
        if not is_a_directory and sources.setdefault(there._tidy(target), source) != source:
            raise described(InvalidArgumentError("two files would get this name"), "copy to", there._locate(target))
    return list(dict.fromkeys(pairs))


def _above(name: str) -> list[str]:
    """The directories that a tidy name is in."""
    return list(itertools.accumulate(name.split("/")[:-1], lambda above, each: f"{above}/{each}"))


def _require_independent(moves: list[tuple[str, str]]) -> None:
    """Refuses moves that touch another's source or target, or a directory that holds one, since they run at once."""
    counts = collections.Counter(name for move in moves for name in move)
    for name, count in counts.items():
        if count > 1 or any(directory in counts for directory in _above(name)):
            cause = "this call would also move or replace it, or a directory that holds it: move one after the other"
            raise described(InvalidArgumentError(cause), "rename", without_credentials(name))


def _copy_with_progress(source: RandomAccessFile, target: Any, callback: Any) -> None:
    callback.set_size(source.size)
    for chunk in source.chunks():
        target.write(chunk)
        callback.relative_update(len(chunk))


class FileSystem(Listings):
    """Our stores as an fsspec filesystem. This class is the local disk's, and each other protocol has a subclass."""

    def cat(self, path: Any, recursive: bool = False, on_error: str = "raise", **options: Any) -> Any:
        """Reads one file, or several into a dict by path.

        Only a missing file is omitted or returned: fsspec's mappers take every returned error for a missing key.
        """
        if is_path(path) and not recursive and not self._pattern_in(self._strip_protocol(path), ONLY_STAR):
            return self.cat_file(path, **options)
        maxdepth = options.pop("maxdepth", None)
        names = self._expanded(path, recursive, maxdepth, ONLY_STAR) if as_list(path) else []

        def read(name: str) -> bytes | OSError:
            try:
                return self.cat_file(name, **options)
            except _MISSING as error:
                if on_error == "raise" and not (recursive and self.isdir(name)):
                    raise
                return error

        results = dict(zip(names, self._for_paths(read, names), strict=True))
        if is_path(path) and names == [self._strip_protocol(path)] and isinstance(results[names[0]], bytes):
            return results[names[0]]
        return {name: each for name, each in results.items() if isinstance(each, bytes) or on_error == "return"}

    def cat_ranges(
        self, paths: list[Any], starts: Any, ends: Any, max_gap: None = None, on_error: str = "return", **options: Any
    ) -> list[Any]:
        """Reads a range from each path. All the ranges of one file are of one version."""
        require_only_hints(options)
        if max_gap is not None:
            raise UnimplementedError("cat_ranges takes no max_gap")
        starts, ends = (each if isinstance(each, list | tuple) else [each] * len(paths) for each in (starts, ends))
        by_file: dict[str, list[tuple[int, Any, Any]]] = collections.defaultdict(list)
        for index, (path, start, end) in enumerate(zip(paths, starts, ends, strict=True)):
            by_file[self._strip_protocol(path)].append((index, start, end))
        for name in by_file:  # here, so that the refusal is raised whatever `on_error` says
            self._require_not_held(name)
        results: list[Any] = [None] * len(paths)

        def read(name: str) -> None:
            ranges = by_file[name]
            try:
                with self._reader(name, from_start=any(not start for _, start, _ in ranges)) as file:
                    found: list[Any] = self._mapped(lambda each: read_range(file, *each[1:]), ranges, name)
            except OSError as error:
                if on_error != "return":
                    raise
                found = [error] * len(ranges)
            for (index, _, _), each in zip(ranges, found, strict=True):
                results[index] = each

        self._for_paths(read, list(by_file))
        return results

    def pipe(self, path: Any, value: Any = None, **options: Any) -> None:
        values = path if isinstance(path, Mapping) else {path: value}
        self._for_paths(lambda name: self.pipe_file(name, values[name], **options), list(values))

    def cp_file(self, path1: Any, path2: Any, **options: Any) -> None:
        require_only_hints(options)
        self._require_not_held(path1)
        source, target = self._locate(path1), self._locate(path2)
        if self._stat(path1).is_directory:
            self.makedirs(path2, exist_ok=True)
        else:
            self._with_parents(path2, lambda: transfer.copy_file(source, target))

    def get_file(
        self, rpath: Any, lpath: Any = None, callback: Any = DEFAULT_CALLBACK, outfile: Any = None, **options: Any
    ) -> None:
        require_only_hints(options)
        self._require_not_held(rpath)
        outfile = lpath if outfile is None and isfilelike(lpath) else outfile
        try:
            source = RandomAccessFile(self._locate(rpath))
        except IsADirectoryError:
            if outfile is not None:
                raise
            return FileSystem().makedirs(lpath, exist_ok=True)
        with source:
            if outfile is not None:
                return _copy_with_progress(source, outfile, callback)
            with FileSystem().open(lpath, "wb", autocommit=True) as target:
                _copy_with_progress(source, target, callback)

    def put_file(
        self, lpath: Any, rpath: Any, callback: Any = DEFAULT_CALLBACK, mode: str = "overwrite", **options: Any
    ) -> None:
        require_only_hints(options)
        disk = FileSystem()
        disk._require_not_held(lpath)
        location = disk._locate(lpath)
        if basic.is_directory(location):
            return self.makedirs(rpath, exist_ok=True)
        with RandomAccessFile(location) as source, self.open(rpath, "wb" if may_overwrite(mode) else "xb") as target:
            _copy_with_progress(source, target, callback)

    def _unheld(self, pairs: list[_Pair]) -> list[_Pair]:
        """Refuses a source that the transaction holds back. It does so before any file is sent."""
        for pair in pairs:
            self._require_not_held(pair.source)
        return pairs

    def _send(
        self, pairs: list[_Pair], there: Listings, send: Callable[..., object], callback: Any, **options: Any
    ) -> None:
        """Calls `send` for each file. An inner directory that holds anything comes to be with that, at no cost."""
        directories = {pair.target for pair in pairs if pair.is_directory}
        parents = {there._parent(pair.target) for pair in pairs}
        for name in sorted(directories):
            if name not in parents or there._parent(name) not in directories:
                there.makedirs(name, exist_ok=True)
        files, counting = [pair for pair in pairs if not pair.is_directory], threading.Lock()
        callback.set_size(len(files))

        def send_one(pair: _Pair) -> None:
            with callback.branched(pair.source, pair.target) as progress:
                send(pair.source, pair.target, callback=progress, **options)
            with counting:
                callback.relative_update(1)

        if files:
            self._mapped(send_one, files, files[0].target if there is self else files[0].source)

    def get(
        self,
        rpath: Any,
        lpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **options: Any,
    ) -> None:
        require_only_hints(options)
        disk = FileSystem()
        pairs = _pairs(self, rpath, disk, lpath, recursive, maxdepth)
        self._send(self._unheld(pairs), disk, self.get_file, callback, **options)

    def put(
        self,
        lpath: Any,
        rpath: Any,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        mode: str = "overwrite",
        **options: Any,
    ) -> None:
        require_only_hints(options)
        may_overwrite(mode)  # so that a wrong one is refused before any directory is made
        disk = FileSystem()
        pairs = _pairs(disk, lpath, self, rpath, recursive, maxdepth)
        self._send(disk._unheld(pairs), self, self.put_file, callback, mode=mode, **options)

    def copy(
        self,
        path1: Any,
        path2: Any,
        recursive: bool = False,
        maxdepth: int | None = None,
        on_error: str | None = None,
        callback: Any = DEFAULT_CALLBACK,
        **options: Any,
    ) -> None:
        """Copies within the store.

        A source that is missing raises, also with `recursive`, unless `on_error` is "ignore".
        """
        require_only_hints(options)
        may_lack = on_error == "ignore"

        def copy_one(source: str, target: str, **options: Any) -> None:
            try:
                self.cp_file(source, target, **options)
            except FileNotFoundError:
                if not may_lack or self.exists(source):
                    raise

        pairs = _pairs(self, path1, self, path2, recursive, maxdepth, may_lack=may_lack)
        self._send(self._unheld(pairs), self, copy_one, callback, **options)

    def _require_present(self, source: str) -> None:
        if not self.lexists(source):
            raise self._nothing_at(source, "rename")

    def _rename(self, source: str, target: str, **options: Any) -> None:
        old, new = self._locate(source), self._locate(target)
        self._with_parents(target, lambda: renaming.rename(old, new, directories=True))

    def _moves(self, sources: Any, targets: Any, recursive: bool, maxdepth: int | None) -> list[_Pair]:
        if is_path(sources) and not self._pattern_in(self._strip_protocol(sources), ONLY_STAR):
            recursive = True
            if is_path(targets) and self._tidy(sources).rstrip("/") in _above(self._tidy(targets) + "/"):
                cause = "a directory cannot move into itself"
                raise described(InvalidArgumentError(cause), "rename", self._locate(sources))
        return _pairs(self, sources, self, targets, recursive, maxdepth, walking.never, wildcards=ONLY_STAR)

    def mv(self, path1: Any, path2: Any, recursive: bool = False, maxdepth: int | None = None, **options: Any) -> None:
        """Moves files and directories.

        Removes only what it has moved. A directory that is named moves with all that it holds.
        """
        require_only_hints(options)
        if is_path(path1) and is_path(path2) and not self._pattern_in(self._strip_protocol(path1), ONLY_STAR):
            self._require_not_held(path1)
            self._require_none_held(path1)
            self._require_present(path1)
            if self._tidy(path1) == self._tidy(path2):
                return
            if maxdepth is None and not self.isdir(path2) and not trailing_sep(as_text(path2)):
                return self._rename(path1, path2)
        if is_path(path2) and not is_path(path1):
            inside = self._strip_protocol(path2).rstrip("/") + "/"
            pairs = [pair for each in path1 for pair in self._moves(each, inside, recursive, maxdepth)]
        else:
            pairs = self._moves(path1, path2, recursive, maxdepth)
        pairs = [pair for pair in dict.fromkeys(pairs) if self._tidy(pair.source) != self._tidy(pair.target)]
        _require_independent(
            [(self._tidy(pair.source), self._tidy(pair.target)) for pair in pairs if not pair.is_directory]
        )
        if not (is_path(path1) or is_path(path2)):  # two lists are paired with no look at the store
            self._for_paths(self._require_present, [pair.source for pair in pairs])
        self._send(self._unheld(pairs), self, self._rename, DEFAULT_CALLBACK)
        self._remove_if_empty([pair.source for pair in pairs if pair.is_directory])

    def _remove_if_empty(self, directories: list[str]) -> None:
        for location in map(self._locate, sorted(directories, reverse=True)):
            with contextlib.suppress(FileNotFoundError):  # a bucket's directory may go with its last key
                if not location.is_root and basic.is_empty(location):
                    basic.delete_dir(location)

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None, **options: Any) -> None:
        """Removes files and directories.

        Removes links, and never what they lead to. It gives NOT_FOUND only if none of its paths is there.
        """
        require_only_hints(options)
        names = as_list(path)
        whole_trees = recursive and maxdepth is None
        found: dict[str, Info] = {}
        for matches in self._for_paths(
            lambda name: self._matches(name, recursive and not whole_trees, maxdepth, ONLY_STAR, walking.never), names
        ):
            found |= matches
        if names and not found:
            raise self._nothing_at(names[0], "delete")
        directories = sorted(name for name, info in found.items() if is_directory(info))
        for name in directories:  # a held file may be waiting in it
            self._require_none_held(name)
        if not recursive:
            for name in directories:
                would_keep_entries = any(entry not in found for entry in self.ls(name))
                if would_keep_entries:
                    cause = "it is a directory that is not empty: give recursive=True"
                    raise described(IsDirectoryError(cause), "delete", self._locate(name))
        files = [name for name, info in found.items() if not is_directory(info)]
        if whole_trees:
            self._for_paths(self._remove_tree, files)  # in a bucket, each may be a directory too
            for name in directories:
                self._remove_tree(name)
        else:
            self._for_paths(lambda name: basic.discard(self._locate(name)), files)
            self._remove_if_empty(directories)

    def _remove_tree(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):  # it has gone with its parent, or with its last key
            removal.TreeRemoval().run(self._locate(name))
