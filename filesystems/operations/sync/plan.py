"""Decides what one pass of `sync` is to copy and to delete. It only reads, so its refusals change nothing.

A file is copied if the target lacks it or has other bytes. With `delete`, what only the target has is deleted.
The rest of this module keeps those two rules from costing the target a good checkpoint:

- The shards of a save in progress are left out, and a checkpoint that is changing is not copied in this pass.
- A damaged checkpoint does not replace an intact one, and the rest of its model stays behind with it.
- Nothing is deleted if a checkpoint that is to succeed the deleted ones is damaged or lost.
- A step that the target has pinned is neither replaced nor deleted, unless that pin came from the source.

`damage` has the checks behind the second and the third. A *loose* file is one that is copied by itself, and not as a
part of a checkpoint of several files.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections.abc import Container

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
from ..layouts import Stage
from .damage import Damage
from .source import LiveSource, named_as_latest, require_current

_TEXT = re.compile(rb"[ -~\s]{5}")  # as no checkpoint begins


def is_below(name: str, directories: set[str]) -> bool:
    """Whether a name within a tree lies in one of these directories, at any depth."""
    return not directories.isdisjoint(layouts.directories_above(name))


def _is_equal(copy: FileCopy) -> bool:
    if copy.content is not None:
        return copy.content == read_bytes(copy.target)
    with copy.opened() as in_source, RandomAccessFile(copy.target) as in_target:
        return have_same_bytes(in_source, in_target)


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
        self._damage = Damage(live, self._files, target)
        self.damaged: dict[str, str] = {}  # what is wrong with each checkpoint that must not replace the target's
        self.unsteady: list[list[str]] = []  # the files of each checkpoint that is changing at the source
        self.postponed: set[str] = set()  # files that can go only once this pass has freed their names
        self.pin_files_from_source: set[str] = set()  # once copied, they hold no pin that the target had by itself

        self.in_the_way = self._in_the_way()
        self.to_delete = self._only_in_target() if may_delete else set()  # the target's files and directories
        self._require_nothing_hidden()
        # A pointer that has changed since it could have been read waits for the next sync.
        ready = [name for name in doubtful if name in live.pointers or not live.is_small_pointer(name)]
        self.changed = self._compare(ready, meter)
        unread_pointers = set(doubtful) - set(ready)
        self._outdated_state_files = [
            name for name in unread_pointers & target.files.keys() if layouts.base_name(name) == layouts.STATE_FILE
        ]
        self.equal = self._source.files.keys() - unread_pointers - self.changed

        # Sort what has changed into checkpoints and loose files, and then hold back or refuse what would do harm.
        checkpoints = checkpoints_among(
            self._files, self.changed, self.changed | self.to_delete, target.top, target.files
        )
        self._loose = self._sort_out_loose([name for name in ready if name in self.changed], checkpoints)
        self._checkpoints = self._without_damaged(checkpoints)
        unlisted = self.equal.difference(*(each.files for each in checkpoints))
        self.damaged |= self._damage.lost_records(self.to_delete, unlisted)
        self._hold_back_rest_of_models()
        self.damaged |= self._damage.in_successors(self.to_delete)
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

    def _in_the_way(self) -> set[str]:
        """What the target has as a file where the source has a directory, or the reverse, and all below it."""
        source, target = self._source, self._target
        clashes = (source.files.keys() & target.directories) | (target.files.keys() & source.directories)
        if clashes and not self._may_delete:
            cause = f"{min(clashes)} is a file on one side (or a link), and a directory on the other"
            raise FailedPreconditionError(f"{cause}; with delete, the source's replaces it")
        return clashes | {name for name in (*target.files, *target.directories) if is_below(name, clashes)}

    def _only_in_target(self) -> set[str]:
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
        loose = [name for name in names if name not in listed and not self.live.is_being_saved(name)]
        self.postponed = {name for each in checkpoints for name in each.in_use}.intersection(loose)
        in_target, opened = self._target.files, layouts.opener_in(self._target.top)
        replaced = listed.union(loose) & self.changed & in_target.keys()
        # Records that only the target has may list files that are about to be replaced.
        affected = Records(in_target, opened).listing(replaced, but=self._files) if replaced else {}
        for record, shards in affected.items():
            if record not in self.to_delete:
                if not layouts.is_intact(record, in_target, opened):
                    continue
                if shared := shards & listed:
                    cause = f"the target's {record} needs its {min(shared)}, which the source's would replace"
                    raise FailedPreconditionError(f"{cause}: remove it, or sync with delete")
                self.damaged[record] = f"{record} is missing"
            self.postponed |= shards - listed
        return [name for name in loose if name not in self.postponed]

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
            faults = self._damage.replacing(checkpoint.records)
            if faults or checkpoint.missing:  # so it also looks while it is being written or removed
                has_appeared = any(basic.find(self._source.top.child(name)) for name in checkpoint.missing)
                if has_appeared or any(map(self.live.has_changed, checkpoint.files)):
                    raise ReplacedError("it has changed")
        except (FileNotFoundError, ReplacedError):
            self.unsteady.append(list(checkpoint.files))
            return False
        self.damaged.update(faults)
        return not faults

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

    def _require_pins_kept(self, memo: Memo) -> None:
        """Refuses a plan that would cost the target a pinned step or its pin, and fills in `pin_files_from_source`."""
        in_target = self._target.files
        pointers = self.changed.intersection(self.live.pointers)
        incoming = {name: (self.live.pointers[name].content, self._files[name].source) for name in pointers}

        def is_mirrored(name: str) -> bool:
            return name in self._source.files and memo.has_mirrored(name, in_target[name])

        deleted = set() if self.damaged else self.to_delete  # damage calls off the deletions
        pins.require_pins_kept(
            self._target.top, in_target, self.to_write(), deleted | self.in_the_way, incoming, is_mirrored
        )
        self.pin_files_from_source = {
            name
            for name in pointers
            if layouts.base_name(name) == layouts.PIN_FILE
            and (name not in in_target or is_mirrored(name) or not pins.has_any(self._target.top.child(name)))
        }

    def to_write(self) -> set[str]:
        """Gives the names of all files that this pass is to copy."""
        return set(self._loose).union(*(each.changed for each in self._checkpoints))

    def superseded(self) -> set[str]:
        """Gives the old shards of checkpoints that are to be replaced. They go even without `delete`."""
        return set[str]().union(*(each.superseded for each in self._checkpoints))

    def still_needed(self, failed: set[str]) -> set[str]:
        """Gives the files that must not be deleted yet, because a file that stays as it is at the target names them.

        A record stays when the source's has gone during the pass, or is among the copies that have `failed`. So does a
        `checkpoint` file that has changed too late to be read.
        """
        if not self.to_delete:
            return set()
        gone = failed | (self.live.first.files.keys() - self._source.files.keys())
        named = {name for each in self._outdated_state_files for name in self._pruned_but_named(each)}
        staying = Records((gone | named) & self._target.files.keys(), layouts.opener_in(self._target.top))
        return named | {shard for record in staying.names for shard in staying.read(record)[0]}

    def _pruned_but_named(self, state_file: str) -> list[str]:
        """Gives the records of the step that the target's `checkpoint` file calls latest, if the source has pruned it.

        For a step that is stored as differences, it adds those of the steps that it needs.
        """
        top, latest = self._target.top, None
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):
            latest = named_as_latest(state_file, read_bytes(top.child(state_file)))
        names = [latest, *layouts.records_for(latest)] if latest else []
        if any(name in self._source.files for name in names):
            return []
        records = Records(self._target.files.keys() & names, layouts.opener_in(top))
        for record in records.names:
            records.read(record)
        return [*names, *itertools.chain(*records.needs.values())]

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

    def names_missing_step(self, pointer: str, arrived: Container[str]) -> bool:
        """Whether a `checkpoint` file names a latest step that the target lacks, and the source has moved on since."""
        is_state_file = pointer in self.live.pointers and layouts.base_name(pointer) == layouts.STATE_FILE
        if not (is_state_file and (latest := self.live.latest_in(pointer))):
            return False
        if any(name in arrived or name in self._target.files for name in (latest, *layouts.records_for(latest))):
            return False
        return self.live.has_moved_on(pointer)
