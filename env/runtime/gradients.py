"""Registers the gradients of the built-in operations. Each is made of operations, and so has a gradient in turn.

A factory runs with the forward operation. Whatever its rules mention is kept until the tape has walked them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from ..core.datatypes import TF_DataType
from ..core.values import as_str
from . import shapes
from .context import Context
from .tape import Forward, Gradient, Gradients, missing_gradient, register_gradient
from .tensors import COMPLEX, Dense, Tensor

Rule: TypeAlias = Callable[[Context, Tensor], Tensor]  # from the gradient of the only output, to one input's
Factory: TypeAlias = Callable[[Forward], Gradient | None]


def _gradient_of(*names: str) -> Callable[[Factory], None]:
    def register(factory: Factory) -> None:
        for name in names:
            register_gradient(name, factory)

    return register


def _by_input(*rules: Rule | None) -> Gradient:
    """Makes the gradient of an operation with one output, from a rule for each input. None lets nothing through."""

    def gradient(context: Context, given: Gradients, needed: Sequence[bool]) -> Gradients:
        [g] = given
        return [
            rule(context, g) if g and rule and is_needed else None
            for rule, is_needed in zip(rules, needed, strict=True)
        ]

    return gradient


def _same(context: Context, g: Tensor) -> Tensor:
    return g


def _conj(context: Context, x: Tensor) -> Tensor:
    return context.run("Conj", x) if x.dtype in COMPLEX else x


@functools.lru_cache(maxsize=1024)
def _integers(*values: int) -> Tensor:
    return Dense.of(values, TF_DataType.TF_INT64)


class _ShapeOf:
    """A tensor's shape. The tensor is kept only if that is not known yet, as in a trace or on a parallel device."""

    def __init__(self, tensor: Tensor) -> None:
        shape = tensor.shape
        self.known = shape if shapes.is_known(shape) else None
        self._tensor = None if self.known is not None else tensor

    def sizes(self, context: Context) -> Tensor:
        if self._tensor is None:
            return _integers(*self.known or ())
        return context.run("Shape", self._tensor, out_type=TF_DataType.TF_INT64)

    def count(self, context: Context) -> Tensor:
        if self._tensor is None:
            return Dense.of(math.prod(self.known or ()), TF_DataType.TF_DOUBLE)
        count = context.run("Size", self._tensor, out_type=TF_DataType.TF_INT64)
        return context.run("Cast", count, DstT=TF_DataType.TF_DOUBLE)

    def spread(self, context: Context, g: Tensor) -> Tensor:
        return context.run("BroadcastTo", g, self.sizes(context))

    def gather(self, context: Context, g: Tensor) -> Tensor:
        """Undoes broadcasting: sums over the axes along which the tensor was repeated."""
        if self.known is not None and self.known == g.shape:
            return g
        sizes = self.sizes(context)
        axes = context.run("BroadcastGradientArgs", sizes, _ShapeOf(g).sizes(context))
        return context.run("Reshape", context.run("Sum", g, axes), sizes)


def _broadcasting(op: Forward, *rules: Rule) -> Gradient:
    """Does what `_by_input` does, and sums each input's gradient back to that input's shape."""

    def gathered(shape: _ShapeOf, rule: Rule) -> Rule:
        return lambda c, g: shape.gather(c, rule(c, g))

    return _by_input(*map(gathered, map(_ShapeOf, op.inputs), rules))


_gradient_of("Shape", "Size", "BroadcastGradientArgs", "ZerosLike", "OnesLike", "StopGradient")(lambda op: None)
_gradient_of("Identity", "IdentityN", "ReadVariableOp")(lambda op: lambda context, given, needed: given)
_gradient_of("Add", "AddV2")(lambda op: _broadcasting(op, _same, _same))
_gradient_of("Sub")(lambda op: _broadcasting(op, _same, lambda c, g: c.run("Neg", g)))
_gradient_of("AddN")(lambda op: _by_input(*[_same] * len(op.inputs)))
_gradient_of("Neg")(lambda op: _by_input(lambda c, g: c.run("Neg", g)))
_gradient_of("PreventGradient")(lambda op: missing_gradient(as_str(op.attrs["message"]) or op.name))
_gradient_of("Conj")(lambda op: _by_input(_conj))


@_gradient_of("Mul")
def _multiply(op: Forward) -> Gradient:
    x, y = op.inputs
    return _broadcasting(op, lambda c, g: c.run("Mul", g, _conj(c, y)), lambda c, g: c.run("Mul", g, _conj(c, x)))


@_gradient_of("RealDiv", "DivNoNan")
def _divide(op: Forward) -> Gradient:
    divide, y, [z] = op.name, op.inputs[1], op.outputs
    return _broadcasting(
        op,
        lambda c, g: c.run(divide, g, _conj(c, y)),
        lambda c, g: c.run("Mul", g, _conj(c, c.run("Neg", c.run(divide, z, y)))),
    )


@_gradient_of("Exp")
def _exp(op: Forward) -> Gradient:
    [y] = op.outputs
    return _by_input(lambda c, g: c.run("Mul", g, _conj(c, y)))


