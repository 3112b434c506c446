"""Joins the ranks' states into the one that is stored. They may hold different parts, but must agree on the rest."""

from __future__ import annotations

import collections
import functools
from typing import Any

from filesystems.errors import InvalidArgumentError

from ...core import kinds, structure
from ...core.structure import Path, Ref, Tree, Typed, bare
from ...formats.shared.extras import FORMAT_VERSION, Extras, extras_of_tree, types_in, why_no_file_names
from .pieces import WAYS_TO_DIFFER
from .reports import Report


def joined_extras(reports: list[Report]) -> Extras:
    """Joins the ranks' extras into those that are stored, and refuses states that do not go together.

    It changes the reports: the optimizers of pipeline stages get names of their own.
    """
    if unheld := set[str]().union(*(report.unheld for report in reports)):
        held_by_none = unheld.difference(offer.name for report in reports for offer in report.offers)
        if held_by_none:
            raise InvalidArgumentError(f"no rank of the group holds any part of tensor {min(held_by_none)!r}")
    _keep_stages_apart(reports)
    extras: Extras = functools.reduce(lambda joined, report: report.extras | joined, reports, {})
    if "files" in extras:
        extras["files"] = {name: key for report in reports for name, key in report.extras.get("files", {}).items()}
        if why := why_no_file_names(extras["files"]):
            raise InvalidArgumentError(f"the ranks' files do not go together: {why}")
    if "parts" in extras:
        if "structure" in extras or not all(map(_has_only_files, reports)):
            cause = "a rank with no state has weights among its files, which would become part of the others' state"
            raise InvalidArgumentError(f"{cause}: give those files to a rank that has a state")
        extras["parts"] = {name: keys for report in reports for name, keys in report.extras.get("parts", {}).items()}
    if "order" in extras:
        extras["order"] = list({name: None for report in reports for name in report.extras.get("order", ())})
    if ties := _common_ties(reports):
        extras |= {"ties": ties, "version": FORMAT_VERSION}
    if "structure" in extras or "types" in extras:
        tree, sharded = reports[0].tree, {offer.name for report in reports for offer in report.offers if offer.cut}
        for rank, report in enumerate(reports[1:], 1):
            tree = _Joiner(rank, report.objects, sharded).join(tree, report.tree, ())
        names = collections.Counter(ref.name for ref in structure.refs(tree))
        if shared := [name for name, count in names.items() if count > 1]:
            raise InvalidArgumentError(
                f"the ranks have different keys that are both stored as {shared[0]!r}: rename one"
            )
        extras.pop("types", None)
        extras |= extras_of_tree(tree, is_flat="structure" not in extras)
    return extras


def _has_only_files(report: Report) -> bool:
    parts = (key for keys in report.extras.get("parts", {}).values() for key in keys)
    of_files = {*report.extras.get("files", {}).values(), *parts}
    return all(offer.name in of_files for offer in report.offers)


def common_buffers(reports: list[Report]) -> set[str]:
    """The tensors that are buffers on every rank that has them."""
    buffers = set[str]().union(*(report.buffers for report in reports))
    if not buffers:
        return buffers
    for report in reports:
        buffers -= {offer.name for offer in report.offers} - report.buffers
    return buffers


def _common_ties(reports: list[Report]) -> dict[str, str]:
    """The ties that hold for the group: those that every rank has which holds any part of either tensor."""
    ties = {name: first for report in reports for name, first in report.ties.items()}
    for report in reports:  # a buffer may differ by rank, and must not lend that right
        ties = {name: first for name, first in ties.items() if name in report.buffers or first not in report.buffers}
    if not ties:
        return ties
    for report in reports:
        held = {offer.name for offer in report.offers}
        ties = {
            name: first
            for name, first in ties.items()
            if held.isdisjoint((name, first)) or report.ties.get(name) == first
        }
    return ties


