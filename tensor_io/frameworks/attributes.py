"""Saves and restores the attributes that a dataclass has beside its fields, or a mapping beside its items."""

from __future__ import annotations

import collections
import dataclasses
import functools
import inspect
import logging
import re
import threading
import weakref
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from filesystems.errors import InvalidArgumentError

from ..core import kinds, limits, structure
from ..core.kinds import ATTRIBUTES, ATTRIBUTES_KEY
from ..core.structure import ABSENT, Path, Tree, Typed
from . import adapters

# These are a program's, and not its state. They come from `into=`.
_MACHINERY = (
    logging.Logger,
    functools.partial,
    re.Pattern,
    weakref.ref,
    type(threading.Lock()),
    type(threading.RLock()),
)
# By its package, what a container keeps only about its items.
_BOOKKEEPING = re.compile(
    r"(?P<box>box_options|box_org_ref)|(?P<sortedcontainers>_list|_key)|(?P<ruamel>_yaml_.*|_ok|_ref)"
)


def _is_machinery(value: Any) -> bool:
    is_code = inspect.isroutine(value) or inspect.ismodule(value) or inspect.isclass(value)
    is_process = type(value).__module__ == "accelerate.state"  # which transformers' TrainingArguments hold
    return isinstance(value, _MACHINERY) or is_process or (is_code and not adapters.kind_of(value))


def _is_settings(value: Any) -> bool:
    """A dict of code and plain values, as a mapping class may keep for itself."""
    items = list(value.values()) if isinstance(value, dict) else []
    return any(map(_is_machinery, items)) and not any(map(adapters.of, items))


def _all_of(value: Any) -> dict[str, Any]:
    state = object.__getstate__(value)  # its `__dict__`, or that and its slots
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state or {})  # type: ignore[call-overload]


def _keeps_mirrors(mapping: Any) -> bool:
    """Whether setting an item sets the attribute of its name too, as with an EasyDict."""
    hooks = (type(mapping).__setitem__, type(mapping).__setattr__)
    return getattr(mapping, "__dict__", None) is mapping or all(map(inspect.isfunction, hooks))


def _is_bookkeeping(value: Any, name: str) -> bool:
    pattern = _BOOKKEEPING.fullmatch(name)
    return bool(pattern and any(base.__module__.startswith(str(pattern.lastgroup)) for base in type(value).__mro__))


def _is_storage(mapping: Any, name: str, attribute: Any) -> bool:
    """Whether an attribute is only where, or how, a mapping keeps its items."""
    if isinstance(mapping, dict):
        is_version_table = name == "_metadata" and type(mapping) is collections.OrderedDict
        is_mirror = dict.get(mapping, name, ABSENT) is attribute and _keeps_mirrors(mapping)
        return is_version_table or is_mirror or (name.startswith("_") and _is_settings(attribute))
    holds_items = isinstance(attribute, Mapping) and attribute.keys() == mapping.keys()
    return name.startswith("_") or holds_items or (isinstance(mapping, collections.ChainMap) and name == "maps")


def of(value: Any) -> dict[str, Any]:
    """Gives the attributes of a container that count as its state, by name. It is empty for anything else."""
    is_dataclass = dataclasses.is_dataclass(type(value))
    if not (is_dataclass or isinstance(value, Mapping | list | tuple)):
        return {}
    fields = {field.name for field in dataclasses.fields(value)} if is_dataclass else ()
    return {
        name: attribute
        for name, attribute in _all_of(value).items()
        if isinstance(name, str)
        and not (name in fields or name.startswith("__") or _is_machinery(attribute) or _is_cache(value, name))
        and not _is_bookkeeping(value, name)
        and not (isinstance(value, Mapping) and _is_storage(value, name, attribute))
    }


def _is_cache(value: Any, name: str) -> bool:
    return isinstance(getattr(type(value), name, None), functools.cached_property)


def added_to(state: Any, value: Any) -> Any:
    """Gives the state of `value`, which is its items, with its attributes too if it has any."""
    if not (attributes := of(value)):
        return state
    content = structure.bare(state)
    items = dict(structure.children(content) or ())
    if (isinstance(content, list | tuple) and not structure.has_fields(content)) or ATTRIBUTES_KEY in items:
        cause = f"is a {type(value).__name__} whose attribute {min(attributes)!r} cannot be stored"
        raise InvalidArgumentError(f"{cause}: give its class to register_type")
    paths = aliases_among(attributes, items)
    # An alias is stored all the same, for a program or a conversion that parts the two. Only an item's namesake is not.
    others = {name: attributes[name] for name in attributes if paths.get(name) != (name,)}
    notes = {"aliases": {name: list(path) for name, path in paths.items()}, "shared": []}
    return Typed(ATTRIBUTES, structure.within(state, items | {ATTRIBUTES_KEY: others}), notes)


def _places_in(container: Any, path: Path, places: dict[int, Path]) -> dict[int, Path]:
    """Adds the first path of each part, by its id. Two plain values may be one object by chance, and get none."""
    for key, item in structure.children(container) or ():
        if structure.is_plain(key) and not structure.is_plain(item) and id(item) not in places:
            places[id(item)] = (*path, key)
            if len(path) < limits.NESTING:
                _places_in(item, (*path, key), places)
    return places


