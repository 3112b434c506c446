"""Gives the checkpoint's side of a match: what it has at each place, and how much of that `names=` selects."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any

from ...core import kinds, structure
from ...core.structure import ABSENT, Path, Ref, Tree, Typed
from ...formats.bundle.object_graph import GRAPH_NAME
from ...formats.others import keras
from ..catalog import Catalog, Names

_INT = re.compile(r"0|-?[1-9][0-9]{0,30}")


def keyed_like(keys: Sequence[Any], node: Tree) -> Tree:
    """A stored dict with a template's keys in place of their text, which is all that DCP, Flax and Orbax keep.

    If all of `keys` are ints, any number's text becomes one.
    """
    if isinstance(node, Typed):
        return node.holding(keyed_like(keys, node.content))
    if not isinstance(node, dict) or all(type(key) is str for key in keys):
        return node
    by_text: dict[Any, Any] = {str(key): key for key in keys if not isinstance(key, str)}
    if all(type(key) is int for key in keys):
        by_text |= {text: int(text) for text in node if isinstance(text, str) and _INT.fullmatch(text)}
    own = set(keys)
    changed = {text: key for text, key in by_text.items() if key not in node and text not in own}
    return {changed.get(key, key): item for key, item in node.items()}


def listed_like(template: Any, node: Tree) -> Tree:
    """Makes a list or a tuple again of a dict with the keys "0", "1" and so on, if the template is one.

    That is how Flax stores them.
    """
    if type(template) not in (list, tuple) or type(node) is not dict:
        return node
    keys = list(map(str, range(len(node))))
    return type(template)(node[key] for key in keys) if node.keys() == set(keys) else node


class Stored:
    """The stored tree, as a match sees it.

    A match follows the template down from `root`. Where that leads nowhere, it looks a place up by its name.

    So `{"a": {"b": x}}` finds the tensor "a/b" of a flat checkpoint, and `{"a/b": x}` that of a nested one.
    """

    def __init__(self, catalog: Catalog, names: Names) -> None:
        self.specs, self.is_nested = catalog.reader.specs, catalog.is_nested
        self.selects_all = names is None
        if names is not None:
            chosen = catalog.select(names, catalog.plain_values())
            self._selected_keys = {catalog.keys[name] for name in chosen if name in catalog.keys}
            self._selected_values = catalog.select_plain(names)
        loadable = catalog.loadable(list(catalog.keys), names)  # which warns of what it leaves out
        if catalog.is_nested:
            refs = [(path, leaf) for path, leaf in structure.leaves(catalog.tree) if isinstance(leaf, Ref)]
            by_stored_name = {} if catalog.is_narrowed else {ref.name: ref for _, ref in refs}
            self._by_name = {structure.join(path): ref for path, ref in refs} | by_stored_name
            self.root = catalog.tree
        else:
            self._by_name = {name: Ref(key) for name in loadable if (key := catalog.keys[name]) != GRAPH_NAME}
            self.root = catalog.typed_as_root(self._by_name)
        if catalog.reader.format == keras.FORMAT.name and isinstance(self.root, dict):
            self.root = keras.as_archive(
                catalog.reader, self.root, is_whole=self.selects_all and not catalog.is_narrowed
            )

    def selected_keys(self) -> set[str]:
        """The tensors for which the template must have a place."""
        keys = {ref.name for ref in self._by_name.values()}
        return keys if self.selects_all else keys & self._selected_keys

    def tensor_at(self, path: Path) -> Tree:
        """The tensor with this path's name, or ABSENT."""
        return self._by_name.get(structure.join(path), ABSENT)

    def branch_at(self, path: Path) -> Tree:
        """For a flat checkpoint: `tensor_at`, or else a dict of the tensors whose names go on from there, if any."""
        name = structure.join(path)
        return self._by_name.get(name) or self._branches.get(name, {})

    @functools.cached_property
    def _branches(self) -> dict[str, dict[str, Ref]]:
        branches: dict[str, dict[str, Ref]] = {}
        for name, ref in self._by_name.items():
            for end in (at for at, sign in enumerate(name) if sign == "/"):
                branches.setdefault(name[:end], {})[name[end + 1 :]] = ref
        return branches

    def are_selected(self, node: Tree, path: Path) -> list[bool]:
        """Says for each leaf of a node whether `names` selects it. Only for a load that has `names`."""
        return [
            leaf.name in self._selected_keys if isinstance(leaf, Ref) else structure.join(at) in self._selected_values
            for at, leaf in structure.leaves(node, path)
        ]

    def selection(self, node: Tree, path: Path) -> Tree:
        """What `names` selects of a node, or ABSENT. A list keeps its items' places, so it is whole or not at all."""
        if self.selects_all or node is ABSENT:
            return node
        if isinstance(node, Typed) and node.kind in kinds.HARMLESS_TO_IGNORE:
            part = self.selection(node.content, path)
            return ABSENT if part is ABSENT else node.holding(part)
        if isinstance(node, dict):
            parts = {key: self.selection(item, (*path, key)) for key, item in node.items()}
            return {key: part for key, part in parts.items() if part is not ABSENT} or ABSENT
        chosen = self.are_selected(node, path)
        return node if chosen and all(chosen) else ABSENT
