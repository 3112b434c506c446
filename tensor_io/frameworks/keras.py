"""Keras's variables, and the models, optimizers and metrics that hold them, on any of its backends."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import keras

from filesystems.errors import InvalidArgumentError

from ..core import structure
from ..core.boxes import Shape
from ..core.dtypes import Array, DType
from ..core.holders import SKIPPED, Fit, Holder, Loose, Turn
from ..core.notices import warn
from ..core.structure import Tree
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


def _parts(value: Any, name: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """A layer, and the layers and optimizers within it, each with the attribute that holds it."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, keras.Layer | keras.Optimizer):
        yield name, value
    if isinstance(value, keras.Layer):
        for attribute, item in sorted(vars(value).items(), key=lambda pair: (pair[0].startswith("_"), pair[0])):
            yield from _parts(item, attribute, seen)
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _parts(item, name, seen)


def _layers(value: Any) -> list[Any]:
    return [part for _, part in _parts(value, "", set()) if isinstance(part, keras.Layer)]


def _optimizers(value: Any) -> dict[str, Any]:
    """With its class in its key, so that another kind's learning rate never loads into it."""
    found = [(name, part) for name, part in _parts(value, "", set()) if name and isinstance(part, keras.Optimizer)]
    return {f"{place}.{name}.{type(part).__name__}": part for place, (name, part) in enumerate(found)}


def _lookups(value: Any) -> list[Any]:
    """The innermost layers with a vocabulary, which is no variable."""
    return [each for each in _layers(value) if hasattr(each, "set_vocabulary") and len(_layers(each)) == 1]


def _vocabulary(layer: Any) -> list[Any]:
    return [word.item() if hasattr(word, "item") else word for word in layer.get_vocabulary()]


class _Variables(Holder):
    fit = Fit.CLOSED
    turn = Turn.USUAL

    def _own(self, value: Any) -> dict[str, Any]:
        if not (value.variables or _lookups(value) or getattr(value, "built", True)):
            raise InvalidArgumentError("is not built: call its build, or give it one batch")
        optimizers = {key: _by_place(each.variables) for key, each in _optimizers(value).items()}
        parts = {"optimizers": optimizers, "vocabularies": list(map(_vocabulary, _lookups(value)))}
        return {"variables": _by_place(value.variables)} | {key: part for key, part in parts.items() if part}

    def state(self, value: Any) -> Any:
        for layer in _layers(value):
            if hasattr(layer, "save_assets") and not hasattr(layer, "set_vocabulary"):
                warn(f"the assets of the Keras layer {layer.name!r} are not saved, only its variables")
        return self._own(value)

    def template(self, value: Any, stored: Tree) -> Any:
        optimizers = _optimizers(value)
        slots = {key: structure.child(structure.child(stored, "optimizers"), key) for key in optimizers}
        if isinstance(value, keras.Optimizer):
            optimizers, slots = {"it": value}, {"it": structure.child(stored, "variables")}
        for key, optimizer in optimizers.items():
            if not optimizer.built and len(structure.refs(slots[key])) > len(optimizer.variables):
                if id(optimizer) != id(getattr(value, "optimizer", None)) or not value.built:
                    cause = f"has a {type(optimizer).__name__} that is not built: call its build with its variables"
                    raise InvalidArgumentError(cause)
                optimizer.build(value.trainable_variables)
        own = {"optimizers": SKIPPED} | self._own(value)  # one that is not compiled is loaded for serving
        return own | {key: Loose(own[key]) for key in own.keys() & {"vocabularies"}}

    def restore(self, value: Any, state: Any, stored: Tree) -> Any:
        for layer, words in zip(_lookups(value), state.get("vocabularies", ()), strict=True):
            if words != _vocabulary(layer):
                layer.set_vocabulary(words)
        for layer in _layers(value):
            if isinstance(layer, keras.layers.Normalization) and layer.variables:
                layer.finalize_state()  # which copies its variables to where its calls read them
        return value


def holder_for(cls: type) -> Holder | None:
    return _Variables() if issubclass(cls, keras.Layer | keras.Optimizer | keras.Metric) else None


ADAPTER = KerasAdapter()
