"""Defines what matching a template gives: a `Match`, with its misfits and the recipe for the load's result.

No tensor has been read at that point. So the match of each node is a `Build`, a function that makes the node later.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from ...core.holders import Holder
from ...core.notices import some
from ...core.structure import Ref, Tree
from ...frameworks import adapters
from ...frameworks.base import Framework
from ..catalog import Catalog
from ..destinations import Filling


class Misfit(enum.Enum):
    """A way in which a template and a checkpoint differ."""

    MISSING_ARRAY = "nothing is stored for an array of the template"
    MISSING_VALUE = "nor for one of its plain values or objects"
    EXTRA = "it has no place for a stored tensor"
    DROPPED = "nor for a stored plain value, which even a strict load only warns of"
    MISMATCHED = "a place is stored in another form"
    CASTABLE = "only in another type, which `cast=True` would settle"


class Restoring(NamedTuple):
    """An object that is changed in place, once the whole result is made."""

    name: str
    holder: Holder
    value: Any
    state: Any
    stored: Tree


class Building(NamedTuple):
    """What making the result needs, and what it leaves to do."""

    new_tensors: Mapping[str, Any]
    restorings: list[Restoring]


Build: TypeAlias = Callable[[Building], Any]  # makes one node of the result


def keep(value: Any) -> Build:
    """The `Build` of a node that stays as it is."""
    return lambda _: value


class Place(NamedTuple):
    """An array of the template."""

    name: str
    framework: Framework
    value: Any
    make_target: Callable[[Any], Any] | None = None  # if it is not to be filled itself

    def identity(self) -> Hashable:
        """A value that is equal for tied arrays, or None if that cannot be told."""
        return adapters.identity_of(self.value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Match:
    """What a load into a template would do, and what does not fit."""

    catalog: Catalog  # as `subtree` and `rename` show it
    fillings: Sequence[Filling]  # the tensors that go to the template's arrays
    new_tensors: Sequence[Ref]  # those for which it has a place but no array, as in a new optimizer
    for_objects: frozenset[str]  # the keys of the new tensors that go to an object, which expects them as it gave them
    frameworks: frozenset[str]  # of the template's arrays
    unfilled: Sequence[Place]  # the arrays for which nothing is stored
    unplaced: set[str]  # the labels of the stored tensors and plain values for which it has no place of their own
    placed_among: Callable[[set[str]], set[str]]  # of such labels, those for which it has
    misfits: Sequence[tuple[Misfit, str]]  # each with the name of its place; a mismatch with a sentence
    build: Build  # makes the result. Call it once, when the fillings are done

    def of_kind(self, *wanted: Misfit) -> list[str]:
        """The texts of the misfits of these kinds."""
        return [text for kind, text in self.misfits if kind in wanted]

    def problems(self) -> str:
        """What a strict load refuses, as indented lines that go on from a message. Empty if all fits."""
        missing = self.of_kind(Misfit.MISSING_ARRAY, Misfit.MISSING_VALUE)
        groups = {"missing from": missing, "extra in": self.of_kind(Misfit.EXTRA)}
        lines = [f"{where} the checkpoint: {some(names, len(names))}" for where, names in groups.items() if names]
        lines += [f"mismatched: {text}" for text in self.of_kind(Misfit.MISMATCHED, Misfit.CASTABLE)]
        return "".join(f"\n  {line}" for line in lines)