def aliases_among(attributes: dict[str, Any], items: dict[Any, Any]) -> dict[str, Path]:
    """Gives a path for each attribute that is the very same as an item, an earlier attribute or a part of either."""
    if all(map(structure.is_plain, attributes.values())):
        return {}
    places, inner = _places_in(items, (), {}), dict[int, Path]()
    for attribute in attributes.values():
        _places_in(attribute, (), inner)
    _places_in({name: each for name, each in attributes.items() if id(each) not in inner}, (ATTRIBUTES_KEY,), places)
    found = {name: places.get(id(each)) for name, each in attributes.items()}
    return {name: path for name, path in found.items() if path and path != (ATTRIBUTES_KEY, name)}


class _View(NamedTuple):
    """An array of a state that is being saved."""

    place: Path  # of its innermost attribute, if it is in any
    identity: Hashable
    own: range  # of addresses
    block: range  # the memory that it is a view of


def _overlapping(arrays: Sequence[tuple[Path, Any]]) -> Iterator[tuple[list[_View], range]]:
    """The arrays in groups that reach into each other, each with all the addresses that it spans."""
    views = []
    for path, array in arrays:
        if (identity := adapters.identity_of(array)) and (framework := adapters.of(array)):
            ends = [depth + 2 for depth, key in enumerate(path) if key == ATTRIBUTES_KEY]
            views.append(_View(path[: max(ends, default=len(path))], identity, *framework.addresses(array)))
    group, stop = list[_View](), 0
    for view in sorted(views, key=lambda view: view.own.start):
        if group and view.own.start >= stop:
            yield group, range(group[0].own.start, stop)
            group = []
        group.append(view)
        stop = max(stop, view.own.stop)
    if group:
        yield group, range(group[0].own.start, stop)


def note_shared(notes_at: Mapping[Path, Tree], arrays: Sequence[tuple[Path, Any]]) -> None:
    """Notes each attribute that shares memory with another array of the state. Equal values could not tell that.

    Attributes that only view a part of something else, as a batch does its dataset, do not count: a load must not write
    there. `notes_at` has the notes that `added_to` gave each container, and `arrays` all those of the state.
    """
    for group, span in _overlapping(arrays):
        is_the_states = any(view.block == span or ATTRIBUTES_KEY not in view.place for view in group)
        if not is_the_states or len({(view.place, view.identity) for view in group}) == 1:
            continue
        for path in {view.place for view in group}:
            for depth, key in enumerate(path[:-1]):
                if key == ATTRIBUTES_KEY and (notes := notes_at.get(path[:depth])):
                    notes["shared"] = sorted({*notes["shared"], path[depth + 1]})


def _noted(node: Tree, key: str) -> Iterable[tuple[Any, Any]]:
    return (structure.children(structure.child(node.notes, key)) or ()) if split(node) else ()


def shared(node: Tree) -> list[str]:
    """Lists the attributes of a stored node that `note_shared` has noted."""
    return [name for _, name in _noted(node, "shared")]


def aliases(node: Tree) -> set[str]:
    """Names the attributes of a stored node that were only other names when they were saved."""
    return {name for name, _ in _noted(node, "aliases")}


def stored_names(node: Tree) -> set[str]:
    """Names the attributes that are stored with a node."""
    return {name for name, _ in structure.children((split(node) or (ABSENT, {}))[1]) or ()}


def split(node: Tree) -> tuple[Tree, Tree] | None:
    """Splits a stored node into its items and its attributes. None if it has no attributes."""
    if not (isinstance(node, Typed) and node.kind == ATTRIBUTES and isinstance(structure.bare(node), dict)):
        return None
    items = dict(structure.bare(node))
    attributes = items.pop(ATTRIBUTES_KEY, {})
    return structure.within(node.content, items), attributes


def restored(value: Any, attributes: dict[str, Any], stored: Typed, linked: Container[str]) -> Any:
    """Sets the attributes and the `linked` aliases on a container that has its items, and gives it.

    Its cached properties are cleared.
    """
    for name in [name for name in getattr(value, "__dict__", ()) if isinstance(name, str) and _is_cache(value, name)]:
        del vars(value)[name]
    # A class that serves its items as attributes by itself must get none that would hide them.
    is_served = hasattr(type(value), "__getattr__") and isinstance(value, Mapping)
    served = value.keys() - _all_of(value).keys() if is_served else ()
    parts = kinds.aliases_in(value, attributes, stored.notes)
    wanted = attributes | {name: part for name, part in parts.items() if name in linked}
    return kinds.with_attributes(value, {name: each for name, each in wanted.items() if name not in served})


def moved_into(template: Any, loaded: Any) -> Any:
    """Updates a dataclass in place, since the objects that it has made may refer to it. Any other gives `loaded`."""
    if not (dataclasses.is_dataclass(template) and type(loaded) is type(template)) or isinstance(template, Mapping):
        return loaded
    values = _all_of(loaded)
    for name in _all_of(template).keys() - values.keys():
        object.__delattr__(template, name)
    for name, value in values.items():
        object.__setattr__(template, name, value)
    return template
