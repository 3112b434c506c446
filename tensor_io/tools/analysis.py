"""Computes the statistics of a tensor, and the differences between two, in bounded memory."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ..core.dtypes import Array, DType, named
from ..read import values
from ..read.streaming import Streams

HISTOGRAM_BINS = 16


@dataclasses.dataclass
class Statistics:
    """A summary of a tensor's finite values, or of their magnitudes if they are complex.

    The histogram's bins span `min` to `max`. `nan` and `inf` count the other values.
    """

    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    nan: int = 0
    inf: int = 0
    histogram: list[int] = dataclasses.field(default_factory=list)


def _real(run: Array) -> Array:
    return np.abs(run).astype(np.float64) if run.dtype.kind == "c" else run.astype(np.float64)


@np.errstate(all="ignore")
def statistics(streams: Streams, name: str, dtype: DType) -> Statistics:
    """Gives the statistics of one tensor.

    A tensor too large to hold is read twice: its range must be known before the bins and the moments.
    """
    whole = streams.prefetched(name)

    def runs() -> Iterator[Array]:
        return map(_real, values.runs(streams.chunks(name) if whole is None else [whole], dtype))

    found = Statistics()
    low, high, count = math.inf, -math.inf, 0
    for run in runs():
        finite = run[np.isfinite(run)]
        nans = int(np.isnan(run).sum())
        found.nan += nans
        found.inf += len(run) - len(finite) - nans
        low, high, count = float(finite.min(initial=low)), float(finite.max(initial=high)), count + len(finite)
    if not count:
        return found
    # Working on values scaled to [-1, 1] around the middle keeps squares from overflowing or cancelling.
    middle, radius = low / 2 + high / 2, (high / 2 - low / 2) or 1.0
    bins = np.zeros(HISTOGRAM_BINS, np.int64)
    mean = squares = seen = 0.0
    for run in runs():
        scaled = (run[np.isfinite(run)] - middle) / radius
        if len(scaled):
            places = np.clip((scaled + 1) * HISTOGRAM_BINS / 2, 0, HISTOGRAM_BINS - 1).astype(np.intp)
            bins += np.bincount(places, minlength=HISTOGRAM_BINS)
            shift, total = float(scaled.mean()) - mean, seen + len(scaled)
            squares += float(scaled.var()) * len(scaled) + shift**2 * seen * len(scaled) / total
            mean, seen = mean + shift * len(scaled) / total, total
    found.min, found.max, found.histogram = low, high, bins.tolist()
    found.mean, found.std = middle + mean * radius, math.sqrt(squares / count) * radius
    return found


@dataclasses.dataclass
class Difference:
    """How two tensors of one shape differ."""

    count: int = 0  # of values beyond the tolerance
    largest: float | None = None  # absolute; infinite where one side is NaN; None for what is not a number
    at: int | None = None  # where, as a position in C order


def _as_float_and_rest(run: Array) -> tuple[Array, Any]:
    """Splits values into two parts that add up to each exactly, even to an integer that float64 would round."""
    floats = run.astype(np.result_type(run, np.float64))
    if run.dtype.kind not in "iu" or run.itemsize < 8:
        return floats, 0.0
    rest = np.where(np.abs(floats) < 2**53, 0, run % 2**11)  # float64 holds 53 of the 64 bits
    return (run - rest).astype(np.float64), rest.astype(np.float64)


def _gaps(a: Array, b: Array) -> Any:
    """Gives the absolute difference of each pair: 0 where both are NaN, and infinite where only one is."""
    if "c" in (a.dtype.kind, b.dtype.kind):  # a NaN in one part must not hide the other
        return np.hypot(_gaps(a.real, b.real), _gaps(a.imag, b.imag))
    (a, a_rest), (b, b_rest) = _as_float_and_rest(a), _as_float_and_rest(b)
    agree = (a == b) | (np.isnan(a) & np.isnan(b))
    gaps = np.abs(np.where(agree, 0, a - b) + (a_rest - b_rest))
    return np.where(np.isnan(gaps), np.inf, gaps)


@np.errstate(all="ignore")
def difference(
    first: Iterable[Array], second: Iterable[Array], types: tuple[DType, DType], atol: float, rtol: float
) -> Difference:
    """Compares two tensors, chunk by chunk.

    Two values agree if they are within `atol + rtol * |second|`, or both NaN.
    """
    found = Difference()
    position = 0
    for a, b in values.in_step(values.runs(first, types[0]), values.runs(second, types[1])):
        if not all(map(values.is_numeric, types)):
            comparable = a.dtype == b.dtype and not a.dtype.hasobject
            a, b = (each.view(f"V{each.itemsize}") if comparable else each.astype(object) for each in (a, b))
            found.count += int(np.sum(a != b))
            continue
        gaps = _gaps(a, b)
        finite = np.nan_to_num(b.astype(np.result_type(b, np.float64)), posinf=0, neginf=0)
        allowed = atol + rtol * np.abs(finite)
        found.count += int(np.sum((gaps > allowed) | np.isinf(gaps)))
        if gaps.max() > (found.largest or 0):
            found.largest, found.at = float(gaps.max()), position + int(gaps.argmax())
        position += len(a)
    return found


def differ_in_bytes(first: Iterable[Array], second: Iterable[Array]) -> bool:
    """Tells whether two streams of bytes differ. They must have the same length, but may be cut differently."""
    runs = (values.runs(each, named("uint8")) for each in (first, second))
    return not all(np.array_equal(a, b) for a, b in values.in_step(*runs))
