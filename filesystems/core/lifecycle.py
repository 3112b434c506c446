"""Runs hooks at the two moments at which threads and connections stop working: fork and exit.

At exit, unfinished work is *settled*: a log is flushed, for example, and a staged file is aborted. The first round
comes when the main thread ends, while thread pools still work. The last round comes as an exit handler, and is repeated
after all other handlers.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol, Self

STORE_THREAD = "fsspecIO"  # runs every driver's requests, and so can never wait for one


def after_fork(hook: Callable[[], None]) -> Callable[[], None]:
    """Has `hook` run in the child after each fork. It can be used as a decorator."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=hook)
    return hook


class Closing:
    """Closes at the end of a `with` block."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Unfinished(Protocol):
    """Work that must be finished or dropped before the process ends."""

    def settle(self, last_round: bool) -> None:
        """Finishes or drops the work, as far as this round calls for.

        Called when the main thread ends, and again after all other threads have, and after the exit handlers.

        An exception is printed. If the object has a true `decides_exit_status`, it also fails the process.
        """


_unfinished: weakref.WeakSet[Unfinished] = weakref.WeakSet()
after_fork(_unfinished.clear)


def settle_at_exit(work: Unfinished) -> None:
    """Has `work` settled at exit, if it is still alive then. A forked child does not inherit that."""
    _unfinished.add(work)


class _FailingAtExit:
    """Stands in for stderr. Python exits with 120 if it cannot flush that, and an exit handler has no other say."""

    closed = False
    _exit = staticmethod(os._exit)

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._has_failed = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        self._has_failed = sys.is_finalizing()
        self._stream.flush()
        if self._has_failed:
            raise OSError("work failed at exit")

    def __del__(self) -> None:
        if not self._has_failed:  # a later exit handler has put the real stderr back
            self._exit(120)


_stand_ins: list[_FailingAtExit] = []  # until the interpreter is torn down


def is_forked_worker() -> bool:
    """Whether multiprocessing has started this process by a fork.

    multiprocessing ends such a process without Python's exit handlers, so that it has only the first round.
    """
    processes = sys.modules.get("multiprocessing")
    if processes is None or processes.parent_process() is None:
        return False
    return bool(processes.get_start_method() != "spawn")  # a worker's default is the way in which it was started


def settle_all(last_round: bool) -> None:
    """Runs one round over all unfinished work. Failures are printed, and some also fail the process."""
    must_fail = False
    # Those go first whose thread may still be writing, since settling its files would abort them.
    for work in sorted(_unfinished, key=lambda work: not getattr(work, "writes_in_a_thread", False)):
        try:
            work.settle(last_round)
        except Exception as error:
            with contextlib.suppress(ValueError):  # it is closed
                print(f"tensorenv: failed at exit: {error}", file=sys.stderr)
            must_fail = must_fail or getattr(work, "decides_exit_status", False)
    if must_fail and is_forked_worker():
        sys.exit(1)
    if must_fail:
        _stand_ins.append(_FailingAtExit(sys.stderr))
        sys.stderr = _stand_ins[-1]


def _settle_after(threads: list[threading.Thread]) -> None:
    for thread in threads:
        thread.join()
    _first_round()


def _first_round() -> None:
    """Settles all work as the main thread ends.

    A forked worker has no other round, so there it is repeated after the threads that outlive the main one.
    """
    ending = (threading.main_thread(), threading.current_thread())
    running = [each for each in threading.enumerate() if not (each.daemon or each in ending)]
    settle_all(False)
    if running and is_forked_worker():
        threading.Thread(target=_settle_after, args=[running], daemon=False).start()


all_handlers_have_run = threading.Event()
_around_late_handlers: list[Callable[[], contextlib.AbstractContextManager[None]]] = []
around_late_handlers = _around_late_handlers.append


class _LastRound:
    """An exit handler. Those that were registered before it run later and may write, so it is repeated after them.

    Python lets go of its handlers when all have run, and before it tears anything down.
    """

    _late: contextlib.ExitStack | None = None

    def __call__(self) -> None:
        settle_all(True)
        self._late = contextlib.ExitStack()
        for block in _around_late_handlers:
            self._late.enter_context(block())

    def __del__(self) -> None:
        if self._late and not sys.is_finalizing():
            all_handlers_have_run.set()
            with self._late:
                settle_all(True)


def _hook_exit() -> None:
    # By `atexit` time thread pools, and so name lookups, have stopped. The earlier hooks run last first, so the
    # pools' own must be registered before ours.
    with contextlib.suppress(AttributeError, RuntimeError):  # the main thread has ended already
        import concurrent.futures.thread  # noqa: F401

        threading._register_atexit(_first_round)  # type: ignore[attr-defined]
    # The drivers close their sessions from weakref's exit handler, which its first use registers. That must come later.
    weakref.finalize(settle_all, int).detach()
    atexit.register(_LastRound())


_hook_exit()


def is_store_thread() -> bool:
    """Whether this is the thread that runs the drivers' requests."""
    return threading.current_thread().name == STORE_THREAD


def finalize(owner_pid: int, action: Callable[[], None]) -> bool:
    """Runs an `action` that talks to a store from `__del__`, if that is safe, and says whether it was.

    A forked child must leave its parent's files alone, and a finalizing interpreter would wait for ever.
    """
    if sys.is_finalizing() or owner_pid != os.getpid():
        return False
    if is_store_thread():
        threading.Thread(target=action).start()
    else:
        action()
    return True


def available_cores() -> int:
    """Gives the number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
