"""Decides what one pass of `sync` is to copy and to delete. It only reads, so its refusals change nothing.

A file is copied if the target lacks it or has other bytes. With `delete`, what only the target has (its *extras*) goes.
The rest of this module keeps those two rules from costing the target a good checkpoint:

- The shards of a save in progress are left out, and a checkpoint that is changing is not copied in this pass.
- A damaged checkpoint does not replace an intact one, and the rest of its model stays behind with it.
- Nothing is deleted if a checkpoint that is to succeed the deleted ones is damaged or lost.
- A step that the target has pinned is neither replaced nor deleted, unless that pin came from the source.

Here `ours` is the source's and `theirs` is the target's. A *loose* file is one that is copied by itself, and not as a
part of a checkpoint of several files.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Container, Iterable

from ...core import parallel
from ...core.conditions import as_seen
from ...core.progress import Meter
from ...errors import DataLossError, FailedPreconditionError, ReplacedError
from ...streams.reading import RandomAccessFile, read_bytes
from .. import basic, layouts
from ..copying import pins
from ..copying.comparing import Memo, have_same_bytes
from ..copying.grouping import Checkpoint, Records, checkpoints_among, older_layouts
from ..copying.guarding import Guards
from ..copying.transfer import FileCopy
from ..copying.versions import Snapshot
from ..layouts import Place, Stage
from .source import LiveSource, require_current

_TEXT = re.compile(rb"[ -~\s]{5}")  # as no checkpoint begins


def is_below(name: str, directories: set[str]) -> bool:
    """Whether a name within a tree lies in one of these directories, at any depth."""
    return not directories.isdisjoint(layouts.directories_above(name))


def _is_equal(copy: FileCopy) -> bool:
    if copy.content is not None:
        return copy.content == read_bytes(copy.target)
    with copy.opened() as ours, RandomAccessFile(copy.target) as theirs:
        return have_same_bytes(ours, theirs)


def _places_among(names: Iterable[str], tree: Container[str]) -> dict[str, Place]:
    """Gives the place in its series of each of `names` that is named as a checkpoint's record or its only file."""
    wholes = (name for name in names if not any(record in tree for record in layouts.records_of(name)))
    return {name: layouts.place_of(name) for name in wholes if layouts.may_be_checkpoint(name)}


def _successors(leaving: Iterable[Place], staying: dict[str, Place]) -> set[str]:
    """Gives those of the checkpoints `staying` that are to stand for those that leave.

    Any of its numbers may be the step. So for each, they are those that share the numbers before it, and have the
    highest there: for `seed0/epoch7` that seed's last epoch, and for `step7/rank0` all ranks of the last step.
    """
    branches: dict[Place, dict[tuple[int, ...], list[str]]] = {}  # by leading numbers, and then by the next
    for name, (series, numbers) in staying.items():
        for count in range(len(numbers) + 1):
            branch = branches.setdefault(Place(series, numbers[:count]), {})
            branch.setdefault(numbers[count : count + 1], []).append(name)
    starts = {Place(series, numbers[:count]) for series, numbers in leaving for count in range(len(numbers) + 1)}
    return {name for start in starts & branches.keys() for name in branches[start][max(branches[start])]}


