"""Makes a checkpoint that no manager saves the latest step of a run, if it goes into one under a higher number."""

from __future__ import annotations

import contextlib

from filesystems.errors import PermissionDeniedError
from filesystems.internal import Location, rereading

from ...formats.shared.extras import Extras
from . import latest, pointer, sequencing, state_file
from .scanning import RunIndex
from .steps import STEM, Run, number_in, stem_of


class Joining:
    """Gives such a checkpoint its place in the order of commits. For any other, it does nothing."""

    def __init__(self, location: Location, durable: bool) -> None:
        self._index, self._name, self._durable = RunIndex(location.parent), location.name, durable
        self._place: Extras = {}

    def extras(self) -> Extras:
        """What the checkpoint stores of its place. It is asked once the name is locked."""
        with contextlib.suppress(PermissionDeniedError):  # credentials may cover only this name
            self._place = rereading(self._take_place) if self._is_named_as_a_step() else {}
        return self._place

    def announce(self) -> None:
        """Names it in the `checkpoint` file, after the commit."""
        if self._place:
            name, durable = self._name, self._durable
            pointer.with_lock(self._index, lambda run, lock: pointer.announce(run, lock, name, [], durable), name)

    def _is_named_as_a_step(self) -> bool:
        """Whether the directory has a state file, and the name is numbered as a manager's or as that file's latest."""
        if (stem := stem_of(self._name)) is None:
            return False
        state = state_file.read(self._index.directory)
        return isinstance(state, state_file.State) and stem in (STEM, stem_of(state_file.name_in(state.latest)))

    def _take_place(self) -> Extras:
        """Gives the extras that make it the latest step, or none if it is not to be that."""
        run = self._index.scan()
        run.require_unneeded(number_in(self._name))
        if not self._is_later(run):
            return {}
        pointer.unlist(run, self._name, self._durable)
        return sequencing.place_after(run, number_in(self._name), {}, sequencing.now(), plain=True)

    def _is_later(self, run: Run) -> bool:
        """Whether it replaces the step that the run would go on from, or has a higher number that is free."""
        number = number_in(self._name)
        same_number = run.readable([step for step in run.steps if step.number == number])
        if same_number and same_number[-1].name != self._name:
            return False  # it is that step in another format
        standing = run.readable([step for step in latest.up_to_chosen(run) if step in run.recent])
        return not standing or number >= standing[-1].number
