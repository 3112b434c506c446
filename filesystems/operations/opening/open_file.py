"""Implements `open`, which does on any store what the builtin does on a disk."""

from __future__ import annotations

import builtins
import io
import operator
import os
import warnings
from typing import IO, Any, BinaryIO, Literal, NamedTuple, SupportsIndex, TextIO, TypeAlias, overload

from ...core import checks
from ...core.backend import WriteMode
from ...core.failures import reporting, require_type
from ...core.location import Location
from ...core.paths import PathArg, as_text, fspath
from ...errors import InvalidArgumentError, IsDirectoryError, UnknownCodecError
from ...stores.local.disk import LOCAL
from ...stores.local.platforms import system
from ...streams import layers, log_handlers
from ...streams.drafts import open_draft
from ...streams.duplex import Duplex
from ...streams.raw import RawFile, Source
from ...streams.reading import RandomAccessFile
from ...streams.text import check_text_options
from ..urls.registry import locate_as_system_does

TextMode: TypeAlias = Literal[
    "r", "rt", "r+", "r+t", "rt+", "w", "wt", "w+", "w+t", "wt+",
    "a", "at", "a+", "a+t", "at+", "x", "xt", "x+", "x+t", "xt+",
]  # fmt: skip
BinaryMode: TypeAlias = Literal["rb", "r+b", "rb+", "wb", "w+b", "wb+", "ab", "a+b", "ab+", "xb", "x+b", "xb+"]

_WRITE_MODES = {"w": WriteMode.CREATE, "a": WriteMode.APPEND, "r": WriteMode.UPDATE, "x": WriteMode.EXCLUSIVE}


class Mode(NamedTuple):
    """A mode such as `w+b`, taken apart."""

    letter: str
    has_plus: bool
    is_binary: bool

    @classmethod
    def parse(cls, mode: str) -> Mode:
        """Takes a mode apart, and refuses one that `open` does not know."""
        require_type("mode", mode, str, "text such as 'rb'")
        letter = mode.replace("+", "", 1).replace("b" if "b" in mode else "t", "", 1)
        if letter not in _WRITE_MODES:
            cause = "it must have one of create/read/write/append mode (x, r, w, a), and may have + and b or t"
            raise InvalidArgumentError(f"invalid mode {mode!r}: {cause}")
        return cls(letter, "+" in mode, "b" in mode)

    @property
    def writes(self) -> bool:
        return self.letter != "r" or self.has_plus

    @property
    def for_writer(self) -> WriteMode:
        return _WRITE_MODES[self.letter]

    @property
    def for_raw_stream(self) -> str:
        return self.letter + ("b+" if self.has_plus else "b")


class Layering:
    """The arguments of `open` that say what lies above the raw stream. They are checked before a file is touched."""

    writer_class: Any = layers.BufferedWriter
    random_class: Any = layers.BufferedRandom
    text_class: Any = layers.TextIOWrapper

    def __init__(self, mode: str, buffering: int, encoding: str | None, errors: str | None, newline: str | None):
        self.mode, self._spelling = Mode.parse(mode), mode
        require_type("buffering", buffering, SupportsIndex, "an integer")
        self.buffering = operator.index(buffering)
        for name, value in (("encoding", encoding), ("errors", errors), ("newline", newline)):
            require_type(name, value, str | None, "text or None")
            if self.mode.is_binary and value is not None:
                raise InvalidArgumentError(f"binary mode doesn't take an argument for {name}")
        self._text_options = ("utf-8" if encoding is None else encoding, errors, newline)
        if not self.mode.is_binary:
            self._check_text()
        elif self.buffering == 1:
            cause = "line buffering (buffering=1) isn't supported in binary mode, the default buffer size will be used"
            warnings.warn(cause, RuntimeWarning, stacklevel=3)

    def _check_text(self) -> None:
        encoding, errors, newline = self._text_options
        if self.buffering == 0:
            raise InvalidArgumentError("can't have unbuffered text I/O")
        check_text_options(errors, newline)
        try:
            io.TextIOWrapper(io.BufferedReader(io.BytesIO()), encoding)
        except LookupError as error:
            raise UnknownCodecError(f"unknown text encoding {encoding!r}") from error

    def _buffer_class(self, raw: object) -> Any:
        if isinstance(raw, RawFile):
            return self.random_class if self.mode.has_plus else self.writer_class
        return layers.DiskRandom if self.mode.has_plus else layers.DiskWriter

    def over(self, raw: Any, location: Location) -> Any:
        """Puts the buffer and the text layer over a raw stream, and gives the file that the caller gets."""
        if self.buffering == 0:
            return raw
        size = self.buffering if self.buffering > 1 else io.DEFAULT_BUFFER_SIZE
        buffer = self._buffer_class(raw)(raw, size, location) if self.mode.writes else io.BufferedReader(raw, size)
        if self.mode.is_binary:
            return buffer
        by_lines = self.buffering == 1 or (self.buffering < 0 and raw.isatty())
        text_class: Any = self.text_class if self.mode.writes else io.TextIOWrapper
        text = text_class(buffer, *self._text_options, by_lines)
        text.mode = self._spelling
        return text


def _on_disk(location: Location, mode: Mode) -> Any:
    with checks.expecting(location, directory=False):
        if mode.letter == "a":  # on Windows, the system's own way to append can neither read nor truncate
            return builtins.open(location.path, mode.for_raw_stream, buffering=0)
        return system().open(location.path, mode.for_raw_stream)


def _raw_stream(location: Location, layering: Layering) -> Any:
    mode = layering.mode
    if mode.writes:
        location.require_writable()
    if location.backend is LOCAL:
        return _on_disk(location, mode)
    if not mode.writes:
        return Source(RandomAccessFile(location))
    log_handlers.shield()  # one may open its file at the first record
    draft = open_draft(location, mode.for_writer, will_read=mode.has_plus)
    return Duplex(location, mode.for_raw_stream, draft, is_buffered=layering.buffering != 0)


def name_for(path: PathArg, location: Location) -> str | bytes:
    """A file's `name`: a local path as it was given, or a URL without its credentials."""
    return str(location) if location.head else os.fspath(fspath(path))


@overload
def open(
    path: PathArg,
    mode: TextMode = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
) -> TextIO: ...
@overload
def open(
    path: PathArg,
    mode: BinaryMode,
    buffering: int = -1,
    encoding: None = None,
    errors: None = None,
    newline: None = None,
) -> BinaryIO: ...
@overload
def open(
    path: PathArg,
    mode: str,
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
) -> IO[Any]: ...
def open(
    path: PathArg,
    mode: str = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
) -> IO[Any]:
    """Opens a file on any store, as the builtin does on a disk. Text is UTF-8 by default.

    On an object store, others see the file from its first `flush` or `close`.
    """
    location = locate_as_system_does(path)
    with reporting("open", location):
        layering = Layering(mode, buffering, encoding, errors, newline)
        if as_text(path).endswith("/") and not location.tail:  # which tidying has dropped
            if layering.mode.letter == "r":
                checks.require_directory(location)
            raise IsDirectoryError("a path that ends in a slash names a directory")
        raw = _raw_stream(location, layering)
    raw.name = name_for(path, location)
    file: IO[Any] = layering.over(raw, location)
    return file
