"""Implements `subtree=` and `rename=` as a view of a checkpoint, which the rest of a load takes for the whole."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from filesystems.errors import InvalidArgumentError
from filesystems.internal import reporting, require_type

from ..core import kinds, structure
from ..core.notices import some
from ..core.structure import ABSENT, Path, Ref, Tree, Typed, bare, join
from .catalog import Catalog, Names, UnknownNameError

Rename: TypeAlias = Mapping[str, str | None] | Callable[[str], str | None] | None

USUAL_SUBTREES = ("model", "state_dict")  # where a training state has its model


def require_rename(rename: Rename) -> None:
    """Refuses a `rename=` that is neither a dict, a function nor None."""
    if not callable(rename):
        require_type("rename", rename, Mapping | None, "a dict or a function")


def new_names(catalog: Catalog, names: list[str], rename: Rename) -> dict[str, Any]:
    """Maps each name to the one that `rename` gives it, or to None if it is to be left out."""
    if isinstance(rename, Mapping):
        catalog.select(list(rename), set(names))  # a mistyped name is an error
        return {name: rename.get(name, name) for name in names}
    return {name: rename(name) if rename else name for name in names}


def _holding(node: Tree, content: Tree, moved: Mapping[str, str]) -> Tree:
    """`content` in the types of `node`. A state dict's versions follow the modules whose keys have `moved`."""
    if not isinstance(node, Typed):
        return content
    if not (moved and (versions := kinds.versions_in(node))):
        return node.holding(_holding(node.content, content, moved))
    found = {}
    for old, new in moved.items():
        while old and new:
            (old, _, last), (new, _, new_last) = old.rpartition("."), new.rpartition(".")
            if last != new_last:
                break
            if old in versions:
                found[new] = versions[old]
    return Typed(node.kind, content, versions | found)


def _below(node: Tree, name: str) -> Tree:
    """A branch, or else the keys that go on from `name` with a slash or a dot, as a module's within a state dict."""
    items = list(structure.children(bare(node)) or ())
    for key, item in items:
        if name == str(key):
            return item
        if name.startswith(f"{key}/") and (found := _below(item, name.removeprefix(f"{key}/"))) is not ABSENT:
            return found
    starts = (f"{name}/", f"{name}.")
    moved = {key: key[len(name) + 1 :] for key, _ in items if isinstance(key, str) and key.startswith(starts)}
    if len(set(moved.values())) < len(moved):
        raise InvalidArgumentError(f"subtree={name!r} is ambiguous: names go on from it with a slash and with a dot")
    content = {new: bare(node)[old] for old, new in moved.items()}
    is_a_dict = isinstance(node, Typed) and node.kind == kinds.ORDERED_DICT
    if not moved:
        return ABSENT
    return _holding(node, content, moved) if is_a_dict else content


class _Move(NamedTuple):
    node: Tree
    name: str | None


