"""Keras's variables, and the models, optimizers and metrics that hold them, on any of its backends."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import keras

from filesystems.errors import InvalidArgumentError

from ..core import structure
from ..core.boxes import Shape
from ..core.dtypes import Array, DType
from ..core.holders import SKIPPED, Fit, Holder
from ..core.structure import ABSENT, Tree
from . import adapters
from .base import Framework, Part, Slot, Target


def _backend(variable: Any) -> Framework:
    framework = adapters.of(variable.value) if isinstance(variable, keras.Variable) else None
    if framework is None:
        raise InvalidArgumentError(f"is a {type(variable).__name__}, not a variable with a value")
    return framework


class KerasAdapter(Framework):
    name = "numpy"

    def describe(self, value: Any) -> tuple[DType, Shape]:
        return _backend(value).describe(value.value)

    def parts(self, value: Any) -> list[Part]:
        return _backend(value).parts(value.value)

    def target(self, value: Any) -> Target:
        backend, (dtype, _) = _backend(value), self.describe(value)
        slot = Slot(None, deliver=lambda array: value.assign(backend.wrap(array, dtype)), home=id(value))
        return Target([slot], lambda: value)

    def identity(self, value: Any) -> Hashable:
        return id(value)

    def wrap(self, array: Array, dtype: DType) -> Any:
        return adapters.named("numpy").wrap(array, dtype)


def _by_place(variables: list[Any]) -> dict[str, Any]:
    """A path has the layer's name, whose number depends on what else the process has built."""
    return {f"{place}.{each.name.rpartition('_')[2]}": each for place, each in enumerate(variables)}


class _Variables(Holder):
    fit = Fit.CLOSED

    def state(self, value: Any) -> Any:
        if not (value.variables or getattr(value, "built", True)):
            raise InvalidArgumentError("is not built: call its build, or give it one batch")
        state = {"variables": _by_place(value.variables)}
        if optimizer := getattr(value, "optimizer", None):
            state["optimizer"] = _by_place(optimizer.variables)
        return state

    def template(self, value: Any, stored: Tree) -> Any:
        slots = structure.child(stored, "optimizer")
        if slots is ABSENT:
            return self.state(value)
        if not (optimizer := getattr(value, "optimizer", None)):  # as when it is loaded for serving
            return self.state(value) | {"optimizer": SKIPPED}
        if value.built and not optimizer.built and len(structure.refs(slots)) > len(optimizer.variables):
            optimizer.build(value.trainable_variables)
        return self.state(value)

    def state_in(self, stored: Tree) -> Tree:
        return structure.bare(stored)

    def restore(self, value: Any, state: Any, stored: Tree) -> Any:
        return value


def holder_for(cls: type) -> Holder | None:
    return _Variables() if issubclass(cls, keras.Layer | keras.Optimizer | keras.Metric) else None


ADAPTER = KerasAdapter()
