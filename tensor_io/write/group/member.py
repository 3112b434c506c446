"""Does each rank's side of a group's save: it hashes and writes what rank 0 has told it to."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from filesystems.internal import parallel

from ...core.tensors import Tensor
from ...distributed.collectives import Collectives
from ...distributed.group import Group, process_group_of
from ...distributed.rendezvous import Hear, Meeting
from ...formats.shared.extras import Extras
from .. import dedupe
from ..plan import Plan
from ..shards import ShardWriter
from . import shared_files
from .coordinator import Coordinator
from .exchange import Exchange, OtherRankFailedError


class Member:
    """One rank's share of the writing.

    With `has_digests` it hashes all its pieces beforehand, so that rank 0 can tell which have not changed.
    """

    def __init__(self, plan: Plan, group: Group, meeting: Meeting, coordinator: Coordinator, has_digests: bool) -> None:
        self._plan, self._group, self._meeting, self._coordinator = plan, group, meeting, coordinator
        self._pieces = plan.tensors
        self.digests: list[str | None] = []
        if has_digests:
            self.digests = dedupe.digests_of(plan.tensors)
            pairs = zip(self.digests, plan.tensors, strict=True)
            self._pieces = [dedupe.held_to(digest, piece) if digest else piece for digest, piece in pairs]

    def work(self, for_all: dict[str, Any], own: dict[str, Any]) -> None:
        """Carries out rank 0's orders, reports the results, and waits for the commit: steps 2 and 3."""
        self._for_all, self._own = for_all, own
        if self._plan.format.holds_slices:
            self._write_own_pieces()
        else:
            self._write_whole_tensors()

    def _hashes(self) -> list[str]:
        """Hashes the pieces that other ranks hold too, for rank 0 to compare."""
        known = self.digests or [None] * len(self._pieces)
        return [known[position] or dedupe.digest_of(self._pieces[position]) for position in self._own["hash"]]

    def _write_own_pieces(self) -> None:
        """Writes files of this rank's own pieces, for a format that holds slices. No data passes between ranks."""

        def commit(hear: Hear) -> None:
            hashes, results = zip(*hear(), strict=True)
            self._coordinator.require_equal(hashes)
            self._coordinator.commit_set(results)

        contents = [[self._pieces[position] for position in file["positions"]] for file in self._own["files"]]
        results = [
            entries and [(entry.offset, entry.size, entry.crc, entry.block_crcs.hex()) for entry in entries]
            for entries in self._write_files(contents, {})
        ]
        self._meeting.conclude((self._hashes(), results), commit)

    def _write_whole_tensors(self) -> None:
        """Sends this rank's pieces to their writers, and writes any files of whole tensors that it was given."""
        group, meeting = self._group, self._meeting
        collectives = Collectives(process_group_of(group), group.timeout)
        routes = self._for_all["exchange"], self._own["exchange"]
        exchange = Exchange(collectives, group.rank, group.size, self._pieces, *routes, self._plan.location.is_remote)
        contents = [exchange.tensors_of(file["number"]) for file in self._own["files"]]
        # This round also shows that all are ready: a collective that some rank never joins would spoil the group.
        meeting.agree(self._hashes(), self._coordinator.require_equal)
        try:
            if self._for_all["is_one_file"] and meeting.is_leader:
                return meeting.conclude(None, lambda hear: self._write_only_file(exchange, contents[0], hear))
            with exchange:
                results = self._write_files(contents, self._for_all["extras"], exchange.finish)
        except OtherRankFailedError:
            results = []  # the meeting raises that rank's error
        meeting.conclude(results, lambda hear: self._coordinator.commit_set(hear()))

    def _write_only_file(self, exchange: Exchange, tensors: list[Tensor], hear: Hear) -> None:
        """Writes and commits a checkpoint of one file, on rank 0."""

        def before_commit() -> list[Any]:
            exchange.finish()
            return hear()

        with exchange, self._plan.meter(tensors) as meter:
            write = self._plan.format.write_file
            self._coordinator.commit_one_file(
                lambda create, extras: write(create, tensors, extras, meter), before_commit
            )

    def _write_files(
        self, contents: Sequence[list[Tensor]], extras: Extras, then: Callable[[], object] = lambda: None
    ) -> list[Any]:
        """Writes this rank's files. Gives what the format gave for each, or None for one that was shared instead.

        Closing a local file waits for the disk. It goes on beside the next file, and the last one's beside `then`,
        so that ranks which go in step do not all wait.
        """
        beside, durable = self._plan.location.sibling, self._plan.options.durable
        writer = ShardWriter(self._plan.format, durable, self._for_all["like"] and beside(self._for_all["like"]))
        results: list[Any] = []
        to_close: list[Callable[[], object]] = []

        def write(order: dict[str, Any], tensors: list[Tensor]) -> None:
            target = beside(order["name"])
            if order["source"] and shared_files.share(order["source"], target, writer.like, durable):
                meter.add(sum(tensor.nbytes for tensor in tensors))
                results.append(None)
                return
            written, file = writer.stage(target, tensors, meter, extras)
            unfinished.callback(file.abort)
            # An upload holds its last parts in memory, and two at once would take too much.
            if target.is_remote:
                file.close()
            else:
                to_close.append(file.close)
            results.append(written)

        orders = zip(self._own["files"], contents, strict=True)
        steps: list[Callable[[], object]] = [*(functools.partial(write, *each) for each in orders), then]
        with self._plan.meter([each for tensors in contents for each in tensors]) as meter, ExitStack() as unfinished:
            for step in steps:
                together = [step, *to_close]
                to_close.clear()
                parallel.for_each(operator.call, together, 2)  # which takes the first in this thread
        if contents:
            writer.sync_names(self._plan.location.parent)
        return results
