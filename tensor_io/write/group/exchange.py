"""Sends the pieces of tensors to the ranks that write them whole, as safetensors needs.

The ranks go in step. In each round, a sum tells all which batch of blocks each writer wants next, and one all-to-all
brings those batches. A writer starts a round whenever its format asks for more, so nothing waits in memory. The other
ranks serve until no writer wants any more.

What a piece has of one block after another is its own bytes in order, so a sender only reads on.
"""

from __future__ import annotations

import contextlib
import functools
import math
import signal
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from filesystems.errors import AbortedError
from filesystems.internal import as_bytes

from ...core import boxes, dtypes
from ...core.boxes import Box, Overlap
from ...core.dtypes import Array
from ...core.tensors import Tensor, chunks
from ...distributed.collectives import Collectives
from .pieces import Offer, Piece

# A rank may have to serve every writer in one round, and holds a chunk of a piece for each. These bound its memory.
MOST_WRITERS = 16
_ROUND_BYTES = 32 << 20  # for all writers together
_LARGEST_BATCH = 16 << 20
_LARGEST_BATCH_TO_UPLOAD = 8 << 20  # an upload holds parts of its own
_BLOCK_BYTES = _ROUND_BYTES // MOST_WRITERS


class OtherRankFailedError(AbortedError):
    """Another rank has failed during the exchange. It will say why at the meeting."""


def routes(files: Sequence[tuple[int, Sequence[Sequence[Piece]]]], size: int) -> tuple[Any, list[Any]]:
    """Rank 0 turns each file's writer, and its tensors' pieces, into what `Exchange` needs: for all, and for each."""
    for_all: list[Any] = []
    for_each: list[Any] = [{"sends": [], "receives": []} for _ in range(size)]
    for number, (writer, tensors) in enumerate(files):
        firsts = [parts[0].offer for parts in tensors]
        for_all.append((writer, [(first.name, first.dtype, first.shape) for first in firsts]))
        for place, parts in enumerate(tensors):
            for piece in parts:
                sender = writer if writer in piece.holders else min(piece.holders)
                for_each[sender]["sends"].append((number, place, piece.holders[sender]))
                for_each[writer]["receives"].append((number, place, sender, piece.offer.cut))
    return for_all, for_each


@contextlib.contextmanager
def _holding_back_ctrl_c() -> Iterator[None]:
    """Delays Ctrl-C to the block's end. A rank that left between two collectives would spoil the process group."""
    handler, held = signal.getsignal(signal.SIGINT), []
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])


class _Block(NamedTuple):
    place: int  # of its tensor in the file
    box: Box


class _Stream:
    """A piece's bytes, from its start."""

    def __init__(self, piece: Tensor) -> None:
        self._chunks, self._left = chunks(piece), piece.nbytes
        self._chunk = np.empty(0, np.uint8)

    def read(self, size: int) -> Array:
        """The next bytes. They are a view of the piece's own memory where that is laid out so."""
        parts, self._left = [], self._left - size
        while size:
            if not len(self._chunk):
                self._chunk = np.frombuffer(as_bytes(next(self._chunks)), np.uint8)
            parts.append(self._chunk[:size])
            self._chunk, size = self._chunk[size:], size - len(parts[-1])
        if not self._left:
            self._chunk = np.empty(0, np.uint8)
            next(self._chunks, None)  # at its end, a source checks that it has not changed
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


