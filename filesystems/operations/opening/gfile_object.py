"""Defines `GFile`, a file object that acts as TensorFlow's does."""

from __future__ import annotations

import codecs
import io
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import IO, TYPE_CHECKING, Any, Self

from ...core.backend import as_bytes
from ...core.conditions import is_same_file
from ...core.failures import described, reporting, require_type
from ...core.paths import PathArg, as_text
from ...core.redaction import without_credentials
from ...errors import ClosedFileError, InvalidArgumentError, OutOfRangeError, WrongModeError
from ...streams import layers
from ...streams.drafts import Appending, open_draft
from ...streams.duplex import Duplex
from ...streams.raw import Source
from ...streams.reading import RandomAccessFile, open_unread
from ...streams.text import PythonText, TextReader, check_encoding, check_text_options
from ...streams.writing import WritableFile
from .. import basic
from ..urls.registry import locate
from .open_file import Mode

_WRITE_BUFFER = 1 << 18
_READ_BUFFER = 1 << 13  # Source reads further ahead when that pays
_OPAQUE_POSITIONS = 1 << 64  # from here on, they also hold the state of Python's text decoder

if TYPE_CHECKING:

    class _File(io.IOBase, IO[Any]): ...  # type: ignore[misc]

else:
    _File = io.IOBase


def _not_ready(data: object) -> int:
    raise TypeError  # sends `write` down its slow path


