"""Saves and restores PyTorch's optimizers. torch pairs state with parameters by position; here a name goes first."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from filesystems.errors import InvalidArgumentError

from ...core import casting, dtypes, kinds, structure
from ...core.boxes import Shape
from ...core.dtypes import DType
from ...core.holders import Holder, RestoreOrder, Surroundings, UnfitError
from ...core.notices import some, warn
from ...core.structure import Ref, Tree, Typed, bare, child
from .stages import stage_for
from .tensors import ADAPTER

_WRAPPERS = re.compile(r"(?<![^./])(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_FACTORS = ("row_var", "col_var")  # Adafactor's. torch's other optimizers keep only scalars and the parameter's shape


@dataclasses.dataclass(eq=False)
class _Parameter:
    """One parameter, of the optimizer or of the checkpoint, with as much as is known of it."""

    position: int
    group: int
    name: str | None = None  # as in `param_names`
    keys: set[str] = dataclasses.field(default_factory=set)  # of the stored tensors that are its values
    in_module: str | None = None  # its name there, if that is in `into`
    form: tuple[DType, Shape] | None = None
    slots: Tree = structure.ABSENT  # its stored state

    def __str__(self) -> str:
        return min(self.keys, default=self.in_module or self.name or f"number {self.position}")


def _unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _parameters(optimizer: Any) -> list[Any]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _innermost(optimizer: Any) -> Any:
    """accelerate and Lightning wrap the one that does the work."""
    inner = getattr(optimizer, "optimizer", None) or getattr(optimizer, "_optimizer", None)
    return _innermost(inner) if isinstance(inner, torch.optim.Optimizer) and inner is not optimizer else optimizer


def _has_usual_slots(optimizer: Any) -> bool:
    """Whether it is known what its state must be like. Another library's may keep factors, or 8-bit codes."""
    inner = _innermost(optimizer)
    return type(inner).step.__module__.startswith("torch.optim.") and not isinstance(inner, torch.optim.LBFGS)


def _listed(groups: Sequence[Any]) -> list[_Parameter]:
    found: list[_Parameter] = []
    for number, group in enumerate(groups):
        names = group.get("param_names")
        has_names = isinstance(names, list | tuple) and len(names) == len(group["params"])
        for place, each in enumerate(group["params"]):
            name = names[place] if has_names else each  # torch.distributed.checkpoint puts names in place of numbers
            found.append(_Parameter(len(found), number, name if isinstance(name, str) else None))
    return found


def _own_parameters(optimizer: Any, around: Surroundings) -> list[_Parameter]:
    found = _listed(optimizer.param_groups)
    for each, tensor, source in zip(found, _parameters(optimizer), around.sources, strict=True):
        each.keys, each.in_module = source
        with contextlib.suppress(InvalidArgumentError):  # as for a lazy layer's
            each.form = ADAPTER.describe(tensor)
    return found


def _stored_groups(stored: Tree) -> list[dict[Any, Any]] | None:
    """Gives the stored parameter groups. None if it is not laid out as torch's own state is."""
    groups = [bare(group) for _, group in structure.children(bare(child(stored, "param_groups"))) or ()]
    ids = [child(group, "params") for group in groups]
    is_usual = all(isinstance(each, list | tuple) and all(isinstance(n, int | str) for n in each) for each in ids)
    return groups if groups and is_usual else None


def _keys_named(names: dict[int, str], keys: Collection[str], wanted: set[str]) -> dict[int, str]:
    """The stored tensors that these names stand for, all after one prefix such as `model/`. Empty if there is none.

    Of several prefixes, as with a model and its average, it takes the one that gives the most of `wanted`.
    """
    if not names or len(set(names.values())) < len(names):  # as when each group has a module's own names
        return {}
    by_name, plain = {_unwrapped(key): key for key in keys}, {n: _unwrapped(name) for n, name in names.items()}
    longest = max(plain.values(), key=len)
    prefixes = [name.removesuffix(longest) for name in by_name if name.endswith(longest)]
    choices = [
        {position: by_name[prefix + name] for position, name in plain.items()}
        for prefix in prefixes
        if prefix[-1:] in ("", ".", "/") and all(prefix + name in by_name for name in plain.values())
    ]
    return max(choices, key=lambda choice: len(wanted.intersection(choice.values())), default={})


