"""How an object that is neither an array nor a plain container gives its state, and takes it back."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

from .structure import Tree, bare


class Fit(enum.Enum):
    """How the stored state must agree with the object's own, under `into=`."""

    LOOSE = "the stored state decides, and the object judges it"
    OPEN = "as for a dict: all of its own must be stored, and it gains any other plain values"
    CLOSED = "as for a dataclass: it has room for nothing else"


class Turn(enum.IntEnum):
    """When an object is changed in place. An optimizer follows its model's device, and any load may draw numbers."""

    MODEL = 0
    USUAL = 1
    LAST = 2


class Loose(NamedTuple):
    """In a template: whatever is stored here is taken, as under `Fit.LOOSE`. It must be there."""

    own: Any


SKIPPED: Any = object()  # in a template: whatever is stored here is not wanted


class Holder:
    fit = Fit.LOOSE
    turn: Turn | None = None  # None if `restore` makes a new object

    def state(self, value: Any) -> Any:
        """What is saved; within a `Typed` if a load is to give such an object back by itself."""
        raise NotImplementedError

    def template(self, value: Any, stored: Tree) -> Any:
        """What `into=` matches with the stored tree."""
        return self.state(value)

    def state_in(self, stored: Tree) -> Tree:
        """The stored tree, without any `Typed` that `restore` is to take the place of."""
        return stored if self.fit is Fit.LOOSE else bare(stored)

    def restore(self, value: Any, state: Any, stored: Tree) -> Any:
        """Gives the object for the result."""
        raise NotImplementedError

    def move(self, value: Any, device: Any) -> None:
        """After `restore`, for a load with `device=`."""
