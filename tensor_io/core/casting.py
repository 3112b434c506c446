"""Changes a tensor's type for `convert` and `load`, and finds the values that a cast would spoil."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from filesystems.errors import InvalidArgumentError

from . import boxes, dtypes
from .boxes import Shape
from .dtypes import Array, DType
from .names import last_words
from .tensors import BLOCK_BYTES

_SHORT_NAMES = {
    "fp16": "float16",
    "f16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "f32": "float32",
}
_COUNT_WORD = re.compile(
    r"\w*(step|epoch)s?|(n|num)?(count|counter|iter|iteration)s?|(n|num)?(tokens|samples|examples|batches|updates)"
    r"|n|num|t|it|itr|seen"
)
_SECOND_MOMENT = re.compile(  # a whole part of a name
    r"\w*(exp_avg_sq|exp_inf|square_avg|acc_delta|absmax|accum|velocit|second_moment|sum_of_squares)\w*"
    r"|nu(_max)?|v(_?hat|_row|_col)?|(row|col)_var|sum|rms|Adam_1|RMSProp|Adagrad"
)
_OPTIMIZER = re.compile(r"opt(_state)?|\w*optim(?!i[sz]ed|al|um)\w*", re.I)
_FIRST_MOMENT = re.compile(r"exp_avg|m|mu|_?momentum\w*")
_SMALLEST_MOMENT = np.finfo(np.float32).tiny  # below it, any optimizer's epsilon outweighs it
_SURELY_COUNTED = 256  # a learned value is hardly ever both whole and larger
_LARGEST_COUNT = 2**53  # above it, every float is a whole number


def float_type(wanted: Any, option: str) -> DType:
    """Gives the float type for a name, or for any framework's object for it. `option` names it in an error."""
    name = wanted if isinstance(wanted, str) else getattr(wanted, "__name__", getattr(wanted, "name", str(wanted)))
    name = str(name).removeprefix("torch.").lower()
    dtype = dtypes.BY_NAME.get(_SHORT_NAMES.get(name, name))
    if dtype is None or not dtype.is_float:
        raise InvalidArgumentError(
            f"{option} must be a float type such as float32, float16 or bfloat16, not {wanted!r}"
        )
    return dtype


def is_castable(old: DType, new: DType) -> bool:
    """Tells whether both are floats, or both are integers. Any other cast changes what the values mean."""
    are_integers = all(each.name.startswith(("int", "uint")) and not each.from_ml_dtypes for each in (old, new))
    return are_integers or (old.is_float and new.is_float)


def is_exact(old: DType, new: DType) -> bool:
    """Whether every value is sure to survive the cast, so that none need be looked at."""
    if new.is_float:
        return new.itemsize > old.itemsize and (old.name, new.name) != ("float8_e8m0fnu", "float16")
    return bool(np.can_cast(old.storage, new.storage))


def overflows(values: Array, result: Array, new: DType) -> bool:
    """Whether `result`, which is `values` in the new type, differs from them by more than a float's rounding."""
    if new.plain.name.startswith(("int", "uint")):
        return bool((values != result).any())
    if new.plain.name == "float4_e2m1fn":  # it has neither Inf nor NaN, and gives its largest value, 6, instead
        return not (np.abs(values) < 7).all()
    if np.isfinite(result).all():
        return False
    # Most float8 types have no Inf, and make NaN of it.
    return bool(((np.isfinite(values) != np.isfinite(result)) | (np.isnan(values) != np.isnan(result))).any())


def cast(array: Array, old: DType, new: DType, on_overflow: Callable[[], object]) -> Array:
    """Casts an array from one storage type to the other, and calls `on_overflow` for each block that overflows."""
    values, out = array.view(old.numpy), np.empty(array.shape, new.numpy)
    for index in map(boxes.as_index, boxes.blocks(array.shape, 8, BLOCK_BYTES)):
        with np.errstate(all="ignore"):
            # The types of ml_dtypes do not cast to each other.
            wide = values[index].astype(np.float32) if old.from_ml_dtypes else values[index]
            out[index] = result = wide.astype(new.numpy)
            if overflows(wide, result, new):
                on_overflow()
    return out.view(new.storage)


