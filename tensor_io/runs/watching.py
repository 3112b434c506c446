"""Following a run: each step as it comes."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Any

from filesystems.internal import Location, reporting

from ..core.notices import warn
from ..storage import latest, state_file
from ..storage.scanning import Scanner
from ..storage.steps import Run, Step

VANISHED = "it was pruned or replaced while it was being read, or needs a closer look"  # a fault


def _identity(step: Step) -> object:
    return step.sequence or (step.record, step.version)  # a replaced record keeps its sequence


class Watcher:
    """Gives each of a run's steps once, in order. After a rollback by hand it gives the chosen one again.

    `load` gives a step's state, or its fault.
    """

    def __init__(self, directory: Location, scanner: Scanner, load: Callable[[Step], tuple[Any, str | None]]) -> None:
        self._directory, self._scanner, self._load = directory, scanner, load
        self._seen: set[object] = set()
        self._last_given: object = None
        self._rolled_back_to: str | None = None
        self._has_new_choice = False  # a rollback has come, changed or gone, and has yet to be followed

    def skip_existing(self) -> None:
        steps = self._standing(run := self._scanner.scan())
        self._seen = set(map(_identity, run.steps))
        self._last_given = _identity(steps[-1]) if steps else None
        self._has_new_choice = False

    def follow(self, interval: float, timeout: float | None) -> Iterator[tuple[int, Any]]:
        idle_since = time.monotonic()
        while True:
            steps = self._standing(run := self._scanner.scan(lambda run: self._unseen(run.steps)))
            if new := self._unseen(steps):
                yield from self._each(new, run)
                idle_since = time.monotonic()
            elif self._has_new_choice:
                self._has_new_choice = False
                yield from self._newest_intact(steps)
                idle_since = time.monotonic()
            elif (left := interval if timeout is None else idle_since + timeout - time.monotonic()) > 0:
                time.sleep(min(interval, left))
            else:
                return

    def _unseen(self, steps: list[Step]) -> list[Step]:
        return [step for step in steps if _identity(step) not in self._seen]

    def _standing(self, run: Run) -> list[Step]:
        """The steps to give. Rejected ones never come, and nor does a step's copy in another format."""
        with reporting("watch", self._directory):
            steps = latest.resumable(self._directory, run)
        chosen = steps[-1].location.name if len(steps) < len(run.steps) else None
        if chosen != self._rolled_back_to:
            self._rolled_back_to, self._has_new_choice = chosen, True
        originals = {step.number: step for step in run.steps}
        standing = [step for step in steps if originals[step.number] is step or step is steps[-1]]
        self._seen.update(map(_identity, set(run.steps).difference(standing)))
        return standing

    def _each(self, steps: list[Step], run: Run) -> Iterator[tuple[int, Any]]:
        for step in steps:
            now = step
            if step is not steps[0]:  # the consumer may have taken long
                if self._has_been_edited(run):
                    return
                found = self._scanner.describe(step.location.name, step.record)
                if found is None or _identity(found) != _identity(step):
                    continue
                now = found
            state, fault = self._load(now)
            if fault == VANISHED:  # if it is still there, only its files have changed
                return
            self._seen.add(_identity(step))
            yield from self._giving(step, state, fault)

    def _has_been_edited(self, run: Run) -> bool:
        state = state_file.read(self._directory)
        return isinstance(state, state_file.State) and state.is_edited and state != run.state

    def _newest_intact(self, steps: list[Step]) -> Iterator[tuple[int, Any]]:
        """What a restore would give, unless that was given last."""
        for step in reversed(steps):
            if _identity(step) == self._last_given:
                return
            state, fault = self._load(step)
            yield from self._giving(step, state, fault)
            if fault is None:
                return

    def _giving(self, step: Step, state: Any, fault: str | None) -> Iterator[tuple[int, Any]]:
        if fault is None:
            self._last_given = _identity(step)
            yield step.number, state
        else:
            warn(f"passed over the damaged step {step.number}: {fault}")
