"""Defines the elementwise operations, sums and matrix products."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from filesystems.errors import InvalidArgumentError
from tensor_io.internal import Array

from ...core.declarations import TFE_AttrDef
from .. import shapes
from ..tensors import COMPLEX, FLOATS, INDICES, NUMBERS, SIGNED, UNSIGNED, Shape, Tensor, types_named
from .declaring import QUANTIZED, flag, index_type, operation, typed

_INEXACT = FLOATS | COMPLEX


def widened(x: Array) -> Array:
    """Gives 16-bit floats as float32, since they are too narrow to accumulate in. Any other array stays as it is."""
    return x.astype(np.float32) if x.itemsize == 2 and x.dtype.kind not in "iu" else x


def _add(x: Array, y: Array) -> Array:
    """NumPy would take the sum of two strings of rank 0 for text of a fixed width."""
    return np.add(x, y, out=np.empty(np.broadcast_shapes(x.shape, y.shape), x.dtype))


def _divide_no_nan(x: Array, y: Array) -> Array:
    return np.where(y == 0, np.zeros((), x.dtype), x / y)


operation("Add x y -> z", [typed(_INEXACT | SIGNED | types_named("uint8", "string"))], _add, shapes.elementwise)
for _name, _kernel in {"AddV2": np.add, "Sub": np.subtract, "Mul": np.multiply}.items():
    operation(f"{_name} x y -> z", [typed(NUMBERS)], _kernel, shapes.elementwise)
operation("RealDiv x y -> z", [typed(NUMBERS)], np.divide, shapes.elementwise, lacks=SIGNED | UNSIGNED)
operation("DivNoNan x y -> z", [typed(_INEXACT)], _divide_no_nan, shapes.elementwise)
operation("Neg x -> y", [typed(_INEXACT | SIGNED)], np.negative, shapes.unchanged)
for _name, _function in {"Exp": np.exp, "Log": np.log, "Log1p": np.log1p, "Sqrt": np.sqrt}.items():
    operation(f"{_name} x -> y", [typed(_INEXACT)], _function, shapes.unchanged)
operation("Conj input -> output", [typed(COMPLEX)], np.conj, shapes.unchanged)
operation(
    "AddN inputs:N*T -> sum",
    [TFE_AttrDef("N", "int"), typed(NUMBERS | QUANTIZED)],
    lambda inputs: functools.reduce(np.add, inputs),
    lambda inputs: functools.reduce(shapes.merge, [each.shape for each in inputs]),
    lacks=QUANTIZED,
)


def _sum(x: Array, axes: Array, keep_dims: bool) -> Any:
    return widened(x).sum(tuple(axes.ravel().tolist()), keepdims=keep_dims).astype(x.dtype, copy=False)


def divided(total: Any, count: int) -> Any:
    """Divides a total by a count, in the total's own type. Integers are rounded towards zero."""
    if total.dtype.kind not in "iu":
        return total / total.dtype.type(count)
    divisor = total.dtype.type(count or 1)
    return (total - np.fmod(total, divisor)) // divisor


def _mean(x: Array, axes: Array, keep_dims: bool) -> Any:
    chosen = tuple(axes.ravel().tolist())
    total = widened(x).sum(chosen, keepdims=keep_dims)
    return divided(total, math.prod(x.shape[each] for each in chosen)).astype(x.dtype, copy=False)


for _name, _reduction in {"Sum": _sum, "Mean": _mean}.items():
    _attrs = [flag("keep_dims"), typed(NUMBERS | QUANTIZED), index_type("Tidx")]
    operation(f"{_name} input reduction_indices:Tidx -> output", _attrs, _reduction, shapes.reduced, lacks=QUANTIZED)


def _product(a: Array, b: Array, transpose_a: bool, transpose_b: bool) -> Any:
    return (widened(a.T if transpose_a else a) @ widened(b.T if transpose_b else b)).astype(a.dtype, copy=False)


def _product_shape(a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> Shape:
    rows, inner = shapes.with_rank(a, 2, "a")[:: -1 if transpose_a else 1]
    other, columns = shapes.with_rank(b, 2, "b")[:: -1 if transpose_b else 1]
    if inner != other and -1 not in (inner, other):
        raise InvalidArgumentError(f"the shapes {shapes.shown(a.shape)} and {shapes.shown(b.shape)} do not multiply")
    return rows, columns


operation(
    "MatMul a b -> product",
    [*map(flag, ("transpose_a", "transpose_b", "grad_a", "grad_b")), typed(_INEXACT | INDICES | UNSIGNED)],
    _product,
    _product_shape,
    lacks=UNSIGNED,
)
