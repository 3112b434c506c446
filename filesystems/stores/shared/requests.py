"""Runs requests to a remote store, with one deadline and one retry loop for every driver, whose own retries are off."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import dataclasses
import math
import random
import sys
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import fsspec.asyn

from ...core import lifecycle, parallel
from ...core.logs import logger
from ...errors import DeadlineExceededError, FailedPreconditionError, OpError, UnavailableError
from .http_errors import TRANSIENT, ServerError, UnreachableError, classify_driver_error

_log = logger(__name__)
T = TypeVar("T")

DEFAULT_DEADLINE = 60.0
_FEW_ATTEMPTS = 5
_SLOWEST_TRANSFER = 1 << 15  # bytes a second, for which the default deadline makes allowance
_FIRST_PAUSE = 0.2
_LONGEST_PAUSE = 10.0
_SHORTEST_CHANCE = 0.25  # with less time than this, another attempt would only hide the cause behind a timeout


@lifecycle.after_fork
def _drop_dead_loop() -> None:
    """An older fsspec leaves a forked child with its parent's loop, which no thread runs."""
    if (thread := fsspec.asyn.iothread[0]) and not thread.is_alive():
        fsspec.asyn.reset_lock()


_drop_dead_loop()  # this may be such a child already


class _LastingExecutor(ThreadPoolExecutor):
    """A thread pool that runs work in the calling thread once it has been shut down.

    Python shuts every pool when the main thread ends, and the loop still needs one then, as to look a host up.
    """

    def submit(self, work: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        try:
            return super().submit(work, *arguments, **options)
        except RuntimeError:
            done: Future[T] = Future()
        try:
            done.set_result(work(*arguments, **options))
        except Exception as error:
            done.set_exception(error)
        return done


_prepared_loops: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()


def _loop() -> asyncio.AbstractEventLoop:
    """Gives fsspec's event loop, on which the drivers keep their sessions."""
    loop: asyncio.AbstractEventLoop = fsspec.asyn.get_loop()
    if loop not in _prepared_loops:
        loop.set_default_executor(_LastingExecutor(thread_name_prefix="tensorenv-executor"))
        _prepared_loops.add(loop)
    return loop


@dataclasses.dataclass
class _Effort:
    """One request, over its attempts."""

    what: str
    ends: float
    may_retry: bool
    failures: int = 0


class Requests:
    """Runs one store's requests, retrying transient failures with exponential backoff until the deadline.

    It takes `deadline` and `attempts` out of `options`, and leaves the driver's. `translate` turns a driver's exception
    into our error. In the methods, `what` names a request in the log.
    """

    def __init__(
        self, options: dict[str, Any], translate: Callable[[BaseException], OpError] = classify_driver_error
    ) -> None:
        self._deadline: float | None = options.pop("deadline", None)
        self._attempts: float | None = options.pop("attempts", None)
        self._translate = translate
        self._has_answered = False
        self._impatient_until = 0.0

    def seconds_for(self, size: int = 0) -> float:
        """Gives the deadline for a request that moves `size` bytes. Only the default one grows with the size."""
        return self._deadline or DEFAULT_DEADLINE + size / _SLOWEST_TRANSFER

    def _most_attempts(self) -> float:
        if self._attempts:
            return int(self._attempts)
        # What has never answered is most likely a wrong address or setting.
        # Once a request has waited out its deadline, each step of the clearing up must not do so again.
        is_patient = self._has_answered and time.monotonic() >= self._impatient_until
        return math.inf if is_patient else _FEW_ATTEMPTS

    def _next_pause(self, effort: _Effort, error: OpError) -> float | None:
        """Counts a failure, and gives the seconds to wait before the next attempt, or None to give up."""
        now = time.monotonic()
        effort.failures += 1
        effort.ends = min(effort.ends, now + self.seconds_for())  # the allowance for size is for moving, not waiting
        if effort.failures >= self._most_attempts():
            return None
        jitter, left = random.SystemRandom().uniform(0.5, 1), effort.ends - now
        pause = min(min(_FIRST_PAUSE * 2 ** min(effort.failures - 1, 20), _LONGEST_PAUSE) * jitter, left / 2)
        if (asked := getattr(error, "retry_after", 0)) > pause:
            pause = asked + _FIRST_PAUSE * jitter
            if pause + _SHORTEST_CHANCE > left:
                error.message += f"; it asks for a wait of {asked:g} s, which the deadline does not allow"
        if pause + _SHORTEST_CHANCE > left:
            self._impatient_until = now + self.seconds_for()
            return None
        return pause

    def _pause_after(self, effort: _Effort, error: Exception) -> float:
        """Gives the seconds to wait before a retry, or raises our form of the error if there is to be none."""
        ours = self._translate(error)
        self._has_answered |= isinstance(ours, ServerError) and not isinstance(ours, UnreachableError)
        if not isinstance(ours, TRANSIENT):
            self._note_answer()
        elif effort.may_retry and (pause := self._next_pause(effort, ours)) is not None:
            _log.info("retrying %s in %.1f s: %s", effort.what, pause, ours)
            return pause
        try:
            if ours is error:
                raise ours
            raise ours from error
        finally:
            del ours, error  # or this frame and the error would keep each other, and our callers' frames, alive

    def _note_answer(self) -> None:
        self._has_answered, self._impatient_until = True, 0.0

    @contextlib.contextmanager
    def _trying(self, what: str) -> Iterator[None]:
        """Logs one attempt, and notes that the store has answered if it succeeds."""
        started, outcome = time.monotonic(), "done"
        try:
            yield
        except BaseException as error:
            outcome = type(error).__name__
            raise
        finally:
            _log.debug("%s: %s after %.0f ms", what, outcome, 1000 * (time.monotonic() - started))
        self._note_answer()

    async def _attempt(self, what: str, request: Callable[[], Awaitable[T]], size: int, retry: bool) -> T:
        effort = _Effort(what, time.monotonic() + self.seconds_for(size), retry)
        try:
            async with asyncio.timeout(self.seconds_for(size)):
                while True:
                    try:
                        with self._trying(what):
                            return await request()
                    except Exception as error:
                        pause = self._pause_after(effort, error)
                    await asyncio.sleep(pause)
        except OpError:
            raise
        except TimeoutError:
            raise DeadlineExceededError(f"no answer within the deadline of {self.seconds_for(size):g} s") from None

    def start(self, what: str, request: Callable[[], Awaitable[T]], *, size: int = 0, retry: bool = True) -> Future[T]:
        """Starts a request on fsspec's loop. `size` is its bytes; `retry=False` is for what must not happen twice."""
        if sys.is_finalizing():
            raise UnavailableError("Python is shutting down")
        return asyncio.run_coroutine_threadsafe(self._attempt(what, request, size, retry), _loop())

    def run(self, what: str, request: Callable[[], Awaitable[T]], *, size: int = 0, retry: bool = True) -> T:
        """Starts a request as `start` does, and waits for its result."""
        if lifecycle.is_store_thread():  # where a garbage collection can run anything
            raise FailedPreconditionError("a finalizer on the stores' own thread cannot wait for a request")
        future = self.start(what, request, size=size, retry=retry)
        try:
            # The error is in a cycle with the frames that it came from, which must not take in our callers' too.
            if isinstance(error := parallel.wait_for(future), OpError):
                raise copy.copy(error).with_traceback(error.__traceback__) from error.__cause__
            return future.result()
        finally:
            if future.cancel():  # by Ctrl-C. After one turn of the loop, the request no longer touches our buffers
                self.start(f"cancel {what}", lambda: asyncio.sleep(0)).exception()

    def run_blocking(self, what: str, request: Callable[[], T], *, retry: bool = True) -> T:
        """Runs a blocking request in this thread. It cannot be interrupted, so the deadline ends only the retries."""
        effort = _Effort(what, time.monotonic() + self.seconds_for(), retry)
        while True:
            try:
                with self._trying(what):
                    return request()
            except Exception as error:
                time.sleep(self._pause_after(effort, error))