def _stored_parameters(
    stored: Tree, groups: list[dict[Any, Any]], around: Surroundings, has_names: bool
) -> list[_Parameter]:
    """Lists the parameters that the stored state is for.

    `has_names` is whether the optimizer has `param_names` of its own.
    """
    found, state = _listed(groups), child(stored, "state")
    for each, id_ in zip(found, (id_ for group in groups for id_ in group["params"]), strict=True):
        each.slots = child(state, id_ if child(state, id_) is not structure.ABSENT else str(id_))
    notes = kinds.borrowed_in(stored)
    noted = dict(enumerate(notes)) if len(notes) == len(found) else {}
    keys = {position: set(note.keys) for position, note in noted.items() if note and note.keys}
    keys = keys if all(key in around.specs for each in keys.values() for key in each) else {}
    wanted = set[str]().union(*(source.keys for source in around.sources))
    if not keys or any(map(wanted.isdisjoint, keys.values())):  # as when the module is filled from its average
        within_module = {position: min(each).rpartition("/")[2] for position, each in keys.items()}
        names = within_module or {each.position: each.name for each in found if each.name}
        guessed = _keys_named(names, around.specs, wanted)
        is_best_known = not (keys or has_names)  # and so tells of other parameters, if it does not fit
        if guessed and (is_best_known or wanted.issuperset(guessed.values())):
            keys = {position: {key} for position, key in guessed.items()}
    for position, each in enumerate(found):
        if note := noted.get(position):
            each.form = note.dtype, note.shape
        if position in keys:  # whose type a conversion may have changed since
            each.keys, each.form = keys[position], around.specs[min(keys[position])][:2]
    return found


def _may_be_one(own: _Parameter, stored: _Parameter) -> bool:
    """Tells whether two parameters that no name has paired may be the same.

    A hook may rename a tensor within its layer, as `weight_norm`'s does.
    """
    if own.in_module and not own.keys and stored.keys:
        layers = (_unwrapped(key.rpartition("/")[2]).rpartition(".")[0] for key in stored.keys)
        return any(not layer or _unwrapped(own.in_module).startswith(f"{layer}.") for layer in layers)
    return not ((own.keys and stored.keys) or (own.name and stored.name))


def _paired(own: list[_Parameter], stored: list[_Parameter]) -> list[_Parameter]:
    """For each of `own`, its stored one: by the tensor that fills it, or else by `param_names`, or else in order."""
    pairs: dict[_Parameter, _Parameter] = {}
    for labels_of in (lambda each: each.keys, lambda each: [_unwrapped(each.name)] if each.name else []):
        taken, waiting = set(pairs.values()), collections.defaultdict[str, list[_Parameter]](list)
        for each in stored:
            for label in labels_of(each) if each not in taken else ():
                waiting[label].append(each)
        for each in own:
            queue = next(filter(None, map(waiting.get, labels_of(each))), None)
            # The same name counts for nothing where both are known to hold other tensors, as after a `rename`.
            is_other = queue and each.keys and queue[0].keys and each.keys.isdisjoint(queue[0].keys)
            if queue and each not in pairs and not is_other:
                pairs[each] = found = queue[0]
                for label in labels_of(found):  # a tied one waits under each of its names, and is paired only once
                    waiting[label].remove(found)
    taken = set(pairs.values())
    lacking, spare = [each for each in own if each not in pairs], [each for each in stored if each not in taken]
    if len(lacking) != len(spare) or not all(map(_may_be_one, lacking, spare)):
        sides = {"it has none for": lacking, "into lacks": spare}
        details = "; ".join(f"{what} {some(list(map(str, which)), 3)}" for what, which in sides.items() if which)
        advice = "tie and freeze as before, and give a rename= for a layer whose name has changed"
        raise UnfitError(
            f"is stored for other parameters ({len(stored)}, and into has {len(own)}): {details}; {advice}"
        )
    pairs.update(zip(lacking, spare, strict=True))
    return [pairs[each] for each in own]


