"""Defines `PerRank`, which marks a part of the state that is each rank's own."""

from __future__ import annotations

from typing import Any, Generic, Literal, TypeVar

from filesystems.errors import InvalidArgumentError

from ..core import kinds, ranks, structure
from ..core.holders import ANOTHER_RANKS, SKIPPED, Fit, Holder, Surroundings, UnfitError
from ..core.structure import ABSENT, Tree, Typed

T = TypeVar("T")


class PerRank(Generic[T]):
    """Stands in a state for a `value` that differs by rank, such as a data loader. Each rank gets its own back.

    A load changes the value in place where it can, and otherwise sets `value`. On another number of ranks it refuses,
    or with `on_resize="reset"` leaves the value as it is.
    """

    def __init__(self, value: T, on_resize: Literal["error", "reset"] = "error") -> None:
        if on_resize not in ("error", "reset"):
            raise InvalidArgumentError(f"on_resize must be 'error' or 'reset', not {on_resize!r}")
        self.value = value
        self.on_resize = on_resize

    def __repr__(self) -> str:
        return f"PerRank({self.value!r}, on_resize={self.on_resize!r})"


class _PerRankHolder(Holder):
    """It is stored as a dict from each rank to its value, whose notes are the number of ranks."""

    fit = Fit.CLOSED
    may_differ_in_keys = True

    def state(self, value: PerRank[Any]) -> Typed:
        place = ranks.current()
        return Typed(kinds.PER_RANK, {place.rank: value.value}, place.size)

    def fitted(self, value: PerRank[Any], stored: Tree, around: Surroundings) -> tuple[Any, Tree]:
        place = ranks.current()
        if stored is ABSENT:
            return {place.rank: value.value}, stored
        if not kinds.is_per_rank(stored):
            raise UnfitError(
                "is stored once, and not for each rank: load it without PerRank, or leave it out by names="
            )
        stored_ranks, begun = dict(structure.children(stored.content) or ()), ranks.current_load().begun
        if stored.notes == place.size:
            begun.add(id(value))
            return dict.fromkeys(stored_ranks, ANOTHER_RANKS) | {place.rank: value.value}, stored
        if value.on_resize == "reset" and id(value) in begun:
            raise UnfitError(
                "is to stay as it is, but may hold a damaged step's arrays: restore this step by its number"
            )
        if value.on_resize == "reset":
            return dict.fromkeys(stored_ranks, SKIPPED), stored
        cause = f"is stored for each of {stored.notes} ranks, and this load has {place.size}"
        raise UnfitError(f"{cause}: give it a group= of that size, or use PerRank(..., on_resize='reset')")

    def restore(self, value: PerRank[Any], state: Any, stored: Tree) -> PerRank[Any]:
        place = ranks.current()
        if stored is ABSENT or stored.notes == place.size:
            value.value = state[place.rank]
        return value


HOLDER = _PerRankHolder()
