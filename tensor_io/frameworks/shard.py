"""Defines `Shard`, one process's part of a tensor, for jobs that use no framework's own sharded arrays."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from filesystems.errors import InvalidArgumentError

from ..core import boxes
from ..core.boxes import Shape
from ..core.dtypes import Array, DType
from . import adapters
from .base import Framework, Part, Target


class Shard:
    """A leaf for `save` or `into=`: `array` is the box at `start` within a tensor of `shape`."""

    def __init__(self, array: Any, shape: Sequence[int], start: Sequence[int]) -> None:
        self.array = array
        self.shape = tuple(map(operator.index, shape))
        self.start = tuple(map(operator.index, start))
        own = getattr(array, "shape", None)
        fits = adapters.of(array) and own is not None and len(own) == len(self.start)
        box = boxes.from_cut(tuple(zip(self.start, own or (), strict=True)), self.shape) if fits else None
        if box is None:
            raise InvalidArgumentError(f"an array of shape {own} at {self.start} is no part of shape {self.shape}")
        self._box = box

    def __repr__(self) -> str:
        return f"Shard(array of shape {tuple(self.array.shape)}, shape={self.shape}, start={self.start})"


def part_like(template: Any, whole: Any) -> Any:
    """Cuts from a whole tensor what a template stands for: a new `Shard` of the same box, or else all of it."""
    if not isinstance(template, Shard):
        return whole
    return Shard(whole[boxes.as_index(template._box)], template.shape, template.start)


def _inner(shard: Shard) -> Framework:
    framework = adapters.of(shard.array)
    assert framework is not None
    return framework


class ShardAdapter(Framework):
    """Hands a `Shard`'s array on to that array's own adapter, and adds its box."""

    name = "numpy"

    def describe(self, value: Shard) -> tuple[DType, Shape]:
        return _inner(value).describe(value.array)[0], value.shape

    def parts(self, value: Shard) -> list[Part]:
        [part] = _inner(value).parts(value.array)
        return [Part(value._box, part.values)]

    def target(self, value: Shard) -> Target:
        [destination], result = _inner(value).target(value.array)
        return Target([destination._replace(box=value._box)], lambda: Shard(result(), value.shape, value.start))

    def wrap(self, array: Array, dtype: DType) -> Any:
        return adapters.named("numpy").wrap(array, dtype)


adapters.OWN_CLASSES[Shard] = ShardAdapter()
