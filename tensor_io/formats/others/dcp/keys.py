"""Restores an optimizer's or a scheduler's dicts. DCP's flattening makes their keys text, and drops empty ones."""

from __future__ import annotations

import re
from typing import Any

from ....core import kinds, structure
from ....core.structure import Tree
from ...shared.trees import KindOfDict

_WHOLE_NUMBER = re.compile(r"(-?\d{1,18})(?:\.0)?")  # a milestone such as `0.5 * epochs` is a float


def _restore_optimizer(node: dict[Any, Tree]) -> None:
    groups = node.get("param_groups")
    if not isinstance(groups, list) or not groups:
        return
    if not all(isinstance(group, dict) and isinstance(group.get("params"), list) for group in groups):
        return
    positions = {str(each): each for group in groups for each in group["params"] if type(each) is int}
    state = node.get("state", {})
    if isinstance(state, dict):
        node["state"] = {positions.get(key, key): slots for key, slots in state.items()}


def _restore_milestones(node: dict[Any, Tree]) -> None:
    milestones = node.get("milestones")
    if "last_epoch" not in node or type(milestones) is not dict:
        return
    if not all(type(key) is str and type(times) is int for key, times in milestones.items()):
        return
    epochs = {key: int(match[1]) for key in milestones if (match := _WHOLE_NUMBER.fullmatch(key))}
    if epochs:
        counts = {epochs.get(key, key): times for key, times in milestones.items()}
        node["milestones"] = KindOfDict(counts, kinds.COUNTER)


def restore_keys(tree: Tree) -> None:
    """Restores the keys throughout a tree, in place, and only where its layout proves what a key was."""
    if isinstance(tree, dict):
        _restore_optimizer(tree)
        _restore_milestones(tree)
    for _, node in structure.children(tree) or ():
        restore_keys(node)