class Exchange:
    """One rank's side of the exchange. Leaving its `with` block serves the others to the end, or tells of a failure."""

    def __init__(
        self,
        collectives: Collectives,
        rank: int,
        size: int,
        pieces: Sequence[Tensor],
        for_all: Any,
        own: Any,
        is_upload: bool,
    ) -> None:
        self._collectives, self._rank, self._size = collectives, rank, size
        self._files = [[_whole(*each) for each in tensors] for _, tensors in for_all]
        self._writers = sorted({writer for writer, _ in for_all})
        self._batch_bytes = min(
            _ROUND_BYTES // len(self._writers), _LARGEST_BATCH_TO_UPLOAD if is_upload else _LARGEST_BATCH
        )
        # Both by file and place, and in the same order on a sender as on its writer.
        self._sends: dict[tuple[int, int], list[tuple[Tensor, Box]]] = {}
        self._receives: dict[tuple[int, int], list[tuple[int, Box]]] = {}
        for number, place, position in own["sends"]:
            self._sends.setdefault((number, place), []).append((pieces[position], Offer.of(pieces[position]).box))
        for number, place, sender, cut in own["receives"]:
            box = Offer("", "", self._files[number][place].shape, cut, 0).box
            self._receives.setdefault((number, place), []).append((sender, box))
        self._batches_of = functools.lru_cache(2 * MOST_WRITERS)(self._cut_into_batches)
        self._outgoing = np.zeros(self._batch_bytes * len(self._writers), np.uint8)
        self._streams: dict[int, _Stream] = {}  # by the id of a piece
        self._at_hand: tuple[tuple[int, int] | None, dict[_Block, Array]] = None, {}
        self._error: BaseException | None = None  # of this rank's, which the next round makes known
        self._is_over = False

    # For a writer

    def tensors_of(self, number: int) -> list[Tensor]:
        """A file's tensors. Reading them fetches their pieces, and is for this thread alone."""
        blocks: list[list[tuple[int, _Block]]] = [[] for _ in self._files[number]]
        for batch_number, batch in enumerate(self._batches_of(number)):
            for block in batch:
                blocks[block.place].append((batch_number, block))
        pairs = zip(self._files[number], blocks, strict=True)
        return [tensor._replace(data=functools.partial(self._read, number, own)) for tensor, own in pairs]

    def _read(self, number: int, blocks: list[tuple[int, _Block]]) -> Iterator[Array]:
        for batch_number, block in blocks:
            if self._at_hand[0] != (number, batch_number):
                self._round((number, batch_number))
            yield self._at_hand[1][block]

    def _cut_into_batches(self, number: int) -> list[list[_Block]]:
        """A file's tensors in blocks, in the order of their bytes, and many small ones to a batch."""
        batches: list[list[_Block]] = []
        room = 0
        for place, tensor in sorted(enumerate(self._files[number]), key=lambda each: -each[1].dtype.itemsize):
            for box in boxes.blocks(tensor.shape, tensor.dtype.itemsize, _BLOCK_BYTES):
                nbytes = boxes.volume(box) * tensor.dtype.itemsize
                if nbytes > room:
                    batches.append([])
                    room = self._batch_bytes
                batches[-1].append(_Block(place, box))
                room -= nbytes
        return batches

    # For every rank

    def finish(self) -> None:
        """Serves the writers until none wants any more. It returns only if no rank has failed."""
        while not self._is_over:
            self._round(None)

    def _round(self, wanted: tuple[int, int] | None) -> None:
        """Takes part in one round. `wanted` is the file and batch that this rank asks for; None only serves."""
        with _holding_back_ctrl_c():
            self._whole_round(wanted)

    def _whole_round(self, wanted: tuple[int, int] | None) -> None:
        self._is_over = True  # unless the round goes through
        # Row 0 counts the ranks that have failed. Each writer has a further row, for the file and batch that it wants.
        status = np.zeros((1 + len(self._writers), 2), np.int64)
        status[0, 0] = self._error is not None
        if wanted:
            status[1 + self._writers.index(self._rank)] = wanted[0] + 1, wanted[1]  # a 0 wants nothing
        (failures, _), *wishes = self._collectives.sum(status).tolist()
        if failures:
            raise self._error or OtherRankFailedError("another rank has failed")
        pairs = zip(self._writers, wishes, strict=True)
        asked = {writer: (number - 1, batch) for writer, (number, batch) in pairs if number}
        if not asked:
            return
        arriving = self._arriving(*wanted) if wanted else []
        received_sizes = [0] * self._size
        for sender, _, _, nbytes in arriving:
            received_sizes[sender] += nbytes if sender != self._rank else 0
        sent_sizes, kept = self._pack(asked)
        received = self._collectives.all_to_all(self._outgoing[: sum(sent_sizes)], sent_sizes, received_sizes)
        self._is_over = False
        if self._error:  # which is raised once the others know
            self._round(None)
        if wanted:
            self._at_hand = wanted, self._unpacked(wanted[0], arriving, received, iter(kept))

    def _pack(self, asked: dict[int, tuple[int, int]]) -> tuple[list[int], list[Array]]:
        """Puts what this rank has of each writer's batch in `_outgoing`.

        Gives how many bytes are for each rank, and the runs for this rank's own batch, which go nowhere.
        """
        runs, sizes = [], [0] * self._size
        for writer, (number, batch) in asked.items():
            for place, block in self._batches_of(number)[batch]:
                for piece, box in self._sends.get((number, place), ()):
                    if common := boxes.overlap(block, box):
                        nbytes = boxes.volume(common.in_box) * piece.dtype.itemsize
                        runs.append((writer, piece, not any(axis.start for axis in common.in_box), nbytes))
                        sizes[writer] += nbytes if writer != self._rank else 0
        kept, at = [], 0
        try:
            for writer, piece, is_first, nbytes in runs:
                if is_first:  # a store that needs the checksums first makes a writer ask twice
                    self._streams[id(piece)] = _Stream(piece)
                run = self._streams[id(piece)].read(nbytes)
                if writer == self._rank:
                    kept.append(run)
                else:
                    self._outgoing[at : at + nbytes] = run
                    at += nbytes
        except BaseException as error:  # the others are in the collective already, so it must go ahead
            self._error = error
        return sizes, kept

    def _arriving(self, number: int, batch: int) -> list[tuple[int, _Block, Overlap, int]]:
        """The runs that make a batch, in the order in which they come: each with its sender, place and size."""
        runs = [
            (sender, block, common, boxes.volume(common.in_box) * self._files[number][block.place].dtype.itemsize)
            for block in self._batches_of(number)[batch]
            for sender, box in self._receives[number, block.place]
            if (common := boxes.overlap(block.box, box))
        ]
        return sorted(runs, key=lambda run: run[0])

    def _unpacked(
        self, number: int, arriving: list[tuple[int, _Block, Overlap, int]], received: Array, kept: Iterator[Array]
    ) -> dict[_Block, Array]:
        """Puts the blocks of a batch together, from the runs that were received and those that this rank has kept."""
        blocks: dict[_Block, Array] = {}
        for sender, block, common, nbytes in arriving:
            storage, shape = self._files[number][block.place].dtype.storage, boxes.shape_of(block.box)
            if sender == self._rank:
                run = next(kept)
            else:
                run, received = received[:nbytes], received[nbytes:]
            values = run.view(storage).reshape(boxes.shape_of(common.in_result))
            if values.shape == shape:
                blocks[block] = values
            else:
                if block not in blocks:
                    blocks[block] = np.empty(shape, storage)
                blocks[block][boxes.as_index(common.in_result)] = values
        return blocks

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._error = self._error or error
        self.finish()


def _whole(name: str, dtype_name: str, shape: Sequence[int]) -> Tensor:
    """A tensor that has no data yet."""
    dtype = dtypes.named(dtype_name)
    return Tensor(name, dtype, tuple(shape), math.prod(shape) * dtype.itemsize, np.empty(0))
