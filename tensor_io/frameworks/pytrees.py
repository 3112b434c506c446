"""Holds any class that JAX can flatten. Its functions and static settings are not stored, and come from `into=`."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

import jax

from ..core import structure
from ..core.holders import Fit, Holder
from ..core.structure import Tree
from . import adapters


def _one_level(value: Any) -> tuple[dict[Any, Any], Any]:
    """Its children by their keys, and what puts them together again."""
    pairs, definition = jax.tree_util.tree_flatten_with_path(value, lambda node: node is not value)
    names = [next(getattr(key, field) for field in ("name", "key", "idx") if hasattr(key, field)) for [key], _ in pairs]
    are_keys = len(set(map(str, names))) == len(names) and all(isinstance(name, str | int) for name in names)
    return dict(zip(names if are_keys else range(len(names)), (item for _, item in pairs), strict=True)), definition


def _is_function(value: Any) -> bool:
    """An object that can be called may hold weights, unless it is one of these packages' own."""
    is_wrapper = type(value).__module__.partition(".")[0] in ("jax", "jaxlib", "functools", "numpy")
    return callable(value) and (inspect.isroutine(value) or is_wrapper) and not _holds_arrays(value)


def _holds_arrays(value: Any) -> bool:
    return any(map(adapters.of, jax.tree_util.tree_leaves(value)))


class Node(Holder):
    """The holder for a pytree node, whose state is its children, but for any functions."""

    fit = Fit.CLOSED

    def state(self, value: Any) -> Any:
        return {key: item for key, item in _one_level(value)[0].items() if not _is_function(item)}

    def restore(self, value: Any, state: Any, stored: Tree) -> Any:
        items, definition = _one_level(value)
        return definition.unflatten((items | state).values())


class _Dataclass(Node):
    """It goes by its fields, as any dataclass does, so a static one that is plain is stored too."""

    goes_by_items = True

    def state(self, value: Any) -> Any:
        dynamic = set(map(id, _one_level(value)[0].values()))
        return {
            name: item
            for name, item in structure.children(value) or ()
            if not _is_function(item) and (id(item) in dynamic or adapters.is_data(item) or _holds_arrays(item))
        }

    def restore(self, value: Any, state: Any, stored: Tree) -> Any:
        return structure.rebuilt(value, state)


_NODE, _DATACLASS = Node(), _Dataclass()


def holder_of(value: Any) -> Holder | None:
    """Gives the holder for a pytree node; None for what JAX takes as a leaf."""
    if jax.tree_util.all_leaves([value]):
        return None
    return _DATACLASS if dataclasses.is_dataclass(value) else _NODE
