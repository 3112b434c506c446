"""PyTorch's modules, optimizers and generators."""

from __future__ import annotations

import collections
import itertools
from typing import Any

import torch

from ..core import kinds, structure
from ..core.holders import Fit, Holder, Loose, Turn
from ..core.notices import some, warn
from ..core.structure import Tree
from .random_state import GeneratorHolder

_OBSERVERS = "torch.ao.quantization."  # whose buffers grow to one value for each channel


def _meta_names(module: Any) -> list[str]:
    return [name for name, each in itertools.chain(module.named_parameters(), module.named_buffers()) if each.is_meta]


def _takes_any_shape(name: str, value: Any) -> bool:
    """A lazy layer's parameter and an empty buffer get their sizes from what they are given."""
    if name.rpartition(".")[2] == "_extra_state" or not isinstance(value, torch.Tensor):
        return True
    return bool(torch.nn.parameter.is_lazy(value) or not value.numel())


def _replace_meta_tensors(module: Any, state: dict[str, Any]) -> None:
    """Within the same objects, so that ties and an optimizer's references hold."""
    for name, own in module.state_dict(keep_vars=True).items():
        if getattr(own, "is_meta", False) and not state[name].is_meta:
            new = state[name].detach()
            new = torch.nn.Parameter(new, own.requires_grad) if isinstance(own, torch.nn.Parameter) else new
            vars(new).update(vars(own))
            torch.utils.swap_tensors(own, new)


class _Module(Holder):
    """Its tensors are filled in place. Its hooks then see them, and torch skips a copy of a tensor onto itself."""

    fit = Fit.CLOSED
    turn = Turn.MODEL

    def state(self, value: Any) -> Any:
        return value.state_dict()

    def template(self, value: Any, stored: Tree) -> Any:
        own = value.state_dict(keep_vars=True) if _meta_names(value) else value.state_dict()
        resizing = {name for name, part in value.named_modules() if type(part).__module__.startswith(_OBSERVERS)}
        return {
            name: Loose(each) if _takes_any_shape(name, each) or name.rpartition(".")[0] in resizing else each
            for name, each in own.items()
        }

    def restore(self, value: Any, state: Any, stored: Tree) -> Any:
        if _meta_names(value):
            _replace_meta_tensors(value, state)
        # A file without versions is most likely of the present ones. A stored `assign` would replace the parameters.
        versions = {**getattr(value.state_dict(), "_metadata", {}), **kinds.versions_in(stored)}
        state = collections.OrderedDict(state)
        state._metadata = {name: {**each, "assign_to_params_buffers": False} for name, each in versions.items()}
        value.load_state_dict(state)
        if left := _meta_names(value):
            warn(
                f"{some(left)} of the {type(value).__name__} are still on the meta device, as nothing stored fills them"
            )
        return value

    def move(self, value: Any, device: Any) -> None:
        if not _meta_names(value):
            value.to(device)


class _Optimizer(Holder):
    turn = Turn.USUAL

    def state(self, value: Any) -> Any:
        return value.state_dict()

    def template(self, value: Any, stored: Tree) -> Any:
        """A fresh one has no state yet, but what has a parameter's shape belongs where that is, sharded as it is."""
        slots = {}
        for number, parameter in enumerate(each for group in value.param_groups for each in group["params"]):
            if isinstance(own := structure.bare(structure.child(structure.child(stored, "state"), number)), dict):
                is_sharded = hasattr(parameter, "device_mesh")  # and so would be filled, not only taken as a pattern
                slots[number] = {key: torch.empty_like(parameter) if is_sharded else parameter for key in own}
                slots[number].pop("step", None)
        return {"state": slots, "param_groups": None}

    def restore(self, value: Any, state: Any, stored: Tree) -> Any:
        value.load_state_dict(state)
        return value


def holder_for(cls: type) -> Holder | None:
    if issubclass(cls, torch.Generator):
        return GeneratorHolder(torch.Generator.get_state, torch.Generator.set_state)
    if issubclass(cls, torch.optim.Optimizer):
        return _Optimizer()
    return _Module() if issubclass(cls, torch.nn.Module) else None
