"""The background thread of a mirrored run: it uploads while anything is owed, and outlasts an outage."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from filesystems.errors import CancelledError, Code, OpError
from filesystems.internal import Location, logger

from ...distributed.group import Group
from ...distributed.rendezvous import Meeting

_log = logger(__name__)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 30.0
_SHORTEST_TURN, _LONGEST_YIELD = 0.2, 5.0
_LONGEST_FAREWELL = 1.0  # seconds for which `stop` lets the thread tell the other ranks
# By codes, and not by classes, since only a code passes between ranks. ABORTED is a lost lease, or a pruned step.
_PASSING = (Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED, Code.ABORTED, Code.INTERNAL, Code.UNKNOWN)


def is_passing(error: BaseException) -> bool:
    """Whether another try may succeed with nothing mended, as after an outage."""
    return isinstance(error, OpError) and error.error_code in _PASSING


class RightOfWay:
    """Lets a save go before an upload, since the two share the disk and the cores, and only the save stops training.

    An upload waits no longer than it has worked, so saves that never stop can at most halve its pace.
    """

    def __init__(self) -> None:
        self._is_free = threading.Event()
        self._is_free.set()
        self._working_since = time.monotonic()

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        self._is_free.clear()
        try:
            yield
        finally:
            self._is_free.set()

    def give_way(self) -> None:
        """For an upload to call between its chunks."""
        if not self._is_free.is_set() and (worked := time.monotonic() - self._working_since) > _SHORTEST_TURN:
            self._is_free.wait(min(worked, _LONGEST_YIELD))
            self._working_since = time.monotonic()


class Uploader:
    """Calls `upload_one` on a thread, after each `request`, until that finds nothing owed and so gives False.

    After an outage it tries again, with longer and longer pauses. Any other error ends the work until the next request.

    In a group, each rank makes the same requests, and each try is a meeting of all ranks' threads. They agree there on
    how many requests it serves, so that all of them go on, or none.
    """

    def __init__(self, upload_one: Callable[[Meeting | None], bool], mirror: Location, group: Group | None) -> None:
        self._upload_one, self._mirror, self._group = upload_one, mirror, group
        self._changed = threading.Condition()
        self._requested = self._served = 0
        self._tries = self._last_failed_try = 0
        self._is_running = self._is_awaited = self._is_stopping = False
        self._error: BaseException | None = None  # that has yet to be raised
        self.outage: OpError | None = None  # the last try's error, while it keeps trying
        self.outage_began = 0.0

    def request(self) -> None:
        """Says that a step may have become owed."""
        with self._changed:
            self._requested += 1
            self._is_stopping = False
            if self._is_running:
                return
            self._is_running = True
        try:
            threading.Thread(target=self._run, name="tensorenv-mirror", daemon=True).start()
        except RuntimeError:  # no new threads at exit
            self._is_stopping = True  # at the first outage
            self._run()

    def _run(self) -> None:
        pause = _FIRST_PAUSE
        while self._begin_try():
            try:
                self._try()
            except BaseException as error:
                if isinstance(error, OpError) and is_passing(error):
                    self._sit_out(error, pause)
                    pause = min(2 * pause, _LONGEST_PAUSE)
                    continue
                self._error, self._served = error, self._serving
                _failed.add(self)
            self.outage, pause = None, _FIRST_PAUSE

    def _begin_try(self) -> bool:
        """False if there is no more to do. The thread then counts as ended."""
        gives_up = self._is_stopping and self.outage is not None and self._tries == self._last_failed_try
        if gives_up:
            self._tell_other_ranks()
        with self._changed:
            if gives_up:
                self._served = self._requested
            self._is_running = self._served < self._requested
            self._tries += self._is_running
            self._serving, self._is_awaited = self._requested, False
            self._changed.notify_all()
            return self._is_running

    def _tell_other_ranks(self) -> None:
        """Calls off the next try, or they would wait out their timeout for this rank."""
        if self._group:
            with contextlib.suppress(OpError):
                Meeting(self._group, "upload to", self._mirror).call_off(
                    CancelledError(f"it has given up: {self.outage}")
                )

    def _try(self) -> None:
        meeting = Meeting(self._group, "upload to", self._mirror) if self._group else None
        with meeting or contextlib.nullcontext():
            if meeting:
                self._serving = meeting.agree(self._serving, min)
            if not self._upload_one(meeting):
                self._served = self._serving

    def _sit_out(self, error: OpError, pause: float) -> None:
        _log.info("trying %s again in %.1f s: %s", self._mirror, pause, error)
        with self._changed:
            self.outage_began = self.outage_began if self.outage else time.monotonic()
            self.outage, self._last_failed_try = error, self._tries
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._is_awaited or self._is_stopping, pause)

    def raise_error(self) -> None:
        """Raises the error that has ended the work, once."""
        error, self._error = self._error, None
        _failed.discard(self)
        if error is not None:
            raise error

    def wait(self) -> None:
        """Waits until nothing is owed. In an outage it has one more try made, and raises if that fails too."""
        with self._changed:
            tries_before, self._is_awaited = self._tries, True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._is_running or self._last_failed_try > tries_before)
            if self.outage and self._last_failed_try > tries_before:
                raise self.outage
        self.raise_error()

    def stop(self) -> None:
        """Gives up on an outage, until the next request."""
        with self._changed:
            self._is_stopping = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._is_running, _LONGEST_FAREWELL)


# Keeps one whose manager is gone, so that its error is still told at exit.
_failed: set[Uploader] = set()
