"""Compares the plain values that say what a tensor's rows, or an optimizer's slots, stand for.

A vocabulary is one, and so is the order of an optimizer's parameters. `average` refuses sources that differ in them.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..core import kinds, structure
from ..core.structure import Path, Tree, Typed, bare, child
from ..formats.others import keras
from ..read.catalog import Catalog

_OF_KERAS = ("vocabulary", "vocabularies", "bin_boundaries")


class _Meaning(NamedTuple):
    values: list[Any]
    of: Tree  # the node whose tensors it explains
    differs: Callable[[Any, Any], bool] = operator.ne


def _are_other_parameters(one: list[set[str]], other: list[set[str]]) -> bool:
    """Tells whether two lists differ in a parameter, given each one's stored keys. A tied one has several."""
    return any(first and second and first.isdisjoint(second) for first, second in zip(one, other, strict=False))


def _are_reordered(one: list[str], other: list[str]) -> bool:
    """Tells whether two lists have the same names in another order. Other names, as a wrapper gives, do no harm."""
    return one != other and sorted(one) == sorted(other)


def _keras_settings(node: Tree) -> Iterator[Any]:
    for key, item in structure.children(bare(node)) or ():
        if key not in _OF_KERAS:
            yield from _keras_settings(item)
        elif isinstance(item, list | dict) and not structure.refs(item):
            yield item


def _within(node: Tree, path: Path) -> Iterator[tuple[str, _Meaning]]:
    """Yields the labels at or below a node, each with the words that describe a difference in it."""
    name = repr(structure.join(path)) if path else "its state"
    if notes := kinds.borrowed_in(node):
        keys = [set(note.keys if note else ()) for note in notes]
        yield f"{name} for its parameters in another order", _Meaning(keys, node, _are_other_parameters)
    groups = [group for _, group in structure.children(bare(child(node, "param_groups"))) or ()]
    if names := [str(each) for group in groups for _, each in structure.children(child(group, "param_names")) or ()]:
        yield f"{name} with its param_names in another order", _Meaning(names, node, _are_reordered)
    if child(node, "variables") is not structure.ABSENT and (settings := list(_keras_settings(node))):
        yield f"{name} with another vocabulary, or other bins", _Meaning(settings, node)
    for key, item in structure.children(bare(node)) or ():
        if isinstance(item, dict | list | tuple | Typed):
            yield from _within(item, (*path, key))


def _meanings(catalog: Catalog) -> dict[str, _Meaning]:
    found = dict(_within(catalog.tree, ()))
    if catalog.reader.format == keras.FORMAT.name and (settings := list(_keras_settings(keras.config(catalog.reader)))):
        found["a config.json with another vocabulary, or other bins"] = _Meaning(settings, catalog.tree)
    return found


def differences(catalog: Catalog, other: Catalog, keys: set[str]) -> Iterator[str]:
    """Describes how `catalog` differs from `other` in what the tensors with these `keys` there mean."""
    own = _meanings(catalog)
    for words, (values, node, differs) in _meanings(other).items():
        if (
            words in own
            and differs(own[words].values, values)
            and any(ref.name in keys for ref in structure.refs(node))
        ):
            yield f"{catalog.path} has {words}"
