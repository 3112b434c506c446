"""Gives a save's shards names that the checkpoint's record and journals do not list, and that no file has."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from filesystems.errors import InvalidArgumentError

from ..core import limits
from ..formats.shared.base import WritableFormat
from .inventory import Inventory


class ShardNames(NamedTuple):
    """The names that the `count` shards of the checkpoint `name` have in each generation."""

    format: WritableFormat
    name: str
    shard_count: int

    def of(self, generation: int) -> list[str]:
        """The shards' names in one generation, in their order."""
        count = self.shard_count
        return [self.format.shard_name(self.name, number, count, generation) for number in range(count)]

    @property
    def usual(self) -> list[str]:
        """The names in the lowest generation, which is the count of shards: `c.data-00000-of-00001` for one."""
        return self.of(self.shard_count)

    def generation_after(self, earlier: set[str], found: Inventory) -> int:
        """Chooses the generation: one above those of the `earlier` shards, or the next whose names no file has.

        Past the highest that a name has room for, it starts again from the lowest that is free.
        """
        above = max(map(found.generation_of, earlier), default=0) + 1
        start = min(max(above, self.shard_count), limits.SHARDS + 1)
        for generation in itertools.chain(range(start, limits.SHARDS + 1), range(self.shard_count, start)):
            if earlier.isdisjoint(names := self.of(generation)) and not found.existing(names):
                return generation
        raise InvalidArgumentError(f"{self.shard_count} shards leave no names within the limit of {limits.SHARDS}")
