"""Reads text from a binary stream, for `GFile`, and checks the text options of any file."""

from __future__ import annotations

import codecs
import io
from collections.abc import Iterator

from ..errors import InvalidArgumentError, UnknownCodecError


def check_encoding(encoding: str) -> str:
    """Gives an encoding's canonical name. It refuses one that is unknown, or that has no line feed byte."""
    try:
        newline = "\n".encode(encoding)
    except LookupError as error:
        raise UnknownCodecError(f"unknown text encoding {encoding!r}") from error
    if b"\n" not in newline:
        raise InvalidArgumentError(f"encoding {encoding!r} has no line feed byte; wrap a binary file in TextIOWrapper")
    return codecs.lookup(encoding).name


def check_text_options(errors: str | None, newline: str | None) -> None:
    """Refuses an `errors` or a `newline` that the builtin `open` does not know."""
    if newline not in (None, "", "\n", "\r", "\r\n"):
        raise InvalidArgumentError(f"newline must be None, '', '\\n', '\\r' or '\\r\\n', not {newline!r}")
    try:
        codecs.lookup_error(errors or "strict")
    except (LookupError, TypeError) as error:
        raise UnknownCodecError(f"errors={errors!r} names no error handler, as 'replace' does") from error


class PythonText(io.TextIOWrapper):
    """Python's own text reader, for a file with `newline` or `errors`. Its positions may be opaque numbers."""

    def __iter__(self) -> Iterator[str]:  # type: ignore[override]
        return iter(self.readline, "")  # the inherited one turns `tell` off

    def flush(self) -> None:
        """It only reads, and a flush at each `tell` would publish the stream."""

    def close(self) -> None:
        """Leaves the stream to its owner, even when this is collected."""


class TextReader:
    """Decodes text from a stream.

    Never reads past the characters that it returns, so its position counts bytes. Only a line feed ends a line.
    """

    def __init__(self, stream: io.BufferedIOBase, encoding: str) -> None:
        self._stream = stream
        self._is_utf8 = encoding == "utf-8"
        self._decoder = codecs.getincrementaldecoder(encoding)()

    def _decode(self, data: bytes) -> str:
        """Reads on to the end of a character that `data` cuts."""
        text = self._decoder.decode(data)
        while self._decoder.getstate()[0]:
            data = self._stream.read(1)
            text += self._decoder.decode(data, final=not data)
            if not data:
                break
        return text

    def read(self, count: int) -> str:
        """Reads `count` characters, or to the end if that is negative."""
        if count < 0:
            return self._decoder.decode(self._stream.read(), final=True)
        parts = []
        while count > 0 and (data := self._stream.read(count)):  # a character has at least one byte
            parts.append(self._decode(data))
            count -= len(parts[-1])
        return "".join(parts)

    def readline(self, limit: int = -1) -> str:
        """Reads one line, of at most `limit` characters unless that is negative."""
        if self._is_utf8 and limit < 0:
            return self._stream.readline().decode()
        line = ""
        while not line.endswith("\n") and not 0 <= limit <= len(line):
            data = self._stream.readline(limit - len(line) if limit >= 0 else -1)
            if not data:
                break
            line += self._decode(data)
        return line

    def __iter__(self) -> Iterator[str]:
        return map(bytes.decode, self._stream) if self._is_utf8 else iter(self.readline, "")

    def tell(self) -> int:
        """Gives the position in bytes."""
        return self._stream.tell()

    def seek(self, position: int) -> None:
        """Moves to a position in bytes, and forgets any part of a character."""
        self._stream.seek(position)
        if position:
            self._decoder.setstate((b"", self._decoder.getstate()[1]))  # keeps the byte order
        else:
            self._decoder.reset()
