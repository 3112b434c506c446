"""Defines the half of `Path` that only works on text. pathlib does that for the part after a URL's root."""

from __future__ import annotations

import fnmatch
import functools
import os
import pathlib
import posixpath
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from ...core.failures import described
from ...core.paths import (
    LOCAL_SCHEMES,
    OwnPath,
    PathArg,
    as_text,
    child_url,
    is_path,
    kept_literal,
    options_of,
    pickle_for_workers,
    split_chain,
    split_scheme,
    with_options,
)
from ...core.redaction import without_credentials, without_login
from ...errors import InvalidArgumentError
from ...stores.local.platforms import SYNTAX
from .options import Options, for_worker, received
from .registry import locate, split_root

_WEB_URL = re.compile(r"((?:\w+::)*https?://[^?]*)(\?.*)", re.I | re.S)  # perhaps behind a cache


class _Parsed(NamedTuple):
    root: str  # such as `s3://bucket`; empty for a local path
    inner: pathlib.PurePath
    query: str = ""  # of a web URL, with its `?`


def _parse(text: str) -> _Parsed:
    if not (split_scheme(text)[0] or split_chain(text)):
        return _Parsed("", pathlib.PurePath(text))
    address, query = web.groups() if (web := _WEB_URL.fullmatch(text)) else (text, "")
    root, rest = split_root(address)
    if root.endswith("/") and not root.endswith("//") and "://::" not in root:
        root = root[:-1]
    return _Parsed(with_options(root, options_of(text)), pathlib.PurePosixPath("/" + rest.lstrip("/")), query)


