"""Arranges tensor names as a tree for `inspect`, in which numbered layers that are alike are shown once."""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
from collections.abc import Hashable, Iterable, Iterator

from ..read.catalog import TensorInfo
from .output import natural_order

_SEGMENT = re.compile(r"[^/.]*[/.]+|[^/.]+")  # a part of a name, with the separator after it
_NUMBERED = re.compile(r"(.*?)(0|[1-9][0-9]{0,8})([^0-9]*)", re.S)
_DEEPEST = 32
_FEWEST_TO_FOLD = 3


@dataclasses.dataclass
class Node:
    """A tensor, or a branch of them. It stands for `repeats` numbered siblings whose `likeness` is the same."""

    label: str
    info: TensorInfo | None = None
    children: list[Node] = dataclasses.field(default_factory=list)
    repeats: int = 1
    values: int = 0  # in one repeat
    nbytes: int = 0
    likeness: Hashable = None


def _fold(nodes: list[Node]) -> list[Node]:
    """Replaces each run of like siblings with consecutive numbers by one node, labelled such as `{0..11}`."""

    def run_key(item: tuple[int, Node]) -> Hashable:
        position, node = item
        match = _NUMBERED.fullmatch(node.label)
        return (match[1], match[3], int(match[2]) - position, node.likeness) if match else position

    folded = []
    for _, group in itertools.groupby(enumerate(nodes), run_key):
        run = [node for _, node in group]
        first, last = _NUMBERED.fullmatch(run[0].label), _NUMBERED.fullmatch(run[-1].label)
        if len(run) >= _FEWEST_TO_FOLD and first and last:
            run = [
                dataclasses.replace(run[0], label=f"{first[1]}{{{first[2]}..{last[2]}}}{first[3]}", repeats=len(run))
            ]
        folded += run
    return folded


def _build(label: str, entries: list[tuple[list[str], TensorInfo]], fold: bool) -> Node:
    node = Node(label)
    below: dict[str, list[tuple[list[str], TensorInfo]]] = {}
    for segments, info in entries:
        node.values += math.prod(info.shape)
        node.nbytes += info.nbytes
        if segments:
            below.setdefault(segments[0], []).append((segments[1:], info))
        else:
            node.info = info
    node.children = [_build(name, below[name], fold) for name in sorted(below, key=natural_order)]
    node.children = _fold(node.children) if fold else node.children
    node.likeness = (
        node.info and node.info._replace(name=""),
        tuple((child.label, child.likeness) for child in node.children),
    )
    return node


def build_tree(infos: Iterable[TensorInfo], fold: bool) -> Node:
    """Gives the root of a tree of the tensors, whose names are split at slashes and dots."""

    def segments(name: str) -> list[str]:
        parts = _SEGMENT.findall(name)
        return [*parts[:_DEEPEST], "".join(parts[_DEEPEST:])] if len(parts) > _DEEPEST else parts

    return _build("", [(segments(info.name), info) for info in infos], fold)


def flat_rows(node: Node, prefix: str = "", repeats: int = 1) -> Iterator[tuple[str, Node, int]]:
    """Yields each tensor's whole name, its node, and how many tensors it stands for."""
    if node.info:
        yield prefix + node.label, node, repeats * node.repeats
    for child in node.children:
        yield from flat_rows(child, prefix + node.label, repeats * node.repeats)


def tree_rows(
    node: Node, guides: tuple[str, ...], indent: str | None = None, repeats: int = 1
) -> Iterator[tuple[str, Node, int]]:
    """Like `flat_rows`, with a row for each branch too. `guides` draws a fork, a last fork, a line and no line."""
    fork, last_fork, line, no_line = guides
    for child in node.children:
        is_last = child is node.children[-1]
        label, count = child.label, repeats * child.repeats
        while not child.info and len(child.children) == 1:
            child = child.children[0]
            label, count = label + child.label, count * child.repeats
        own_guide, guide_below = (last_fork, no_line) if is_last else (fork, line)
        yield ("" if indent is None else indent + own_guide) + label, child, count
        yield from tree_rows(child, guides, "" if indent is None else indent + guide_below, count)
