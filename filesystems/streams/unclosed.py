"""Looks after a file that writes and is never closed: at garbage collection, at exit, and in a forked child."""

from __future__ import annotations

import collections
import functools
import gc
import io
import os
import weakref
from typing import TYPE_CHECKING, Any

from ..core import lifecycle

_WITH_A_TRAILER = ("gzip", "bz2", "lzma", "_zstdfile")  # the modules of streams that are whole only when closed
# What lies beneath each open layer, by the layer's id. Python finalizes a cycle of garbage in no useful order, and so
# might close a file before the buffer above it has been written.
_beneath: dict[int, object] = {}
_layers: weakref.WeakValueDictionary[int, SafelyClosed] = weakref.WeakValueDictionary()  # the lowest first


class SafelyClosed:
    """A mixin for each layer of a file that writes: the raw stream, the buffer and the text."""

    _is_inherited = False

    if TYPE_CHECKING:
        closed: Any

        def flush(self) -> None: ...
        def close(self) -> None: ...

    def _watch(self, beneath: object, *, is_remote: bool, is_staged: bool) -> None:
        self._pid, self._is_remote, self._is_staged = os.getpid(), is_remote, is_staged
        _beneath[id(self)], _layers[id(self)] = beneath, self
        lifecycle.settle_at_exit(self)

    def _unwatch(self) -> None:
        _beneath.pop(id(self), None)
        _layers.pop(id(self), None)

    @property
    def _is_unfinished(self) -> bool:
        return id(self) in _beneath and not self.closed

    @property
    def _is_at_last_chance(self) -> bool:
        """Whether what it takes after this round can no longer reach its store."""
        is_log = self._is_unfinished and not self._is_staged
        return is_log and self._is_remote and lifecycle.all_handlers_have_run.is_set()

    def settle(self, last_round: bool) -> None:
        """Flushes at exit, unless the file is staged.

        Flushing, unlike closing, leaves a log open for other threads and exit handlers.
        """
        if self._is_at_last_chance and not self._is_inherited:  # what a parent's layers hold is its own to write
            _empty_wrappers_of(self)
        if self._is_unfinished and not self._is_staged:
            self.flush()

    def drop_parents_bytes(self) -> None:
        """In a forked child: lets go of whatever the parent has yet to write."""
        raise NotImplementedError

    def __del__(self) -> None:
        try:
            if not self._is_unfinished or self._is_staged:  # a staged file aborts itself
                return
            if self._is_remote:
                lifecycle.finalize(self._pid, self.close)
            else:
                self.close()
        finally:
            self._unwatch()


@functools.cache
def _wrappers() -> dict[int, list[weakref.ref[Any]]]:
    """For the id of each object that a stream of `io`'s holds, those streams: weakly, so that they close as usual."""
    found = collections.defaultdict(list)
    for stream in gc.get_objects():
        # gzip has a private stream that leads back to itself.
        if io.IOBase.__base__ in type(stream).__mro__ and not type(stream).__name__.startswith("_"):
            for part in gc.get_referents(stream):
                for held in part.values() if type(part) is dict else [part]:
                    found[id(held)].append(weakref.ref(stream))
    return found


def _empty_wrappers_of(stream: object) -> None:
    """Flushes or closes the streams that the program has put over this one, the outermost first.

    A program's own layers, such as gzip's, would hand over their bytes only once no store can be reached.
    """
    for reference in _wrappers().pop(id(stream), ()):
        if (wrapper := reference()) is None:
            continue
        _empty_wrappers_of(wrapper)
        if type(wrapper).__module__.rpartition(".")[2] in _WITH_A_TRAILER:
            wrapper.close()
        elif not wrapper.closed:
            wrapper.flush()


@lifecycle.after_fork
def _leave_to_parent() -> None:
    for layer in list(_layers.values()):
        if layer._is_unfinished:
            layer._pid, layer._is_inherited = os.getpid(), True
            layer.drop_parents_bytes()
            lifecycle.settle_at_exit(layer)
