"""GFile: our files as Python file objects."""

from __future__ import annotations

import codecs
import io
import itertools
import operator
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from ..core import lifecycle
from ..core.backend import WriteMode, as_bytes
from ..core.failures import described, reporting, require_type
from ..core.paths import PathArg, as_text
from ..core.redaction import without_credentials
from ..errors import ClosedFileError, InvalidArgumentError, OutOfRangeError, PermissionDeniedError
from ..streams.raw import Sink, Source
from ..streams.reading import RandomAccessFile, open_unread
from ..streams.text import PythonText, TextReader, check_encoding, check_text_options
from ..streams.writing import WritableFile
from . import basic
from .duplex import Duplex, truncated
from .registry import locate

_WRITE_BUFFER = 1 << 18
_READ_BUFFER = 1 << 13  # Source reads further ahead when that pays
_WRITE_MODES = {"w": WriteMode.CREATE, "a": WriteMode.APPEND, "r": WriteMode.UPDATE, "x": WriteMode.EXCLUSIVE}
_OPAQUE_POSITIONS = 1 << 64  # from here on, they also hold the state of Python's text decoder

# Were a GFile and its buffer collected together, the file beneath might close before the buffer is written.
_open_buffers: set[io.IOBase] = set()
_open_for_writing: weakref.WeakSet[GFile] = weakref.WeakSet()


@lifecycle.after_fork
def _drop_parents_buffers() -> None:
    for file in list(_open_for_writing):
        file._drop_buffer()


def _kind_of(mode: str) -> str:
    """Its letter and any `+`."""
    kind = "".join(sorted(mode.replace("b" if "b" in mode else "t", "", 1), reverse=True))
    if kind.removesuffix("+") not in _WRITE_MODES:
        raise InvalidArgumentError(f"mode {mode!r} is not r, w, a or x, with an optional + and b or t")
    return kind


def _not_ready(data: object) -> int:
    raise TypeError  # sends `write` down its slow path


