"""Saves and restores the data loaders that accelerate's `prepare` gives.

Their own state has only the position within an epoch. The order comes from the epoch's number and a seed or a
generator, so with that state alone a resumed loop would read other batches.
"""

from __future__ import annotations

import collections
import copy
import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from accelerate.data_loader import DataLoaderAdapter, DataLoaderDispatcher, SeedableRandomSampler

from filesystems.errors import InvalidArgumentError

from ..core.holders import Holder, RestoreOrder, UnfitError
from ..core.structure import Tree

_ORDER = "_order"  # our key in the loader's state
_FINISHED = "_iterator_finished"  # torchdata's, which accelerate sets when it gives the last batch
_NOT_STATEFUL = (
    "is a loader that keeps no position: give the Accelerator a DataLoaderConfiguration with "
    "use_stateful_dataloader=True and use_seedable_sampler=True"
)
# For each loader, an epoch and its sampler's generator at the start of it, so that no save draws all epochs again.
_epoch_starts: weakref.WeakKeyDictionary[Any, tuple[int, Any]] = weakref.WeakKeyDictionary()


def _samplers(loader: Any) -> list[Any]:
    """From the one that the loader asks, through those that batch and shard, to the one that chooses the order."""
    found = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    while True:
        inner = getattr(found[-1], "batch_sampler", None)
        inner = getattr(found[-1], "sampler", None) if inner is None else inner
        if inner is None:
            return found
        found.append(inner)


def _generators(loader: Any) -> dict[str, Any]:
    """The one that seeds the workers, and the one that shuffles. They may be the same."""
    sampler = _samplers(loader)[-1]
    shuffling = None if isinstance(sampler, SeedableRandomSampler) else getattr(sampler, "generator", None)
    found = {"workers": loader.generator, "sampler": shuffling}
    return {name: each for name, each in found.items() if isinstance(each, torch.Generator)}


def _is_iterating(loader: Any) -> bool:
    return any(each is loader for each in loader.gradient_state.dataloader_references)


def _is_torchdatas(sampler: Any) -> bool:
    return any(cls.__module__.startswith("torchdata.") for cls in type(sampler).__mro__)


def _is_order_stored(loader: Any) -> bool:
    """Tells whether the loader's own state has its order.

    torchdata asks only the outermost sampler for its state, and accelerate's shard of one passes none on.
    """
    samplers = _samplers(loader)
    if getattr(samplers[-1], "replacement", False) and loader.generator and samplers[-1].generator is loader.generator:
        return False  # it draws as it goes, and the loader's own draw in between is not repeated
    return all(_is_torchdatas(each) or hasattr(each, "state_dict") for each in samplers)


def _require_seeded_order(loader: Any, sampler: Any) -> None:
    """Refuses a loader whose epoch may not have the seeded order.

    `prepare` starts the workers before it puts this sampler in, so their first epoch has the old one's order.
    """
    generator = sampler.generator
    is_in_use = generator not in (None, loader.generator) and generator.initial_seed() == sampler.initial_seed
    if loader.num_workers and loader.iteration == 0 and not is_in_use:
        raise InvalidArgumentError(
            "may be in an epoch that its workers began before accelerate seeded the order: "
            "give the DataLoader no generator, and call loader.load_state_dict({}) after prepare"
        )


def _replayed(loader: Any, sampler: Any) -> Any:
    """The state that the sampler's generator had when this epoch began, found by drawing the earlier epochs again.

    None if that does not lead to its present state, as when something else draws from it too.
    """
    twin = copy.copy(sampler)
    twin.generator = torch.Generator(sampler.generator.device).manual_seed(sampler.generator.initial_seed())
    epoch, start = _epoch_starts.get(loader, (0, None))
    if start is None or epoch > loader.iteration:
        epoch, start = 0, twin.generator.get_state()
    twin.generator.set_state(start)
    for _ in range(epoch, loader.iteration):
        collections.deque(twin, maxlen=0)
    start, now = twin.generator.get_state(), sampler.generator.get_state()
    indices = iter(twin)
    next(indices, None)
    if not twin.generator.get_state().equal(now):
        collections.deque(indices, maxlen=0)  # the loader reads ahead, and a sampler may draw once more at its end
    if not twin.generator.get_state().equal(now):
        return None
    _epoch_starts[loader] = loader.iteration, start
    return start