class Plan:
    """What one pass is to do. The constructor makes the decisions, and the methods report them.

    Names are those within the two trees. `doubtful` has the files not known to be equal, newest first.
    """

    def __init__(
        self, live: LiveSource, target: Snapshot, doubtful: list[str], memo: Memo, may_delete: bool, meter: Meter
    ) -> None:
        self.live, self._source, self._target, self._may_delete = live, live.now, target, may_delete
        self.guards = Guards(self._source.top, target.top)
        self._files = {name: self._copy_of(name) for name in self._source.files}
        self._being_written = live.checkpoints_being_written()
        self._latest: dict[str, str | None] = {}  # what each `checkpoint` file names
        self.damaged: dict[str, str] = {}  # what is wrong with each checkpoint that must not replace the target's
        self.unsteady: list[list[str]] = []  # the files of each checkpoint that is changing at the source
        self.postponed: set[str] = set()  # files that can go only once this pass has freed their names
        self.sourced_pins: set[str] = set()  # pin files that, once copied, hold no pin which the target had by itself

        self.in_the_way = self._in_the_way()
        self.extras = self._extras() if may_delete else set()  # the target's files and directories that are to go
        self._require_nothing_hidden()
        # A pointer that has changed since it could have been read waits for the next sync.
        ready = [name for name in doubtful if name in live.pointers or not live.is_small_pointer(name)]
        self.changed = self._compare(ready, meter)
        unread_pointers = set(doubtful) - set(ready)
        self.equal = self._source.files.keys() - unread_pointers - self.changed

        # Sort what has changed into checkpoints and loose files, and then hold back or refuse what would do harm.
        checkpoints = checkpoints_among(self._files, self.changed, self.changed | self.extras, target.top, target.files)
        self._loose = self._sort_out_loose([name for name in ready if name in self.changed], checkpoints)
        self._checkpoints = self._without_damaged(checkpoints)
        self._note_lost_records(checkpoints)
        self._hold_back_rest_of_models()
        self._note_damaged_successors()
        self._require_pins_kept(memo)

    def _copy_of(self, name: str) -> FileCopy:
        """Describes the copy of one file. `copies` adds its guards, once its directory exists at the target."""
        source, target = self._source.top.child(name), self._target.top.child(name)
        old, pointer = self._target.files.get(name), self.live.pointers.get(name)
        return FileCopy(
            source,
            target,
            self._source.files[name].stat,
            as_seen(old and old.stat),
            like=source if source.backend is target.backend else None,
            limits=[target] if old else [],
            held=self.live.held.get(name),
            content=pointer.content if pointer else None,
            may_replace_any=True,
        )

    def _opened(self, name: str) -> contextlib.AbstractContextManager[RandomAccessFile]:
        return self._files[name].opened()

    def _in_the_way(self) -> set[str]:
        """What the target has as a file where the source has a directory, or the reverse, and all below it."""
        source, target = self._source, self._target
        clashes = (source.files.keys() & target.directories) | (target.files.keys() & source.directories)
        if clashes and not self._may_delete:
            cause = f"{min(clashes)} is a file on one side (or a link), and a directory on the other"
            raise FailedPreconditionError(f"{cause}; with delete, the source's replaces it")
        return clashes | {name for name in (*target.files, *target.directories) if is_below(name, clashes)}

    def _extras(self) -> set[str]:
        """Gives the target's names that neither listing of the source has shown, and those that are in the way."""
        seen = {name for look in (self.live.first, self._source) for name in (*look.files, *look.directories)}
        return ({*self._target.files, *self._target.directories} - seen) | self.in_the_way

    def _require_nothing_hidden(self) -> None:
        """Refuses to leave a file that only the target has, and that a reader would prefer to the source's."""
        if self._may_delete:
            return
        if hiding := set(older_layouts(self._files, self._target.top, self._target.files)):
            cause = f"the target's {min(hiding)} is an older layout of a checkpoint, and would hide the new one"
            raise FailedPreconditionError(f"{cause}: remove it, or sync with delete")

    def _compare(self, names: list[str], meter: Meter) -> set[str]:
        """Gives those of `names` that the target lacks, or has with other bytes. It reads only files of equal size."""
        equal = set()

        def compare(name: str) -> None:
            copy = self._files[name]
            with contextlib.suppress(FileNotFoundError, ReplacedError):  # its copy will tell
                if _is_equal(copy):
                    equal.add(name)
                    meter.add(copy.listed.length)

        sizes = {}
        for name in names:
            copy, old = self._files[name], self._target.files.get(name)
            size = copy.listed.length if copy.content is None else len(copy.content)
            if old and old.is_file and old.stat.length == size:
                sizes[name] = size
        parallel.for_files(compare, sizes, self._source.top, self._target.top)
        return set(names) - equal

    def _sort_out_loose(self, names: list[str], checkpoints: list[Checkpoint]) -> list[str]:
        """Of the changed files that no record of the source lists, gives those to copy now.

        The shards of a save in progress are left out. One that a record of the target lists waits until that has gone.
        """
        listed = {name for each in checkpoints for name in each.files}
        loose = [name for name in names if name not in listed and not self._is_being_saved(name)]
        self.postponed = {name for each in checkpoints for name in each.in_use}.intersection(loose)
        theirs, opened = self._target.files, layouts.opener_in(self._target.top)
        replaced = listed.union(loose) & self.changed & theirs.keys()
        # Records that only the target has may list files that are about to be replaced.
        affected = Records(theirs, opened).listing(replaced, but=self._files) if replaced else {}
        for record, shards in affected.items():
            if record not in self.extras:
                if not layouts.is_intact(record, theirs, opened):
                    continue
                if shared := shards & listed:
                    cause = f"the target's {record} needs its {min(shared)}, which the source's would replace"
                    raise FailedPreconditionError(f"{cause}: remove it, or sync with delete")
                self.damaged[record] = f"{record} is missing"
            self.postponed |= shards - listed
        return [name for name in loose if name not in self.postponed]

    def _is_being_saved(self, name: str) -> bool:
        return layouts.is_named_as_our_shard(name) and not self._being_written.isdisjoint(layouts.records_of(name))

    def _without_damaged(self, checkpoints: list[Checkpoint]) -> list[Checkpoint]:
        """Gives the checkpoints that may be copied, newest first, and drops from the loose files those that may not."""
        lone = [name for name in self._loose if layouts.may_be_checkpoint(name) and not self._is_text_pointer(name)]
        wholes = [*checkpoints, *map(self._as_checkpoint, lone)]
        threads = max(map(parallel.for_requests, (self._source.top, self._target.top)))
        refused = {
            each
            for each, may_copy in zip(wholes, parallel.mapped(self._may_copy, wholes, threads), strict=True)
            if not may_copy
        }
        refused_names = {name for each in refused for name in each.records}
        self._loose = [name for name in self._loose if name not in refused_names]
        going = [each for each in checkpoints if each not in refused and each.changed]
        return sorted(going, key=lambda each: -each.records[each.name].listed.mtime_nsec)

    def _is_text_pointer(self, name: str) -> bool:
        """Whether a pointer holds text. Some programs give a checkpoint itself the name `checkpoint` or `latest`."""
        return name in self.live.pointers and _TEXT.match(self.live.pointers[name].content) is not None

    def _as_checkpoint(self, name: str) -> Checkpoint:
        """Makes a checkpoint of one file, so that it can be checked as those of several are."""
        return Checkpoint(self._target.top, {name: self._files[name]}, {}, {name}, set(), True)

    def _may_copy(self, checkpoint: Checkpoint) -> bool:
        """Whether a checkpoint may be copied. If not, it is noted in `unsteady` or in `damaged`.

        It may not while it is changing, nor if it is damaged where the target's is intact.
        """
        if not (checkpoint.changed or checkpoint.missing):
            return True
        try:
            if checkpoint.shards and any(map(self.live.may_change_unseen, checkpoint.records)):
                raise ReplacedError("it has changed")
            faults = {record: fault for record in checkpoint.records if (fault := self._fault_that_matters(record))}
            if faults or checkpoint.missing:  # so it also looks while it is being written or removed
                has_appeared = any(basic.find(self._source.top.child(name)) for name in checkpoint.missing)
                if has_appeared or any(map(self.live.has_changed, checkpoint.files)):
                    raise ReplacedError("it has changed")
        except (FileNotFoundError, ReplacedError):
            self.unsteady.append(list(checkpoint.files))
            return False
        self.damaged.update(faults)
        return not faults

    def _fault_that_matters(self, record: str) -> str | None:
        """What is wrong with the source's checkpoint, if the target has an intact one of its name, in any layout."""
        theirs, whole = self._target.files, layouts.checkpoint_of(record)
        other_layouts = [name for name in (whole, *layouts.records_for(whole)) if name not in self._files]
        counterparts = [name for name in (record, *other_layouts) if name in theirs and theirs[name].is_file]
        if not counterparts or self._is_stale_index(record):
            return None
        fault = layouts.damage_in(record, self._files, self._opened)
        opened = layouts.opener_in(self._target.top)
        return fault if fault and any(layouts.is_intact(name, theirs, opened) for name in counterparts) else None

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

    def _note_lost_records(self, checkpoints: list[Checkpoint]) -> None:
        """Notes as damaged each checkpoint whose record only the target has, though the source has all its shards.

        Unless a writer is at work on it, the source has lost that record, and the target's must not be deleted.
        """
        theirs, opened = self._target.files, layouts.opener_in(self._target.top)
        listed = {name for each in checkpoints for name in each.files}
        leaving = [name for name in self.extras - self._being_written if name in theirs and layouts.kind_of(name)]
        ours = Records(self._source.files if leaving else (), self._opened)
        for record in leaving:
            shards = set(ours.named_shards.get(record, ()))
            if layouts.kind_of(record) is layouts.Kind.ONNX:  # whose data may have any name, and be another model's too
                shards = set(Records([record], opened).read(record)[0])
                if shards and ours.listing(shards, but=()):
                    continue
            are_unchanged_and_unlisted = bool(shards) and shards <= self.equal - listed
            if are_unchanged_and_unlisted and layouts.is_intact(record, shards, opened):
                self.damaged[record] = f"{record} is missing"

    def _hold_back_rest_of_models(self) -> None:
        """Keeps from being copied the other files of each model whose weights are damaged at the source.

        Where the target keeps its weights, a new graph or configuration would make them another model, or none.
        """
        homes = {home for record in self.damaged for home in layouts.model_directories(record, self._target.files)}

        def may_copy(name: str) -> bool:
            is_of_a_run = layouts.step_of(name) or layouts.base_name(name) in (layouts.STATE_FILE, layouts.PIN_FILE)
            return bool(is_of_a_run) or layouts.beside(name, "") not in homes

        if homes:
            self._loose = list(filter(may_copy, self._loose))
            self._checkpoints = [each for each in self._checkpoints if may_copy(each.name)]

    def _note_damaged_successors(self) -> None:
        """Checks the checkpoints that will remain in each series that loses some, and notes any damage.

        Intact checkpoints may be deleted only if those that are to stand for them are intact too.
        """
        theirs, opened = self._target.files, layouts.opener_in(self._target.top)
        if not (leaving := _places_among(self.extras & theirs.keys(), theirs)):
            return
        shrinking = {place.series for place in leaving.values()}
        ours = _places_among((name for name in self._files if not self._is_being_saved(name)), self._files)
        staying = {name: place for name, place in ours.items() if place.series in shrinking}
        faults = self._lost_latest(leaving)
        for record in _successors(leaving.values(), staying).union(filter(self._is_named_latest, staying)):
            with contextlib.suppress(FileNotFoundError, ReplacedError):  # its copy will tell
                if self._is_stale_index(record):
                    continue
                fault = layouts.damage_in(record, self._files, self._opened)
                if fault and not self.live.has_changed(record):
                    faults[record] = fault
        for record, place in _places_among(faults, self._files).items():
            older = (name for name in leaving if leaving[name].series == place.series)
            if any(layouts.is_intact(name, theirs, opened) for name in older):
                self.damaged[record] = faults[record]

    def _latest_beside(self, name: str) -> str | None:
        """Gives the checkpoint that the `checkpoint` file beside `name` names as the latest, if there is one.

        After a rollback, that step's number is not the highest.
        """
        state_file = layouts.beside(name, layouts.STATE_FILE)
        if state_file not in self._latest:
            is_there = state_file in self._files and self.live.is_small_pointer(state_file)
            self._latest[state_file] = self.live.latest_in(state_file) if is_there else None
        return self._latest[state_file]

    def _is_named_latest(self, record: str) -> bool:
        return self._latest_beside(record) == layouts.checkpoint_of(record)

    def _lost_latest(self, leaving: Iterable[str]) -> dict[str, str]:
        """Gives a fault for each missing record that a `checkpoint` file beside one of `leaving` calls the latest."""
        lost, top = {}, self._source.top
        for latest in filter(None, set(map(self._latest_beside, leaving))):
            names = [*layouts.records_for(latest), latest]
            if self._files.keys().isdisjoint(names) and self._being_written.isdisjoint(names):
                # One that is found has come since the listing, and a run that has gone on may have pruned it.
                state_file = layouts.beside(latest, layouts.STATE_FILE)
                if not (any(basic.find(top.child(name)) for name in names) or self._has_moved_on(state_file)):
                    lost[names[0]] = f"it is gone, though {state_file} names it as the latest"
        return lost

    def _has_moved_on(self, pointer: str) -> bool:
        """Whether a pointer has changed at the source since it was read."""
        read = self.live.pointers[pointer].version if pointer in self.live.pointers else self._source.files[pointer]
        return basic.find(self._source.top.child(pointer)) != read.stat

    def _require_pins_kept(self, memo: Memo) -> None:
        """Refuses a plan that would cost the target a pinned step or its pin, and fills in `sourced_pins`."""
        theirs = self._target.files
        pointers = self.changed.intersection(self.live.pointers)
        incoming = {name: (self.live.pointers[name].content, self._files[name].source) for name in pointers}

        def is_mirrored(name: str) -> bool:
            return name in self._source.files and memo.has_mirrored(name, theirs[name])

        deleted = set() if self.damaged else self.extras  # damage calls off the deletions
        pins.require_pins_kept(
            self._target.top, theirs, self.to_write(), deleted | self.in_the_way, incoming, is_mirrored
        )
        self.sourced_pins = {
            name
            for name in pointers
            if layouts.base_name(name) == layouts.PIN_FILE
            and (name not in theirs or is_mirrored(name) or not pins.has_any(self._target.top.child(name)))
        }

    def to_write(self) -> set[str]:
        """Gives the names of all files that this pass is to copy."""
        return set(self._loose).union(*(each.changed for each in self._checkpoints))

    def superseded(self) -> set[str]:
        """Gives the old shards of checkpoints that are to be replaced. They go even without `delete`."""
        return set[str]().union(*(each.superseded for each in self._checkpoints))

    def still_needed(self, failed: set[str]) -> set[str]:
        """Gives the shards that must not be deleted, because a record of the target that lists them stays as it is.

        That happens when the source's record has gone during the pass, or is among the copies that have `failed`.
        """
        gone = failed | (self.live.first.files.keys() - self._source.files.keys())
        staying = gone & self._target.files.keys() if self.extras else ()
        theirs = Records(staying, layouts.opener_in(self._target.top))
        return {shard for record in theirs.names for shard in theirs.read(record)[0]}

    def require_no_damage(self) -> None:
        """Raises DATA_LOSS if the plan has found damage at the source, and names the first such checkpoint."""
        for record, fault in sorted(self.damaged.items()):
            cause = f"the source's {layouts.checkpoint_of(record)} is damaged ({fault}), so the target keeps its own"
            advice = "unless it is still being written, copy an intact one back, or remove the damaged one"
            raise DataLossError(f"{cause}; {advice}")

    def copies(self) -> tuple[list[Checkpoint], dict[str, FileCopy], dict[str, FileCopy]]:
        """Gives the checkpoints, the other files and the pointers, for `copy_many`. Their directories must exist."""

        def guarded(name: str) -> FileCopy:
            return self._files[name]._replace(limits=[*self._files[name].limits, *self.guards.of(name)])

        for each in self._checkpoints:
            each.records, each.shards = ({name: guarded(name) for name in part} for part in (each.records, each.shards))
        files: dict[str, FileCopy] = {}
        pointers: dict[str, FileCopy] = {}
        for name in self._loose:
            copy, old = guarded(name), self._target.files.get(name)
            if copy.content is None and copy.source.backend.guarantees.real_directories:  # an object's reader notices
                least_length = max(copy.listed.length, old.stat.length if old else 0)
                copy = copy._replace(check=functools.partial(require_current, copy, least_length))
            if layouts.stage(name) is Stage.POINTER:
                pointers[name] = copy
            else:
                files[name] = copy
        return self._checkpoints, files, pointers

    @functools.cached_property
    def _newest_steps(self) -> dict[str, layouts.StepName]:
        return self.live.newest_steps()

    def was_pruned(self, name: str) -> bool:
        """Whether a file has gone with a step that is not its run's newest. The mirror is as good without it."""
        step = layouts.step_of(name)
        is_older = step is not None and self._newest_steps.get(step.stem, step) != step
        return is_older and basic.find(self._source.top.child(name)) is None

    def points_past(self, pointer: str, arrived: Container[str]) -> bool:
        """Whether a `checkpoint` file names a latest step that the target lacks, and the source has moved on since."""
        is_state_file = pointer in self.live.pointers and layouts.base_name(pointer) == layouts.STATE_FILE
        if not (is_state_file and (latest := self.live.latest_in(pointer))):
            return False
        if any(name in arrived or name in self._target.files for name in (latest, *layouts.records_for(latest))):
            return False
        return self._has_moved_on(pointer)
