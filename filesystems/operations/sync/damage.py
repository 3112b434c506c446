"""Finds the damage at a sync's source that would cost the target a good checkpoint. It only reads.

Damage alone does not stop a copy, since a mirror is to be faithful. It matters in three cases, each a method of
`Damage` that gives the faults by the names of their records:

- `replacing`: a damaged checkpoint would replace an intact one.
- `lost_records`: the source has lost a record but not its shards, and the target's record would be deleted.
- `in_successors`: older steps would be deleted, though the step that follows them is damaged or gone.
"""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterable, Mapping

from ...errors import ReplacedError
from ...streams.reading import RandomAccessFile
from .. import basic, layouts
from ..copying.grouping import Records
from ..copying.transfer import FileCopy
from ..copying.versions import Snapshot
from ..layouts import Place
from .source import LiveSource


def _places_among(names: Iterable[str], tree: Container[str]) -> dict[str, Place]:
    """Gives the place in its series of each of `names` that is named as a checkpoint's record or its only file."""
    wholes = (name for name in names if not any(record in tree for record in layouts.records_of(name)))
    return {name: layouts.place_of(name) for name in wholes if layouts.may_be_checkpoint(name)}


def _successors(leaving: Iterable[Place], staying: dict[str, Place]) -> set[str]:
    """Gives the newest of the checkpoints `staying`, which must be intact before older ones may be `leaving`.

    For `ckpt-100` that is the remaining step with the highest number. A name may have several numbers, and which is the
    step cannot be told, so each is tried: `seed0/epoch7` is followed by that seed's last epoch, and `step7/rank0` by
    all ranks of the last step.
    """
    branches: dict[Place, dict[tuple[int, ...], list[str]]] = {}  # by leading numbers, and then by the next
    for name, (series, numbers) in staying.items():
        for count in range(len(numbers) + 1):
            branch = branches.setdefault(Place(series, numbers[:count]), {})
            branch.setdefault(numbers[count : count + 1], []).append(name)
    starts = {Place(series, numbers[:count]) for series, numbers in leaving for count in range(len(numbers) + 1)}
    return {name for start in starts & branches.keys() for name in branches[start][max(branches[start])]}


