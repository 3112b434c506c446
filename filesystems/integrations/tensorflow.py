"""Provides a filesystem plugin, through which TensorFlow's own C++ code reads and writes on any store."""

from __future__ import annotations

import contextlib
import ctypes
import re
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from .. import gfile
from ..core.backend import WriteMode
from ..core.failures import FailsWith
from ..core.location import Location
from ..core.paths import as_text
from ..core.rereading import rereading
from ..errors import (
    AbortedError,
    AlreadyExistsError,
    InvalidArgumentError,
    OutOfRangeError,
    ReplacedError,
    UnimplementedError,
)
from ..native import building
from ..native.serving import Server
from ..operations import basic
from ..operations.copying import renaming, transfer
from ..operations.trees import globbing
from ..operations.trees.removal import TreeRemoval
from ..operations.urls.registry import locate
from ..streams.ahead import ReadAhead
from ..streams.reading import RandomAccessFile, memory_region
from ..streams.writing import WritableFile

__all__ = ["register"]

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9.]*")  # TensorFlow takes any other URL for a local path
_KNOWN_BY_BYTES = 256  # of an event file, which take in a record's time and checksum
_ours: set[str] = set()
_registering = threading.Lock()


def register(schemes: Iterable[str] | None = None) -> list[str]:
    """Serves those schemes to TensorFlow, or every one that we know and it lacks, and gives their names.

    It may be called again, as it must be for a backend that is registered later. The first use needs a C compiler.
    """
    try:
        import tensorflow as tf
    except ImportError as error:
        raise UnimplementedError(f"register the plugin: TensorFlow is missing ({error}): install it") from error
    with _registering:
        known = set(filter(_SCHEME.fullmatch, gfile.get_registered_schemes()))
        theirs = set(tf.io.gfile.get_registered_schemes()) - _ours
        wanted = known - theirs if schemes is None else _checked(schemes, known, theirs)
        if new := sorted(wanted - _ours):
            _load(tf, new)
            _ours.update(new)
        return sorted(wanted)


def _checked(schemes: Iterable[str], known: set[str], theirs: set[str]) -> set[str]:
    wanted = {str(scheme).removesuffix("://") for scheme in ([schemes] if isinstance(schemes, str) else schemes)}
    for scheme in sorted(wanted):
        if scheme in theirs:
            advice = "; gcs:// is the same store through ours" if scheme == "gs" else ""
            raise AlreadyExistsError(f"register {scheme!r}: TensorFlow has a filesystem for it already{advice}")
        if not _SCHEME.fullmatch(scheme):
            raise InvalidArgumentError(f"register {scheme!r}: TensorFlow allows only letters, digits and dots")
        if scheme not in known:
            raise InvalidArgumentError(f"register {scheme!r}: neither fsspec nor filesystems.register has that scheme")
    return wanted


def _load(tf: Any, schemes: list[str]) -> None:
    """Builds the plugin, tells it its schemes, and registers it with TensorFlow."""
    library = str(building.build("plugin.so", [Path(__file__).with_name("tensorflow_plugin.c")]))
    plugin = ctypes.CDLL(library)
    host = ctypes.CDLL(str(next(Path(tf.sysconfig.get_lib()).glob("libtensorflow_framework.*"))))
    names = (ctypes.c_char_p * len(schemes))(*map(str.encode, schemes))
    for variable, value in (("tensorflow_set_status", host.TF_SetStatus), ("schemes", names)):
        ctypes.c_void_p.in_dll(plugin, variable).value = ctypes.cast(value, ctypes.c_void_p).value
    ctypes.c_size_t.in_dll(plugin, "scheme_count").value = len(schemes)
    tf.experimental.register_filesystem_plugin(library)


