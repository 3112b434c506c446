"""Registers graph optimizer plugins, as TensorFlow's grappler.h does."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable
from typing import Any

from filesystems.errors import InvalidArgumentError
from filesystems.internal import require_type

from ..core.values import as_str
from .eager import TFE_Context, eager
from .handles import Handle, first_bytes, live, require_functions
from .lazy import runtime
from .status import TF_Status, called_back, sets_status
from .tensors import TF_Buffer


class TF_TriState(enum.IntEnum):
    """Whether a built-in optimizer is on, off, or left at its default."""

    TF_TriState_Default = 0
    TF_TriState_Off = 1
    TF_TriState_On = 2


TF_TriState_Default, TF_TriState_Off, TF_TriState_On = TF_TriState


@dataclasses.dataclass
class TP_OptimizerConfigs:
    """Turns the built-in optimizer off. TensorFlow's other fields may be set, and name optimizers that are not here."""

    constant_folding: TF_TriState = TF_TriState_Default


@dataclasses.dataclass
class TP_Optimizer:
    """A plugin's functions. `optimize_func(optimizer, graph_buf, item, status)` gives a TF_Buffer with the new
    GraphDef.

    `optimizer` is what the optional `create_func()` gave, and `destroy_func(optimizer)` is given it afterwards.
    """

    create_func: Callable[[], object] | None = None
    optimize_func: Callable[[Any, TF_Buffer, TF_GrapplerItem, TF_Status], TF_Buffer | None] | None = None
    destroy_func: Callable[[Any], object] | None = None


@dataclasses.dataclass
class TP_OptimizerRegistrationParams:
    """A plugin and its settings, for `TF_RegisterGraphOptimizer`."""

    device_type: str | bytes = "CPU"
    optimizer: TP_Optimizer = dataclasses.field(default_factory=TP_Optimizer)
    optimizer_configs: TP_OptimizerConfigs = dataclasses.field(default_factory=TP_OptimizerConfigs)
    major_version: int = 0
    minor_version: int = 0
    patch_version: int = 1


class TF_GrapplerItem(Handle):
    """Tells a plugin which nodes of the graph it must keep."""

    def __init__(self, item: runtime.Item) -> None:
        self._item = item


class _Plugin:
    """A `runtime.Optimizer` over a user's functions."""

    def __init__(self, functions: TP_Optimizer) -> None:
        self.create = functions.create_func or (lambda: None)
        self.destroy: Callable[..., Any] = functions.destroy_func or (lambda state: None)
        self._optimize: Any = functions.optimize_func

    def optimize(self, state: Any, graph: bytes, item: runtime.Item) -> bytes:
        given = TF_Buffer(graph, len(graph))
        made = called_back(lambda status: self._optimize(state, given, TF_GrapplerItem(item), status))
        return bytes(first_bytes(live(made, TF_Buffer, "what optimize_func gives").data, made.length))


@sets_status
def TF_RegisterGraphOptimizer(ctx: TFE_Context, params: TP_OptimizerRegistrationParams, status: TF_Status) -> None:
    """Adds a plugin that rewrites each of the context's functions before its next run, after earlier plugins."""
    require_type("params", params, TP_OptimizerRegistrationParams, "a TP_OptimizerRegistrationParams")
    require_functions(optimize_func=params.optimizer.optimize_func)
    if (as_str(params.device_type), params.major_version) != ("CPU", 0):
        raise InvalidArgumentError("an optimizer must be for the device type 'CPU', and of major version 0")
    is_off = params.optimizer_configs.constant_folding == TF_TriState_Off
    eager(ctx).add_optimizer(_Plugin(params.optimizer), folds_constants=not is_off)


@sets_status
def TF_GetNodesToPreserveList(item: TF_GrapplerItem, status: TF_Status) -> list[str]:
    """Gives the names of the nodes that must stay: the parameters, the stateful nodes and the fetches."""
    return list(live(item, TF_GrapplerItem)._item.preserved)


@sets_status
def TF_GetFetchNodesList(item: TF_GrapplerItem, status: TF_Status) -> list[str]:
    """Gives the names of the nodes that give the function's outputs."""
    return list(live(item, TF_GrapplerItem)._item.fetches)
