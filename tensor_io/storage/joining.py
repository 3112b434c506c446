"""A checkpoint that no manager saves, but that goes into a run under a higher number, and so is its latest step."""

from __future__ import annotations

import contextlib

from filesystems.errors import PermissionDeniedError
from filesystems.internal import Location, Lock

from ..formats.extras import Extras
from . import pointer, sequencing, state_file
from .scanning import Scanner, no_more
from .steps import STEM, Run, number_in, stem_of


class Joining:
    """Gives such a checkpoint its place in the order of commits. For any other, it does nothing."""

    def __init__(self, location: Location, durable: bool) -> None:
        self._directory, self._name, self._durable = location.parent, location.name, durable
        self._scanner = Scanner(self._directory)
        self._has_joined = False

    def extras(self) -> Extras:
        """What the checkpoint stores of its place. It is asked once the name is claimed."""
        with contextlib.suppress(PermissionDeniedError):  # credentials may cover only this name
            if self._is_named_as_a_step():
                run = self._scanner.scan(no_more)
                if self._is_later(run):
                    self._has_joined = True
                    pointer.unlist(self._directory, run, self._name, self._durable)
                    return sequencing.place_after(run, number_in(self._name), {}, sequencing.now(), plain=True)
        return {}

    def announce(self) -> None:
        """Names it in the `checkpoint` file, after the commit."""

        def write(lock: Lock) -> None:
            pointer.write(self._directory, self._scanner.scan(no_more), lock, [], self._name, self._durable)

        if self._has_joined:
            pointer.with_lock(self._directory, write)

    def _is_named_as_a_step(self) -> bool:
        if (stem := stem_of(self._name)) is None:
            return False
        state = state_file.read(self._directory)
        return isinstance(state, state_file.State) and stem in (STEM, stem_of(state_file.name_in(state.latest)))

    def _is_later(self, run: Run) -> bool:
        """Whether it replaces the step that the run would go on from, or has a higher number that is free."""
        latest = next((step for step in reversed(run.up_to_chosen) if not step.damage), None)
        number = number_in(self._name)
        if number in run.intact and run.intact[number].location.name != self._name:
            return False  # it is that step in another format
        return latest is None or number >= latest.number