def _may_be_second_moment(name: str) -> bool:
    """Guesses from a name whether a tensor is an optimizer's second moment.

    Keras only numbers its optimizer's variables, so any that is not called a first moment may be one.
    """
    parts = re.split(r"[./]", name)
    if parts[-1] in ("running_var", "moving_variance"):  # batch norm's, whatever its layer is called
        return False
    if any(map(_OPTIMIZER.fullmatch, parts)) and not any(map(_FIRST_MOMENT.fullmatch, parts)):
        return True
    if parts[-2:] in (["v", "weight"], ["v", "kernel"], ["v", "bias"]):  # attention's projection of values
        parts = parts[:-2]
    return any(map(_SECOND_MOMENT.fullmatch, parts))


def _zeroes_squares(values: Array, result: Array) -> bool:
    """Whether some of `values` have become 0, and none is negative, as some of a layer's weights would be."""
    has_zeroed = False
    for index in map(boxes.as_index, boxes.blocks(values.shape, 8, BLOCK_BYTES)):
        before, after = values[index].astype(np.float64), result[index].astype(np.float64)
        if (before < 0).any():
            return False
        has_zeroed |= bool(((before >= _SMALLEST_MOMENT) & (after == 0)).any())
    return has_zeroed


def checked_cast(name: str, array: Array, old: DType, new: DType, advice: str) -> Array:
    """Casts an array, and raises INVALID_ARGUMENT, ending in `advice`, for a value that the new type cannot hold.

    A tiny weight may become 0. An optimizer's second moment may not, since each update is divided by its root.
    """

    def refuse() -> None:
        raise InvalidArgumentError(f"tensor {name!r} has values outside the range of {new}: {advice}")

    result = cast(array, old, new, refuse)
    if new.is_float and _may_be_second_moment(name) and _zeroes_squares(array.view(old.numpy), result.view(new.numpy)):
        cause = f"tensor {name!r} looks like an optimizer's second moment, and {new} would turn some of it into 0"
        raise InvalidArgumentError(f"{cause}, which bfloat16 would not: {advice}")
    return result


def may_be_count(dtype: DType, shape: Shape) -> bool:
    """Tells whether a tensor is a single float, and so may be a count such as a step. Only its value can tell."""
    return dtype.is_float and shape in ((), (1,))


def whole_number(array: Array, dtype: DType) -> float | None:
    """Gives the value of a float scalar if a count could have it, and otherwise None."""
    value = float(array.view(dtype.numpy).flat[0])
    return value if value.is_integer() and 0 <= value <= _LARGEST_COUNT else None


def _has_counts_name(name: str) -> bool:
    return any(map(_COUNT_WORD.fullmatch, last_words(name)))


def is_count(name: str, dtype: DType, largest: float) -> bool:
    """Guesses whether a float scalar that is whole in each of several checkpoints is a count.

    It goes by the name, or by the `largest` value, except that large 16-bit floats are whole by chance.
    """
    return _has_counts_name(name) or (dtype.itemsize >= 4 and largest > _SURELY_COUNTED)


def rounds_count(name: str, array: Array, old: DType, new: DType) -> bool:
    """Whether the cast would change a count. Nearly any whole scalar that it would change is taken for one."""
    if not may_be_count(old, array.shape) or (count := whole_number(array, old)) is None:
        return False
    result = float(cast(array, old, new, lambda: None).view(new.numpy).flat[0])
    if result == count:
        return False
    if not array.shape or _has_counts_name(name):
        return True
    # A layer with one output has parameters of shape (1,), which must get the type of the others.
    is_parameter = not {"bias", "weight"}.isdisjoint(last_words(name))
    return not is_parameter and is_count(name, old, count) and bool(np.isfinite(result))


def keeps_type(name: str, array: Array, old: DType, new: DType) -> bool:
    """Whether a cast of all floats passes over this one. In bfloat16, a step of 1001 is 1000, and 256 + 1 is 256."""
    if not may_be_count(old, array.shape) or whole_number(array, old) is None:
        return False
    return _has_counts_name(name) or rounds_count(name, array, old, new)
