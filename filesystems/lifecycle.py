"""Hooks for the two moments at which threads and connections stop working: fork and exit."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Protocol

STORE_THREAD = "fsspecIO"  # runs every driver's requests, and so can never wait for one


def after_fork(hook: Callable[[], None]) -> Callable[[], None]:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=hook)
    return hook


class Unfinished(Protocol):
    def settle(self, last_round: bool) -> None:
        """Called when the main thread ends, and again after all other threads have."""


_unfinished: weakref.WeakSet[Unfinished] = weakref.WeakSet()
after_fork(_unfinished.clear)


def settle_at_exit(work: Unfinished) -> None:
    _unfinished.add(work)
    _hook_exit()


def _settle_all(last_round: bool) -> None:
    for work in list(_unfinished):
        try:
            work.settle(last_round)
        except Exception as error:
            print(f"tensorenv: failed at exit: {error}", file=sys.stderr)


@functools.cache
def _hook_exit() -> None:
    # By `atexit` time thread pools, and so name lookups, have stopped. The earlier hooks run last first, so the
    # pools' own must be registered before ours.
    import concurrent.futures.thread  # noqa: F401

    with contextlib.suppress(AttributeError, RuntimeError):
        threading._register_atexit(_settle_all, False)  # type: ignore[attr-defined]
    atexit.register(_settle_all, True)


def finalize(owner_pid: int, action: Callable[[], None]) -> bool:
    """Runs an `action` that talks to a store from `__del__`, if that is safe.

    A forked child must leave its parent's files alone, and a finalizing interpreter would wait for ever.
    """
    if sys.is_finalizing() or owner_pid != os.getpid():
        return False
    if threading.current_thread().name == STORE_THREAD:
        threading.Thread(target=action).start()
    else:
        action()
    return True


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
