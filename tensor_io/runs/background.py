"""Runs a save on a thread of its own, from a copy of the state."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable

from filesystems import internal as fs

from ..core.staging import Staging
from ..write.plan import Plan


class BackgroundJob:
    """Starts `work` on a thread, and keeps its error for `wait`. The process waits for it at exit."""

    decides_exit_status = writes_in_a_thread = True

    def __init__(self, work: Callable[[], None]) -> None:
        self._work: Callable[[], None] | None = work
        self._error: BaseException | None = None
        self._done = threading.Event()
        self._pid = os.getpid()
        _unfinished.add(self)
        fs.settle_at_exit(self)
        try:
            threading.Thread(target=self._run, name="tensorenv-save").start()
        except RuntimeError:  # no new threads at exit
            self._run()

    def _run(self) -> None:
        try:
            if self._work is not None:
                self._work()
        except BaseException as error:
            self._error = error
        finally:
            self._work = None  # and with it the copy of the state
            self._done.set()

    @property
    def is_running(self) -> bool:
        return self._pid == os.getpid() and not self._done.is_set()

    def wait(self) -> None:
        """Waits for the job to end, and raises its error, once. A forked child has no such job."""
        if self._pid == os.getpid():
            self._done.wait()
            _unfinished.discard(self)
            error, self._error = self._error, None
            if error is not None:
                raise error

    def settle(self, last_round: bool) -> None:
        """Waits for the job at exit. Its error is raised only in the last round, or in a forked worker."""
        if last_round or fs.is_forked_worker():
            self.wait()
        else:
            self._done.wait()


def staged(plan: Plan, staging: Staging, write: Callable[[Plan], None]) -> Callable[[], None]:
    """Copies the plan's tensors now, and gives the work that writes the copies and then hands their buffers back."""
    plan.tensors, recycle = staging.snapshot(plan.tensors)
    plan.dask_arrays = {}  # they are among the copies

    def work() -> None:
        write(plan)
        recycle()

    return work


# Keeps a job whose manager is gone, so that its error is still told at exit.
_unfinished: set[BackgroundJob] = set()