@functools.total_ordering
class PurePath(OwnPath):
    """A local path or a URL, with the methods of `pathlib.PurePath`. None of them asks a store."""

    __slots__ = ("_inner", "_is_literal", "_query", "_root")

    def __init__(self, *segments: PathArg) -> None:
        self._root, self._inner, self._query = "", pathlib.PurePath(), ""
        self._is_literal = False  # it began with `./`, which pathlib drops, and which `./s3:/a` and `./~` need
        for text in map(as_text, segments):
            if text.startswith("./") and not self._inner.parts:
                self._is_literal = True
            is_only_a_name = (self._root or self._inner.parts) and "://" not in text  # such as `cached::x`
            if not is_only_a_name and (parsed := _parse(text)).root:
                self._root, self._inner, self._query = parsed
                pickle_for_workers(type(self), _reduce_for_worker)
            elif "?" in text and _WEB_URL.match(self._root + "?"):  # `site / "file?signature=..."`
                name, mark, query = text.partition("?")
                self._inner, self._query = self._inner / name, mark + query
            else:
                self._inner /= pathlib.PurePath(text).as_posix()

    def _with(self, inner: pathlib.PurePath) -> Self:
        path = type(self)()
        path._root, path._inner, path._query, path._is_literal = self._root, inner, self._query, self._is_literal
        return path

    @property
    def _dot(self) -> str:
        """The `./` that it began with, where it would name another place without that."""
        if not self._is_literal:
            return ""
        inner = self._inner.as_posix()
        return "./" if kept_literal(inner) != inner else ""

    def _as_url(self) -> str:
        if not self._root:
            return self._dot + str(self._inner)
        url = child_url(self._root, str(self._inner).lstrip("/")) if self._inner.name else self._root
        if self._query:
            return with_options(url + ("" if self._inner.name else "/") + self._query, options_of(url))
        return url

    def __fspath__(self) -> str:
        """Its name for the operating system, which would take a URL for a local directory named `s3:`."""
        if not self._root:
            return self._as_url()
        if split_scheme(self._root)[0] in LOCAL_SCHEMES and not split_chain(self._root):
            return locate(self).path
        # Not one of our errors: `os.path.exists` takes an OSError or a ValueError for a no.
        raise TypeError(
            f"{self!r} is not on a local disk. Use its own methods; or give the library str(path) if it takes URLs, "
            "path.open() if it takes files, or filesystems.as_local(path) if it takes only file names"
        )

    def __str__(self) -> str:
        return "".join(self._as_url())  # plain text, without the options that it carries

    def __bytes__(self) -> bytes:
        return os.fsencode(str(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({without_credentials(self.as_posix())!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle may be kept and passed on, so it says where the file is and holds no credential."""
        if (shown := without_credentials(str(self))).partition("?")[2] != str(self).partition("?")[2] and self._is_web:
            # Without its query it might name another file.
            cause = "its query may hold a credential, so pickle str(path) if you mean to keep that"
            raise described(InvalidArgumentError(cause), "pickle", shown)
        url = without_login(str(self)) if self._root else str(self)
        return type(self), (with_options(url, options_of(self._root)),)

    @property
    def _is_web(self) -> bool:
        return bool(re.search(r"(^|::)https?://", self._root, re.I))

    def __copy__(self) -> Self:
        return self._with(self._inner)

    def __deepcopy__(self, memo: object) -> Self:
        return self._with(self._inner)

    def __hash__(self) -> int:
        return hash((self._root, self._inner))

    @property
    def _order(self) -> tuple[Any, ...]:
        return self._root, self._inner, self._dot, self._query

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, PurePath):
            return NotImplemented
        return self._order == other._order and options_of(self._root) == options_of(other._root)

    def __lt__(self, other: PurePath) -> bool:
        return self._order < other._order if isinstance(other, PurePath) else NotImplemented

    def __truediv__(self, other: PathArg) -> Self:
        return self.joinpath(other) if is_path(other) else NotImplemented

    def __rtruediv__(self, other: PathArg) -> Self:
        return type(self)(other, self) if is_path(other) else NotImplemented

    def joinpath(self, *segments: PathArg) -> Self:
        """Appends each segment, as `/` does. A whole URL replaces what came before it."""
        return self.with_segments(self, *segments)

    def with_segments(self, *segments: PathArg) -> Self:
        """Makes a new path of the same class from these segments alone."""
        return type(self)(*segments)

    @property
    def parser(self) -> Any:
        """The module that splits and joins such paths."""
        return posixpath if self._root else os.path

    @property
    def drive(self) -> str:
        """A URL's root, such as `s3://bucket`, or a local path's drive on Windows."""
        return str(self._root) or self._inner.drive

    @property
    def root(self) -> str:
        """The separator that follows the drive; empty for a relative path."""
        return self._inner.root

    @property
    def anchor(self) -> str:
        """The drive and the root together, such as `s3://bucket/`."""
        return child_url(self._root, "") if self._root else self._inner.anchor

    @property
    def parts(self) -> tuple[str, ...]:
        """The anchor, if there is one, and then each name."""
        return (self.anchor, *self._inner.parts[1:]) if self._root else self._inner.parts

    @property
    def parent(self) -> Self:
        """The path without its last name. The parent of an anchor is itself."""
        return self._with(self._inner.parent)

    @property
    def parents(self) -> tuple[Self, ...]:
        """Its parent, that one's parent, and so on."""
        return tuple(map(self._with, self._inner.parents))

    @property
    def name(self) -> str:
        """The last name; empty for an anchor."""
        return self._inner.name

    @property
    def stem(self) -> str:
        """The last name without its suffix."""
        return self._inner.stem

    @property
    def suffix(self) -> str:
        """The last extension of its name, such as `.gz`; empty if there is none."""
        return self._inner.suffix

    @property
    def suffixes(self) -> list[str]:
        """All extensions of its name, such as `['.tar', '.gz']`."""
        return self._inner.suffixes

    def with_name(self, name: str) -> Self:
        """Gives the path with another last name."""
        return self._with(self._inner.with_name(name))

    def with_stem(self, stem: str) -> Self:
        """Gives the path with another stem, and the same suffix."""
        return self._with(self._inner.with_stem(stem))

    def with_suffix(self, suffix: str) -> Self:
        """Gives the path with another suffix, or with none for an empty one."""
        return self._with(self._inner.with_suffix(suffix))

    def as_posix(self) -> str:
        """Gives its text, with forward slashes."""
        return str(self) if self._root else self._dot + self._inner.as_posix()

    def as_uri(self) -> str:
        """Gives a URL as it is, and an absolute local path as a `file:` URI."""
        return str(self) if self._root else pathlib.Path(self._inner).as_uri()

    def is_absolute(self) -> bool:
        """Whether it is a URL, or an absolute local path."""
        return self._inner.is_absolute()

    def is_reserved(self) -> bool:
        """Whether Windows keeps its name for a device."""
        if sys.platform != "win32" or self._root:
            return False
        return os.path.isreserved(self) if sys.version_info >= (3, 13) else self._inner.is_reserved()

    def _ignores_case(self, case_sensitive: bool | None) -> bool:
        return not self._root and SYNTAX.ignores_case if case_sensitive is None else not case_sensitive

    def _pattern(self, pattern: PathArg) -> pathlib.PurePath | None:
        """Parses a pattern as a path. None for one that is on another store."""
        text = as_text(pattern)
        root, inner, query = _parse(text)
        if not root:
            return type(self._inner)(text)
        return pathlib.PurePosixPath(f"{inner}{query}") if root == self._root else None

    def match(self, path_pattern: PathArg, *, case_sensitive: bool | None = None) -> bool:
        """Whether its last names match a relative pattern, or all of it an absolute one. `**` is as `*` here."""
        if (pattern := self._pattern(path_pattern)) is None:
            return False
        if not pattern.parts:
            raise ValueError("empty pattern")
        names = self._inner.parts
        if not pattern.anchor:
            names = names[-len(pattern.parts) :]
        return _all_match(names, pattern.parts, self._ignores_case(case_sensitive), crosses=False)

    def full_match(self, pattern: PathArg, *, case_sensitive: bool | None = None) -> bool:
        """Whether all of it matches a pattern, in which `**` stands for any number of names."""
        if (parsed := self._pattern(pattern)) is None:
            return False
        return _all_match(self._inner.parts, parsed.parts, self._ignores_case(case_sensitive), crosses=True)

    def is_relative_to(self, other: PathArg) -> bool:
        """Whether it is `other` or lies below it, by their text alone."""
        base = PurePath(other)
        return self._root == base._root and self._inner.is_relative_to(base._inner)

    def relative_to(self, other: PathArg, *, walk_up: bool = False) -> Self:
        """The way from `other` to this path. With `walk_up` it may begin with `..`."""
        if self._root != (base := PurePath(other))._root:
            raise ValueError(f"{self!r} is not on the store of {base!r}")
        start, ups = base._inner, []
        while walk_up and not self._inner.is_relative_to(start) and start.name not in ("", ".."):
            start = start.parent
            ups.append("..")
        return type(self)(*ups, self._inner.relative_to(start))


def _all_match(names: Sequence[str], patterns: Sequence[str], ignores_case: bool, *, crosses: bool) -> bool:
    """Whether the names match the patterns one for one. If it `crosses`, `**` takes any number; a last one, some."""
    reached = {0}  # how many names the patterns so far may have taken
    for place, pattern in enumerate(patterns, 1):
        if crosses and pattern == "**":
            least = min(reached, default=len(names) + 1) + (1 if 1 < place == len(patterns) else 0)
            reached = set(range(least, len(names) + 1))
            continue
        matches = re.compile(fnmatch.translate(pattern), re.I if ignores_case else 0).match
        # A wildcard stands for a name, and not for the root.
        takes = (count for count in reached if count < len(names) and matches(names[count]))
        reached = {count + 1 for count in takes if names[count] != "/" or pattern == "/"}
    return len(names) in reached


def _reduce_for_worker(path: PurePath) -> tuple[Any, ...]:
    if not path._root:
        return path.__reduce__()
    return _arrive, (type(path), str(path), for_worker(path._root))


def _arrive(cls: type[PurePath], url: str, options: Options) -> PurePath:
    return cls(received(url, options))
