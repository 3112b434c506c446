"""Registers operations that a user defines. Unlike the built-in ones, what their functions give is checked."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from filesystems.errors import InvalidArgumentError

from ..core.declarations import TFE_AttrDef, TFE_InputDef
from . import operations
from .operations import Definition
from .tensors import Dense, Tensor, name_of


def as_shown(value: Any) -> Any:
    """Gives an attribute as a user's function sees it, with arrays for its tensors."""
    if isinstance(value, list):
        return list(map(as_shown, value))
    return value.array if isinstance(value, Dense) else value


def _shape_of(given: Tensor | list[Tensor]) -> Any:
    if isinstance(given, list):
        return list(map(_shape_of, given))
    return None if given.shape is None else list(given.shape)


def define(
    name: str,
    inputs: Sequence[TFE_InputDef],
    outputs: Sequence[TFE_InputDef] | None,
    attrs: Sequence[TFE_AttrDef],
    kernel: Callable[..., Any],
    shapes: Callable[..., Any] | None,
    is_stateful: bool,
    as_tensor: Callable[[Any], Dense],
) -> None:
    """Registers a user's operation, as `TFE_RegisterOp` describes.

    `as_tensor` converts each of the kernel's results.
    """

    def run(*arrays: Any, **settled: Any) -> Any:
        results = kernel(*arrays, **{key: as_shown(value) for key, value in settled.items()})
        if not isinstance(results, list | tuple | None):
            raise InvalidArgumentError(f"{name}: its kernel must return a list, not {type(results).__name__}")
        tensors = list(map(as_tensor, results or ()))
        if outputs is None:
            return tensors
        wanted = [dtype for each in outputs for dtype in operations.types_of(each, settled)]
        if (found := [each.dtype for each in tensors]) != wanted:
            raise InvalidArgumentError(
                f"{name}: its kernel gave {[*map(name_of, found)]}, not {[*map(name_of, wanted)]}"
            )
        made = [each.array.copy() if each.owner else each.array for each in tensors]
        return made[0] if definition.has_one_output else made

    def infer(*tensors: Any, **settled: Any) -> Any:
        given = shapes(*map(_shape_of, tensors), **{key: as_shown(value) for key, value in settled.items()})  # type: ignore[misc]
        found = [None if each is None else tuple(map(operator.index, each)) for each in given]
        return found[0] if definition.has_one_output else found

    if not (
        callable(kernel) and (shapes is None or callable(shapes)) and all(isinstance(a, TFE_AttrDef) for a in attrs)
    ):
        raise InvalidArgumentError(f"register {name}: it needs a list of TFE_AttrDef, and a function")
    declared = None if outputs is None else tuple(outputs)
    definition = Definition(name, tuple(inputs), declared, tuple(attrs), run, shapes and infer, is_stateful=is_stateful)
    operations.define(definition)
