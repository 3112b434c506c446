"""Saves and restores random generators: the global ones as `RandomState`, and any that a state holds."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ..core import ranks
from ..core.holders import Holder, RestoreOrder
from ..core.notices import warn
from ..core.structure import Tree

_ACCELERATORS = ("cuda", "xpu")


def _python_state(generator: Any) -> dict[str, Any]:
    version, words, next_gauss = generator.getstate()
    return {"version": version, "words": np.array(words, np.uint32), "next_gauss": next_gauss}


def _set_python_state(generator: Any, state: dict[str, Any]) -> None:
    generator.setstate((state["version"], tuple(state["words"].tolist()), state["next_gauss"]))


def _torch_state(torch: Any) -> dict[str, Any]:
    in_use = [name for name in _ACCELERATORS if getattr(torch, name).is_initialized()]
    return {"cpu": torch.get_rng_state()} | {name: getattr(torch, name).get_rng_state_all() for name in in_use}


def _set_torch_state(torch: Any, state: dict[str, Any]) -> None:
    torch.set_rng_state(state["cpu"])
    for name in filter(state.__contains__, _ACCELERATORS):
        accelerator = getattr(torch, name)
        accelerator.set_rng_state_all(state[name][: accelerator.device_count()])


class RandomState:
    """Stands in a state for the global random generators of Python, NumPy and torch, its GPUs' included.

    Each process of a job stores its own under its `rank`: by default that in the call's `group`, or else in
    torch.distributed. Mixed into a Lightning `Callback`, it stores those of all ranks.
    """

    def __init__(self, rank: int | None = None) -> None:
        self._given_rank = rank

    def _rank(self) -> int:
        if self._given_rank is not None:
            return self._given_rank
        place = ranks.current()
        # In torch, a process has one rank in the world, whichever group saves it and whether or not one loads it.
        return ranks.in_torchs_world().rank if place.is_torchs else place.rank

    def state_dict(self) -> dict[Any, Any]:
        """Gives the present state of this process's global generators, under its rank."""
        own = {"python": _python_state(random), "numpy": np.random.get_state(legacy=False)}
        if torch := sys.modules.get("torch"):
            own["torch"] = _torch_state(torch)
        return {self._rank(): own}

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Lightning's hook, which gathers the ranks' states: it calls every rank, but saves only what rank 0 has."""
        if job := ranks.torch_job():
            states: list[Any] = [None] * job.get_world_size()
            job.all_gather_object(states, RandomState.state_dict(self))
            stored = checkpoint["callbacks"][self.state_key]  # type: ignore[attr-defined]
            for state in states:
                stored.update(state)

    def load_state_dict(self, state: dict[Any, Any]) -> None:
        """Sets the global generators to this rank's stored state. If there is none, it warns and leaves them."""
        rank = self._rank()
        if (own := state.get(rank)) is None:
            return warn(f"no random state is stored for rank {rank}, so its generators go on as they are")
        _set_python_state(random, own["python"])
        np.random.set_state(own["numpy"])
        if "torch" in own and (torch := sys.modules.get("torch")):
            _set_torch_state(torch, own["torch"])
        elif "torch" in own:
            warn("torch's random state was not restored: import torch first")


class GeneratorHolder(Holder):
    """The holder for a random generator, whose state `get` gives and `put` sets."""

    order = RestoreOrder.LAST

    def __init__(self, get: Callable[[Any], Any], put: Callable[[Any, Any], object]) -> None:
        self._get, self._put = get, put

    def state(self, value: Any) -> Any:
        return self._get(value)

    def restore(self, value: Any, state: Any, stored: Tree) -> Any:
        self._put(value, state)
        return value


def holder_for(cls: type) -> Holder | None:
    """Gives the holder for a generator of Python's or NumPy's; None for any other class."""
    if issubclass(cls, random.Random) and not issubclass(cls, random.SystemRandom):
        return GeneratorHolder(_python_state, _set_python_state)
    if "numpy.random" not in sys.modules:  # which takes 10 ms to import
        return None
    if issubclass(cls, np.random.RandomState):
        return GeneratorHolder(lambda each: each.get_state(legacy=False), np.random.RandomState.set_state)
    if issubclass(cls, np.random.Generator):
        return GeneratorHolder(
            lambda each: each.bit_generator.state, lambda each, state: setattr(each.bit_generator, "state", state)
        )
    return None
