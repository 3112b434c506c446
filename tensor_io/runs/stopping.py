"""Lets a training loop finish its step, save and stop when the scheduler asks."""

from __future__ import annotations

import contextlib
import queue
import signal
import threading
from typing import Any, Self

from filesystems.errors import OpError

from ..distributed.group import GroupArg, as_group
from ..distributed.stop_votes import StopVotes


class StopSignal:
    """While its `with` block runs, SIGTERM only sets a flag, which `should_stop` reads.

    With a group, every member calls `should_stop` at the same points. If one is signalled, all stop at the same call:
    the first that no rank has passed yet.
    """

    def __init__(self, *signals: int, group: GroupArg = None) -> None:
        self._signals = signals or (signal.SIGTERM,)
        members = as_group(group)
        self._votes = StopVotes(members) if members else None
        self._received = False
        self._events = queue.SimpleQueue[bool]()  # which, unlike a lock or the store, a signal handler may use

    def _handle(self, number: int, frame: object) -> None:
        self._received = True
        self._events.put(True)

    def _tell_at_once(self, votes: StopVotes) -> None:
        """Claims the next call when the signal comes. By the end of the step, another rank may have passed it."""
        while self._events.get():
            with contextlib.suppress(OpError):  # `should_stop` tries again
                votes.reserve()

    def __enter__(self) -> Self:
        self._earlier = {number: signal.signal(number, self._handle) for number in self._signals}
        if self._votes:
            threading.Thread(target=self._tell_at_once, args=[self._votes], name="tensorenv-stop", daemon=True).start()
        return self

    def __exit__(self, *exception: Any) -> None:
        try:
            if self._votes:
                self._events.put(False)
                self._votes.close(exception[1] if exception else None)
        finally:
            for number, handler in self._earlier.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def should_stop(self) -> bool:
        """Whether to save and stop now."""
        return self._votes.ask(self._received) if self._votes else self._received
