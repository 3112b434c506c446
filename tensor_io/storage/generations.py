"""Names for a save's shards that no earlier save of that checkpoint has used."""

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
        count = self.shard_count
        return [self.format.shard_name(self.name, number, count, generation) for number in range(count)]

    @property
    def usual(self) -> list[str]:
        """Those of the lowest generation, which is the count of shards: `c.data-00000-of-00001` for one."""
        return self.of(self.shard_count)

    def generation_after(self, earlier: set[str], found: Inventory) -> int:
        """One above the highest of the `earlier` shards, passing over any whose names other people's files have.

        Past the highest that a name has room for, it starts again from the lowest that is free.
        """
        above = max(map(found.generation_of, earlier), default=0) + 1
        start = min(max(above, self.shard_count), limits.SHARDS + 1)
        for generation in itertools.chain(range(start, limits.SHARDS + 1), range(self.shard_count, start)):
            if earlier.isdisjoint(names := self.of(generation)) and not found.existing(names):
                return generation
        raise InvalidArgumentError(f"{self.shard_count} shards leave no names within the limit of {limits.SHARDS}")