class _Renaming:
    """Builds the renamed `tree`.

    A branch whose leaves all move alike moves whole, and so keeps its lists, types and empty containers.
    """

    def __init__(self, tree: Tree, names: dict[str, Any], is_nested: bool) -> None:
        self._names, self._is_nested = names, is_nested
        self._moves = dict(self._find_moves(tree, ()))
        self._arrivals = {
            name[:end] for _, name in self._moves.values() if name for end, sign in enumerate(name) if sign == "/"
        }
        self.tree = self._what_stays(tree, ())
        for path, (node, name) in self._moves.items():
            if name is not None:
                self._insert(node, path, name)

    def _find_moves(self, node: Tree, path: Path) -> Iterator[tuple[Path, _Move]]:
        old_names = [join(at) for at, _ in structure.leaves(node, path)]
        pairs = [(name, self._names[name]) for name in old_names]
        if all(old == new for old, new in pairs):
            return
        size = len(join(path))
        homes = {new and (new.removesuffix(old[size:]) if new.endswith(old[size:]) else ABSENT) for old, new in pairs}
        if path and len(homes) == 1 and homes.isdisjoint([ABSENT, ""]):
            yield path, _Move(node, homes.pop())
        else:
            for key, item in structure.children(bare(node)) or ():
                yield from self._find_moves(item, (*path, key))

    def _what_stays(self, node: Tree, path: Path) -> Tree:
        if path in self._moves:
            return ABSENT
        content = bare(node)
        items = dict(structure.children(content) or ())
        if not items:
            return copy.deepcopy(node) if isinstance(content, dict) else node  # which may gain items
        parts = {key: self._what_stays(item, (*path, key)) for key, item in items.items()}
        if not isinstance(content, dict):  # its items keep their places
            return _holding(node, type(content)(None if each is ABSENT else each for each in parts.values()), {})
        kept = {key: part for key, part in parts.items() if part is not ABSENT}
        if path and not kept and join(path) not in self._arrivals:
            return ABSENT
        prefix = join(path) + "/" if path else ""
        names = {key: self._moves[*path, key].name for key in items if (*path, key) in self._moves}
        moved = {str(key): name.removeprefix(prefix) for key, name in names.items() if name and name.startswith(prefix)}
        return _holding(node, kept, moved)

    def _insert(self, node: Tree, old_path: Path, name: str) -> None:
        old_keys = {str(key): key for key in old_path}  # so that an int stays one
        *outer, last = [old_keys.get(part, part) for part in name.split("/")] if self._is_nested else [name]
        home = bare(self.tree)
        for key in outer:
            home = bare(home.setdefault(key, {}) if isinstance(home, dict) else structure.child(home, key))
        if not isinstance(home, dict) or last in home:
            raise InvalidArgumentError(f"rename gives {join(old_path)!r} the name {name!r}, whose place is taken")
        home[last] = structure.put_together(node, lambda ref: ref)


def _view(catalog: Catalog, tree: Tree) -> Catalog:
    view = copy.copy(catalog)
    found = [(Ref(join(path)), leaf.name) for path, leaf in structure.leaves(tree) if isinstance(leaf, Ref)]
    structure.make_distinct([shown for shown, _ in found], ())
    view.tree, view.keys = tree, {shown.name: key for shown, key in found}
    view.is_nested, view.is_narrowed = catalog.is_nested or not isinstance(bare(tree), dict), True
    return view


def of_keys(catalog: Catalog, keys: Mapping[str, str]) -> Catalog:
    """A flat view of any of the reader's tensors, under these names."""
    view = _view(catalog, {name: Ref(key) for name, key in keys.items()})
    view.is_nested = False
    return view


def below(catalog: Catalog, subtree: str | None) -> Catalog:
    """A view of one subtree as if it were the whole checkpoint, or the catalog itself for None."""
    if subtree is None:
        return catalog
    shard = next(iter(catalog.reader.unlisted_shards()), None)
    if shard is not None:  # it might hold a part of the subtree
        raise catalog.reader.unlisted[shard]
    with reporting("load", catalog.path):
        require_type("subtree", subtree, str, "a name such as 'model'")
        if (tree := _below(catalog.tree, subtree.removesuffix("/").removesuffix("."))) is ABSENT:
            keys = [str(key) for key, _ in structure.children(bare(catalog.tree)) or ()]
            tops = list({key.partition("/")[0].partition(".")[0]: None for key in keys})
            raise UnknownNameError(f"it has no subtree {subtree!r}, only {some(tops) or 'one value'}")
    return _view(catalog, tree)


def narrowed(catalog: Catalog, subtree: str | None, rename: Rename, names: Names) -> tuple[Catalog, Names]:
    """Gives the view that `subtree` and `rename` make, and `names` as they are in that view.

    The given `names` select among the names before `rename`.
    """
    catalog = below(catalog, subtree)
    if rename is None:
        return catalog, names
    tree = catalog.tree if structure.children(bare(catalog.tree)) is not None else {join(()): catalog.tree}
    changes = new_names(catalog, [join(path) for path, _ in structure.leaves(tree)], rename)
    with reporting("load", catalog.path):
        for old, new in changes.items():
            if new is not None and not (isinstance(new, str) and new):
                raise InvalidArgumentError(f"rename gives {new!r} for {old!r}, which is neither a name nor None")
        view = _view(catalog, _Renaming(tree, changes, catalog.is_nested).tree)
    if names is None:
        return view, None
    chosen = [*catalog.select(names, catalog.plain_values()), *sorted(catalog.select_plain(names))]
    return view, list(filter(None, map(changes.get, chosen)))