class Damage:
    """Checks the source's checkpoints against the target's. `files` has each file of the source, by its name."""

    def __init__(self, live: LiveSource, files: Mapping[str, FileCopy], target: Snapshot) -> None:
        self._live, self._source, self._files, self._target = live, live.now, files, target
        self._latest: dict[str, str | None] = {}  # what each `checkpoint` file names

    def _opened(self, name: str) -> contextlib.AbstractContextManager[RandomAccessFile]:
        return self._files[name].opened()

    def replacing(self, records: Iterable[str]) -> dict[str, str]:
        """Gives the faults of those of the source's `records` that are damaged where the target's are intact."""
        return {record: fault for record in records if (fault := self._fault_that_matters(record))}

    def _fault_that_matters(self, record: str) -> str | None:
        """What is wrong with the source's checkpoint, if the target has an intact one of its name, in any layout."""
        in_target, whole = self._target.files, layouts.checkpoint_of(record)
        other_layouts = [name for name in (whole, *layouts.records_for(whole)) if name not in self._files]
        counterparts = [name for name in (record, *other_layouts) if name in in_target and in_target[name].is_file]
        if not counterparts or self._is_stale_index(record):
            return None
        fault = layouts.damage_in(record, self._files, self._opened)
        opened = layouts.opener_in(self._target.top)
        return fault if fault and any(layouts.is_intact(name, in_target, opened) for name in counterparts) else None

    def _is_stale_index(self, record: str) -> bool:
        """Whether an index has none of its shards, and stands beside an intact file with the whole checkpoint.

        transformers deletes a set's shards when it saves the model as one file, but leaves the index.
        """
        whole = layouts.checkpoint_of(record)
        if whole == record or whole not in self._files:
            return False
        listed, is_readable = Records([record], self._opened).read(record)
        is_bare = is_readable and self._files.keys().isdisjoint(listed)
        return is_bare and layouts.is_intact(whole, self._files, self._opened)

    def lost_records(self, to_delete: set[str], unlisted: set[str]) -> dict[str, str]:
        """Gives a fault for each record that is to be deleted, though the source still has all its shards.

        Unless a writer is at work on it, the source has lost that record, and the target's must stay. `unlisted` has
        the files that are equal on both sides, and that no record of the source is known to list.
        """
        in_target, opened = self._target.files, layouts.opener_in(self._target.top)
        leaving = [name for name in to_delete - self._live.being_written if name in in_target and layouts.kind_of(name)]
        in_source = Records(self._source.files if leaving else (), self._opened)
        faults = {}
        for record in leaving:
            shards = set(in_source.named_shards.get(record, ()))
            if layouts.kind_of(record) is layouts.Kind.ONNX:  # whose data may have any name, and be another model's too
                shards = set(Records([record], opened).read(record)[0])
                if shards and in_source.listing(shards, but=()):
                    continue
            if shards and shards <= unlisted and layouts.is_intact(record, shards, opened):
                faults[record] = f"{record} is missing"
        return faults

    def in_successors(self, to_delete: set[str]) -> dict[str, str]:
        """Gives the faults of the newest checkpoints that will remain in each series that loses some.

        Intact checkpoints may be deleted only if those that are to stand for them are intact too.
        """
        in_target, opened = self._target.files, layouts.opener_in(self._target.top)
        if not (leaving := _places_among(to_delete & in_target.keys(), in_target)):
            return {}
        shrinking = {place.series for place in leaving.values()}
        in_source = _places_among((name for name in self._files if not self._live.is_being_saved(name)), self._files)
        staying = {name: place for name, place in in_source.items() if place.series in shrinking}
        faults = self._lost_latest(leaving)
        for record in _successors(leaving.values(), staying).union(filter(self._is_named_latest, staying)):
            with contextlib.suppress(FileNotFoundError, ReplacedError):  # its copy will tell
                if self._is_stale_index(record):
                    continue
                fault = layouts.damage_in(record, self._files, self._opened)
                if fault and not self._live.has_changed(record):
                    faults[record] = fault
        costly = {}  # the faults in a series of which the target has an intact older checkpoint
        for record, place in _places_among(faults, self._files).items():
            older = (name for name in leaving if leaving[name].series == place.series)
            if any(layouts.is_intact(name, in_target, opened) for name in older):
                costly[record] = faults[record]
        return costly

    def _latest_beside(self, name: str) -> str | None:
        """Gives the checkpoint that the `checkpoint` file beside `name` names as the latest, if there is one.

        After a rollback, that step's number is not the highest.
        """
        state_file = layouts.beside(name, layouts.STATE_FILE)
        if state_file not in self._latest:
            is_there = state_file in self._files and self._live.is_small_pointer(state_file)
            self._latest[state_file] = self._live.latest_in(state_file) if is_there else None
        return self._latest[state_file]

    def _is_named_latest(self, record: str) -> bool:
        return self._latest_beside(record) == layouts.checkpoint_of(record)

    def _lost_latest(self, leaving: Iterable[str]) -> dict[str, str]:
        """Gives a fault for each missing record that a `checkpoint` file beside one of `leaving` calls the latest."""
        lost, top = {}, self._source.top
        for latest in filter(None, set(map(self._latest_beside, leaving))):
            names = [*layouts.records_for(latest), latest]
            if self._files.keys().isdisjoint(names) and self._live.being_written.isdisjoint(names):
                # One that is found has come since the listing, and a run that has gone on may have pruned it.
                state_file = layouts.beside(latest, layouts.STATE_FILE)
                if not (any(basic.find(top.child(name)) for name in names) or self._live.has_moved_on(state_file)):
                    lost[names[0]] = f"it is gone, though {state_file} names it as the latest"
        return lost
