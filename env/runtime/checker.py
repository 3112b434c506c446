"""Estimates gradients by central differences, to check the tape's against."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from filesystems.errors import InvalidArgumentError

from .context import Context
from .tensors import FLOATS, Dense, Tensor
from .tracing import TracingContext

Model = Callable[[Context, list[Tensor]], list[Tensor]]


def _as_function(context: Context, forward: Model, inputs: list[Tensor]) -> Model:
    trace = TracingContext("numerical_gradient")
    trace.functions.update(context.functions)
    function = trace.finalize(forward(trace, [trace.add_parameter(each.dtype, each.shape) for each in inputs]))
    call = function.definition().bind(tuple(each.dtype for each in inputs), {})
    return lambda context, inputs: context.execute(call, inputs)


def numerical_gradient(context: Context, forward: Model, inputs: list[Tensor], index: int, as_function: bool) -> Tensor:
    """Estimates the gradient of the first output's sum by one input. It runs `forward` twice for each element."""
    if not 0 <= index < len(inputs) or not isinstance(x := inputs[index], Dense) or x.dtype not in FLOATS:
        raise InvalidArgumentError(f"input {index} must be one of the {len(inputs)}, and a tensor of floats on a CPU")
    import ml_dtypes

    run = _as_function(context, forward, inputs) if as_function else forward
    step = float(ml_dtypes.finfo(x.array.dtype).eps) ** (1 / 3)  # which balances rounding against curvature

    def at(position: int, shift: float) -> tuple[float, float]:
        """The element, as it was rounded, and the sum."""
        moved = x.array.copy()
        moved.flat[position] = (value := float(moved.flat[position])) + shift * max(1, abs(value))
        outputs = run(context, [*inputs[:index], Dense(moved, x.dtype, x.device), *inputs[index + 1 :]])
        if not outputs or not isinstance(outputs[0], Dense) or outputs[0].dtype not in FLOATS:
            raise InvalidArgumentError("the first output must be a tensor of floats on a CPU")
        return float(moved.flat[position]), float(outputs[0].array.astype(np.float64).sum())

    pairs = ((at(position, step), at(position, -step)) for position in range(x.array.size))
    slopes = [(high - low) / (right - left) for (right, high), (left, low) in pairs]
    return Dense.of(np.reshape(slopes, x.shape), x.dtype)
