"""Guards a conversion whose target is its own source, and so destroys the only copy of what it does not carry over."""

from __future__ import annotations

import copy
from typing import Any

from filesystems import internal as fs
from filesystems.errors import FailedPreconditionError, ReplacedError
from filesystems.internal import FileStat, Location, described

from .. import formats
from ..core import kinds, structure
from ..core.notices import some
from ..core.structure import Ref, Tree, Typed, join
from ..formats.shared.extras import Extras
from ..formats.shared.reader import Reader
from ..read import views
from ..read.catalog import Catalog, Names
from ..storage import records
from ..write.plan import Plan

_ADVICE = "give another target, or select what stays with names (--filter)"


def _is_among(location: Location, files: list[Location]) -> bool:
    """Tells whether a location is one of the files, by any spelling, link or alias of the store.

    Only a file of a like name costs requests.
    """
    names = {location.name.lower(), location.real().name.lower()}
    return any(fs.is_same(location, file) for file in files if names & {file.name.lower(), file.real().name.lower()})


def require_apart(target: Location, reader: Reader) -> None:
    """Refuses to write a file over one of a checkpoint's own."""
    if _is_among(target, [reader.record.location, *reader.data_files]):
        raise FailedPreconditionError(f"{target.name} is a file of {reader.location}: give another target")


def replaces(plan: Plan, reader: Reader) -> bool:
    """Tells whether the plan's target is this checkpoint. It refuses a target that is a part of it, or its set."""
    target, record = plan.location, reader.record.location
    is_same = any(_is_among(target.sibling(name), [record]) for name in records.candidates(target.name))
    if reader.part_of:
        is_its_set = formats.whole_of(record.name) == target.name and _is_among(target.sibling(record.name), [record])
        if is_same or is_its_set:
            raise FailedPreconditionError(f"that would destroy the rest of {reader.part_of}: give another target")
    if not is_same or reader.is_directory():  # whose record is only one of its files
        require_apart(target, reader)
    return is_same


def require_none(lost: list[str], advice: str = _ADVICE) -> None:
    """Refuses the conversion if it would lose anything. `lost` has the names."""
    if lost:
        raise FailedPreconditionError(f"that would lose {some(lost)}: {advice}")


def require_current(reader: Reader) -> Extras:
    """Raises ReplacedError unless the source is still what was read. It is a plan's `late_extras`, and adds none.

    That makes it run once the name is locked. Without the check, the result could undo a save that came between, or
    bring back a step that was pruned.
    """

    def version(stat: FileStat | None) -> object:
        return stat and (stat.length, stat.version or stat.mtime_nsec)

    if version(fs.find(reader.record.location)) != version(reader.record.stat):
        raise described(ReplacedError("it was replaced or removed after it was opened"), "read", reader.location)
    return {}


def dropped_values(catalog: Catalog, kept: dict[str, str], names: Names) -> set[str]:
    """Gives the plain values that go with their tensors, as an optimizer's settings do.

    `names` selects tensors, so a plain value stays even if it is not matched. Only a selection that does match
    plain values, such as "all but the optimizer", drops the others of a branch in which no tensor stays.
    """
    if names is None or not (selected := catalog.select_plain(names)):
        return set()
    branches: dict[structure.Path, bool] = {}  # those that hold tensors, and whether any of them stays
    leaves = list(structure.leaves(catalog.tree))
    for path, leaf in leaves:
        if isinstance(leaf, Ref):
            for depth in range(1, len(path)):
                branches[path[:depth]] = branches.get(path[:depth], False) or leaf.name in kept
    emptied = {path for path, stays in branches.items() if not stays}
    within = (path for path, _ in leaves if any(path[:depth] in emptied for depth in range(1, len(path))))
    return set(map(join, within)).intersection(catalog.plain_values()) - selected


def remaining_tree(catalog: Catalog, kept: dict[str, str], dropped: set[str]) -> Tree:
    """Gives the structure with its plain values and types, less the tensors that go, and with renamed ones moved.

    `kept` has the new name for each key that stays, and `dropped` the plain values that do not.
    """
    shown = {key: name for name, key in catalog.keys.items()}

    def new_place(path: structure.Path, leaf: Any) -> str | None:
        if not isinstance(leaf, Ref):
            return None if join(path) in dropped else join(path)
        return join(path) if kept.get(leaf.name) == shown.get(leaf.name, "") else kept.get(leaf.name)

    def if_whole(typed: Typed, content: Tree) -> Tree:
        """No object can be made again from a part of its state."""
        is_whole = all(ref.name in kept for ref in structure.refs(content))
        return typed.holding(content) if is_whole or typed.kind in kinds.HARMLESS_TO_IGNORE else content

    view = copy.copy(catalog)
    view.tree = structure.put_together(catalog.tree, lambda ref: ref, if_whole)
    leaves = list(structure.leaves(view.tree))
    places = {join(path): new_place(path, leaf) for path, leaf in leaves}
    if any(places[join(path)] != new_place(path, leaf) for path, leaf in leaves):
        raise FailedPreconditionError("two of its values have the same name, and only one changes: give another target")
    return views.narrowed(view, None, places.get, None)[0].tree
