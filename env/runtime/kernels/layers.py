"""Defines the operations of a small network: biases, ReLU, softmax and cross entropy."""

from __future__ import annotations

from typing import Any

import numpy as np

from filesystems.errors import InvalidArgumentError
from tensor_io.internal import Array

from ...core.datatypes import TF_DataType
from ...core.declarations import TFE_AttrDef
from .. import shapes
from ..tensors import COMPLEX, FLOATS, NUMBERS, Shape, Tensor, types_named
from .arithmetic import widened
from .declaring import QUANTIZED, index_type, operation, typed

_REAL = NUMBERS - COMPLEX
_BIAS_ATTRS = [typed(NUMBERS | QUANTIZED), TFE_AttrDef("data_format", "string", b"NHWC", (b"NHWC", b"NCHW"))]


def _channel_axis(rank: int, data_format: bytes) -> int:
    return 1 if data_format == b"NCHW" else rank - 1


def _channels(x: Tensor, data_format: bytes) -> Shape:
    if x.shape is not None and len(x.shape) < 2:
        raise InvalidArgumentError(f"its input must have rank 2 or more, not shape {shapes.shown(x.shape)}")
    return (-1 if x.shape is None else x.shape[_channel_axis(len(x.shape), data_format)],)


def _biased_shape(x: Tensor, bias: Tensor, data_format: bytes) -> Shape:
    channels = shapes.merge(_channels(x, data_format), bias.shape) or ()
    if (shape := x.shape) is None:
        return None
    axis = _channel_axis(len(shape), data_format)
    return (*shape[:axis], *channels, *shape[axis + 1 :])


def _add_bias(x: Array, bias: Array, data_format: bytes) -> Any:
    return x + bias.reshape(len(bias), *[1] * (x.ndim - 1 - _channel_axis(x.ndim, data_format)))


def _sum_by_channel(g: Array, data_format: bytes) -> Any:
    others = tuple(axis for axis in range(g.ndim) if axis != _channel_axis(g.ndim, data_format))
    return np.add.reduce(widened(g), others).astype(g.dtype, copy=False)


operation("BiasAdd value bias -> output", _BIAS_ATTRS, _add_bias, _biased_shape, lacks=QUANTIZED)
operation("BiasAddGrad out_backprop -> output", _BIAS_ATTRS, _sum_by_channel, _channels, lacks=QUANTIZED)
operation(
    "Relu features -> activations",
    [typed(_REAL | types_named("qint8"))],
    lambda x: np.maximum(x, np.zeros((), x.dtype)),
    shapes.unchanged,
    lacks=QUANTIZED,
)
operation(
    "ReluGrad gradients features -> backprops",
    [typed(_REAL)],
    lambda g, x: g * (x > 0).astype(g.dtype),
    lambda g, x: shapes.merge(g.shape, x.shape),
)


def _shifted_exponentials(logits: Array) -> tuple[Array, Array, Array]:
    """The logits less their greatest, so that nothing overflows; their exponentials; and the sums of those."""
    wide = widened(logits)
    shifted = wide - wide.max(axis=-1, keepdims=True, initial=-np.inf)
    powers = np.exp(shifted)
    return shifted, powers, powers.sum(axis=-1, keepdims=True)


def _softmax(logits: Array) -> Any:
    _, powers, totals = _shifted_exponentials(logits)
    return (powers / totals).astype(logits.dtype, copy=False)


def _softmax_shape(logits: Tensor) -> Shape:
    if logits.shape == ():
        raise InvalidArgumentError("its input must have rank 1 or more")
    return logits.shape


def _cross_entropy(logits: Array, labels: Array) -> list[Array]:
    shifted, powers, totals = _shifted_exponentials(logits)
    chosen, backprop = (np.arange(len(labels)), labels), powers / totals
    backprop[chosen] -= 1
    return [each.astype(logits.dtype, copy=False) for each in (np.log(totals[:, 0]) - shifted[chosen], backprop)]


def _cross_entropy_shapes(logits: Tensor, labels: Tensor) -> list[Shape]:
    rows, classes = shapes.with_rank(logits, 2, "features")
    [rows] = shapes.merge((rows,), shapes.with_rank(labels, 1, "labels")) or ()
    known = labels.constant if classes != -1 else None
    if not classes or (known is not None and known.size and not 0 <= known.min() <= known.max() < classes):
        raise InvalidArgumentError(f"it needs at least one class, and labels from 0 to {classes - 1}")
    return [(rows,), (rows, classes)]


operation("Softmax logits -> softmax", [typed(FLOATS)], _softmax, _softmax_shape)
operation(
    "SparseSoftmaxCrossEntropyWithLogits features labels:Tlabels -> loss backprop",
    [typed(FLOATS), index_type("Tlabels", TF_DataType.TF_INT64)],
    _cross_entropy,
    _cross_entropy_shapes,
)
