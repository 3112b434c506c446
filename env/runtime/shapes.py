"""Holds the rules of shape inference. The same rules check an eager call, with known shapes, and a traced one."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from filesystems.errors import InvalidArgumentError

from .tensors import Shape, Tensor


def shown(shape: Shape) -> str:
    """Gives a shape as text for a message."""
    return "[...]" if shape is None else str(list(shape))


def is_known(shape: Shape) -> bool:
    """Tells whether the rank and every size are known."""
    return shape is not None and -1 not in shape


def agree(first: Shape, second: Shape) -> bool:
    """Tells whether two partly known shapes could be the same."""
    if first is None or second is None or first == second:
        return True
    return len(first) == len(second) and all(a == b or -1 in (a, b) for a, b in zip(first, second, strict=True))


def merge(first: Shape, second: Shape) -> Shape:
    """Gives what two descriptions of one shape say together, and refuses two that disagree."""
    if not agree(first, second):
        raise InvalidArgumentError(f"the shapes {shown(first)} and {shown(second)} differ")
    return second if first is None else first if second is None else tuple(map(max, first, second))


def with_rank(tensor: Tensor, rank: int, name: str) -> tuple[int, ...]:
    """Gives the shape of the input `name`, and refuses it if it is known to have another rank."""
    shape = (-1,) * rank if tensor.shape is None else tensor.shape
    if len(shape) != rank:
        raise InvalidArgumentError(f"input {name!r} must have rank {rank}, not shape {shown(shape)}")
    return shape


def unchanged(x: Tensor) -> Shape:
    """The rule for an operation whose output has its input's shape."""
    return x.shape


def broadcast(first: Shape, second: Shape) -> Shape:
    """Gives the shape to which two shapes broadcast, and refuses two that do not."""
    if first == second:
        return first
    if first is None or second is None:
        return None
    sizes = []
    for a, b in itertools.zip_longest(reversed(first), reversed(second), fillvalue=1):
        if a != b and not {a, b} & {1, -1}:
            raise InvalidArgumentError(f"the shapes {shown(first)} and {shown(second)} do not broadcast")
        sizes.append(a if b == 1 or (b == -1 and a != 1) else b)
    return tuple(reversed(sizes))


def elementwise(x: Tensor, y: Tensor) -> Shape:
    """The rule for an operation on two inputs that broadcast."""
    return x.shape if x.shape == y.shape else broadcast(x.shape, y.shape)


def axes_in(given: Sequence[int], rank: int) -> tuple[int, ...]:
    """Gives axes as numbers from 0, and refuses one that is out of range or repeated."""
    if not all(-rank <= axis < rank for axis in given):
        raise InvalidArgumentError(f"a tensor of rank {rank} lacks one of the axes {list(given)}")
    axes = tuple(axis % rank for axis in given)
    if len(set(axes)) < len(axes):
        raise InvalidArgumentError(f"the axes {list(given)} repeat one")
    return axes


def reduced(x: Tensor, indices: Tensor, keep_dims: bool) -> Shape:
    """The rule for a reduction, such as Sum, over the axes in `indices`."""
    if (shape := x.shape) is None or indices.constant is None:
        return (-1,) * len(shape) if shape is not None and keep_dims else None
    axes = axes_in(indices.constant.ravel().tolist(), len(shape))
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape) if keep_dims or axis not in axes)


def described_by(sizes: Tensor, name: str) -> Shape:
    """The shape that a vector of sizes stands for."""
    [rank] = with_rank(sizes, 1, name)
    return tuple(sizes.constant.tolist()) if sizes.constant is not None else None if rank == -1 else (-1,) * rank


def reshaped(x: Tensor, sizes: Tensor) -> Shape:
    """The rule for Reshape. It works out a size of -1 where the input's shape is known."""
    if sizes.constant is None:
        described = None if sizes.shape == () else described_by(sizes, "shape")
        is_flattened = described == (-1,) and is_known(x.shape)
        return (math.prod(x.shape or ()),) if is_flattened else described
    wanted = tuple(sizes.constant.ravel().tolist())
    if sizes.constant.ndim > 1 or wanted.count(-1) > 1 or min(wanted, default=0) < -1:
        raise InvalidArgumentError(f"{sizes.constant.tolist()} is not a shape with at most one size of -1")
    misfit = "a tensor of shape {} cannot take the shape {}"
    if x.shape is None or not is_known(x.shape):
        known_count = math.prod(size for size in x.shape or () if size > 0)
        if is_known(wanted) and math.prod(wanted) % known_count:
            raise InvalidArgumentError(misfit.format(shown(x.shape), shown(wanted)))
        return wanted
    # As in TensorFlow, sizes of 0 on both sides cancel out, and so leave the -1 something to be.
    counted = (lambda size: size > 0) if 0 in wanted else (lambda size: size >= 0)
    missing = math.prod(filter(counted, x.shape)) // math.prod(size for size in wanted if size > 0)
    shape = tuple(missing if size == -1 else size for size in wanted)
    if math.prod(shape) != math.prod(x.shape):
        raise InvalidArgumentError(misfit.format(shown(x.shape), shown(wanted)))
    return shape
