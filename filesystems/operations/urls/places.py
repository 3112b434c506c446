"""Detects paths that were most likely meant to be somewhere else, where no checkpoint, mirror or cache must go.

gfile does not ask: its paths are literal, as TensorFlow's are.
"""

from __future__ import annotations

import contextlib
import os
import re

from ...core import checks
from ...core.location import Location
from ...core.paths import PathArg, as_text
from ...errors import InvalidArgumentError
from .registry import is_known_scheme, locate_expanded

# Ordinary names have a $ too: the share c$, Office's ~$report.docx, Java's A$1.class and A$B.class.
_VARIABLE = re.compile(
    r"""
    ^\$\w+$                                     # a whole name: $scratch
    | \$\{\w[^}]*\} | \$\(\w+\)                 # in brackets, anywhere: ${RUN}_a, and Kubernetes's $(RUN)
    | (?<![^\W_]) (?<![$~]) \$[A-Z][A-Z0-9_]+\b # in capitals, at the start of a word: run_$JOB_ID.npz
    | ^%[A-Za-z_]\w{2,}%$                       # on Windows: %SCRATCH%
    """,
    re.VERBOSE,
)
_HOME_OF_A_USER = re.compile(r"~\w[\w.-]*")


def _why_odd(place: Location, *, is_last: bool) -> str | None:
    """What is wrong with the last name of a path, if anything."""
    name = place.name
    if name.endswith(":") and is_known_scheme(name[:-1]):
        return "a URL has become part of another path; pathlib drops a slash of a URL, so use a str"
    if name == "~":
        return "only a leading ~ is the home directory; use os.path.expanduser before joining"
    may_be_a_file = is_last and "." in name  # such as ~draft.npz
    if name == place.path and _HOME_OF_A_USER.fullmatch(name) and not may_be_a_file:
        return f"there is no user {name[1:]}, whose home directory {name} would be"
    if variable := _VARIABLE.search(name):
        return f"its {variable[0]} is taken literally; os.path.expandvars gives a variable's value"
    return None


def _why_misplaced(path: PathArg, location: Location) -> str | None:
    if as_text(path).replace(os.sep, "/").startswith("./") or not location.backend.guarantees.writable:
        return None
    place = location
    while not place.is_root:
        if why := _why_odd(place, is_last=place is location):
            return None if checks.find_in_way(place) else why
        place = place.parent
    return None


def _holds_something(path: str) -> bool:
    """Whether a local path is a file, a directory with entries, or the prefix of a checkpoint."""
    if os.path.isdir(path):
        with contextlib.suppress(PermissionError), os.scandir(path) as entries:
            return any(entries)
    return any(os.path.lexists(path + suffix) for suffix in ("", ".index", ".index.json"))


def _why_not_at_home(path: PathArg) -> str | None:
    """Explains a `~` path that has nothing at home, but something in a directory that is literally named so.

    Programs that take `~` literally, as release 0.1.0 did, leave their files below the working directory.
    """
    text = as_text(path)
    if text.startswith("~") and _holds_something(text) and not _holds_something(at_home := os.path.expanduser(text)):
        return f"nothing is at {at_home}, but ./{text} exists; move that there, or give the one that you mean"
    return None


def why_misplaced(path: PathArg | Location) -> str | None:
    """What is wrong with a path, if anything. One that begins with `./`, or whose odd name exists, is meant."""
    if isinstance(path, Location):
        return None
    return _why_not_at_home(path) or _why_misplaced(path, locate_expanded(path))


def require_meant(path: PathArg | Location) -> None:
    """Refuses a misplaced path, before it becomes a directory that nobody looks in, or passes for a run that is new."""
    location = locate_expanded(path)
    location.require_intact_url()
    if isinstance(path, Location):
        return
    if why := _why_not_at_home(path):
        raise InvalidArgumentError(why)
    if why := _why_misplaced(path, location):
        raise InvalidArgumentError(f"{why}; for that very name, make the directory first, or begin a path with ./")
