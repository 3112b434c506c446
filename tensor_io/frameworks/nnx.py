"""Holds Flax's nnx objects. Its modules, optimizers and generators are changed in place, unlike JAX's other trees."""

from __future__ import annotations

import sys
from typing import Any

from ..core import structure
from ..core.holders import Fit, Holder, RestoreOrder
from ..core.structure import Ref, Tree
from .pytrees import Node


class _State(Holder):
    """By its raw dicts: its own items are wrapped, and a state made of those is another tree to JAX."""

    fit = Fit.OPEN

    def state(self, value: Any) -> Any:
        return value.raw_mapping

    def restore(self, value: Any, state: Any, stored: Tree) -> Any:
        return type(value)(state)


class _Graph(Holder):
    fit = Fit.CLOSED
    order = RestoreOrder.MODEL

    def state(self, value: Any) -> Any:
        return sys.modules["flax.nnx"].state(value).raw_mapping

    def restore(self, value: Any, state: Any, stored: Tree) -> Any:
        nnx = sys.modules["flax.nnx"]
        nnx.update(value, nnx.State(state))
        return value


class _Variable(Node):
    def state_in(self, stored: Tree) -> Tree:
        """`nnx.to_pure_dict` has the array alone."""
        return {"value": stored} if isinstance(stored, Ref) else structure.bare(stored)


def holder_for(cls: type) -> Holder | None:
    """Gives the holder for an nnx state, variable or module; None for any other class."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return None
    holders = {nnx.State: _State, nnx.Variable: _Variable, getattr(nnx, "Pytree", None) or nnx.Object: _Graph}
    return next((holder() for base, holder in holders.items() if issubclass(cls, base)), None)
