"""Runs h5py in a child process. It imports nothing of tensorenv's, so that it starts quickly, and opens no file.

A message is a line of JSON, `[kind, content, length]`, and then that many bytes. The parent sends a job, "list" or
"values". The child sends any number of "read", each answered by "bytes", and of "result"; then "done" or "failed".
"""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import json
import math
import os
import signal
import sys
from typing import IO, Any

import numpy as np

READY = b"tensorenv's HDF5 reader is ready\n"

_IDLE_SECONDS = 30
_STEP_SECONDS = 4  # between two messages, which takes a sound file milliseconds
_SLOWEST_BYTES_PER_SECOND = 4 << 20
_SPARE_BYTES = 256 << 20
_BUILT_IN_FILTERS = {1, 2, 3, 4, 5, 6, 32000}  # for any other, HDF5 would look for a plugin to load


def send(pipe: IO[bytes], kind: str, content: Any = None, data: bytes = b"") -> None:
    """Writes one message, and flushes it."""
    pipe.write(json.dumps([kind, content, len(data)]).encode() + b"\n")
    pipe.write(data)
    pipe.flush()


def receive(pipe: IO[bytes]) -> tuple[str, Any, bytes]:
    """Gives the next message. Raises EOFError if the other side has ended."""
    if not (line := pipe.readline()).endswith(b"\n"):
        raise EOFError
    kind, content, length = json.loads(line)
    data = pipe.read(length)
    if len(data) < length:
        raise EOFError
    return kind, content, data


def encode_dtype(dtype: np.dtype[Any]) -> Any:
    """Encodes a dtype as JSON values, without h5py's notes on it."""
    if dtype.subdtype:
        return [encode_dtype(dtype.base), dtype.shape]
    if not (dtype.names and dtype.fields):
        return dtype.str
    fields = [dtype.fields[name] for name in dtype.names]
    formats, offsets = [encode_dtype(field[0]) for field in fields], [field[1] for field in fields]
    return {"names": dtype.names, "formats": formats, "offsets": offsets, "itemsize": dtype.itemsize}


def decode_dtype(encoded: Any) -> np.dtype[Any]:
    """Decodes a dtype that `encode_dtype` encoded."""
    if isinstance(encoded, list):
        encoded = (decode_dtype(encoded[0]), tuple(encoded[1]))
    elif isinstance(encoded, dict):
        encoded = encoded | {"formats": list(map(decode_dtype, encoded["formats"]))}
    dtype: np.dtype[Any] = np.dtype(encoded)
    return dtype


def step_seconds(job: dict[str, Any]) -> float:
    """Gives how much CPU time HDF5 may take between two messages."""
    return _STEP_SECONDS + int(job.get("chunk_bytes", 0)) / _SLOWEST_BYTES_PER_SECOND