def _rewound_generators(loader: Any) -> dict[str, Any]:
    """In mid-epoch: the states that a load needs, in place of the present ones, to draw this epoch's order again."""
    sampler = _samplers(loader)[-1]
    if isinstance(sampler, SeedableRandomSampler):
        _require_seeded_order(loader, sampler)
    is_a_stream = isinstance(loader.dataset, torch.utils.data.IterableDataset)
    is_fixed = is_a_stream or isinstance(sampler, torch.utils.data.SequentialSampler | Sequence)
    if is_fixed or hasattr(sampler, "set_epoch") or _is_order_stored(loader):
        return {}
    if not hasattr(sampler, "generator"):  # it may well shuffle, by a global generator
        raise InvalidArgumentError(
            f"is in mid-epoch, and its {type(sampler).__name__} may not give that order again: save between epochs, "
            "or give the sampler a set_epoch method, by whose number alone it goes"
        )
    # Workers draw their first order before accelerate has given all ranks one generator.
    can_replay = sampler.generator not in (None, loader.generator) and not loader.num_workers
    if can_replay and (start := _replayed(loader, sampler)) is not None:
        return {"sampler": start}
    raise InvalidArgumentError(
        f"is in mid-epoch, and its {type(sampler).__name__} cannot draw that order again: save between epochs, "
        "or prepare torch's DataLoader(shuffle=True) with use_seedable_sampler=True in the DataLoaderConfiguration"
    )


def _dispatched_position(loader: Any, own: dict[str, Any]) -> dict[str, int]:
    """Gives a dispatching loader's counts of batches, corrected.

    Rank 0 reads a batch ahead for each rank. accelerate takes those off two counts, and off no other state.
    """
    inner = [own.get("dataset_state"), (own.get("fetcher_state") or {}).get("dataset_iter_state")]
    if not isinstance(loader.dataset, torch.utils.data.IterableDataset):
        inner += [own.get("_sampler_iter_state"), own.get("_index_sampler_state")]
    if loader.num_workers or loader.split_batches or loader.submesh_tp or any(each is not None for each in inner):
        raise InvalidArgumentError(
            "is in mid-epoch, and accelerate miscounts the batches that it has dispatched: "
            "save between epochs, or give the DataLoaderConfiguration dispatch_batches=False"
        )
    # It takes off too many where the epoch's last batches do not go round.
    size = loader.state.num_processes
    return {key: math.ceil(own[key] / size) * size for key in ("_num_yielded", "_sampler_iter_yielded")}


class _LoaderHolder(Holder):
    """After a load, the loader's `iteration` is the epoch to go on with, and iterating gives what is left of that."""

    order = RestoreOrder.USUAL

    def state(self, value: Any) -> Any:
        if not value.use_stateful_dataloader:
            raise InvalidArgumentError(_NOT_STATEFUL)
        own, is_iterating = dict(value.state_dict()), _is_iterating(value)
        if _ORDER in own and not is_iterating:  # it has given no batch since a load
            return own | {_ORDER: own[_ORDER] | {"epoch": value.iteration}}
        if is_iterating:
            own[_FINISHED] = value.end_of_dataloader  # a rank that is dispatched to still has the last epoch's
        generators = {name: each.get_state() for name, each in _generators(value).items()}
        workers_have_begun = value.num_workers and value.base_dataloader._iterator is not None
        if (is_iterating or workers_have_begun) and not own.get(_FINISHED):
            generators |= _rewound_generators(value)
            if is_iterating and isinstance(value, DataLoaderDispatcher) and value.state.num_processes > 1:
                own |= _dispatched_position(value, own)
        # accelerate counts an epoch only once the loop asks for a batch after the last.
        order = {"epoch": value.iteration + int(is_iterating and value.end_of_dataloader), "generators": generators}
        sampler = _samplers(value)[-1]
        if isinstance(sampler, SeedableRandomSampler):
            order["seed"] = sampler.initial_seed
        return {**own, _ORDER: order}

    def template(self, value: Any, stored: Tree) -> Any:
        if not value.use_stateful_dataloader:
            raise UnfitError(_NOT_STATEFUL)
        return value.state_dict()

    def restore(self, value: Any, state: Any, stored: Tree) -> Any:
        own = {key: item for key, item in state.items() if key != _ORDER}
        value.load_state_dict(own)
        if (order := state.get(_ORDER)) is None:  # the program took the `state_dict` itself, and sets the epoch
            return value
        value.dl_state_dict = copy.deepcopy(state)  # which a save before the next batch gives
        if _is_iterating(value):  # as after a `break`
            value.end()
        value.reset()
        _epoch_starts.pop(value, None)
        if "seed" in order and isinstance(sampler := _samplers(value)[-1], SeedableRandomSampler):
            sampler.initial_seed = order["seed"]
        value.set_epoch(order["epoch"])
        generators = {name: each for name, each in _generators(value).items() if name in order["generators"]}
        for name, generator in generators.items():
            generator.set_state(order["generators"][name])
        # This makes the iterator, which draws a seed. Later, that would shift the generators that a load has set.
        value.base_dataloader.state_dict()
        if "_num_yielded" in own:  # torchdata counts twice what it skips of a stream, and would skip that many next
            value.base_dataloader._iterator._num_yielded = own["_num_yielded"]
        for name, generator in generators.items():
            # One that only shuffles has gone on to draw the rest of this epoch, as it did before.
            if own.get(_FINISHED) or generator is value.generator:
                generator.set_state(order["generators"][name])
        return value


def holder_for(cls: type) -> Holder | None:
    """Gives the holder for a loader that accelerate has prepared; None for any other class."""
    return _LoaderHolder() if issubclass(cls, DataLoaderAdapter) else None
