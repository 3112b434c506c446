"""Defines how an object that is neither an array nor a plain container gives its state, and takes it back."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from .structure import Tree, bare


class Fit(enum.Enum):
    """How the stored state must agree with the object's own, under `into=`."""

    LOOSE = "the stored state decides, and the object judges it"
    OPEN = "as for a dict: all of its own must be stored, and it gains any other plain values"
    CLOSED = "as for a dataclass: it has room for nothing else"


class RestoreOrder(enum.IntEnum):
    """When an object is changed in place. An optimizer follows its model's device, and any load may draw numbers."""

    MODEL = 0
    USUAL = 1
    LAST = 2


class Loose(NamedTuple):
    """In a template: whatever is stored here is taken, as under `Fit.LOOSE`. It must be there."""

    own: Any


class Apart(NamedTuple):
    """In a template: an array that must fit as any other, but that stays as it is. `make` gives one to fill instead."""

    own: Any
    make: Callable[[Any], Any]


class Source(NamedTuple):
    """Where a load takes an array's values from."""

    keys: set[str]  # of the stored tensors; none if it is not in the template, or is not stored
    name: str | None  # within the object that lends it, if that is in the template


class Surroundings(NamedTuple):
    """What a load knows beyond one object's stored tree."""

    specs: Mapping[str, Any]  # each stored tensor's type and shape, in that order, by its key
    sources: Sequence[Source]  # for each of the object's `borrowed` arrays
    may_cast: bool
    selects_all: bool


class UnfitError(Exception):
    """The stored state is not this object's. A load that is not strict warns, and goes on."""

    def __init__(self, cause: str, *, is_castable: bool = False) -> None:
        super().__init__(cause)
        self.is_castable = is_castable


SKIPPED: Any = object()  # in a template: whatever is stored here is not wanted
ANOTHER_RANKS: Any = object()  # nor here, but the rank that it belongs to must want it


class Holder:
    """Gives the state of one class of objects to a save, and puts it back on a load.

    A subclass supplies `state` and `restore`. A load with `into=` calls `fitted` for a template, fills that from the
    checkpoint, and hands the result to `restore`.
    """

    fit = Fit.LOOSE
    order: RestoreOrder | None = None  # None if `restore` makes a new object
    may_differ_in_keys = False  # between the ranks of a group, since each takes back only those that it has
    goes_by_items = False  # its state is a container's items or fields, so any attributes are stored beside that

    def state(self, value: Any) -> Any:
        """Gives what is saved; within a `Typed` if a load is to give such an object back by itself."""
        raise NotImplementedError

    def template(self, value: Any, stored: Tree) -> Any:
        """Gives what `into=` matches with the stored tree."""
        return self.state(value)

    def borrowed(self, value: Any) -> Sequence[Any]:
        """Lists the arrays that it works on and does not store, as an optimizer's parameters.

        A save notes which they are.
        """
        return ()

    def lent(self, value: Any) -> Mapping[str, Any]:
        """Gives the arrays that others may borrow, by their keys in its state, which may hold only copies of them."""
        return {}

    def buffers(self, value: Any) -> Collection[str]:
        """Lists the keys of what each replica updates from its own data, such as batch norm's statistics."""
        return ()

    def fitted(self, value: Any, stored: Tree, around: Surroundings) -> tuple[Any, Tree]:
        """Gives the template, and the stored tree as it is to be matched with that. It may raise `UnfitError`."""
        return self.template(value, stored), stored

    def state_in(self, stored: Tree) -> Tree:
        """Gives the stored tree, without any `Typed` that `restore` is to take the place of."""
        return stored if self.fit is Fit.LOOSE else bare(stored)

    def restore(self, value: Any, state: Any, stored: Tree) -> Any:
        """Puts the loaded `state` into `value`, or into a new object, and gives the object for the result."""
        raise NotImplementedError

    def move(self, value: Any, device: Any) -> None:
        """Moves the object to a device after `restore`, for a load with `device=`. By default it does nothing."""
