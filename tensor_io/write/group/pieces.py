"""Checks that the pieces of tensors which the ranks hold fit together, and chooses who writes each."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

from filesystems.errors import InvalidArgumentError

from ...core import boxes
from ...core.boxes import Box, Cut, Shape
from ...core.notices import some
from ...core.tensors import Tensor

WAYS_TO_DIFFER = (
    "If it is each rank's own, wrap it, or the object that it is part of, in tensor_io.PerRank. "
    "If it is each rank's part of one tensor, give it as a tensor_io.Shard. "
    "For buffers and pipeline stages, give the modules and optimizers themselves, and not their state dicts; "
    "stages need distinct names for their layers"
)


class Offer(NamedTuple):
    """A tensor, or a slice of one, that a rank could write."""

    name: str
    dtype: str
    shape: Shape  # of the whole tensor
    cut: Cut | None
    nbytes: int

    @classmethod
    def of(cls, tensor: Tensor) -> Offer:
        return cls(tensor.name, tensor.dtype.name, tensor.shape, tensor.cut, tensor.nbytes)

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> Offer:
        name, dtype, shape, cut, nbytes = fields
        return cls(name, dtype, tuple(shape), cut and tuple(map(tuple, cut)), nbytes)

    @property
    def box(self) -> Box:
        """The part of the whole tensor that it covers."""
        return (self.cut and boxes.from_cut(self.cut, self.shape)) or boxes.whole(self.shape)


@dataclasses.dataclass(slots=True)
class Piece:
    """An offer with all who make it. `holders` maps their ranks, rising, to its position among each one's offers."""

    offer: Offer
    holders: dict[int, int]

    @property
    def name(self) -> str:
        return self.offer.name

    @property
    def nbytes(self) -> int:
        return self.offer.nbytes


def pieces_of(offers_by_rank: Sequence[Sequence[Offer]], buffers: Container[str]) -> dict[str, list[Piece]]:
    """Groups the ranks' offers into each tensor's pieces, and refuses any that do not cover it exactly.

    A buffer may differ by rank, so only the lowest rank that holds a piece of one counts as its holder.
    """
    by_cut: dict[str, dict[Cut | None, Piece]] = {}
    for rank, offers in enumerate(offers_by_rank):
        for position, offer in enumerate(offers):
            pieces = by_cut.setdefault(offer.name, {})
            first = next(iter(pieces.values()), None)
            if first and (first.offer.dtype != offer.dtype or first.offer.shape != offer.shape):
                forms = f"{first.offer.dtype}{list(first.offer.shape)} on rank {min(first.holders)}"
                forms += f", but {offer.dtype}{list(offer.shape)} on rank {rank}"
                raise InvalidArgumentError(f"tensor {offer.name!r} is {forms}. {_advice(offer.name)}")
            if offer.cut not in pieces:
                pieces[offer.cut] = Piece(offer, {rank: position})
            elif offer.name not in buffers:
                pieces[offer.cut].holders.setdefault(rank, position)
    found = {name: list(pieces.values()) for name, pieces in by_cut.items()}
    for name, parts in found.items():
        if not boxes.tiles([part.offer.box for part in parts], parts[0].offer.shape):
            raise InvalidArgumentError(f"the ranks' slices of tensor {name!r} leave a gap, or overlap")
    return found


def _advice(name: str) -> str:
    return "Give each rank's side file a name of its own" if name.startswith(".files/") else WAYS_TO_DIFFER


def share_out(pieces: Iterable[Piece], size: int) -> list[list[Piece]]:
    """The pieces that each rank writes, in its own order. One that several hold goes to the least loaded of them."""
    loads = [0] * size
    shares: list[list[Piece]] = [[] for _ in loads]
    for piece in sorted(pieces, key=lambda piece: (len(piece.holders), -piece.nbytes)):
        rank = min(piece.holders, key=loads.__getitem__)
        loads[rank] += piece.nbytes
        shares[rank].append(piece)
    return [sorted(share, key=lambda piece: piece.holders[rank]) for rank, share in enumerate(shares)]


class Copies:
    """The pieces that several ranks hold. Only one is stored, so all must be equal.

    Attributes:
        to_hash: for each rank, the positions of its offers whose hashes `require_equal` needs.
    """

    def __init__(self, pieces: Iterable[Piece], size: int) -> None:
        self._pieces = [piece for piece in pieces if len(piece.holders) > 1 and piece.nbytes]
        self.to_hash: list[list[int]] = [[] for _ in range(size)]
        for piece in self._pieces:
            for rank, position in piece.holders.items():
                self.to_hash[rank].append(position)

    def require_equal(self, hashes_by_rank: Sequence[Sequence[str]]) -> None:
        """Refuses a piece whose holders' hashes differ. Each rank's hashes are in the order of its `to_hash`."""
        hashes, differing = list(map(iter, hashes_by_rank)), dict[str, str]()
        for piece in self._pieces:
            (first, wanted), *others = [(rank, next(hashes[rank])) for rank in piece.holders]
            other = next((rank for rank, found in others if found != wanted), None)
            if other is not None:
                differing.setdefault(piece.name, f"rank {first} and rank {other}")
        if differing:
            name, *more = differing
            further = f", as do {some(more, 3)}" if more else ""
            raise InvalidArgumentError(f"tensor {name!r} differs between {differing[name]}{further}. {_advice(name)}")
