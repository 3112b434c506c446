"""Runs work on a few threads for the length of one call. Unlike a pool, this works after a fork and at exit."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

from .location import Location

T = TypeVar("T")
R = TypeVar("R")

_THREADS_BY_SIZE = ((1 << 18, 64), (1 << 20, 32), (16 << 20, 8), (math.inf, 3))
_LOCAL_THREADS = 8  # which overlap their syncs


class _Helpers:
    """The requests that the helpers of one `for_each` wait for, at any depth. Ctrl-C reaches no helper itself."""

    def __init__(self) -> None:
        self.outer: _Helpers | None = getattr(_this_thread, "helpers", None)
        self.awaited: set[Future[Any]] = set()

    def interrupt(self) -> None:
        """Cancels the requests that they are waiting for."""
        for future in list(self.awaited):
            future.cancel()


_this_thread = threading.local()


def wait_for(future: Future[Any]) -> BaseException | None:
    """Gives a request's error once it has ended. In a helper, it raises KeyboardInterrupt if the caller has had one."""
    groups, group = [], getattr(_this_thread, "helpers", None)
    while group:
        groups.append(group)
        group.awaited.add(future)
        group = group.outer
    try:
        return future.exception()
    except CancelledError:
        raise KeyboardInterrupt from None
    finally:
        for group in groups:
            group.awaited.discard(future)


def for_requests(location: Location) -> int:
    """How many threads pay for small calls to this store."""
    return 16 if location.is_remote else 1


def _wait_for(helpers: list[threading.Lock]) -> None:
    for working in helpers:
        with working:
            pass


def for_each(work: Callable[[T], object], items: Iterable[T], threads: int) -> None:
    """Calls `work` on each item, on up to `threads` threads.

    Items are taken in order, the first in this thread. A failure stops the rest, and is raised once all have ended.
    """
    source = iter(items)
    taking = threading.Lock()
    failures: list[BaseException] = []
    done: Any = object()
    first, group = list(itertools.islice(source, 1)), _Helpers()

    def drain(working: threading.Lock, own: Sequence[T] = ()) -> None:
        with working:
            try:
                for item in own:
                    work(item)
                while not failures:
                    with taking:
                        item = next(source, done)
                    if item is done:
                        return
                    work(item)
            except BaseException as error:
                failures.append(error)
                if not isinstance(error, Exception) and own:
                    group.interrupt()

    def help_out(working: threading.Lock) -> None:
        _this_thread.helpers = group
        drain(working)

    # An interrupted `join` takes its thread for ended, so each helper has a lock to wait for.
    helpers: list[threading.Lock] = []
    try:
        for _ in range(min(threads, len(items) if isinstance(items, Sequence) else threads) - 1):
            helpers.append(threading.Lock())
            try:
                threading.Thread(target=help_out, args=helpers[-1:], name="tensorenv-worker", daemon=True).start()
            except RuntimeError:  # no new threads at exit
                break
        drain(threading.Lock(), first)
        _wait_for(helpers)
    except BaseException as interrupt:
        failures.append(interrupt)
        group.interrupt()
        _wait_for(helpers)
        raise
    if failures:
        try:
            raise next((error for error in failures if not isinstance(error, Exception)), failures[0])
        finally:
            failures[:] = [Exception()]  # the traceback's frames hold this list, and with it large buffers


def mapped(work: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """Like `for_each`, and gives the results in the order of the items."""
    results: list[Any] = [None] * len(items)
    for_each(lambda index: results.__setitem__(index, work(items[index])), range(len(items)), threads)
    return results


def together(store: Location, *calls: Callable[[], Any]) -> list[Any]:
    """Makes independent calls at once on a remote store, so that they share a round trip, and gives their results.

    Of several failures, the first in this order is raised.
    """
    if not store.is_remote or len(calls) < 2:
        return [each() for each in calls]
    failures: dict[int, Exception] = {}

    def attempt(index: int) -> Any:
        try:
            return calls[index]()
        except Exception as error:
            failures[index] = error

    results = mapped(attempt, range(len(calls)), len(calls))
    try:
        if failures:
            raise failures[min(failures)]
    finally:
        failures.clear()  # as in `for_each`
    return results


def for_files(work: Callable[[T], object], sizes: Mapping[T, int], *stores: Location) -> None:
    """Calls `work` on each of many files, to move its bytes, the small files first.

    The smaller they are, the more go at once, so memory stays bounded.
    """
    is_remote, smaller = any(store.is_remote for store in stores), -1.0
    for largest, threads in _THREADS_BY_SIZE:
        items = [item for item, size in sizes.items() if smaller < size <= largest]
        for_each(work, items, threads if is_remote else min(threads, _LOCAL_THREADS))
        smaller = largest
