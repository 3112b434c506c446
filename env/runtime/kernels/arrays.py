"""Defines the operations for constants, shapes and casts."""

from __future__ import annotations

from typing import Any

import numpy as np

from filesystems.errors import InvalidArgumentError, UnimplementedError
from tensor_io.internal import Array

from ...core.datatypes import TF_DataType
from ...core.declarations import TFE_AttrDef
from .. import shapes
from ..tensors import COMPLEX, FLOATS, NUMBERS, Dense, Shape, Tensor, name_of, numpy_type
from .arithmetic import widened
from .declaring import flag, index_type, operation, typed

_WITH_BOOL = NUMBERS | {TF_DataType.TF_BOOL}


def _constant_shape(value: Dense, dtype: TF_DataType | None) -> Shape:
    if dtype is not None and value.dtype != dtype:
        raise InvalidArgumentError(f"its value is {name_of(value.dtype)}, but attribute 'dtype' is {name_of(dtype)}")
    return value.shape


def _itself(x: Any) -> Any:
    return x


def _zeros_like(x: Array) -> Array:
    return np.full(x.shape, b"" if x.dtype.hasobject else 0, x.dtype)


_VALUE = [TFE_AttrDef("value", "tensor"), typed(name="dtype")]
operation("Const -> output:dtype", _VALUE, lambda value: value.array.copy(), _constant_shape)
operation("NoOp ->", [], lambda: (), None)
operation("Identity input -> output", [typed()], _itself, shapes.unchanged)
operation(
    "PreventGradient input -> output", [typed(), TFE_AttrDef("message", "string", b"")], _itself, shapes.unchanged
)
operation("StopGradient input -> output", [typed()], _itself, shapes.unchanged)
operation(
    "IdentityN input:*T -> output:*T", [TFE_AttrDef("T", "list(type)")], _itself, lambda xs: [x.shape for x in xs]
)
operation("ZerosLike x -> y", [typed(_WITH_BOOL | {TF_DataType.TF_STRING})], _zeros_like, shapes.unchanged)
operation("OnesLike x -> y", [typed(_WITH_BOOL)], lambda x: np.ones(x.shape, x.dtype), shapes.unchanged)
operation(
    "Shape input -> output:out_type",
    [typed(), index_type("out_type")],
    lambda x, out_type: np.array(x.shape, numpy_type(out_type)),
    lambda x: (-1 if x.shape is None else len(x.shape),),
)
operation(
    "Size input -> output:out_type",
    [typed(), index_type("out_type")],
    lambda x, out_type: np.array(x.size, numpy_type(out_type)),
    lambda x: (),
)
operation(
    "Reshape tensor shape:Tshape -> output",
    [typed(), index_type("Tshape")],
    lambda x, sizes: x.reshape(sizes.ravel() if x.size else shapes.reshaped(Dense.of(x), Dense.of(sizes))),
    shapes.reshaped,
)


def _expanded_shape(x: Tensor, axis: Tensor) -> Shape:
    if axis.constant is not None and axis.constant.size != 1:
        raise InvalidArgumentError(f"input 'dim' must be one number, not {axis.constant.size}")
    if x.shape is None or axis.constant is None:
        return None
    [at] = shapes.axes_in([axis.constant.item()], len(x.shape) + 1)
    return (*x.shape[:at], 1, *x.shape[at:])


def _broadcast_shape(x: Tensor, sizes: Tensor) -> Shape:
    shape = shapes.described_by(sizes, "shape")
    if sizes.constant is not None and min(shape or (), default=0) < 0:
        raise InvalidArgumentError(f"{shapes.shown(shape)} is not a shape")
    return shape if shape is None else shapes.merge(shape, shapes.broadcast(x.shape, shape))


def _broadcast_axes(first: Array, second: Array) -> list[Array]:
    """For each of two shapes, the axes of their broadcast along which it has size 1."""
    one, other = tuple(first.tolist()), tuple(second.tolist())
    if min((*one, *other), default=0) < 0:
        raise InvalidArgumentError(f"BroadcastGradientArgs: {list(one)} or {list(other)} is not a shape")
    rank = 0 if one == other else len(shapes.broadcast(one, other) or ())
    padded = [(1,) * (rank - len(shape)) + shape for shape in (one, other)]
    return [np.array([axis for axis in range(rank) if shape[axis] == 1], first.dtype) for shape in padded]


operation(
    "ExpandDims input dim:Tdim -> output",
    [typed(), index_type("Tdim")],
    lambda x, axis: np.expand_dims(x, axis.item()),
    _expanded_shape,
)
operation(
    "BroadcastTo input shape:Tidx -> output",
    [typed(), index_type("Tidx")],
    lambda x, sizes: np.full(sizes.tolist(), x, x.dtype),
    _broadcast_shape,
)
operation(
    "BroadcastGradientArgs s0 s1 -> r0 r1",
    [index_type("T")],
    _broadcast_axes,
    lambda s0, s1: [(-1,) * len(shapes.with_rank(each, 1, "s0 or s1")) for each in (s0, s1)],
)


def _truncated(x: Array, new: np.dtype[Any]) -> Array:
    """Without the bits that the new type lacks, so that the cast has nothing to round."""
    import ml_dtypes

    spare = max(0, ml_dtypes.finfo(x.dtype).nmant - ml_dtypes.finfo(new).nmant)
    bits = x.view(f"u{x.itemsize}")
    return np.where(np.isnan(x), x, (bits - bits % bits.dtype.type(1 << spare)).view(x.dtype))


def _cast(x: Array, SrcT: TF_DataType, DstT: TF_DataType, Truncate: bool) -> Array:
    if SrcT == DstT:
        return x
    if SrcT not in _WITH_BOOL or DstT not in _WITH_BOOL:
        raise UnimplementedError(f"Cast: there is none from {name_of(SrcT)} to {name_of(DstT)}")
    x = x.real if SrcT in COMPLEX and DstT not in COMPLEX else x
    if Truncate and SrcT in FLOATS and DstT in FLOATS:
        x = _truncated(x, numpy_type(DstT))
    return widened(x).astype(numpy_type(DstT))


operation("Cast x:SrcT -> y:DstT", [typed(name="SrcT"), typed(name="DstT"), flag("Truncate")], _cast, shapes.unchanged)
