"""Makes it safe for a handler of `logging` to write to a remote file.

A handler holds its lock while it flushes, and the flush waits for the stores' threads. If one of those logged to that
handler, as they do of a retry, each would wait for the other for ever. So such a handler does not get their records.
"""

from __future__ import annotations

import logging
import threading

from ..core import lifecycle
from .raw import RawFile

_WAITED_FOR = (lifecycle.STORE_THREAD, "tensorenv-transport", "tensorenv-worker", "tensorenv-executor")
_WAYS_DOWN = ("target", "stream", "buffer", "_stream", "raw")  # from a handler, through a GFile or io's layers


class _Writing(threading.local):
    depth = 0  # of the calling thread's calls into open files


writing = _Writing()


def _is_from_outside(record: logging.LogRecord) -> bool:
    thread = record.threadName or threading.current_thread().name  # a listener gets another thread's records
    return not (writing.depth or thread.startswith(_WAITED_FOR))


def _is_remote(layer: object, depth: int = len(_WAYS_DOWN) + 1) -> bool:
    if isinstance(layer, RawFile):
        return layer.location.is_remote
    if layer is None or not depth:
        return False
    try:
        return any(_is_remote(getattr(layer, name, None), depth - 1) for name in _WAYS_DOWN)
    except Exception:  # as of a stream that has been detached
        return False


def shield() -> None:
    """Keeps the stores' records from each handler that writes to a remote file."""
    # Only logging's own list has them all: a QueueListener's belong to no logger.
    for reference in list(getattr(logging, "_handlerList", ())):
        handler = reference()
        # One whose lock we hold has called us, wherever it keeps its file.
        is_calling = getattr(getattr(handler, "lock", None), "_is_owned", bool)()
        if is_calling or _is_remote(handler):
            handler.addFilter(_is_from_outside)  # which it keeps once