def _allow_seconds(seconds: float) -> None:
    """Ends this process after that much CPU time, even within C. Windows cannot, so there the parent keeps the time."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, seconds)


def _allow_memory(more_bytes: int) -> None:
    """Lets this process grow by only so much. Only Linux enforces such a limit."""
    if sys.platform == "linux":
        import resource

        with contextlib.suppress(OSError, ValueError), open("/proc/self/statm") as sizes:
            in_use = int(sizes.read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (in_use + more_bytes, resource.getrlimit(resource.RLIMIT_AS)[1]))


class _Parent:
    """The pipes to the parent. Each message is progress, and renews the time that HDF5 may take."""

    def __init__(self) -> None:
        self.incoming, self.outgoing = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
        self._seconds: float = _STEP_SECONDS

    def allow(self, job: dict[str, Any]) -> None:
        """Sets the limits for a job, by the size of its file and what a chunk inflates to."""
        self._seconds = step_seconds(job)
        _allow_seconds(self._seconds)
        _allow_memory(_SPARE_BYTES + 8 * job["size"] + 4 * job.get("chunk_bytes", 0))

    def tell(self, kind: str, content: Any = None, data: bytes = b"") -> None:
        _allow_seconds(0)
        send(self.outgoing, kind, content, data)
        _allow_seconds(self._seconds)

    def listen(self) -> tuple[str, Any, bytes]:
        _allow_seconds(0)
        try:
            message = receive(self.incoming)
        except EOFError:
            os._exit(0)
        _allow_seconds(self._seconds)
        return message


class _ParentsFile:
    """As much of a file object as h5py needs."""

    def __init__(self, parent: _Parent, size: int) -> None:
        self._parent, self._size, self._position = parent, size, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, size: int) -> bytes:
        if not 0 <= self._position <= self._size - size:
            raise OSError("it points beyond its own end")
        self._parent.tell("read", [self._position, size])
        self._position += size
        return self._parent.listen()[2]


def _why_unreadable(h5py: Any, dataset: Any) -> str | None:
    settings = dataset.id.get_create_plist()
    if dataset.is_virtual or dataset.external:
        return "its values are in another file"
    if filters := {settings.get_filter(n)[0] for n in range(settings.get_nfilters())} - _BUILT_IN_FILTERS:
        return f"it needs HDF5's plugin for filter {min(filters)}"
    is_text = h5py.check_string_dtype(dataset.dtype) is not None
    if (dataset.dtype.hasobject and not is_text) or dataset.dtype.subdtype or not dataset.dtype.itemsize:
        return f"its dtype is {dataset.dtype}"
    return None


def _describe(h5py: Any, dataset: Any) -> dict[str, Any]:
    if why := _why_unreadable(h5py, dataset):
        return {"shape": dataset.shape, "unreadable": why}
    dtype = dataset.dtype
    is_as_in_numpy = dtype.kind in "biufcV" and dataset.id.get_type() == h5py.h5t.py_create(dtype, logical=True)
    is_one_run = is_as_in_numpy and dataset.id.get_offset() is not None
    return {
        "shape": dataset.shape,
        "dtype": encode_dtype(dtype),
        "is_bfloat16": bool(dtype == "V2" and dataset.attrs.get("dtype") == "bfloat16"),  # as Keras marks it
        "run": [dataset.id.get_offset(), dataset.id.get_storage_size()] if is_one_run else None,
        "chunk_bytes": math.prod(dataset.chunks) * dtype.itemsize if dataset.chunks else 0,
        "has_checksum": dataset.fletcher32,
    }


def _list(h5py: Any, file: Any, parent: _Parent) -> None:
    """Sends each dataset's name and description, and the name of each link that is not followed, with None."""
    groups: set[int] = set()
    failures: list[Exception] = []

    def visit(name: bytes, link: Any) -> bool | None:
        shown = name.decode(errors="surrogateescape")
        try:
            if link.type not in (h5py.h5l.TYPE_HARD, h5py.h5l.TYPE_SOFT):
                parent.tell("result", [shown, {"shape": [], "unreadable": "its values are in another file"}])
            elif link.type == h5py.h5l.TYPE_SOFT or link.u in groups:  # a soft one may lead on to another file
                parent.tell("result", [shown, None])
            elif not isinstance(node := file[name], h5py.Dataset):
                groups.add(link.u)
            elif node.shape is not None:
                parent.tell("result", [shown, _describe(h5py, node)])
        except Exception as error:  # h5py would turn it into a SystemError
            failures.append(error)
            return True
        return None

    file.id.links.visit(visit, info=True)
    if failures:
        raise failures[0]


def _values(file: Any, parent: _Parent, name: str, box: list[list[int]]) -> None:
    """Sends a box of a dataset: its raw bytes, or for strings their lengths and bytes."""
    dataset = file[name.encode(errors="surrogateescape")]
    values = np.asarray(dataset[(*(slice(*axis) for axis in box), ...)], dataset.dtype)
    if values.dtype.hasobject:
        strings = values.ravel().tolist()
        parent.tell("result", list(map(len, strings)), b"".join(strings))
    else:
        parent.tell("result", None, values.tobytes())


def main() -> None:
    """Does the parent's jobs, until one fails, the parent goes, or none has come for a while."""
    h5py = importlib.import_module("h5py")

    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    sys.stdout.flush()
    parent = _Parent()
    for stream in (1, 2):  # whatever a library prints must not pass for a message
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    parent.outgoing.write(READY)
    parent.outgoing.flush()
    file: Any = None
    file_id = None
    while True:
        kind, job, _ = parent.listen()
        faulthandler.cancel_dump_traceback_later()
        parent.allow(job)
        try:
            if job["file"] != file_id:
                if file is not None:
                    file.close()
                file, file_id = h5py.File(_ParentsFile(parent, job["size"]), "r"), job["file"]
            if kind == "list":
                _list(h5py, file, parent)
            else:
                _values(file, parent, job["name"], job["box"])
        except Exception as error:
            parent.tell("failed", str(error)[:300] or type(error).__name__)
            os._exit(0)
        parent.tell("done")
        faulthandler.dump_traceback_later(_IDLE_SECONDS, exit=True)


if __name__ == "__main__":
    main()
