"""Adapts Dask's arrays. Workers write a bundle (see write/dask.py); other formats stream through the client."""

from __future__ import annotations

from typing import Any

import dask.array
import numpy as np

from filesystems.errors import InvalidArgumentError

from ..core import dtypes
from ..core.boxes import Shape
from ..core.dtypes import Array, DType
from .base import Fetcher, Framework, Part, Target, as_numpy


class DaskAdapter(Framework):
    """Saves a Dask array by computing one slice at a time. Such an array cannot be filled."""

    name = "dask"

    def describe(self, value: Any) -> tuple[DType, Shape]:
        if not isinstance(value, dask.array.Array) or value.dtype.hasobject:
            raise InvalidArgumentError(f"is a {type(value).__name__}, not a dask array of numbers")
        if any(size != size for size in value.shape):
            raise InvalidArgumentError("has chunks of unknown size: call compute_chunk_sizes first")
        return dtypes.of_numpy(value.dtype), tuple(map(int, value.shape))

    def parts(self, value: Any) -> list[Part]:
        return [Part(None, Fetcher(lambda index: np.asarray(value[index].compute(), value.dtype)))]

    def target(self, value: Any) -> Target:
        raise InvalidArgumentError("is a dask array, which cannot be filled: load with framework='dask' instead")

    def wrap(self, array: Array, dtype: DType) -> Any:
        return as_numpy(array, dtype)


ADAPTER = DaskAdapter()
