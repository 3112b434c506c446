"""A save by all members of a group. Rank 0 hands out the work and commits; it never sees another rank's data."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from filesystems.errors import OpError
from filesystems.location import Location

from .. import dtypes, records, structure
from ..formats import BUNDLE
from ..formats.base import Extras
from ..formats.bundle.index import Entry, encode_index
from ..plan import Plan
from ..structure import Ref
from . import shards
from .group import Group
from .meeting import Meeting


def _meeting(group: Group, location: Location) -> Meeting:
    return Meeting(group, "save", location.absolute().sibling(records.checkpoint_name(location.name)))


def withdraw(group: Group, location: Location, error: OpError) -> None:
    """Tells the others that this rank's state cannot be saved."""
    with contextlib.suppress(OpError), _meeting(group, location):
        raise error


def _merged_extras(reports: list[dict[str, Any]]) -> Extras:
    """Ranks may hold different parts of the state, as pipeline stages do. The lowest rank's plain values count."""
    extras: Extras = functools.reduce(lambda merged, report: report["extras"] | merged, reports, {})
    if "structure" in extras:
        trees = (
            structure.decode(report["extras"]["structure"])
            if "structure" in report["extras"]
            else {name: Ref(name) for name, *_ in report["offers"]}
            for report in reports
        )
        extras["structure"] = structure.encode(functools.reduce(structure.merge, trees))
    return extras


class Coordinator:
    """Rank 0's side. `stack` holds the claim on the name."""

    def __init__(self, plan: Plan, timeout: float, stack: contextlib.ExitStack) -> None:
        self._plan = plan
        self._timeout = timeout
        self._stack = stack

    def hand_out(self, reports: list[dict[str, Any]]) -> list[Any]:
        assigned = shards.assign([report["offers"] for report in reports])
        self._offers = [[report["offers"][n] for n in mine] for report, mine in zip(reports, assigned, strict=True)]
        self._claim = self._stack.enter_context(self._plan.claim(self._timeout))
        self._extras = _merged_extras(reports) | self._plan.late_extras()
        self._count = self._claim.choose_count(BUNDLE, len(reports))
        return [(self._claim.shard(BUNDLE, rank, self._count).name, mine) for rank, mine in enumerate(assigned)]

    def collect(self, placements: list[list[Any]]) -> None:
        self._entries: list[list[Entry]] = [
            [
                (name, dtypes.named(dtype), tuple(shape), cut and tuple(map(tuple, cut)), offset, size, crc)
                for (name, dtype, shape, cut, _), (offset, size, crc) in zip(offers, placed, strict=True)
            ]
            for offers, placed in zip(self._offers, placements, strict=True)
        ]
        files = [self._claim.shard(BUNDLE, rank, self._count) for rank in range(len(placements))]
        shards.require_visible(files, self._entries)

    def commit(self) -> None:
        encode = functools.partial(encode_index, self._entries, extras=self._extras)
        self._claim.commit_shards(BUNDLE, len(self._entries), self._count, encode)
        self._stack.close()
        self._plan.after_commit()


def write_together(plan: Plan, group: Group) -> None:
    with contextlib.ExitStack() as stack, _meeting(group, plan.location) as meeting:
        coordinator = Coordinator(plan, group.timeout, stack)
        report = {"offers": list(map(shards.offer, plan.tensors)), "extras": plan.extras}
        name, positions = meeting.distribute(report, coordinator.hand_out)
        mine = [plan.tensors[position] for position in positions]
        with plan.meter(sum(tensor.nbytes for tensor in mine)) as meter:
            entries = shards.write_shard(plan.location.sibling(name), mine, plan.durable, meter)
        meeting.agree([entry[4:] for entry in entries], coordinator.collect)
        meeting.announce(coordinator.commit)
