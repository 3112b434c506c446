"""Adapts Keras's variables, and the models, optimizers and metrics that hold them, on any of its backends."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import keras

from filesystems.errors import InvalidArgumentError

from ...core import structure
from ...core.boxes import Shape
from ...core.dtypes import Array, DType
from ...core.holders import SKIPPED, Fit, Holder, Loose, RestoreOrder
from ...core.structure import ABSENT, Tree
from .. import adapters
from ..base import Destination, Framework, Part, Target
from . import files, hooks

_UNNAMED = re.compile(r"(keras_)?variable(_\d+)?")


def _backend(variable: Any) -> Framework:
    framework = adapters.of(variable.value) if isinstance(variable, keras.Variable) else None
    if framework is None:
        raise InvalidArgumentError(f"is a {type(variable).__name__}, not a variable with a value")
    return framework


class KerasAdapter(Framework):
    """Saves a variable through the adapter of Keras's backend, and loads it by `assign`."""

    name = "numpy"

    def describe(self, value: Any) -> tuple[DType, Shape]:
        return _backend(value).describe(value.value)

    def parts(self, value: Any) -> list[Part]:
        return _backend(value).parts(value.value)

    def target(self, value: Any) -> Target:
        backend, (dtype, _) = _backend(value), self.describe(value)
        destination = Destination(None, deliver=lambda array: value.assign(backend.wrap(array, dtype)), home=id(value))
        return Target([destination], lambda: value)

    def identity(self, value: Any) -> Hashable:
        return id(value)

    def wrap(self, array: Array, dtype: DType) -> Any:
        return adapters.named("numpy").wrap(array, dtype)


def _by_place(variables: list[Any], stored: Tree) -> dict[str, Any]:
    """Each under its place and the last word of its name. The rest is a layer's name, which varies with the process.

    So does the number in the name of a variable that was given none. Earlier releases stored that number as the word.
    """
    keys = [str(key) for key, _ in structure.children(structure.bare(stored)) or ()]
    numbered = {key.partition(".")[0]: key for key in keys if key.partition(".")[2].isdigit()}
    keyed = {}
    for place, variable in enumerate(variables):
        if _UNNAMED.fullmatch(variable.name):
            keyed[numbered.get(str(place), f"{place}.variable")] = variable
        else:
            keyed[f"{place}.{variable.name.rpartition('_')[2]}"] = variable
    return keyed


def _parts(value: Any, name: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """A layer, and the layers, optimizers and metrics within it, each with the attribute that holds it."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, keras.Layer | keras.Optimizer | keras.Metric):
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


def _with_state(value: Any) -> dict[str, Any]:
    """The parts that have state beside variables and vocabularies, by their order."""
    parts = [part for _, part in _parts(value, "", set()) if hooks.has_state(part)]
    return {str(place): part for place, part in enumerate(parts)}


def _require_built(value: Any) -> None:
    if not (value.variables or _lookups(value) or getattr(value, "built", True)):
        raise InvalidArgumentError("is not built: call its build, or give it one batch")


def _build(optimizer: Any, owner: Any) -> None:
    """Only the optimizer that a model was compiled with is known to be for that model's variables."""
    if id(optimizer) != id(getattr(owner, "optimizer", None)) or not owner.built:
        cause = f"has a {type(optimizer).__name__} that is not built: call its build with its variables"
        raise InvalidArgumentError(cause)
    optimizer.build(owner.trainable_variables)


class _Variables(Holder):
    """The holder for a layer, an optimizer or a metric."""

    fit = Fit.CLOSED
    order = RestoreOrder.USUAL

    def _own(self, value: Any, stored: Tree) -> dict[str, Any]:
        slots = structure.child(stored, "optimizers")
        optimizers = {
            key: _by_place(each.variables, structure.child(slots, key)) for key, each in _optimizers(value).items()
        }
        parts = {"optimizers": optimizers, "vocabularies": list(map(_vocabulary, _lookups(value)))}
        variables = _by_place(value.variables, structure.child(stored, "variables"))
        return {"variables": variables} | {key: part for key, part in parts.items() if part}

    def state(self, value: Any) -> Any:
        _require_built(value)
        extras = {place: hooks.state_of(part) for place, part in _with_state(value).items()}
        return self._own(value, ABSENT) | ({"extras": extras} if extras else {})

    def template(self, value: Any, stored: Tree) -> Any:
        _require_built(value)
        if files.is_file(stored):
            file = files.KerasFile(value, stored)
            for optimizer in file.unbuilt_optimizers():
                if not optimizer.built:  # as it is by now, if it is within the one before
                    _build(optimizer, value)
            return file.template()
        optimizers = _optimizers(value)
        slots = {key: structure.child(structure.child(stored, "optimizers"), key) for key in optimizers}
        if isinstance(value, keras.Optimizer):
            optimizers, slots = {"it": value}, {"it": structure.child(stored, "variables")}
        for key, optimizer in optimizers.items():
            if not optimizer.built and len(structure.refs(slots[key])) > len(optimizer.variables):
                _build(optimizer, value)
        own = {"optimizers": SKIPPED} | self._own(value, stored)  # one that is not compiled is loaded for serving
        if "vocabularies" in own:
            own["vocabularies"] = Loose(own["vocabularies"])
        extras, parts = structure.child(stored, "extras"), _with_state(value)
        if extras is ABSENT:  # earlier releases stored none, so it is missing for a part that needs it
            parts = {place: part for place, part in parts.items() if hooks.needs_more_than_variables(part)}
        if parts:
            own["extras"] = dict.fromkeys(parts, Loose(None))
            for place in parts:
                assets = structure.child(structure.child(extras, place), "assets")
                hooks.require_relative(name for name, _ in structure.children(structure.bare(assets)) or ())
        return own

    def restore(self, value: Any, state: Any, stored: Tree) -> Any:
        if files.is_file(stored):
            files.KerasFile(value, stored).restore(state)
        else:
            self._restore_own(value, state)
        for layer in _layers(value):
            if isinstance(layer, keras.layers.Normalization) and layer.variables:
                layer.finalize_state()  # which copies its variables to where its calls read them
        return value

    def _restore_own(self, value: Any, state: dict[str, Any]) -> None:
        idf_weights = {}
        for place, part in _with_state(value).items():
            # `strict` and `names` may leave it out.
            extras = (state["extras"][place] or {}) if place in state.get("extras", ()) else hooks.state_of(part)
            hooks.restore(part, extras)
            idf_weights[id(part)] = extras.get("idf_weights")
        for layer, words in zip(_lookups(value), state.get("vocabularies", ()), strict=True):
            weights = idf_weights.get(id(layer))
            if weights is not None or words != _vocabulary(layer):
                hooks.set_vocabulary(layer, words, weights)


def holder_for(cls: type) -> Holder | None:
    """Gives the holder for a Keras layer, optimizer or metric; None for any other class."""
    return _Variables() if issubclass(cls, keras.Layer | keras.Optimizer | keras.Metric) else None


ADAPTER = KerasAdapter()
