"""Packs and unpacks values of under eight bits. In memory each has a byte; packed, the first takes the lowest bits."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from .dtypes import Array


def unpack(packed: Array, bits: int = 4) -> Array:
    """Gives each value of `bits` bits a byte of its own, which widens the last axis."""
    count = 8 // bits
    values = np.empty((*packed.shape[:-1], packed.shape[-1] * count), np.uint8)
    for place in range(count):
        values[..., place::count] = (packed >> place * bits) & ((1 << bits) - 1)
    return values


def pack(values: Array) -> Array:
    """Puts two 4-bit values in each byte, which halves the last axis."""
    values = values.view(np.uint8)
    packed: Array = (values[..., ::2] & 0xF) | (values[..., 1::2] << 4)
    return packed


def pack_runs(runs: Iterable[Array]) -> Iterator[Array]:
    """Packs a stream of 4-bit values. The runs may have any length, but must have an even number of values in all."""
    odd_one: Array = np.empty(0, np.uint8)
    for run in runs:
        values = run.reshape(-1).view(np.uint8)
        values = np.concatenate([odd_one, values]) if len(odd_one) else values
        even = len(values) & ~1
        yield pack(values[:even])
        odd_one = values[even:].copy()
