"""Flax's nnx modules, optimizers and generators, which are changed in place, unlike other trees of JAX's."""

from __future__ import annotations

import sys
from typing import Any

from ..core import structure
from ..core.holders import Fit, Holder, Turn
from ..core.structure import Tree


class _Graph(Holder):
    fit = Fit.CLOSED
    turn = Turn.MODEL

    def state(self, value: Any) -> Any:
        return sys.modules["flax.nnx"].state(value)

    def state_in(self, stored: Tree) -> Tree:
        return structure.bare(stored)

    def restore(self, value: Any, state: Any, stored: Tree) -> Any:
        sys.modules["flax.nnx"].update(value, state)
        return value


def holder_for(cls: type) -> Holder | None:
    nnx = sys.modules.get("flax.nnx")
    return _Graph() if nnx and issubclass(cls, getattr(nnx, "Pytree", None) or nnx.Object) else None
