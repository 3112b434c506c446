"""Does rank 0's side of a group's save: it decides who writes which files, and commits them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from filesystems.errors import FailedPreconditionError
from filesystems.internal import Location

from ...core import dtypes
from ...core.tensors import split_into_shards
from ...distributed.rendezvous import Hear
from ...formats.safetensors.index import WrittenShard
from ...formats.shared.base import Create, Entry
from ...formats.shared.extras import Extras
from ...storage.commit import Commit
from ..dedupe import Reuse
from ..plan import Plan
from ..shards import require_visible
from . import exchange, pieces, states
from .pieces import Copies, Piece
from .reports import Report
from .shared_files import Base, Shared, Unit


@dataclasses.dataclass
class _File:
    """One file of the checkpoint. It is `shared` if the step before has one with the same bytes."""

    units: Sequence[Unit]
    writer: int = 0
    shared: Shared | None = None

    @property
    def nbytes(self) -> int:
        """What its writer has to write."""
        return 0 if self.shared else sum(unit.nbytes for unit in self.units)


class Coordinator:
    """Leads one save. Every rank makes one, and only rank 0's is called. `stack` holds the open commit."""

    def __init__(
        self,
        plan: Plan,
        commit: Commit,
        stack: contextlib.ExitStack,
        reuse: Reuse | None = None,
        find_base: Callable[[], Location | None] = lambda: None,
    ) -> None:
        self._plan, self._commit, self._stack = plan, commit, stack
        self._reuse, self._find_base = reuse, find_base
        self._base: Base | None = None

    # 1. Hand out the work

    def hand_out(self, reports: list[Report]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """Checks the reports, locks the path, and plans the files. Gives the orders for all, and each rank's own."""
        plan, size = self._plan, len(reports)

        # Join the states, and find who holds each piece of each tensor.
        self._extras = states.joined_extras(reports)
        by_tensor = pieces.pieces_of([report.offers for report in reports], states.common_buffers(reports))
        for name in self._extras.get("ties", ()):
            del by_tensor[name]
        self._copies = Copies((piece for parts in by_tensor.values() for piece in parts), size)

        # Put the pieces into files, and give each file a writer.
        if self._reuse:
            digests = [report.digests for report in reports]
            self._base = self._stack.enter_context(Base(plan, self._reuse, self._find_base(), digests))
        if plan.format.holds_slices:
            self._files = self._own_pieces(by_tensor, size)
        else:
            self._files = self._whole_tensors(by_tensor, size)
        if self._base:
            self._extras["digests"] = self._base.new_digests

        # Take the lock, and name the files. `like` is the file whose permissions they take.
        is_one_file = len(self._files) == 1 and not (plan.format.always_has_record or self._base)
        self._stack.enter_context(self._commit)
        self._places, like = ([plan.location], None) if is_one_file else self._begin()

        # Write the orders: each rank is told which of its pieces to hash, and which files to write.
        for_all: dict[str, Any] = {"is_one_file": is_one_file, "like": like and like.name}
        for_each: list[dict[str, Any]] = [{"hash": positions, "files": []} for positions in self._copies.to_hash]
        for number, (file, place) in enumerate(zip(self._files, self._places, strict=True)):
            order = {"number": number, "name": place.name, "source": file.shared and file.shared.source}
            if plan.format.holds_slices:
                order["positions"] = [unit.pieces[0].holders[file.writer] for unit in file.units]
            for_each[file.writer]["files"].append(order)
        if not plan.format.holds_slices:
            routes = exchange.routes(
                [(file.writer, [unit.pieces for unit in file.units]) for file in self._files], size
            )
            for_all |= {
                "exchange": routes[0],
                "extras": {} if self._base else plan.format.extras_for_shard(self._extras),
            }
            for orders, own in zip(for_each, routes[1], strict=True):
                orders["exchange"] = own
        return for_all, for_each

    def _begin(self) -> tuple[list[Location], Location | None]:
        self._commit.begin(self._plan.format, len(self._files))
        self._extras |= self._plan.late_extras()
        return self._commit.hand_out()

    def _own_pieces(self, by_tensor: dict[str, list[Piece]], size: int) -> list[_File]:
        """Plans the files of a format that holds slices: each rank writes pieces that it has."""
        shares = pieces.share_out([piece for parts in by_tensor.values() for piece in parts], size)
        files = [
            file
            for rank, share in enumerate(shares)
            for file in self._laid_out([Unit.of_piece(p) for p in share], rank)
        ]
        return files or [_File([])]

    def _whole_tensors(self, by_tensor: dict[str, list[Piece]], size: int) -> list[_File]:
        """Plans the files of any other format: a few ranks write whole tensors, about as many bytes each."""
        files = self._laid_out([Unit.of_tensor(parts) for parts in by_tensor.values()], 0) or [_File([])]
        count = min(size, exchange.MOST_WRITERS)
        loads = {number * size // count: 0 for number in range(count)}  # far apart, and so on different hosts
        for file in sorted(files, key=lambda file: -file.nbytes):
            file.writer = min(loads, key=loads.__getitem__)
            loads[file.writer] += file.nbytes
        return files

    def _laid_out(self, units: list[Unit], writer: int) -> list[_File]:
        """Splits units into files for one writer, reusing those of the step before where it can."""
        if self._base:
            return [_File(part, writer, shared) for part, shared in self._base.lay_out(units)]
        return [_File(part, writer) for part in split_into_shards(units, self._plan.options.shard_bytes)]

    # 3. Commit

    def require_equal(self, hashes_by_rank: Sequence[Sequence[str]]) -> None:
        """Refuses the save unless all ranks that hold a piece have the same bytes in it."""
        self._copies.require_equal(hashes_by_rank)

    def commit_set(self, results_by_rank: Sequence[Sequence[Any]]) -> None:
        """Checks that the ranks' files are there, and writes the record that commits them.

        A rank's results are, for each of its files, what `Member` made of it; None for one that it has shared.
        """
        results = list(map(iter, results_by_rank))
        made = [next(results[file.writer]) for file in self._files]
        written = [self._written(file, result) for file, result in zip(self._files, made, strict=True)]
        holds_slices = self._plan.format.holds_slices
        try:
            require_visible(self._places, [sum(e.size for e in each) if holds_slices else None for each in written])
        except FailedPreconditionError:
            self._commit.require_lock()
            raise
        if self._base:
            self._base.require_unchanged()
        files = self._commit.finish(self._plan.record_of(self._commit, written, self._extras))
        if self._base:
            outcomes = [result is None for file, result in zip(self._files, made, strict=True) if file.shared]
            self._base.note_saved(files, outcomes)
        self._end()

    def _written(self, file: _File, result: Any) -> Any:
        """Turns a writer's result back into what the format's `write_file` gave there."""
        if result is None and file.shared:
            return file.shared.written
        if not self._plan.format.holds_slices:
            return WrittenShard(*result)
        offers = [unit.pieces[0].offer for unit in file.units]
        return [
            Entry(name, dtypes.named(dtype), shape, cut, offset, size, crc, bytes.fromhex(block_crcs))
            for (name, dtype, shape, cut, _), (offset, size, crc, block_crcs) in zip(offers, result, strict=True)
        ]

    def commit_one_file(self, write: Callable[[Create, Extras], object], before_commit: Hear) -> None:
        """Commits a checkpoint of one file, which rank 0 writes itself.

        Closing that file is the commit, so `before_commit` is called just before, to hear that no rank has failed.
        """

        def write_file(create: Create, more_extras: Extras) -> None:
            def create_gated(size: int | None) -> Any:
                file = create(size)
                check_lock = file.before_commit

                def hear_and_check_lock() -> None:
                    before_commit()
                    check_lock()

                file.before_commit = hear_and_check_lock
                return file

            write(create_gated, self._extras | self._plan.late_extras() | more_extras)

        self._commit.write_one_file(write_file)
        self._end()

    def _end(self) -> None:
        self._stack.close()
        self._plan.after_commit()