def _settings(group: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _require_same_groups(optimizer: Any, pairs: list[tuple[_Parameter, _Parameter]], count: int) -> None:
    """Refuses a state whose parameter groups differ. A scheduler knows a group only by its position."""
    if count != len(optimizer.param_groups):
        raise UnfitError(f"is stored with {count} parameter groups, not {len(optimizer.param_groups)}")
    for own, stored in pairs:
        if own.group != stored.group:
            cause = f"has {str(own)!r} in group {own.group}, and is stored with it in group {stored.group}"
            raise UnfitError(f"{cause}: make the groups as they were, in the same order")


def _tensor_slots(stored: _Parameter, around: Surroundings) -> dict[str, tuple[DType, Shape]]:
    slots = structure.children(bare(stored.slots)) or ()
    return {key: around.specs[ref.name][:2] for key, ref in slots if isinstance(ref, Ref)}


def _following_type(own: _Parameter, stored: _Parameter, is_usual: bool, around: Surroundings) -> DType | None:
    """Checks a parameter's slots. Gives the type of those that are to take the parameter's, since that has changed."""
    if not (own.form and (slots := _tensor_slots(stored, around))):
        return None
    dtype, shape = own.form
    shaped = [form for key, form in slots.items() if form[1] and key not in _FACTORS] if is_usual else []
    for _, old_shape in [stored.form] if stored.form else shaped:
        if old_shape != shape:
            raise UnfitError(f"is stored for {str(own)!r} with shape {list(old_shape)}, not {list(shape)}")
    old = next((form[0] for form in (stored.form, *shaped) if form), dtype)
    if old is not dtype and old.is_float and (old, shape) in slots.values():
        return old
    # A narrower one loses nothing by following, and stays only if it is known to have been so by choice.
    is_chosen = stored.form and not (is_usual or around.may_cast)
    narrower = (
        each for each, its_shape in slots.values() if its_shape == shape and each.is_float and each is not dtype
    )
    return None if is_chosen else next((each for each in narrower if casting.is_exact(each, dtype)), None)


def _renumbered(
    stored: Tree, groups: list[dict[Any, Any]], pairs: list[tuple[_Parameter, _Parameter]], optimizer: Any
) -> dict[Any, Any]:
    """The stored state, with the optimizer's own positions in place of the stored ids."""
    old_ids = [id_ for group in groups for id_ in group["params"]]
    if any(own.position != old.position for own, old in pairs):
        others = [node for key, node in bare(stored).items() if key not in ("state", "param_groups")]
        if structure.refs(others) or isinstance(_innermost(optimizer), torch.optim.LBFGS):
            raise UnfitError("keeps state in the order of its parameters, and that has changed: restore the order")
    keeps_ids = all(own.position == old.position for own, old in pairs) and all(type(n) is int for n in old_ids)
    ids = old_ids if keeps_ids else list(range(len(pairs)))
    known = {*old_ids, *map(str, old_ids)}
    state = {key: node for key, node in structure.children(bare(child(stored, "state"))) or () if key not in known}
    new_groups: list[dict[Any, Any]] = [_settings(group) | {"params": []} for group in groups]
    for id_, (own, old) in zip(ids, pairs, strict=True):
        new_groups[own.group]["params"].append(id_)
        if old.slots is not structure.ABSENT:
            state[id_] = old.slots
        if (name := own.name or old.name) and all("param_names" in group for group in groups):
            new_groups[own.group].setdefault("param_names", []).append(name)
    return {**bare(stored), "state": state, "param_groups": new_groups}


def _uncast(loaded: Any, given: Any, parameter: Any, following: Any) -> Any:
    """Undoes torch's cast of a slot to its parameter's type, and its garbling of a string."""
    if isinstance(given, torch.Tensor) and isinstance(loaded, torch.Tensor):
        follows = given.dtype == following and given.shape == parameter.shape
        return given.to(loaded.device) if loaded.dtype == parameter.dtype != given.dtype and not follows else loaded
    if isinstance(given, dict) and isinstance(loaded, dict):
        return loaded | {key: _uncast(loaded[key], given[key], parameter, following) for key in loaded.keys() & given}
    if type(given) in (list, tuple) and type(loaded) is type(given) and len(loaded) == len(given):
        return type(given)(_uncast(*pair, parameter, following) for pair in zip(loaded, given, strict=True))
    return given if isinstance(given, str) else loaded


@contextlib.contextmanager
def _keeping_types(optimizer: Any, following: dict[int, Any]) -> Iterator[None]:
    """Undoes the casts of slots by a `load_state_dict` within it.

    It uses hooks, so that it comes straight after torch's own step, and a subclass's changes stand.
    """
    given: dict[str, Any] = {}

    def put_back(_: Any) -> None:
        ids = (id_ for group in given["param_groups"] for id_ in group["params"])
        for position, (id_, parameter) in enumerate(zip(ids, _parameters(optimizer), strict=True)):
            if id_ in given["state"] and parameter in optimizer.state:
                slots = optimizer.state[parameter], given["state"][id_]
                optimizer.state[parameter] = _uncast(*slots, parameter, following.get(position))

    with contextlib.ExitStack() as hooks:
        if hasattr(optimizer, "_optimizer_load_state_dict_pre_hooks"):  # a wrapper may never have run torch's __init__
            hooks.enter_context(optimizer.register_load_state_dict_pre_hook(lambda _, state: given.update(state)))
            hooks.enter_context(optimizer.register_load_state_dict_post_hook(put_back, prepend=True))
        yield


class OptimizerHolder(Holder):
    """The holder for an optimizer."""

    order = RestoreOrder.USUAL

    def state(self, value: Any) -> Any:
        return value.state_dict()

    def borrowed(self, value: Any) -> Sequence[Any]:
        return _parameters(value)

    def fitted(self, value: Any, stored: Tree, around: Surroundings) -> tuple[Any, Tree]:
        """Pairs the stored parameters with the optimizer's own, and renumbers the state to match.

        The new tree's notes have, by position, the type of the slots that are to follow their parameter's.
        """
        stored = stage_for(stored, [source.keys for source in around.sources])
        if (groups := _stored_groups(stored)) is None:
            return {"state": None, "param_groups": None}, stored
        own = _own_parameters(value, around)
        theirs = _stored_parameters(stored, groups, around, any(each.name for each in own))
        pairs = list(zip(own, _paired(own, theirs), strict=True))
        _require_same_groups(value, pairs, len(groups))
        is_usual = _has_usual_slots(value)
        following = {new: old for new, each in pairs if (old := _following_type(new, each, is_usual, around))}
        for each, old in following.items():
            if each.form and not (around.may_cast or casting.is_exact(old, each.form[0])):
                raise UnfitError(f"is stored for {str(each)!r} as {old}, not {each.form[0]}", is_castable=True)
        state = _renumbered(stored, groups, pairs, value)
        notes = {each.position: old.name for each, old in following.items()}
        return self.template(value, state), Typed(kinds.STATE_DICT, state, notes)

    def template(self, value: Any, stored: Tree) -> Any:
        """Gives each stored slot its parameter as a pattern, so that it is placed and sharded as that is.

        A fresh optimizer has no state of its own to go by.
        """
        slots, ids = {}, (id_ for group in stored["param_groups"] for id_ in group["params"])
        for id_, parameter in zip(ids, _parameters(value), strict=True):
            own = bare(child(stored["state"], id_))
            if isinstance(own, dict):
                is_sharded = hasattr(parameter, "device_mesh")  # and so would be filled, not only taken as a pattern
                slots[id_] = {key: torch.empty_like(parameter) if is_sharded else parameter for key in own}
                slots[id_].pop("step", None)
        return {"state": slots, "param_groups": None}

    def restore(self, value: Any, state: Any, stored: Tree) -> Any:
        following = stored.notes if isinstance(stored, Typed) and _stored_groups(stored) else {}
        parameters = _parameters(value)
        changes = {(dtypes.named(old), ADAPTER.describe(parameters[n])[0]) for n, old in following.items()}
        for old, new in changes:
            if not casting.is_exact(old, new):
                warn(f"the {type(value).__name__}'s {old} state was cast to {new}, as its parameters were")
        with _keeping_types(_innermost(value), {n: getattr(torch, old) for n, old in following.items()}):
            value.load_state_dict(state)
        return value
