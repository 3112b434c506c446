"""Changing a tensor's type, for `convert` and `load`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from filesystems.errors import InvalidArgumentError

from . import boxes, dtypes
from .dtypes import Array, DType
from .tensors import BLOCK_BYTES

_SHORT_NAMES = {
    "fp16": "float16",
    "f16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "f32": "float32",
}


def float_type(wanted: Any, option: str) -> DType:
    """From a name, or any framework's object for it."""
    name = wanted if isinstance(wanted, str) else getattr(wanted, "__name__", getattr(wanted, "name", str(wanted)))
    name = str(name).removeprefix("torch.").lower()
    dtype = dtypes.BY_NAME.get(_SHORT_NAMES.get(name, name))
    if dtype is None or not dtype.is_float:
        raise InvalidArgumentError(
            f"{option} must be a float type such as float32, float16 or bfloat16, not {wanted!r}"
        )
    return dtype


def is_castable(old: DType, new: DType) -> bool:
    """Floats to floats, and integers to integers: any other cast changes what the values mean."""
    are_integers = all(each.name.startswith(("int", "uint")) and not each.from_ml_dtypes for each in (old, new))
    return are_integers or (old.is_float and new.is_float)


def cast(array: Array, old: DType, new: DType, on_overflow: Callable[[], object]) -> Array:
    """From one storage type to the other."""
    values, out = array.view(old.numpy), np.empty(array.shape, new.numpy)
    for index in map(boxes.as_index, boxes.blocks(array.shape, 8, BLOCK_BYTES)):
        with np.errstate(all="ignore"):
            # The types of ml_dtypes do not cast to each other.
            wide = values[index].astype(np.float32) if old.from_ml_dtypes else values[index]
            out[index] = result = wide.astype(new.numpy)
            if (np.isfinite(wide) & ~np.isfinite(result) if new.is_float else wide != result).any():
                on_overflow()
    return out.view(new.storage)
