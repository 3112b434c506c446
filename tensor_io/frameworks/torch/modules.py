"""Saves and restores PyTorch's modules."""

from __future__ import annotations

import collections
import functools
import itertools
import re
from collections.abc import Collection, Container, Hashable, Iterator, Mapping
from typing import Any

import torch

from ...core import kinds, structure
from ...core.holders import Apart, Fit, Holder, Loose, RestoreOrder, Surroundings, UnfitError
from ...core.notices import some, warn
from ...core.structure import Ref, Tree
from .. import adapters

_OBSERVERS = "torch.ao.quantization."  # whose buffers grow to one value for each channel
_UNSEEN_WRAPPERS = re.compile(r"(_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")  # which no state dict shows
_MISFIT = "Error(s) in loading state_dict"  # torch raises that once it has loaded all that fits


def _meta_names(module: Any) -> list[str]:
    return [name for name, each in itertools.chain(module.named_parameters(), module.named_buffers()) if each.is_meta]


def _takes_any_shape(name: str, value: Any) -> bool:
    """Tells whether any stored shape fits.

    A lazy layer's parameter and an empty buffer get their sizes from what they are given.
    """
    if name.rpartition(".")[2] == "_extra_state" or not isinstance(value, torch.Tensor):
        return True
    return bool(torch.nn.parameter.is_lazy(value) or not value.numel())


def _parts(module: Any) -> Iterator[tuple[str, Any]]:
    """Each with the prefix of its names in the state dict."""
    for name, part in module.named_modules(remove_duplicate=False):
        yield _UNSEEN_WRAPPERS.sub("", name and f"{name}."), part


def _prefixes_of(name: str) -> list[str]:
    return ["", *(name[: at + 1] for at, sign in enumerate(name) if sign == ".")]


def _home_of(hook: Any) -> str:
    """The module in which a hook is written."""
    hook = getattr(hook, "hook", hook)
    return str(getattr(hook.func if isinstance(hook, functools.partial) else hook, "__module__", ""))


class _Hooks:
    """The parts of a module that run code on a state before they load it, by their prefixes.

    Attributes:
        users: where that code may do anything, such as reset a tensor, or keep its own.
        renaming: those; torch's layers that take older names, such as `weight_norm`; and those with a later hook,
            which may forgive a missing name.
    """

    def __init__(self, module: Any) -> None:
        self.users, self.renaming = set[str](), set[str]()
        for prefix, part in _parts(module):
            hooks = [part._load_from_state_dict, *getattr(part, "_load_state_dict_pre_hooks", {}).values()]
            homes = set(map(_home_of, [*hooks, module.load_state_dict] if part is module else hooks))
            if any(not home.startswith("torch.") for home in homes):
                self.users.add(prefix)
            if any(home.startswith("torch.nn.") and home != torch.nn.Module.__module__ for home in homes):
                self.renaming.add(prefix)
            afterwards = map(_home_of, getattr(part, "_load_state_dict_post_hooks", {}).values())
            if any(not home.startswith("torch.") for home in afterwards):
                self.renaming.add(prefix)
        self.renaming |= self.users

    def are_users_at(self, name: str) -> bool:
        return bool(self.users) and not self.users.isdisjoint(_prefixes_of(name))


def _empty_like(tensor: Any) -> Any:
    """On the host, since a device may have no room for a second one."""
    if hasattr(tensor, "device_mesh"):
        return torch.empty_like(tensor)
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")


def _left_to_hooks(own: dict[str, Any], stored: dict[Any, Tree], hooks: _Hooks, around: Surroundings) -> set[str]:
    """The names, of either side, that do not fit as they are, and that a hook may yet make fit."""
    stored = {name: node for name, node in stored.items() if isinstance(name, str)}
    if any(name not in own and structure.children(structure.bare(node)) for name, node in stored.items()):
        return set()  # it is no state dict, but perhaps a whole training state
    hooked = hooks.renaming & {prefix for name in stored for prefix in _prefixes_of(name)}
    names = {name for name in own.keys() ^ stored.keys() if not hooked.isdisjoint(_prefixes_of(name))}
    for name, node in stored.items():
        is_shaped = isinstance(node, Ref) and isinstance(own.get(name), torch.Tensor) and hooks.are_users_at(name)
        if is_shaped and not _takes_any_shape(name, own[name]) and around.specs[node.name][1] != own[name].shape:
            names.add(name)
    filled = {adapters.identity_of(own[name]) for name in own.keys() & stored.keys()} - {None} if names else set()
    return {name for name in names if name in stored or adapters.identity_of(own[name]) not in filled}  # as by a tie


def _declared_ties(module: Any, names: Container[str], own: dict[str, Any]) -> dict[str, Any]:
    """Of a transformers model's tensors, those that are not among `names`, and that a part's `tie_weights` would tie.

    Its files leave them out, and `init_empty_weights` and `to_empty` undo the ties.
    """
    found: dict[str, Any] = {}
    for prefix, part in _parts(module):
        patterns = getattr(part, "_tied_weights_keys", None) or ()
        if patterns and getattr(getattr(part, "config", None), "tie_word_embeddings", False):
            lacking = (name for name in own if name.startswith(prefix) and name not in names)
            found |= {name: part for name in lacking if any(re.search(each, name[len(prefix) :]) for each in patterns)}
    return found