class _Joiner:
    """Adds one rank's tree to that of the ranks before it, which it may change."""

    def __init__(self, rank: int, objects: dict[str, bool], sharded: set[str]) -> None:
        self._rank, self._objects, self._sharded = rank, objects, sharded

    def join(self, first: Tree, second: Tree, path: Path, is_whole: bool = False) -> Tree:
        """Gives the union of two nodes, and refuses any place where they disagree.

        `is_whole` is whether this is within an object that takes back all that is stored for it.
        """
        if self._objects:
            is_whole = self._objects.get(structure.join(path) if path else "", is_whole)
        return self._join_nodes(first, second, path, is_whole)

    def _join_nodes(self, first: Tree, second: Tree, path: Path, is_whole: bool) -> Tree:
        if isinstance(first, Typed) and isinstance(second, Typed) and first.kind == second.kind:
            if is_whole and first.kind == kinds.ORDERED_DICT and _is_reordered(bare(first), bare(second)):
                raise self._other_keys(path, bare(first), bare(second))
            is_whole = (is_whole or first.kind == kinds.COUNTER) and first.kind != kinds.STAGES
            content = self._join_nodes(first.content, second.content, path, is_whole)
            return Typed(first.kind, content, structure.merge(first.notes, second.notes))
        if _is_only_a_container(first):
            return first.holding(self.join(first.content, second, path, is_whole))
        if _is_only_a_container(second):
            return self.join(first, second.content, path, is_whole)
        if isinstance(first, dict) and isinstance(second, dict):
            if is_whole and first.keys() != second.keys() and not self._may_differ(first, second):
                raise self._other_keys(path, first, second)
            for key, node in second.items():
                first[key] = self.join(first[key], node, (*path, key), is_whole) if key in first else node
            return first
        if isinstance(first, list | tuple) and isinstance(second, list | tuple):
            if len(first) != len(second):
                raise self._difference(path, f"{len(first)} items", f"{len(second)}")
            pairs = enumerate(zip(first, second, strict=True))
            return type(first)(self.join(*pair, (*path, at), is_whole) for at, pair in pairs)
        if not _is_same_leaf(first, second):
            raise self._difference(path, _shown(first), _shown(second))
        return first

    def _may_differ(self, first: dict[Any, Tree], second: dict[Any, Tree]) -> bool:
        """Whether two dicts within an object may have different keys, as random states and pipeline stages do.

        Sharded tensors under the keys that differ show a wrapper of stages.
        That picks its own from what it is given, and `PerRank` could not store it.
        """
        own = [first[key] if key in first else second[key] for key in first.keys() ^ second.keys()]
        return _is_random_state(second) or any(ref.name in self._sharded for ref in structure.refs(own))

    def _other_keys(self, path: Path, first: dict[Any, Tree], second: dict[Any, Tree]) -> InvalidArgumentError:
        return self._difference(path, f"the keys {list(first)!r:.100}", f"{list(second)!r:.100}")

    def _difference(self, path: Path, first: str, second: str) -> InvalidArgumentError:
        cause = f"{structure.join(path)!r} differs: a lower rank has {first}, and rank {self._rank} has {second}"
        return InvalidArgumentError(f"{cause}. {WAYS_TO_DIFFER}")


def _is_reordered(first: Tree, second: Tree) -> bool:
    return bool(first.keys() == second.keys() and list(first) != list(second))


def _is_random_state(node: dict[Any, Tree]) -> bool:
    """Whether it looks like `RandomState().state_dict()`: one rank's generators, under its number."""
    return [list(bare(own))[:2] for own in node.values() if isinstance(bare(own), dict)] == [["python", "numpy"]]


def _is_only_a_container(node: Tree) -> bool:
    return isinstance(node, Typed) and node.kind in kinds.HARMLESS_TO_IGNORE


def _is_same_leaf(first: Tree, second: Tree) -> bool:
    if isinstance(first, Ref) and isinstance(second, Ref):
        return (first.name, first.text) == (second.name, second.text)
    are_plain = structure.is_plain(first) and structure.is_plain(second)
    return are_plain and (first == second or (first != first and second != second))  # NaN too


def _shown(node: Tree) -> str:
    if isinstance(node, Typed | Ref):
        return f"a {node.kind}" if isinstance(node, Typed) else f"the tensor {node.name!r}"
    return f"{node!r:.100}" if structure.is_plain(node) else f"a {type(node).__name__}"


def _keep_stages_apart(reports: list[Report]) -> None:
    """Stores an optimizer once for each pipeline stage, where the ranks' have different parameters.

    An optimizer's state goes by position, so the stages' states would collide if they were joined.
    """
    users: dict[Path, dict[str, list[Report]]] = collections.defaultdict(dict)  # by its parameters' stored names
    for report in reports:
        for path, node in types_in(report.tree):
            keys = [note and note.keys for note in kinds.borrowed_in(node)]
            if any(keys):
                users[path].setdefault(repr(keys), []).append(report)
    for path, stages in users.items():
        if len(stages) == 1:  # all ranks have the same parameters
            continue
        for number, stage in enumerate(stages.values()):
            for report in stage:
                _move_to_stage(report, path, f"stage-{number}")


def _move_to_stage(report: Report, path: Path, stage: str) -> None:
    """Moves the node at `path` down under the key `stage`, and renames its tensors throughout the report."""
    prefix, new_names = structure.join(path), {}

    def moved(node: Tree, rest: Path) -> Tree:
        if not rest:
            for ref in structure.refs(node):
                new_names[ref.name] = f"{prefix}/{stage}{ref.name[len(prefix) :]}"
                ref.name = new_names[ref.name]
            return Typed(kinds.STAGES, {stage: node})
        items = dict(structure.children(bare(node)) or ())
        return structure.within(node, structure.rebuilt(bare(node), items | {rest[0]: moved(items[rest[0]], rest[1:])}))

    def renamed(name: str) -> str:
        return new_names.get(name, name)

    report.tree = moved(report.tree, path)
    report.offers = [offer._replace(name=renamed(offer.name)) for offer in report.offers]
    report.ties = {renamed(name): renamed(first) for name, first in report.ties.items()}
    if "order" in report.extras:
        report.extras["order"] = list(map(renamed, report.extras["order"]))
