"""Follows a run, and loads each step as it comes."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Any

from filesystems.internal import reporting, rereading

from ..core.notices import warn
from ..storage.run_index import latest, state_file
from ..storage.run_index.scanning import RunIndex
from ..storage.run_index.steps import Details, Run, Step, read_details, without_copies

VANISHED = "it was pruned or replaced while it was being read"  # a fault


def _identity(step: Step, details: Details) -> object:
    """A value that tells one commit of a step from any other."""
    return details.sequence or (step.record, details.version)  # a record that is converted in place keeps its sequence


class Watcher:
    """Gives each of a run's steps once, in order. After a rollback by hand it gives the chosen one again.

    `load` gives a step's state, or its fault.
    """

    def __init__(self, index: RunIndex, load: Callable[[Step, Details], tuple[Any, str | None]]) -> None:
        self._index, self._load = index, load
        self._seen: set[object] = set()
        self._last_given: object = None
        self._rolled_back_to: str | None = None
        self._has_new_choice = False  # a rollback has come, changed or gone, and has yet to be followed

    def skip_existing(self) -> None:
        """Counts the steps that are there now as given already."""
        _, standing = rereading(self._look)
        for step, details in standing.items():
            self._last_given = _identity(step, details)
            self._seen.add(self._last_given)
        self._has_new_choice = False

    def follow(self, interval: float, timeout: float | None) -> Iterator[tuple[int, Any]]:
        """Gives each new step's number and state. It looks every `interval`, and ends after `timeout` without one."""
        idle_since = time.monotonic()
        while True:
            run, standing = rereading(self._look)
            if new := {step: its for step, its in standing.items() if _identity(step, its) not in self._seen}:
                yield from self._each(new, run)
                idle_since = time.monotonic()
            elif self._has_new_choice:
                self._has_new_choice = False
                yield from self._newest_intact(standing)
                idle_since = time.monotonic()
            elif (left := interval if timeout is None else idle_since + timeout - time.monotonic()) > 0:
                time.sleep(min(interval, left))
            else:
                return

    def _look(self) -> tuple[Run, dict[Step, Details]]:
        """The run, and the steps to give. Rejected ones never come, and nor does a step's copy in another format."""
        run = self._index.scan()
        found = run.details(run.steps)
        with reporting("watch", run.directory):
            steps = latest.resumable(run.directory, run)
        chosen = steps[-1].name if len(steps) < len(run.steps) else None
        if chosen != self._rolled_back_to:
            self._rolled_back_to, self._has_new_choice = chosen, True
        originals = {*without_copies(run.steps), *steps[-1:]}
        standing = {step: found[step] for step in steps if step in originals}
        self._seen.update(_identity(step, details) for step, details in found.items() if step not in standing)
        return run, standing

    def _each(self, steps: dict[Step, Details], run: Run) -> Iterator[tuple[int, Any]]:
        """Loads and gives these steps in order. It stops early if the run has to be scanned again."""
        for position, (step, details) in enumerate(steps.items()):
            if position and _has_been_edited(run):  # since the scan, as the consumer may have taken long
                return
            now = read_details(step, before=details) if position else details
            if now is None or _identity(step, now) != _identity(step, details):
                continue
            state, fault = self._load(step, now)
            if fault == VANISHED:  # if it is still there, only its files have changed
                return
            self._seen.add(_identity(step, now))
            yield from self._giving(step, now, state, fault)

    def _newest_intact(self, steps: dict[Step, Details]) -> Iterator[tuple[int, Any]]:
        """What a restore would give, unless that was given last."""
        for step, details in reversed(steps.items()):
            if _identity(step, details) == self._last_given:
                return
            state, fault = self._load(step, details)
            yield from self._giving(step, details, state, fault)
            if fault is None:
                return

    def _giving(self, step: Step, details: Details, state: Any, fault: str | None) -> Iterator[tuple[int, Any]]:
        if fault is None:
            self._last_given = _identity(step, details)
            yield step.number, state
        else:
            warn(f"passed over the damaged step {step.number}: {fault}")


def _has_been_edited(run: Run) -> bool:
    state = state_file.read(run.directory)
    return isinstance(state, state_file.State) and state.is_edited and state != run.state
