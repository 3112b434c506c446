"""Picks among the optimizers of a pipeline's stages, which a group stores side by side under one name."""

from __future__ import annotations

from typing import Any

from ...core import kinds, ranks, structure
from ...core.holders import UnfitError
from ...core.structure import ABSENT, Tree, Typed, bare, child


def _keys_in(optimizer: Tree) -> set[str]:
    return {key for note in kinds.borrowed_in(optimizer) if note for key in note.keys}


def stage_for(stored: Tree, parameters: list[set[str]]) -> Tree:
    """Picks, of what is stored under an optimizer's name, the state whose `parameters` have these stored keys.

    If the layers are now divided otherwise, it is made from the stages that had them.
    """
    wanted = set[str]().union(*parameters)
    if not (isinstance(stored, Typed) and stored.kind == kinds.STAGES):
        # One optimizer was saved for the whole model, and this rank of a group now has only some of its parameters.
        is_now_a_stage = ranks.current_load().is_shared and wanted and wanted < _keys_in(stored)
        return _joined([stored], set(wanted)) if is_now_a_stage and _is_usual(stored) else stored
    if not wanted:
        raise UnfitError("is stored for each stage of a pipeline: give into its module too, which tells the stage")
    stages = [stage for _, stage in structure.children(stored.content) or ()]
    if same := [stage for stage in stages if _keys_in(stage) == wanted]:
        in_order = [
            stage for stage in same if [note and set(note.keys) for note in kinds.borrowed_in(stage)] == parameters
        ]
        return (in_order or same)[0]
    return _joined([stage for stage in stages if _keys_in(stage) & wanted], set(wanted))


def _is_usual(optimizer: Tree) -> bool:
    """Whether its state has nothing but slots by parameter, and settings by group."""
    content = bare(optimizer)
    return isinstance(content, dict) and content.keys() == {"state", "param_groups"}


def _settings(group: Tree) -> dict[Any, Any]:
    return {key: value for key, value in bare(group).items() if key not in ("params", "param_names")}


def _joined(stages: list[Tree], wanted: set[str]) -> Tree:
    """One optimizer's state, for those parameters of the stages that are `wanted`."""
    if not stages or not all(map(_is_usual, stages)):
        raise UnfitError("is stored for pipeline stages with other layers: divide the layers as before")
    settings = [list(map(_settings, bare(stage)["param_groups"])) for stage in stages]
    if any(structure.encode(each) != structure.encode(settings[0]) for each in settings):
        raise UnfitError("is stored for pipeline stages whose parameter groups differ: divide the layers as before")
    members: list[list[tuple[Tree, Tree]]] = [[] for _ in settings[0]]  # of each group: their notes and slots
    for stage in stages:
        ids = [(at, id_) for at, group in enumerate(bare(stage)["param_groups"]) for id_ in child(group, "params")]
        for (at, id_), note in zip(ids, kinds.borrowed_in(stage), strict=False):
            if note and not wanted.isdisjoint(note.keys):
                wanted -= set(note.keys)  # a tied one may be in two stages
                members[at].append((note.as_note(), child(child(stage, "state"), id_)))
    in_order = [member for group in members for member in group]
    positions = iter(range(len(in_order)))
    groups = [
        own | {"params": [next(positions) for _ in group]} for own, group in zip(settings[0], members, strict=True)
    ]
    state = {position: slots for position, (_, slots) in enumerate(in_order) if slots is not ABSENT}
    return Typed(kinds.STATE_DICT, {"state": state, "param_groups": groups}, [note for note, _ in in_order])
