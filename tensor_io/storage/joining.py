"""A checkpoint that no manager saves, but that goes into a run under a higher number, and so is its latest step."""

from __future__ import annotations

import contextlib

from filesystems import internal as fs
from filesystems.errors import PermissionDeniedError
from filesystems.internal import Location, Lock

from ..formats.extras import Extras
from . import ordering, pointer, state_file
from .scanning import Scanner, no_more
from .steps import STEM, number_in, stem_of


class Joining:
    """Gives such a checkpoint its place in the order of commits. For any other, it does nothing."""

    def __init__(self, location: Location, durable: bool) -> None:
        self._location, self._durable = location, durable
        self._is_a_managers_run = False

    def extras(self) -> Extras:
        """What the checkpoint stores of its place. It is asked once the name is claimed."""
        stem, number, directory = stem_of(self._location.name), number_in(self._location.name), self._location.parent
        with contextlib.suppress(PermissionDeniedError):  # credentials may cover only this name
            if stem is not None and fs.find(directory.child(state_file.NAME)):
                run = Scanner(directory).scan(no_more)
                is_named_as_a_step = stem in (STEM, *map(stem_of, run.pointed))
                if run.state and run.steps and is_named_as_a_step and number > run.steps[-1].number:
                    self._is_a_managers_run = any(step.is_managed for step in run.steps)
                    return ordering.place_after(run, number, {}, plain=True)
        return {}

    def announce(self) -> None:
        """Names it in a manager's `checkpoint` file, after the commit. TensorFlow's file is left to TensorFlow."""
        directory, name = self._location.parent, self._location.name

        def write(lock: Lock) -> None:
            pointer.write(directory, Scanner(directory).scan(no_more), lock, [], name, self._durable)

        if self._is_a_managers_run:
            pointer.with_lock(directory, write)
