"""Tells which of a job's processes this one is, for the parts of a state that are each rank's own."""

from __future__ import annotations

import contextlib
import contextvars
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


class Load:
    """What a load into a template can ask of the other ranks. This one has none to ask.

    Attributes:
        is_shared: other ranks take part.
        version: of the checkpoint that it has opened, equal on ranks that have the same.
        begun: the ids of the `PerRank`s that it has matched, also for a damaged step that was tried before.
    """

    is_shared = False
    version: str | None = None

    def __init__(self) -> None:
        self.begun: set[int] = set()

    def placed_elsewhere(self, unplaced: set[str], placed_among: Callable[[set[str]], set[str]]) -> set[str]:
        """Picks, of the stored values that this rank has no place for, those that another has. All ranks ask."""
        return set()

    def when_read(self) -> None:
        """Raises if another rank has met damage. It is called before any object is given its state."""


class Place(NamedTuple):
    """A rank among `size`."""

    rank: int
    size: int
    is_torchs: bool = False  # the group is one of torch's, and perhaps only a part of its world
    load: Load | None = None


# An object's `state_dict` takes no arguments, so this is how it learns of the `group=` of the call that it serves.
_acting_as = contextvars.ContextVar[Place | None]("place", default=None)


@contextlib.contextmanager
def acting_as(place: Place | None) -> Iterator[None]:
    """Makes `place` the `current` one, around the part of a group's save or load that goes through the state."""
    token = _acting_as.set(place)
    try:
        yield
    finally:
        _acting_as.reset(token)


def torch_job() -> Any:
    """Gives `torch.distributed` if this process is part of such a job, and otherwise None."""
    job = sys.modules.get("torch.distributed")
    return job if job and job.is_available() and job.is_initialized() else None


def in_torchs_world() -> Place:
    """Gives the place in torch's job. A process that is in none is alone."""
    job = torch_job()
    return Place(int(job.get_rank()), int(job.get_world_size()), is_torchs=True) if job else Place(0, 1)


def current() -> Place:
    """Gives the place in the group of the running call, or else in torch's job."""
    return _acting_as.get() or in_torchs_world()


def current_load() -> Load:
    """Gives the `Load` of the running call's group, or else a new one that has no other ranks."""
    place = _acting_as.get()
    return (place and place.load) or Load()