def _tie_again(module: Any) -> None:
    """Ties meta parameters that share a storage.

    `init_empty_weights` makes two parameters of a tied one. They would share their values, and train as two.
    """
    first_of: dict[Hashable, Any] = {}
    for part in module.modules():
        for name, parameter in list(part.named_parameters(recurse=False)):
            if parameter.is_meta and (identity := adapters.identity_of(parameter)):
                part._parameters[name] = first_of.setdefault(identity, parameter)


def _replace_meta_tensors(module: Any, state: dict[str, Any], hooks: _Hooks) -> None:
    """Gives meta tensors their values within the same objects, so that ties and an optimizer's references hold."""
    for name, own in module.state_dict(keep_vars=True).items():
        given = state.get(name)
        if getattr(own, "is_meta", False) and isinstance(given, torch.Tensor) and not given.is_meta:
            new = given.detach()
            if hooks.are_users_at(name):
                new = new.clone() if new.shape == own.shape else new.new_zeros(own.shape)
            new = torch.nn.Parameter(new, own.requires_grad) if isinstance(own, torch.nn.Parameter) else new
            vars(new).update(vars(own))
            torch.utils.swap_tensors(own, new)


class ModuleHolder(Holder):
    """The holder for a module. Its tensors are filled in place, and torch then skips the copy of each onto itself.

    A part with a user's hooks is given new tensors instead, and whatever is stored under its prefix.
    """

    fit = Fit.CLOSED
    order = RestoreOrder.MODEL
    may_differ_in_keys = True

    def state(self, value: Any) -> Any:
        return value.state_dict()

    def lent(self, value: Any) -> Mapping[str, Any]:
        named = value.named_parameters(remove_duplicate=False)
        return {_UNSEEN_WRAPPERS.sub("", name): parameter for name, parameter in named}

    def buffers(self, value: Any) -> Collection[str]:
        return [_UNSEEN_WRAPPERS.sub("", name) for name, _ in value.named_buffers(remove_duplicate=False)]

    def fitted(self, value: Any, stored: Tree, around: Surroundings) -> tuple[Any, Tree]:
        own = value.state_dict(keep_vars=True) if _meta_names(value) else value.state_dict()
        resizing = {name for name, part in value.named_modules() if type(part).__module__.startswith(_OBSERVERS)}
        hooks, content = _Hooks(value), structure.bare(stored)

        def target(name: str, tensor: Any) -> Any:
            if _takes_any_shape(name, tensor) or name.rpartition(".")[0] in resizing:
                return Loose(tensor)
            return Apart(tensor, _empty_like) if hooks.are_users_at(name) and not tensor.is_meta else tensor

        template = {name: target(name, each) for name, each in own.items()}
        if around.selects_all and isinstance(content, dict):
            unfit = _left_to_hooks(own, content, hooks, around) if hooks.renaming else set()
            for name in unfit | _declared_ties(value, content, own).keys():
                template.pop(name, None)
            template |= {name: Loose(None) for name in content if name in unfit}
        return template, stored

    def restore(self, value: Any, state: Any, stored: Tree) -> Any:
        state = collections.OrderedDict(state)
        if _meta_names(value):
            _tie_again(value)
            _replace_meta_tensors(value, state, _Hooks(value))
        own = value.state_dict()
        if ties := _declared_ties(value, state, own):
            for part in set(ties.values()):
                part.tie_weights()
            state |= _sources_of(value.state_dict(keep_vars=True), ties, state)
        # A file without versions is most likely of the present ones, except for a part whose names differ.
        older = {prefix[:-1] for name in own.keys() ^ state.keys() for prefix in _prefixes_of(name)}
        present = {name: each for name, each in getattr(own, "_metadata", {}).items() if name not in older}
        versions = present | kinds.versions_in(stored)
        # A stored `assign` would replace the parameters.
        state._metadata = {name: {**each, "assign_to_params_buffers": False} for name, each in versions.items()}
        try:
            value.load_state_dict(state)
        except RuntimeError as error:
            if not str(error).startswith(_MISFIT):
                raise
            raise UnfitError(" ".join(str(error).split())) from error
        if left := _meta_names(value):
            cause = f"{some(left)} of the {type(value).__name__} are still on the meta device, as nothing stored fills"
            warn(f"{cause} them; accelerate's init_empty_weights keeps the values of buffers")
        return value

    def move(self, value: Any, device: Any) -> None:
        if not _meta_names(value):
            value.to(device)


def _sources_of(own: dict[str, Any], tied: Container[str], state: dict[str, Any]) -> dict[str, Any]:
    """For each of the names `tied`, what the state has for another name of the same tensor."""
    given = {id(tensor): state[name] for name, tensor in own.items() if name in state}
    return {name: given[id(tensor)] for name, tensor in own.items() if name in tied and id(tensor) in given}