class _Reader:
    """An open file. TensorFlow may read one file from many threads. The one that comes first has the read-ahead."""

    def __init__(self, location: Location) -> None:
        self._location = location
        self._using_ahead = threading.Lock()
        self._use(RandomAccessFile(location))

    def _use(self, file: RandomAccessFile) -> None:
        self._file, self._ahead = file, ReadAhead(file, in_background=True)

    def _read_into(self, offset: int, buffer: memoryview) -> int:
        if not self._using_ahead.acquire(blocking=False):
            return self._file.read_into(offset, buffer)
        try:
            return self._ahead.read_into(offset, buffer)
        finally:
            self._using_ahead.release()

    def read(self, offset: int, buffer: memoryview) -> int:
        """Fills `buffer`. A short read fails with OUT_OF_RANGE, and still reports its count."""
        if (count := self._read_into(offset, buffer)) < len(buffer):
            raise FailsWith(count) from OutOfRangeError(f"read {self._location}: it ends at {offset + count}")
        return count


class _FollowingReader(_Reader):
    """Goes on into each longer version that still has the last bytes read, where a disk would let the file grow.

    TensorBoard opens an event file once, and from then on tries to read past its end.
    """

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self._reading = threading.Lock()
        self._furthest, self._last_bytes = 0, b""  # which end there

    def _read_into(self, offset: int, buffer: memoryview) -> int:
        with self._reading:
            count = rereading(lambda: self._read_newest(offset, buffer))
            if count and offset + count > self._furthest:
                before = self._last_bytes if offset == self._furthest else b""
                self._last_bytes = (before + buffer[:count][-_KNOWN_BY_BYTES:])[-_KNOWN_BY_BYTES:]
                self._furthest = offset + count
            return count

    def _read_newest(self, offset: int, buffer: memoryview) -> int:
        # Before each look past the end, TensorFlow reads the last byte again.
        if len(buffer) <= (behind := self._furthest - offset) <= len(self._last_bytes):
            buffer[:] = self._last_bytes[len(self._last_bytes) - behind :][: len(buffer)]
            return len(buffer)
        try:
            count = super()._read_into(offset, buffer)
            if count == len(buffer) or not self._move_on(self._file.size + 1):
                return count
        except ReplacedError as error:
            if not self._move_on(self._file.size):
                raise AbortedError(error.message) from error  # of the plain class, since another try cannot help
        return super()._read_into(offset, buffer)

    def _move_on(self, least_length: int) -> bool:
        """Switches to the file's newest version. False if that is shorter than `least_length`, or is another file."""
        if (found := basic.find(self._location)) is None or found.length < least_length:
            return False
        with contextlib.ExitStack() as unless_taken:
            newer = unless_taken.enter_context(RandomAccessFile(self._location))
            if newer.read(self._furthest - len(self._last_bytes), len(self._last_bytes)) != self._last_bytes:
                return False
            unless_taken.pop_all()
        self._use(newer)
        return True


def _open_reader(location: Location) -> _Reader:
    """Opens a file for reading.

    Only an event file is followed, by TensorBoard's own test for one. Any other may be replaced by a longer one.
    """
    return _FollowingReader(location) if "tfevents" in location.name else _Reader(location)


_CALLS: dict[str, Callable[..., Any]] = {
    "new_random_access_file": lambda path: _open_reader(locate(path)),
    "new_writable_file": lambda path: WritableFile(locate(path)),
    "new_appendable_file": lambda path: WritableFile(locate(path), WriteMode.APPEND),
    "new_memory_region": lambda path: memory_region(locate(path)),
    "create_dir": lambda path: basic.create_dir(locate(path)),
    "recursively_create_dir": lambda path: basic.create_dirs(locate(path)),
    "delete_file": lambda path: basic.delete_file(locate(path)),
    "delete_dir": lambda path: basic.delete_dir(locate(path)),
    "delete_recursively": lambda path: TreeRemoval().run_counting(locate(path)),
    "rename_file": lambda source, target: renaming.rename(locate(source), locate(target)),
    "copy_file": lambda source, target: transfer.copy_file(locate(source), locate(target)),
    "path_exists": lambda path: basic.stat(locate(path)),
    "stat": lambda path: basic.stat(locate(path)),
    "get_children": lambda path: basic.children(locate(path)),
    "get_matching_paths": lambda pattern: globbing.glob(as_text(pattern)),
}


def attach(flush: int, shut_gate: int, is_embedded: int) -> Server:
    """Makes the server that answers the plugin's calls. The plugin calls this at its first use."""
    return Server(_CALLS.__getitem__, flush, shut_gate, is_embedded)