@_gradient_of("Log")
def _log(op: Forward) -> Gradient:
    [x] = op.inputs
    return _by_input(lambda c, g: c.run("RealDiv", g, _conj(c, x)))


@_gradient_of("Log1p")
def _log1p(op: Forward) -> Gradient:
    [x] = op.inputs
    return _by_input(lambda c, g: c.run("RealDiv", g, _conj(c, c.run("AddV2", x, Dense.of(1, x.dtype)))))


@_gradient_of("Sqrt")
def _sqrt(op: Forward) -> Gradient:
    [y] = op.outputs
    return _by_input(lambda c, g: c.run("RealDiv", g, _conj(c, c.run("AddV2", y, y))))


@_gradient_of("MatMul")
def _matmul(op: Forward) -> Gradient:
    (a, b), transpose_a, transpose_b = op.inputs, op.attrs["transpose_a"], op.attrs["transpose_b"]

    def of_a(c: Context, g: Tensor) -> Tensor:
        if transpose_a:
            return c.run("MatMul", _conj(c, b), g, transpose_a=transpose_b, transpose_b=True)
        return c.run("MatMul", g, _conj(c, b), transpose_b=not transpose_b)

    def of_b(c: Context, g: Tensor) -> Tensor:
        if transpose_b:
            return c.run("MatMul", g, _conj(c, a), transpose_a=True, transpose_b=transpose_a)
        return c.run("MatMul", _conj(c, a), g, transpose_a=not transpose_a)

    return _by_input(of_a, of_b)


@_gradient_of("BiasAdd")
def _bias_add(op: Forward) -> Gradient:
    layout = op.attrs["data_format"]
    return _by_input(_same, lambda c, g: c.run("BiasAddGrad", g, data_format=layout))


@_gradient_of("BiasAddGrad")
def _bias_add_grad(op: Forward) -> Gradient:
    shape, layout = _ShapeOf(op.inputs[0]), op.attrs["data_format"]
    return _by_input(lambda c, g: c.run("BiasAdd", shape.spread(c, Dense.of(0, g.dtype)), g, data_format=layout))


@_gradient_of("Relu")
def _relu(op: Forward) -> Gradient:
    [y] = op.outputs
    return _by_input(lambda c, g: c.run("ReluGrad", g, y))


@_gradient_of("ReluGrad")
def _relu_grad(op: Forward) -> Gradient:
    x = op.inputs[1]
    return _by_input(lambda c, g: c.run("ReluGrad", g, x), lambda c, g: c.run("ZerosLike", x))


@_gradient_of("Sum", "Mean")
def _reduce(op: Forward) -> Gradient:
    (x, axes), is_mean = op.inputs, op.name == "Mean"
    before, after, kept = _ShapeOf(x), _ShapeOf(op.outputs[0]), shapes.reduced(x, axes, keep_dims=True)
    unknown = None if shapes.is_known(kept) else x

    def rule(c: Context, g: Tensor) -> Tensor:
        sizes = _ShapeOf(c.run("Sum", unknown, axes, keep_dims=True)).sizes(c) if unknown else _integers(*kept or ())
        if is_mean:
            share = c.run("DivNoNan", after.count(c), before.count(c))
            g = c.run("Mul", g, c.run("Cast", share, DstT=g.dtype))
        return before.spread(c, c.run("Reshape", g, sizes))

    return _by_input(rule, None)


@_gradient_of("Reshape", "ExpandDims")
def _reshape(op: Forward) -> Gradient:
    shape = _ShapeOf(op.inputs[0])
    return _by_input(lambda c, g: c.run("Reshape", g, shape.sizes(c)), None)


_gradient_of("BroadcastTo")(lambda op: _by_input(_ShapeOf(op.inputs[0]).gather, None))


@_gradient_of("Cast")
def _cast(op: Forward) -> Gradient:
    dtype = op.inputs[0].dtype
    return _by_input(lambda c, g: c.run("Cast", g, DstT=dtype))


def _through_softmax(c: Context, g: Tensor, softmax: Tensor) -> Tensor:
    expected = c.run("Sum", c.run("Mul", g, softmax), _integers(-1), keep_dims=True)
    return c.run("Mul", c.run("Sub", g, expected), softmax)


@_gradient_of("Softmax")
def _softmax(op: Forward) -> Gradient:
    [y] = op.outputs
    return _by_input(lambda c, g: _through_softmax(c, g, y))


@_gradient_of("SparseSoftmaxCrossEntropyWithLogits")
def _cross_entropy(op: Forward) -> Gradient:
    """Its second output is the first one's gradient, so a second order comes back through that."""
    logits, backprop = op.inputs[0], op.outputs[1]

    def gradient(c: Context, given: Gradients, needed: Sequence[bool]) -> Gradients:
        of_loss, of_backprop = given
        parts = [c.run("Mul", c.run("ExpandDims", of_loss, _integers(-1)), backprop)] if of_loss else []
        if of_backprop:
            parts.append(_through_softmax(c, of_backprop, c.run("Softmax", logits)))
        return [c.run("AddV2", *parts) if len(parts) > 1 else parts[0], None]

    return gradient
