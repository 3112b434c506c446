"""Finds the paths that match a glob pattern.

`*`, `?` and `[set]` match within one name, and `**` across names. `\\` escapes, where it is no separator.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from ...core import parallel
from ...core.backend import Listing
from ...core.location import Location
from ...core.paths import (
    LOCAL_SCHEMES,
    SLASHES,
    Syntax,
    as_text,
    child_url,
    options_of,
    split_chain,
    split_scheme,
    with_options,
)
from ...errors import OpError
from ...stores.local.platforms import SYNTAX
from .. import basic
from ..urls.registry import locate, split_root
from . import walking

T = TypeVar("T")
Locator = Callable[[str], Location]

_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "blank": r" \t",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r"\t-\r ",
    "upper": "A-Z",
    "xdigit": "0-9A-Fa-f",
}
_TOKEN = re.compile(r"\\(.)|\[([!^]?+)((?:\[:\w+:\]|\\.|.)(?:\[:\w+:\]|\\.|[^]])*+)\]|(.)", re.S)
_SET_ITEM = re.compile(r"\[:(\w+):\]|\\?(.)(?:-\\?(.))?", re.S)


def _set_regex(negated: bool, body: str) -> str:
    members = ""
    for named, low, high in _SET_ITEM.findall(body):
        if named:
            members += _CLASSES.get(named, "")
        elif low <= (high or low):
            members += f"{re.escape(low)}-{re.escape(high or low)}"
    if not members:
        return "." if negated else "(?!)"
    return f"[^{members}]" if negated else f"[{members}]"


class Part(NamedTuple):
    """One name of a pattern, compiled."""

    prefix: str  # the literal text before the first wildcard
    regex: re.Pattern[str] | None = None  # if there is any wildcard


ANY_NAME = Part("", re.compile(".*", re.S))
ANY_DEPTH = Part("", re.compile(""))  # a directory, and all directories below it


def _compile(part: str, syntax: Syntax) -> Part:
    prefix = ""
    literal = True
    runs = [""]  # the stretches between stars
    for escaped, negation, body, plain in _TOKEN.findall(part):
        literal = literal and not body and plain not in ("*", "?")
        if literal:
            prefix += escaped or plain
        if plain == "*":
            runs.append("")
        elif body:
            runs[-1] += _set_regex(bool(negation), body)
        else:
            runs[-1] += "." if plain == "?" else re.escape(escaped or plain)
    if literal:
        return Part(prefix)
    # Taking each inner stretch at its first match keeps many stars from backtracking exponentially.
    regex = runs[0] + "".join(f"(?>.*?{run})" for run in runs[1:-1]) + (f".*{runs[-1]}" if runs[1:] else "")
    return Part(prefix, re.compile(regex, re.S | re.I if syntax.ignores_case else re.S))


def glob(
    pattern: str, recursive: bool = False, follows: walking.Follows = walking.always, locator: Locator = locate
) -> list[str]:
    """The paths that match, spelled as the pattern spells them. `locator` may hold the search to one commit."""
    pattern = as_text(pattern)
    scheme = split_scheme(pattern)[0]
    if split_chain(pattern) or scheme not in ("", *LOCAL_SCHEMES):
        return _glob(pattern, SLASHES, recursive, follows, locator)
    found = _glob(SYNTAX.spelled_like("/", pattern), SYNTAX, recursive, follows, locator)
    return found if scheme else [SYNTAX.spelled_like(pattern, path) for path in found]


def _glob(pattern: str, syntax: Syntax, recursive: bool, follows: walking.Follows, locator: Locator) -> list[str]:
    root, rest = split_root(pattern)
    parts = [ANY_DEPTH if recursive and part == "**" else _compile(part, syntax) for part in rest.split("/") if part]
    if not root and parts and parts[0].regex:
        root = "."
    if not pattern:
        return []
    if parts and parts[-1] is ANY_DEPTH and not rest.endswith("/"):
        parts.append(ANY_NAME)
    urls = Search(syntax, follows, locator).expand(with_options(root, options_of(pattern)), parts)
    return [url + "/" for url in urls] if parts and not parts[-1].regex and rest.endswith("/") else urls


class Search:
    """Matches a pattern one part at a time. With ANY_DEPTH, a store that can gives all directories in one listing."""

    def __init__(
        self,
        syntax: Syntax,
        follows: walking.Follows = walking.always,
        locator: Locator = locate,
        is_strict: bool = False,
    ) -> None:
        self._is_strict = is_strict  # `a/..` needs a directory `a`
        self._locate = locator
        self._syntax = syntax
        self._follows = follows
        self._known: dict[str, Listing] = {}  # by URL
        self._is_flat = False

    def expand(self, root: str, parts: Sequence[Part], only_directories: bool = False) -> list[str]:
        """Gives the URLs below `root` that exist and match the parts of a pattern."""
        urls, is_certain = [root], False
        first_wildcard = next((depth for depth, part in enumerate(parts) if part.regex), None)
        for depth, part in enumerate(parts):
            if depth == first_wildcard and ANY_DEPTH in parts and not self._list_at_once(urls[0], part.prefix):
                return []
            files_too = depth == len(parts) - 1 and not only_directories
            # Only a store of flat keys is sure to spell a name in one way, so that its listing can stand for a look.
            is_certain = bool(part.regex) or (self._is_flat and part.prefix not in (".", ".."))
            if part is ANY_DEPTH:
                urls = list({below: None for url in urls for below in self._directories_from(url)})
            elif is_certain:
                matches = self._for_each(functools.partial(self._matches, part=part, files_too=files_too), urls)
                urls = list(itertools.chain.from_iterable(matches))
            else:
                if part.prefix == ".." and self._is_strict:  # tidying would pass over what is not there
                    urls = self._existing(urls, only_directories=True)
                urls = [child_url(url, part.prefix, self._syntax) for url in urls]
        return urls if is_certain else self._existing(urls, only_directories)

    def _existing(self, urls: list[str], only_directories: bool) -> list[str]:
        stats = zip(urls, self._for_each(lambda url: basic.find(self._locate(url)), urls), strict=True)
        return [url for url, found in stats if found and (found.is_directory or not only_directories)]

    def _for_each(self, ask: Callable[[str], T], urls: list[str]) -> list[T]:
        """Calls `ask` on each URL, several at a time where each may take a request."""
        threads = parallel.for_requests(self._locate(urls[0])) if urls and not self._is_flat else 1
        return parallel.mapped(ask, urls, threads)

    def _list_at_once(self, url: str, prefix: str) -> bool:
        """Takes one flat listing of a tree, if the store has those. False if that has shown that nothing is there."""
        try:
            listings = walking.flat_listings(self._locate(url), prefix)
        except FileNotFoundError:
            return False
        self._is_flat = bool(listings)
        self._known = walking.by_url(url, listings or {})
        return listings != {}

    def _directories_from(self, top: str) -> list[str]:
        location, urls = self._locate(top), []

        def on_error(error: OpError) -> None:
            if not (walking.is_passed_over(error) or _is_private(error, location)):
                raise error

        walked = walking.descend(location, top, follows=self._follows, on_error=on_error, known=self._known)
        for directory, listing, below in walked:
            below.sort()
            self._known.setdefault(directory.url, listing)
            urls.append(directory.url)
        return urls

    def _matches(self, url: str, part: Part, files_too: bool) -> list[str]:
        directory = self._locate(url)
        try:
            listing = self._known.get(url) or basic.list_if_present(directory, part.prefix)
        except OpError as error:
            if not _is_private(error, directory):
                raise
            return []
        is_match = part.regex.fullmatch if part.regex else part.prefix.__eq__
        # A link that `**` has not followed is listed among the files, but a name still goes through it.
        names = set(filter(is_match, (*listing.directories, *listing.links)))
        if files_too:
            names.update(filter(is_match, listing.files))
        before, after = child_url(url, "\0", directory.syntax).split("\0")
        found = [f"{before}{name}{after}" for name in sorted(names)]
        return [with_options(each, options) for each in found] if (options := options_of(url)) else found


def _is_private(error: OpError, directory: Location) -> bool:
    """Whether an error only means a local directory that we may not read, which a search passes over.

    On a remote store, wrong credentials must not look like an empty result.
    """
    return isinstance(error, PermissionError) and not directory.is_remote
