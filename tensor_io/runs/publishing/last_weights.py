"""Keeps a publisher's one copy of the weights, which is both compared with the next version and written."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from filesystems.internal import parallel

from ...core.boxes import Cut
from ...core.dtypes import Array
from ...core.tensors import Tensor, chunks, copies_into, materialize, memory_threads
from ...formats.bundle import differences

PieceKey: TypeAlias = tuple[str, Cut | None]
_SMALLEST_PATCHED = 256  # bytes. A smaller piece is stored whole, so that reading it needs no earlier version


class LastWeights:
    """The pieces that this process has published last."""

    def __init__(self) -> None:
        self._copies: dict[PieceKey, Tensor] = {}

    def update(self, tensors: Sequence[Tensor], compares: bool) -> tuple[list[Tensor], dict[PieceKey, bytes]]:
        """Takes the tensors' values in place of the last. Gives the copies, and if it `compares`, their differences.

        A piece has no difference if it is new, or if that would take over half of its bytes.
        """
        old, self._copies = self._copies, {}
        copies: dict[PieceKey, Tensor] = {}
        found: dict[PieceKey, bytes] = {}
        alike = {(each.name, each.cut): each[:4] for each in tensors if each.dtype.is_raw}
        old = {key: copy for key, copy in old.items() if alike.get(key) == copy[:4]}  # the rest are freed now

        def take(tensor: Tensor) -> None:
            key = tensor.name, tensor.cut
            if (copy := old.get(key)) is None:
                copies[key] = tensor._replace(data=materialize(tensor))
                return
            copies[key] = copy
            assert isinstance(copy.data, np.ndarray)
            if (difference := _overwrite(copy.data, tensor, compares)) is not None:
                found[key] = difference

        # Only the caller's thread may fetch from a device, as in `Staging.snapshot`.
        on_host = sorted((each for each in tensors if not callable(each.data)), key=lambda each: -each.nbytes)
        parallel.for_each(take, on_host, memory_threads())
        parallel.for_each(take, [each for each in tensors if callable(each.data)], 1)
        self._copies = copies
        return [copies[each.name, each.cut] for each in tensors], found

    def free(self) -> None:
        """Drops the copies, so that the next update has no differences."""
        self._copies = {}


def _overwrite(copy: Array, tensor: Tensor, compares: bool) -> bytes | None:
    """Gives the copy the tensor's values. The result is their difference, if that is wanted and worth having."""
    bits = differences.bits_type(tensor.dtype)
    if not compares or bits is None or tensor.nbytes < _SMALLEST_PATCHED:
        for part, chunk in copies_into(copy, tensor):
            part[...] = chunk
        return None
    encoded: list[bytes] = []
    size = done = 0
    is_worth_it = True
    pairs = zip(differences.in_blocks([copy], bits), differences.in_blocks(chunks(tensor), bits), strict=True)
    for number, (old, new) in enumerate(pairs):
        if is_worth_it:
            encoded.append(differences.encode_and_update(number, old, new))
            size, done = size + len(encoded[-1]), done + new.nbytes
            is_worth_it = 2 * size <= done
        else:
            old[...] = new
    return b"".join(encoded) if is_worth_it else None