class GFile(_File):
    """A file on any store, in place of `tf.io.gfile.GFile`.

    The arguments are as for `open`, but by default text is UTF-8, newlines are not translated and positions count
    bytes. A file for reading is opened on first use. On an object store `flush`, `sync` and `close` upload.
    """

    __slots__ = ("_write_directly", "_write_utf8")  # looked up for every write
    _stream: Any = None
    _is_closed = True  # until the constructor has succeeded

    def __init__(
        self,
        name: PathArg,
        mode: str = "r",
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = "\n",
    ) -> None:
        self._name = name
        self._url = as_text(name)
        self._mode = mode
        with reporting("open", self._shown):
            require_type("encoding", encoding, str | None, "text such as 'utf-8'")
            self._parsed = parsed = Mode.parse(mode)
            self._binary = parsed.is_binary
            if self._binary and ((encoding, errors) != (None, None) or newline not in (None, "\n")):
                raise InvalidArgumentError("a binary mode takes no encoding, errors or newline")
            self._encoding = check_encoding(encoding or "utf-8")
            check_text_options(errors, newline)
        self._errors, self._newline = errors or "strict", "\n" if self._binary else newline
        self._line_ending = os.linesep if self._newline is None else self._newline or "\n"
        self._is_plain = (self._errors, self._newline) == ("strict", "\n")
        self._kind = parsed.letter + ("+" if parsed.has_plus else "")
        self._has_moved = False  # by a read, a write or a seek
        self._encoder: codecs.IncrementalEncoder | None = None
        self._text: TextReader | PythonText | None = None
        self._write_directly: Callable[[Any], int] = _not_ready
        self._write_utf8 = self._write_directly
        if parsed.letter != "r":
            self._open()
        self._is_closed = False

    @property
    def _shown(self) -> str:
        return without_credentials(self._url)

    def _open(self, wants_start: bool = True) -> None:
        location, mode = locate(self._url), self._parsed
        if self._kind == "r":
            file = (None if wants_start else open_unread(location)) or RandomAccessFile(location)
            stream: Any = io.BufferedReader(Source(file), _READ_BUFFER)
        elif mode.has_plus:
            with reporting("open", location):
                draft = open_draft(location, mode.for_writer, will_read=True)
            stream = layers.BufferedRandom(Duplex(location, mode.for_raw_stream, draft), _WRITE_BUFFER, location)
            stream.seek(0)  # as in TensorFlow, `a+` reads from the start
        else:
            draft = Appending(WritableFile(location, mode.for_writer))
            stream = layers.BufferedWriter(Duplex(location, "ab", draft), _WRITE_BUFFER, location)
            self._write_directly = stream.write
            if (self._encoding, self._errors, self._line_ending) == ("utf-8", "strict", "\n"):
                self._write_utf8 = stream.write
        self._stream = stream
        if self.readable() and not self._binary:
            options = (self._encoding, self._errors, self._newline)
            self._text = TextReader(stream, self._encoding) if self._is_plain else PythonText(stream, *options)

    def _ready(self, operation: str, allowed: bool = True) -> Any:
        """Gives the stream for an operation, and opens it on first use. It refuses a closed file or the wrong mode."""
        if self._is_closed:
            raise ClosedFileError(f"{operation} {self._shown}: the file is closed")
        if not allowed:
            raise WrongModeError(f"{operation} {self._shown}: the file was opened with mode {self._mode!r}")
        if self._stream is None:
            self._open(wants_start=operation != "seek")
        return self._stream

    def _reader(self) -> Any:
        stream = self._ready("read", self._kind not in ("w", "a", "x"))
        self._has_moved = True
        return self._text or stream

    @property
    def name(self) -> Any:
        """The path, as it was given."""
        return self._name

    @property
    def mode(self) -> str:
        return self._mode

    @property
    def encoding(self) -> str:
        """The text's encoding. A binary file has no such attribute, which is how many libraries tell it from text."""
        return self._of_text("encoding", self._encoding)

    @property
    def errors(self) -> str:
        return self._of_text("errors", self._errors)

    def _of_text(self, name: str, value: str) -> str:
        if self._binary:
            raise AttributeError(f"a binary GFile has no attribute {name!r}")
        return value

    @property
    def closed(self) -> bool:
        return self._is_closed

    def readable(self) -> bool:
        return self._kind not in ("w", "a", "x")

    def writable(self) -> bool:
        return self._kind != "r"

    def seekable(self) -> bool:
        return self.readable()

    def size(self) -> int:
        """Gives the file's length in bytes, with all that has been written through this object."""
        if self._stream is not None and not self._is_closed and self.writable():
            self._stream.drain()
            return int(self._stream.raw.size())
        return basic.stat(locate(self._url)).length

    def read(self, n: int | None = -1) -> Any:
        """Reads `n` bytes, or `n` characters of text; by default, to the end."""
        if n is not None and n < -1:
            raise described(InvalidArgumentError(f"cannot read {n} bytes"), "read", self._shown)
        return self._reader().read(-1 if n is None else n)

    read1 = read

    def readinto(self, buffer: Any) -> int:
        """Reads bytes, in either mode. With `newline` or `errors`, text is read ahead, and so it is refused."""
        if isinstance(self._reader(), PythonText):
            raise WrongModeError(f"read {self._shown}: readinto needs a binary mode, or no newline and no errors")
        return int(self._stream.readinto(buffer))

    def readline(self, size: int | None = -1) -> Any:
        """Reads one line, with its ending, or at most `size` bytes or characters of it."""
        return self._reader().readline(-1 if size is None else size)

    def readlines(self, hint: int | None = -1) -> list[Any]:
        """Reads the remaining lines. With a positive `hint`, it stops once they are about that long in all."""
        return list(self) if hint is None or hint <= 0 else super().readlines(hint)

    def __iter__(self) -> Iterator[Any]:
        # Lines come straight from the C buffer. The second iterator is empty, and only keeps this object alive.
        return itertools.chain(self._reader(), itertools.repeat(self, 0))

    def __next__(self) -> Any:
        if line := self.readline():
            return line
        raise StopIteration

    next = __next__

    def write(self, file_content: Any) -> int:
        """Writes str or bytes, in either mode, and gives the number of characters or bytes."""
        try:
            if type(file_content) is not str:
                return self._write_directly(file_content)
            self._write_utf8(file_content.encode())
            return len(file_content)
        except (TypeError, BufferError, UnicodeEncodeError):
            pass
        stream = self._ready("write", self.writable())
        self._drop_text_read_ahead()
        self._has_moved = True
        if self._kind == "a+" and stream.tell() < stream.raw.size():
            stream.seek(0, os.SEEK_END)
        if not isinstance(file_content, str):
            return int(stream.write(as_bytes(file_content)))
        if self._encoder is None:
            self._encoder = codecs.getincrementalencoder(self._encoding)(self._errors)
            if stream.tell():
                self._encoder.setstate(0)  # a byte order mark belongs at the start only
        stream.write(self._encoder.encode(file_content.replace("\n", self._line_ending)))
        return len(file_content)

    def _drop_text_read_ahead(self) -> None:
        if isinstance(self._text, PythonText):
            self._text.seek(self._text.tell())

    def truncate(self, size: int | None = None) -> int:
        """Cuts or extends the file; by default at the position. Only `r+`, `w+` and `x+` can then leave a gap."""
        stream = self._ready("truncate", self.writable())
        self._drop_text_read_ahead()
        # `a+` has started at 0 only for the sake of reading. To cut there would empty the file.
        if size is None and (not self.readable() or (self._kind == "a+" and not self._has_moved)):
            return self.size()
        size = int(stream.truncate(size))
        if not self.readable():
            stream.seek(0, os.SEEK_END)
        elif self._kind == "a+":
            self.seek(min(stream.tell(), size))
        self._encoder = self._encoder if size else None
        return size

    def writelines(self, lines: Iterable[Any]) -> None:
        """Writes each item, and adds no line endings."""
        for line in lines:
            self.write(line)

    def tell(self) -> int:
        """Gives the position in bytes. For text read with `newline` or `errors`, it may be an opaque number."""
        stream = self._ready("tell")
        return int((self._text or stream).tell())

    def seek(self, offset: int | None = None, whence: int = os.SEEK_SET, position: int | None = None) -> int:
        """Moves to a position, and gives it. The file must be readable.

        `position` is an older name for `offset`. In `r` and `a+`, past the end is the end, and OUT_OF_RANGE.
        """
        if (offset is None) == (position is None):
            raise TypeError("seek() takes exactly one of offset and position")
        stream = self._ready("seek", self.seekable())
        if whence not in (os.SEEK_SET, os.SEEK_CUR, os.SEEK_END):
            raise described(InvalidArgumentError(f"whence must be 0, 1 or 2, not {whence!r}"), "seek", self._shown)
        if self.writable():
            stream.drain()
        size = stream.raw.size()
        distance = offset or position or 0
        may_have_grown = self._kind == "r" and not stream.raw.file.location.is_remote
        if may_have_grown and (whence != os.SEEK_SET or distance > size):
            size = max(size, self._grown_size())
        target = int(distance + (self.tell() if whence == os.SEEK_CUR else size if whence == os.SEEK_END else 0))
        if target < 0:
            raise described(InvalidArgumentError(f"position {target} is before the start"), "seek", self._shown)
        is_opaque = isinstance(self._text, PythonText) and target >= _OPAQUE_POSITIONS
        is_too_far = target > size and self._kind in ("r", "a+") and not is_opaque
        (self._text or stream).seek(size if is_too_far else target)
        self._has_moved = True
        self._encoder = None  # the next one knows from the position whether a byte order mark is due
        if is_too_far:
            raise described(OutOfRangeError(f"position {target} is past the end, at {size}"), "seek", self._shown)
        return target

    def _grown_size(self) -> int:
        """A local file may have been appended to since it was opened."""
        file = self._stream.raw.file
        found = basic.find(file.location)
        return found.length if found and is_same_file(found, file.stat) else 0

    def flush(self) -> None:
        """Lets other readers see what was written."""
        if not self._is_closed and self._stream is not None and self.writable():
            self._stream.flush()

    def sync(self) -> None:
        """Like `flush`, and what was written survives a power cut."""
        stream = self._ready("sync")
        if self.writable():
            stream.drain()
            stream.raw.sync()

    def close(self) -> None:
        """Publishes what was written, and closes the file. A second call does nothing."""
        if self._is_closed:
            return
        self._is_closed = True
        self._write_directly = self._write_utf8 = _not_ready
        if self._stream is not None:
            self._stream.close()

    def __enter__(self) -> Self:
        return self

    def __del__(self) -> None:
        """Leaves closing to the stream, which knows when it is safe to talk to a store."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._shown!r} mode={self._mode!r}>"
