"""Gives a tensor's values as flat runs that NumPy computes with, in bounded memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from ..core.dtypes import Array, DType, of_numpy
from ..frameworks.base import as_numpy

_VALUES_AT_ONCE = 1 << 20


def is_numeric(dtype: DType) -> bool:
    """Whether NumPy can compute with values of this type: booleans, integers, floats and complex numbers."""
    return dtype.is_raw and dtype.storage.kind in "biufc" and not dtype.needs_upgrade


def is_inexact(dtype: DType) -> bool:
    """Whether the type is a float, real or complex."""
    return dtype.is_float or dtype.storage.kind == "c"


def runs(chunks: Iterable[Array], dtype: DType) -> Iterator[Array]:
    """Cuts a tensor's chunks into flat runs of values, or of bits where NumPy cannot tell their values."""
    dtype = of_numpy(dtype.storage) if dtype.needs_upgrade else dtype
    for chunk in chunks:
        flat = as_numpy(chunk.reshape(-1), dtype)
        for start in range(0, len(flat), _VALUES_AT_ONCE):
            run = flat[start : start + _VALUES_AT_ONCE]
            yield run.astype(np.float32) if dtype.from_ml_dtypes else run


def in_step(*tensors: Iterator[Array]) -> Iterator[list[Array]]:
    """Cuts the runs of tensors of one size to equal lengths. Each is read to its end, where damage may be raised."""
    none = np.empty(0)
    rests = [none] * len(tensors)
    while True:
        rests = [rest if len(rest) else next(more, none) for rest, more in zip(rests, tensors, strict=True)]
        if not (size := min(map(len, rests))):
            return
        yield [rest[:size] for rest in rests]
        rests = [rest[size:] for rest in rests]
