"""Finds the holder for any object, and makes an object of a stored type again."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import sys
from collections.abc import Mapping
from typing import Any

from ..core import kinds, structure
from ..core.holders import Fit, Holder, RestoreOrder
from ..core.notices import warn
from ..core.structure import Tree, Typed
from . import adapters, per_rank, random_state

# The module here that knows a library's objects. With torch as its backend, a Keras layer is torch's too.
_MODULES = {"keras": "keras.objects", "flax": "nnx", "accelerate": "accelerate_loaders", "torch": "torch.objects"}


class _Stateful(Holder):
    """The holder for an object with `state_dict` and `load_state_dict`."""

    order = RestoreOrder.USUAL

    def state(self, value: Any) -> Any:
        return value.state_dict()

    def restore(self, value: Any, state: Any, stored: Tree) -> Any:
        value.load_state_dict(state)
        return value


class _StatefulContainer(Holder):
    """A dataclass or container with the two methods. If its items are all of it, it goes by them, in place."""

    fit = Fit.CLOSED
    order = RestoreOrder.USUAL

    def state(self, value: Any) -> Any:
        fields = {name for name, _ in structure.children(value) or ()} if structure.has_fields(value) else set()
        if fields.issuperset(getattr(value, "__dict__", ())) and adapters.is_data(value):
            return value
        return Typed(kinds.STATE_DICT, value.state_dict())

    def template(self, value: Any, stored: Tree) -> Any:
        return value

    def restore(self, value: Any, state: Any, stored: Tree) -> Any:
        for name, item in structure.children(state) or ():
            object.__setattr__(value, name, item)
        return value


class _Random(_Stateful):
    order = RestoreOrder.LAST
    may_differ_in_keys = True


_STATEFUL, _STATEFUL_CONTAINER, _RANDOM = _Stateful(), _StatefulContainer(), _Random()


def _has_methods(owner: Any) -> bool:
    return all(callable(getattr(owner, name, None)) for name in ("state_dict", "load_state_dict"))


@functools.cache
def _for_class(cls: type) -> Holder | None:
    if issubclass(cls, per_rank.PerRank):
        return per_rank.HOLDER
    packages = {base.__module__.partition(".")[0] for base in cls.__mro__}
    for package in filter(packages.__contains__, _MODULES):
        adapters.in_use(package)  # which refuses one that is too old
        holder: Holder | None = importlib.import_module(f"{__package__}.{_MODULES[package]}").holder_for(cls)
        if holder:
            return holder
    if not _has_methods(cls):
        return random_state.holder_for(cls)
    if issubclass(cls, Mapping | list | tuple) or dataclasses.is_dataclass(cls):
        return _STATEFUL_CONTAINER
    return _RANDOM if issubclass(cls, random_state.RandomState) else _STATEFUL


def holder_of(value: Any) -> Holder | None:
    """Gives an object's holder. None for an array, a plain value, a plain container, and what cannot be stored."""
    cls: type = type(value)
    if holder := kinds.of(value) or _for_class(cls):
        return holder
    if adapters.of(value) or structure.is_plain(value) or isinstance(value, Mapping | list | tuple):
        return None
    if kind := adapters.kind_of(value):
        return kind
    if sys.modules.get("jax") and (holder := importlib.import_module(f"{__package__}.pytrees").holder_of(value)):
        return holder  # type: ignore[no-any-return]
    is_proxy = not isinstance(value, type) and not structure.has_fields(value) and _has_methods(value)
    return _STATEFUL if is_proxy else None


def holder_for_loading(value: Any, stored: Tree) -> Holder | None:
    """Gives the holder with which to load into `value`, or None to go by its items.

    The stored tree tells whether a container was saved by its items, as it was before its class was registered.
    """
    holder, kind = holder_of(value), stored.kind if isinstance(stored, Typed) else ""
    if holder is _STATEFUL_CONTAINER:
        if kind == kinds.STATE_DICT:  # it was saved through that method
            return _STATEFUL
        return holder if dataclasses.is_dataclass(value) else None
    is_registered = isinstance(holder, kinds.Kind) and holder.name.startswith(kinds.USERS)
    return None if is_registered and not kind and structure.children(value) is not None else holder


def revive(node: Typed, state: Any) -> Any:
    """Makes the object that a stored type stands for. If this program cannot, it warns and gives the plain state."""
    advice = "upgrade tensorenv"
    if node.kind in (kinds.ENUM, kinds.PLAIN_ENUM):
        if cls := kinds.ENUMS.classes.get(str(node.notes)):
            return kinds.ENUMS.member(cls, state)
        if node.kind == kinds.PLAIN_ENUM:  # it equals its value
            return state
        name, advice = str(node.notes), "give it to register_type, or load with into="
    elif (name := node.kind.removeprefix(kinds.USERS)) != node.kind:
        if kind := kinds.named(node.kind):
            return kind.revive(state, node.notes)
        advice = "call register_type with that name first"
    elif kind := kinds.named(name) or adapters.kind_named(name):
        try:
            return kind.revive(state, node.notes)
        except (ArithmeticError, AttributeError, LookupError, OSError, RuntimeError, TypeError, ValueError) as error:
            advice = f"{error!s:.200}"
    elif "." in name:
        advice = f"import {name.partition('.')[0]!r:.50} first"
    warn(f"a stored {name!r:.200} was loaded as its plain state: {advice}")
    return state


def revived(node: Tree, content: Any) -> Any:
    """Makes the object for each of a node's types around `content`, from the innermost outwards."""
    return revive(node, revived(node.content, content)) if isinstance(node, Typed) else content