class GFile(io.IOBase):
    """A file on any store, in place of `tf.io.gfile.GFile`.

    The arguments are as for `open`, but by default text is UTF-8, newlines are not translated and positions count
    bytes. A file for reading is opened on first use. On an object store `flush`, `sync` and `close` upload.
    """

    __slots__ = ("_write_directly", "_write_utf8")  # looked up for every write
    _stream: Any = None
    _file: WritableFile | None = None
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
            require_type("mode", mode, str, "text such as 'rb'")
            require_type("encoding", encoding, str | None, "text such as 'utf-8'")
            kind, self._binary = _kind_of(mode), "b" in mode
            if self._binary and ((encoding, errors) != (None, None) or newline not in (None, "\n")):
                raise InvalidArgumentError("a binary mode takes no encoding, errors or newline")
            self._encoding = check_encoding(encoding or "utf-8")
            check_text_options(errors, newline)
        self._errors, self._newline = errors or "strict", "\n" if self._binary else newline
        self._line_ending = os.linesep if self._newline is None else self._newline or "\n"
        self._is_plain = (self._errors, self._newline) == ("strict", "\n")
        self._kind = kind
        self._pid = os.getpid()
        self._encoder: codecs.IncrementalEncoder | None = None
        self._text: TextReader | PythonText | None = None
        self._write_directly: Callable[[Any], int] = _not_ready
        self._write_utf8 = self._write_directly
        if kind[0] != "r":
            self._open()
        self._is_closed = False

    @property
    def _shown(self) -> str:
        return without_credentials(self._url)

    def _open(self, wants_start: bool = True) -> None:
        if self._kind == "r":
            location = locate(self._url)
            file = (None if wants_start else open_unread(location)) or RandomAccessFile(location)
            self._use(io.BufferedReader(Source(file), _READ_BUFFER))
        elif "+" in self._kind:
            self._use(io.BufferedRandom(Duplex(locate(self._url), _WRITE_MODES[self._kind[0]]), _WRITE_BUFFER))
        else:
            self._file = self._open_writable()
            self._location = self._file.location.absolute()
            self._use(io.BufferedWriter(Sink(self._file), _WRITE_BUFFER))

    def _use(self, stream: Any) -> None:
        self._stream = stream
        self._pid = os.getpid()
        if self._file is not None:
            self._write_directly = stream.write
            is_utf8 = (self._encoding, self._errors, self._line_ending) == ("utf-8", "strict", "\n")
            self._write_utf8 = stream.write if is_utf8 else _not_ready
        if self.readable() and not self._binary:
            options = (self._encoding, self._errors, self._newline)
            self._text = TextReader(stream, self._encoding) if self._is_plain else PythonText(stream, *options)
        if self.writable():
            _open_buffers.add(stream)
            _open_for_writing.add(self)
            lifecycle.settle_at_exit(self)

    def _drop_buffer(self) -> None:
        """In a forked child. The old buffer stays untouched: one of the parent's threads may have held its lock."""
        old, raw = self._stream, self._stream.raw.for_forked_child()
        if self._file is None:
            raw.seek(old.tell())
        old.raw.closed = True
        self._use((io.BufferedWriter if self._file else io.BufferedRandom)(raw, _WRITE_BUFFER))

    def _open_writable(self) -> WritableFile:
        return WritableFile(locate(self._url), _WRITE_MODES[self._kind])

    def _ready(self, operation: str, allowed: bool = True) -> Any:
        if self._is_closed:
            raise ClosedFileError(f"{operation} {self._shown}: the file is closed")
        if not allowed:
            raise PermissionDeniedError(f"{operation} {self._shown}: the file was opened with mode {self._mode!r}")
        if self._stream is None:
            self._open(wants_start=operation != "seek")
        return self._stream

    def _reader(self) -> Any:
        stream = self._ready("read", self._kind not in ("w", "a", "x"))
        return self._text or stream

    @property
    def name(self) -> PathArg:
        return self._name

    @property
    def mode(self) -> str:
        return self._mode

    @property
    def encoding(self) -> str | None:
        return None if self._binary else self._encoding

    @property
    def errors(self) -> str | None:
        return None if self._binary else self._errors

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
        if self._file is not None and not self._is_closed:
            return self.tell()
        if self._stream is not None and not self._is_closed and self.writable():
            self._stream.flush()
            return int(self._stream.raw.size())
        return basic.stat(locate(self._url)).length

    def read(self, n: int | None = -1) -> Any:
        """Reads `n` bytes, or `n` characters of text; by default, to the end."""
        if n is not None and n < -1:
            raise described(InvalidArgumentError(f"cannot read {n} bytes"), "read", self._shown)
        return self._reader().read(-1 if n is None else n)

    read1 = read

    def readinto(self, buffer: Any) -> int:
        return int(self._ready("read", self.readable()).readinto(buffer))

    def readline(self, size: int | None = -1) -> Any:
        return self._reader().readline(-1 if size is None else size)

    def readlines(self, hint: int | None = -1) -> list[Any]:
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
        """Takes str or bytes in either mode."""
        try:
            if type(file_content) is not str:
                return self._write_directly(file_content)
            self._write_utf8(file_content.encode())
            return len(file_content)
        except (TypeError, BufferError, UnicodeEncodeError):
            pass
        stream = self._ready("write", self.writable())
        self._drop_text_read_ahead()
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
        if (size := stream.tell() if size is None else operator.index(size)) < 0:
            raise described(InvalidArgumentError(f"the size {size} is negative"), "truncate", self._shown)
        stream.flush()
        if self._file is None:
            stream.raw.truncate(size)
            if self._kind == "a+":
                self.seek(min(stream.tell(), size))
        else:
            self._file = stream.raw.file = self._truncated(self._file, size)
        self._encoder = self._encoder if size else None
        return size

    def _truncated(self, file: WritableFile, size: int) -> WritableFile:
        return truncated(file, self._location, size)

    def writelines(self, lines: Iterable[Any]) -> None:
        for line in lines:
            self.write(line)

    def tell(self) -> int:
        stream = self._ready("tell")
        return int((self._text or stream).tell())

    def seek(self, offset: int | None = None, whence: int = os.SEEK_SET, position: int | None = None) -> int:
        """`position` is an older name for `offset`. In `r` and `a+`, past the end is the end, and OUT_OF_RANGE."""
        if (offset is None) == (position is None):
            raise TypeError("seek() takes exactly one of offset and position")
        stream = self._ready("seek", self.seekable())
        if whence not in (os.SEEK_SET, os.SEEK_CUR, os.SEEK_END):
            raise described(InvalidArgumentError(f"whence must be 0, 1 or 2, not {whence!r}"), "seek", self._shown)
        if self.writable():
            stream.flush()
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
        if is_too_far:
            raise described(OutOfRangeError(f"position {target} is past the end, at {size}"), "seek", self._shown)
        return target

    def _grown_size(self) -> int:
        """A local file may have been appended to since it was opened."""
        file = self._stream.raw.file
        found = basic.find(file.location)
        return found.length if found and found.version == file.stat.version else 0

    def _publish(self, durable: bool) -> None:
        if self._is_closed or self._stream is None or not self.writable():
            return
        self._stream.flush()
        if self._file is None:
            self._stream.raw.publish(durable)
        elif durable:
            self._file.sync()
        else:
            self._file.flush()

    def flush(self) -> None:
        """Lets other readers see what was written."""
        self._publish(durable=False)

    def sync(self) -> None:
        """Like `flush`, and what was written survives a power cut."""
        self._ready("sync")
        self._publish(durable=True)

    def close(self) -> None:
        if self._is_closed:
            return
        try:
            if self._file is None:
                self.flush()
        finally:
            self._mark_closed()
            if self._file is not None:
                with self._file:
                    self._stream.close()
            elif self._stream is not None:
                self._stream.close()

    def settle(self, last_round: bool) -> None:
        self.flush()

    def _mark_closed(self) -> None:
        self._is_closed = True
        self._write_directly = self._write_utf8 = _not_ready
        _open_buffers.discard(self._stream)
        _open_for_writing.discard(self)

    def _abandon(self) -> None:
        """Closing the raw stream first keeps the buffer from writing what it holds."""
        self._mark_closed()
        if self._stream is not None and self.writable():
            self._stream.raw.closed = True

    def __enter__(self) -> Self:
        return self

    def __del__(self) -> None:
        if not self._is_closed and not lifecycle.finalize(self._pid, self.close):
            self._abandon()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._shown!r} mode={self._mode!r}>"


def open_now(path: PathArg, mode: str, **options: Any) -> GFile:
    """Fails at once, as `open` does, even for reading."""
    file = GFile(path, mode, **options)
    file.tell()
    return file
