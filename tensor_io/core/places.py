"""Paths that were most likely meant to be somewhere else, where a checkpoint must not be saved or sought."""

from __future__ import annotations

import os
import re

from filesystems.errors import InvalidArgumentError
from filesystems.internal import Location, PathArg, as_text, locate_expanded

# Each matches a local path up to the end of the directory that nobody meant to name.
_MISTAKES = {
    re.compile(
        r".*/[A-Za-z][A-Za-z0-9+]+:(?=/(?!/))"
    ): "it is a local path; pathlib drops a slash of a URL, so use a str",
    re.compile(r".+/~(?=/|$)"): "only a leading ~ is the home directory; use os.path.expanduser before joining",
    re.compile(
        r"(?:.*/)?\$\{?\w+\}?(?=/)|\$\{?\w+\}?$"
    ): "its $ is taken literally; os.path.expandvars gives a variable's value",
}


def why_misplaced(path: PathArg | Location) -> str | None:
    """What is wrong with a path, if anything. One that begins with `./`, or whose odd directory exists, is meant."""
    if isinstance(path, Location) or "://" in (text := as_text(path).replace(os.sep, "/")) or text.startswith("./"):
        return None
    for pattern, why in _MISTAKES.items():
        if (odd := pattern.match(text)) and not os.path.isdir(os.path.expanduser(odd[0])):
            return why
    return None


def require_meant(path: PathArg | Location) -> None:
    """Refuses such a path, before it becomes a directory that nobody looks in, or passes for a run that is new."""
    locate_expanded(path).require_intact_url()
    if why := why_misplaced(path):
        raise InvalidArgumentError(f"{why}; for a directory of that name, make it first")
