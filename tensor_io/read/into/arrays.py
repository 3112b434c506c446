"""Matches one array of a template with the tensor that is stored for it, and notes how it is to be filled."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

from ...core import casting
from ...core.dtypes import STRING, DType
from ...core.holders import UnfitError
from ...core.structure import ABSENT, Ref, Tree, bare
from ...frameworks.base import Framework
from ...frameworks.shard import part_like
from ..destinations import Filling
from ..options import LoadOptions, device_for
from .outcome import Build, Building, Place
from .stored import Stored


class Arrays:
    """Collects the arrays of one template, as a walk comes to them."""

    def __init__(self, stored: Stored, options: LoadOptions) -> None:
        self._stored, self._may_cast = stored, options.cast
        self._device = functools.cache(functools.partial(device_for, given=options.device))
        self._new_memory: dict[Hashable, Any] = {}  # by identity, for targets that had none, so that ties hold
        self._unstored: list[Place] = []  # the arrays for which nothing is stored
        self.targets: list[tuple[Place, str]] = []  # those that will be filled, each with its key
        self.fillings: list[Filling] = []
        self.frameworks: set[str] = set()

    def match(self, array: Place, node: Tree, take: Callable[[Ref], Build]) -> Build:
        """Matches an array, which needs a stored tensor of its shape, and of its type unless a cast is allowed.

        Otherwise it raises `UnfitError`. `take` loads a tensor as a new array, for text that cannot go in place.
        """
        if node is ABSENT:
            return self._unstored_array(array)
        self.frameworks.add(array.framework.name)
        ref = bare(node)
        if not isinstance(ref, Ref):
            raise UnfitError(f"is stored as {type(ref).__name__}, not as a tensor")
        stored, (dtype, shape) = self._stored.specs[ref.name], array.framework.describe(array.value)
        is_text = stored.dtype is STRING and (dtype is STRING or dtype.storage.kind in "SUT")
        needs_cast = stored.dtype is not dtype and stored.dtype.plain is not dtype.plain and not is_text
        is_castable = needs_cast and stored.shape == shape and casting.is_castable(stored.dtype, dtype)
        if stored.shape != shape or (needs_cast and not (is_castable and self._may_cast)):
            forms = f"{stored.dtype}{list(stored.shape)}, not {dtype}{list(shape)}"
            raise UnfitError(f"is stored as {forms}", is_castable=is_castable)
        if is_text and (ref.text or dtype is not STRING):  # it must be decoded, and may be wider than the array
            build_text = take(ref)
            return lambda building: part_like(array.value, build_text(building))
        return self._fill(array, ref.name, dtype if needs_cast else None)

    def unfilled(self) -> list[Place]:
        """The arrays for which nothing is stored, apart from those that are tied to a target, and filled with it."""
        filled = {each.identity() for each, _ in self.targets} - {None} if self._unstored else set()
        return [each for each in self._unstored if each.identity() not in filled]

    def _unstored_array(self, array: Place) -> Build:
        """Notes an array for which nothing is stored.

        It stays as it is, unless it is tied to one that gets new memory, which may come later in the walk.
        """
        if self._stored.selects_all:
            self._unstored.append(array)
        new_memory = self._new_memory
        return lambda _: new_memory.get(array.identity(), array.value) if new_memory else array.value

    def _fill(self, array: Place, key: str, cast_to: DType | None) -> Build:
        """Makes an array a target. One that is only a description, as on torch's meta device, gets memory."""
        framework, device = array.framework, self._device(array.framework)
        target = array.make_target(array.value) if array.make_target else framework.with_memory(array.value, device)
        if target is not array.value and (tie := array.identity()):
            target = self._new_memory.setdefault(tie, target)
        destinations, result = framework.target(target)
        self.targets.append((array, key))
        for destination in destinations:
            self.fillings.append(
                Filling(key, self._stored.specs[key], framework, destination, cast_to, template=array.value)
            )
        return functools.partial(_filled, framework, target, result, device)


def _filled(framework: Framework, target: Any, result: Callable[[], Any], device: Any, _: Building) -> Any:
    """A target that was filled in place stays where it is. One that had to be made anew goes to the load's device."""
    made = result()
    return made if device is None or made is target else framework.place(made, device)
