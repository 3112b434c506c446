"""Reads and encodes the `checkpoint` file, in which TensorFlow names a directory's latest checkpoint."""

from __future__ import annotations

import codecs
import itertools
import os
import posixpath
import re
from collections.abc import Sequence
from typing import NamedTuple

from filesystems import internal as fs
from filesystems.errors import DataLossError, InvalidArgumentError, OpError
from filesystems.internal import Location, RandomAccessFile, rereading

from ... import formats
from ...core import limits
from ...formats.shared.reader import read_whole
from .. import records

NAME = "checkpoint"
KEY = b"model_checkpoint_path"
_STRING = r""""(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'"""
_TOKEN = re.compile(
    rf"[\s;,\x1a]++|#[^\r\n]*+|(?P<key>\w++)\s*+:\s*+(?P<value>(?:(?:{_STRING})[ \t]*+)++|[-+.\w]++)|(?P<stray>.)", re.S
)
_ESCAPE = re.compile(rb"""\\(?:[0-3]?[0-7]{1,2}|x.{0,2}|[abfnrtv\\'"])""")  # any other stays as it is
_FROM_WINDOWS = re.compile(r"[A-Za-z]:[\\/]|\.\.?\\|\\\\")
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/|.*://", re.S)


class State(NamedTuple):
    """What the file says: the path of the latest checkpoint, and those of all."""

    latest: str
    paths: list[str]  # oldest first

    @property
    def is_edited(self) -> bool:
        """Whether a person has chosen `latest`. A program's file ends its list with that path, and has none twice."""
        is_as_written = self.paths[-1:] == [self.latest] and len(set(self.paths)) == len(self.paths)
        return not is_as_written or name_in(self.latest) != base_name(self.latest)


class Unreadable(NamedTuple):
    """A file of that name that does not parse: a mistyped edit, what damage has left, or no state file at all."""

    start: bytes  # its first bytes, without the NULs of UTF-16 or of a block that was never written
    error: OpError


def _unquote(literals: str) -> str:
    parts = (literal[1:-1].encode() for literal in re.findall(_STRING, literals))
    data = b"".join(_ESCAPE.sub(lambda escape: codecs.escape_decode(escape[0])[0], part) for part in parts)
    if b"\0" in data:
        raise ValueError("a path contains NUL")
    return os.fsdecode(data)


def parse(data: bytes) -> State:
    """Parses the file's text. Raises DATA_LOSS if it is malformed, or names no latest checkpoint."""
    values: dict[str, list[str]] = {}
    if b"\0" in data.strip(b"\0"):
        raise DataLossError("it is not UTF-8 text (it has NUL bytes): save it again as UTF-8")
    try:
        for token in _TOKEN.finditer(text := data.decode("utf-8-sig")):
            if token["stray"]:
                raise ValueError(f"cannot read {text[token.start() :][:60].splitlines()[0]!r}")
            if token["key"] and token["value"][0] in "'\"":
                values.setdefault(token["key"], []).append(_unquote(token["value"]))
            elif token["key"] == KEY.decode():
                raise ValueError(f"its model_checkpoint_path needs quotes around {token['value']}")
    except UnicodeDecodeError as error:
        raise DataLossError(f"it is not UTF-8 text (see byte {error.start}): save it again as UTF-8") from error
    except ValueError as error:
        raise DataLossError(f"it is not a valid state file: {error}") from error
    if not (latest := values.get("model_checkpoint_path", [""])[-1]):
        raise DataLossError("it is not a valid state file: it has no quoted model_checkpoint_path")
    return State(latest, values.get("all_model_checkpoint_paths", []))


def _quote(path: str) -> bytes:
    return b'"%b"' % re.sub(rb"[^ !#-\[\]-~]", lambda byte: b"\\%03o" % byte[0][0], os.fsencode(path))


def encode(paths: Sequence[str], latest: str | None = None) -> bytes:
    """The file's content. By default the last path is the latest.

    The oldest paths are left out, if they would take it past what a reader accepts.
    """
    first_line = b"model_checkpoint_path: %b\n" % _quote(latest or paths[-1])
    lines = [b"all_model_checkpoint_paths: %b\n" % _quote(path) for path in paths]
    sizes = itertools.accumulate(map(len, reversed(lines)), initial=len(first_line))
    fitting = sum(size <= limits.STATE_FILE_BYTES for size in sizes) - 1
    return first_line + b"".join(lines[len(lines) - fitting :])


def parse_file(file: RandomAccessFile) -> State:
    """Reads and parses an open state file, whose size is limited."""
    return parse(read_whole(file, limits.STATE_FILE_BYTES))


def read(directory: Location, name: str = NAME) -> State | Unreadable | None:
    """Reads a directory's state file. None if there is no such file, or it is a checkpoint itself."""

    def attempt() -> State | Unreadable | None:
        if (file := fs.open_if_file(directory.child(name))) is None:
            return None
        with file:
            try:
                return parse_file(file)
            except (DataLossError, limits.LimitError) as error:
                return None if formats.is_known(file) else Unreadable(start_of(file), error)

    return rereading(attempt)


def start_of(file: RandomAccessFile) -> bytes:
    """A file's first bytes without any NULs, by which a state file is recognized even if it does not parse."""
    return bytes(file.read(0, 4096)).replace(b"\0", b"")


def _with_slashes(path: str) -> str:
    """Turns the backslashes of a path from Windows into slashes. Elsewhere one may be part of a name."""
    return path.replace("\\", "/") if _FROM_WINDOWS.match(path) or os.sep == "\\" else path


def base_name(path: str) -> str:
    """The last part of a path in the file, on whichever system it was written."""
    return posixpath.basename(_with_slashes(path))


def name_in(path: str) -> str:
    """The name of the checkpoint that a path stands for. A person may give its index, or one of its shards."""
    name = base_name(path)
    return formats.whole_of(name) or records.checkpoint_name(name)


def _places(directory: Location, path: str) -> list[Location]:
    """Where a listed checkpoint may be: beside the file, as in a run that was moved, and where the path leads."""
    path = _with_slashes(path).removesuffix(base_name(path)) + name_in(path)
    try:
        beside = directory.child(base_name(path))
    except InvalidArgumentError:  # this disk can have no such name
        return []
    if not _ABSOLUTE.match(path):
        return [directory.resolve(path), beside]
    return [beside, *filter(None, [directory.follow(path)])]


def _is_checkpoint(prefix: Location) -> bool:
    found = (fs.find(prefix.sibling(name)) for name in records.candidates(prefix.name))
    return any(each and not each.is_directory for each in found)


def follow(directory: Location, path: str) -> Location | None:
    """Where a listed checkpoint is now. One beside the state file wins over an absolute path."""
    return next(filter(_is_checkpoint, _places(directory, path)), None)


def latest_elsewhere(directory: Location, state: State) -> Location | None:
    """The file's latest checkpoint, if that is in another directory."""
    places = _places(directory, state.latest)
    homes = {posixpath.dirname(_with_slashes(path)) for path in state.paths}
    path = _with_slashes(state.latest)
    if _ABSOLUTE.match(path) and homes and posixpath.dirname(path) not in homes:
        places.reverse()  # the others are not there, so the run was not moved from there: a person means that place
    found = next(filter(_is_checkpoint, places), None)
    return found if found and found.parent.real().path != directory.real().path else None
