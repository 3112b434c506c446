"""Finds the holder for PyTorch's modules, optimizers and generators."""

from __future__ import annotations

import torch

from ...core.holders import Holder
from ..random_state import GeneratorHolder
from .modules import ModuleHolder
from .optimizers import OptimizerHolder


def holder_for(cls: type) -> Holder | None:
    """Gives the holder for a torch generator, optimizer or module; None for any other class."""
    if issubclass(cls, torch.Generator):
        return GeneratorHolder(torch.Generator.get_state, torch.Generator.set_state)
    if issubclass(cls, torch.optim.Optimizer):
        return OptimizerHolder()
    return ModuleHolder() if issubclass(cls, torch.nn.Module) else None
