"""Carries out `sync`, in passes that each list both sides, make a plan, copy, and only then delete.

A checkpoint is one file, or *shards* of data and a small *record* that lists them. A *pointer* is a small file, such as
`checkpoint`, that names other files or declares them ready. `layouts` tells these apart.

One pass is `_Sync.run_pass`:

1. List the source and the target. A file is *doubtful* unless an earlier pass, or the `Memo` of an earlier sync, proves
   that both sides have the same bytes. The memo knows a version by its `Stamp`, which differs whenever the bytes do.
2. Read the doubtful pointers. If a record or a pointer is doubtful, or something may be deleted, list the source again:
   that listing shows all that they name. Hold the newest doubtful files open, so that pruning cannot take them away.
3. Make a `Plan`. It compares the doubtful files, groups them into checkpoints, and refuses what would do harm.
4. Prepare the target: remove a file where the source has a directory (or the reverse) and what a killed sync has left,
   and make directories.
5. Copy each record right after its shards, and pointers last, so that a reader of the target finds whole checkpoints.
6. With `delete`, remove what the source lacks, in the reverse order. That is left out if something must be copied
   again, or if a checkpoint of the source is damaged.

If a file changed under its copy, the pass raises `_BehindError` and another begins, up to `_PASSES` in all. An old step
that was pruned meanwhile needs no further pass.
"""

from __future__ import annotations

import contextlib
import dataclasses
import posixpath

from ...core import fsync, parallel
from ...core.backend import FileStat, Stamp
from ...core.failures import reporting
from ...core.location import Location
from ...core.logs import logger
from ...core.paths import PathArg, staged_for
from ...core.progress import Meter, Progress, require_progress
from ...core.rereading import rereading
from ...errors import (
    AbortedError,
    FailedPreconditionError,
    InvalidArgumentError,
    MissingBucketError,
    OpError,
    ReplacedError,
)
from .. import basic, identity, layouts
from ..copying import replacing
from ..copying.comparing import Memo
from ..copying.copier import copy_many
from ..copying.grouping import Checkpoint
from ..copying.transfer import FileCopy
from ..copying.versions import FileVersion, Snapshot, see, wait_out
from ..layouts import Stage
from ..trees import walking
from ..trees.removal import TreeRemoval
from ..urls.places import require_meant
from ..urls.registry import locate_expanded
from .plan import Plan, is_below
from .source import LiveSource

_log = logger(__name__)
_PASSES = 4
_MULTIPART_FROM = 16 << 20  # only for a larger file is it worth asking about unfinished uploads


@dataclasses.dataclass(frozen=True)
class SyncReport:
    """What a sync did: the files that it copied, deleted and left alone, by their names within the two directories."""

    copied: list[str]
    deleted: list[str]
    unchanged: list[str]


def sync(
    source: PathArg,
    target: PathArg,
    *,
    delete: bool = False,
    allow_empty: bool = False,
    dry_run: bool = False,
    progress: Progress = None,
) -> SyncReport:
    """Copies what is new or changed from one directory to another, on any stores. It can be stopped and run again.

    A trainer may be saving into the source meanwhile. A reader of the target sees each checkpoint whole, old or new.
    When it returns, each file is as the source had it at some time since the call began; a later change waits for the
    next sync. After any failure, what was copied stays.

    Args:
        delete: removes from `target` what `source` lacks. That comes after the copying, unless a name is a file on one
            side and a directory on the other.
        allow_empty: lets `delete` empty the target when the source has no file, which is otherwise refused.
        dry_run: only reports. It still reads what it must compare.
        progress: True for a bar on stderr, or a function of (bytes done, bytes in all).

    Raises:
        FailedPreconditionError: the target would lose a pinned step or its pin, or without `delete` it has a file that
            is in the way. Nothing has changed.
        AbortedError: a file or a checkpoint changed under each try to copy it.
        DataLossError: a checkpoint of the source is damaged, and the target has kept its intact one.
    """
    here, there = locate_expanded(source), locate_expanded(target)
    with reporting("sync", here, there):
        require_progress(progress)
        there.require_writable()
        require_meant(target)
        if not (here.path and there.path):  # most likely a variable that is not set
            raise InvalidArgumentError("a path is empty; the working directory is '.'")
        job = _Sync(here.absolute().at_one_commit(), there.absolute(), delete, allow_empty, dry_run, progress)
        try:
            rereading(job.run_pass, _PASSES)
        except AbortedError as error:
            if not isinstance(error.__cause__, _BehindError):
                raise
            raise AbortedError(f"{error.__cause__}; what was copied stays, so sync again") from None
        finally:
            job.close()
    copied = job.copied
    return SyncReport(sorted(copied), sorted(job.deleted), sorted(job.unchanged - copied))


def _require_apart(source: Location, target: Location) -> None:
    if identity.may_overlap(source, target) and (
        identity.is_inside(target, source) or identity.is_inside(source, target)
    ):
        raise InvalidArgumentError("one of the two directories holds the other")


class _BehindError(ReplacedError):
    """The source has changed under a pass, so another is due."""

    @classmethod
    def because_of(cls, name: str) -> _BehindError:
        return cls(f"the target is behind, since {name} changed faster than it could be copied")


def _limit_permissions(file: Location, limits: list[Location]) -> None:
    """Closes a file of the target to whoever one of `limits` keeps out. It leaves a link, whose file is not ours."""
    with contextlib.suppress(FileNotFoundError):
        if file.paths_on_store(limits) and not basic.is_link(file):
            basic.limit_permissions(file, limits)


class _Sync:
    """One call of `sync`, over all its passes."""

    def __init__(
        self, source: Location, target: Location, delete: bool, allow_empty: bool, dry_run: bool, progress: Progress
    ) -> None:
        _require_apart(source, target)
        self._source, self._target = Snapshot(source), Snapshot(target)
        self._may_delete, self._allow_empty, self._dry_run, self._progress = delete, allow_empty, dry_run, progress
        self._memo = Memo(source, target)
        self._done: dict[str, FileStat] = {}  # the source's files that a pass has left equal to the target's
        self._failed: set[str] = set()  # what has changed at the source under this pass, and so has not arrived
        self._to_retry: set[str] = set()  # those of them that another pass must bring
        self._arrived: dict[str, FileVersion | None] = {}  # in this pass
        self.copied: set[str] = set()
        self.deleted: set[str] = set()
        self.unchanged: set[str] = set()

    def close(self) -> None:
        """Saves the memo for the next sync."""
        self._memo.close(self._source.files)

    def run_pass(self) -> None:
        """Runs the steps that the module lists. Raises `_BehindError` if another pass is needed."""
        self._failed, self._to_retry, self._arrived = set(), set(), {}
        with contextlib.closing(LiveSource(self._look_at_source())) as live:
            target_exists = self._look_at_target()
            doubtful = self._look_again(live)
            total = sum(self._source.files[name].stat.length for name in doubtful)
            with Meter(self._progress, total, f"syncing {self._source.top.name}") as meter:
                plan = Plan(live, self._target, doubtful, self._memo, self._may_delete, meter)
                self.unchanged |= plan.equal
                if self._dry_run:
                    self.copied |= plan.to_write()
                    self.deleted |= plan.superseded() | (plan.to_delete & self._target.files.keys())
                    plan.require_no_damage()
                    return
                self._prepare_target(plan, doubtful, target_exists)
                self._keep_equal_files(plan, doubtful)
                self._copy(plan, meter)
        self._finish(plan)

    def _look_at_source(self) -> Snapshot:
        """Lists the source, and starts again if a directory in it goes meanwhile."""
        top = self._source.top

        def look() -> Snapshot:
            try:
                return Snapshot.of(top)
            except FileNotFoundError as error:
                if error.filename == str(top) or isinstance(error, MissingBucketError):
                    raise
                raise ReplacedError(f"{error.filename} went while it was being listed") from error

        self._source = rereading(look, _PASSES)
        self._source.require_no_dangling_link()
        return self._source

    def _look_at_target(self) -> bool:
        """Lists the target, and says whether it exists.

        No link there is followed: it may lead into the source, or to an older version.
        """
        top = self._target.top
        try:
            self._target = Snapshot.of(top, walking.never)
        except FileNotFoundError as error:
            if isinstance(error, MissingBucketError) or error.filename != str(top):
                raise
            return False
        return True

    def _in_doubt(self) -> list[str]:
        """Gives the files not known to be equal, newest first, since the oldest may be pruned before their turn."""
        in_source, in_target = self._source.files, self._target.files

        def is_known_equal(name: str) -> bool:
            is_done = name in in_target and self._done.get(name) == in_source[name].stat
            return is_done or self._memo.proves_equal(name, in_source[name], in_target.get(name))

        names = [name for name in in_source if not is_known_equal(name)]
        return sorted(names, key=lambda name: -in_source[name].stat.mtime_nsec)

    def _look_again(self, live: LiveSource) -> list[str]:
        """Reads the pointers, lists the source again if need be, and gives the doubtful files.

        Where the source has real directories, the newest of them are then held open, so that pruning cannot take them
        away. It also refuses to let an empty source empty the target.
        """
        names = self._in_doubt()
        wait_out(side.files.get(name) for side in (live.first, self._target) for name in names)
        live.read_pointers(names)
        # A listing takes time. Only one that began after a record was seen is sure to show all that came before it.
        may_delete_some = self._may_delete and self._target.files.keys() - live.first.files.keys()
        has_record_or_pointer = any(layouts.stage(name) is not Stage.DATA for name in names)
        if may_delete_some or has_record_or_pointer:
            live.now = self._look_at_source()
            names = self._in_doubt()
        if self._may_delete and self._target.files and not (live.now.files or self._allow_empty):
            cause = "the source has no file, as a mount point has none before the mount"
            raise FailedPreconditionError(f"{cause}; to empty the target, add allow_empty=True, or --allow-empty")
        source, target = self._source.top, self._target.top
        store_copies_by_itself = source.is_remote and source.backend is target.backend
        if source.backend.guarantees.real_directories and not store_copies_by_itself:
            live.hold([name for name in names if not live.is_small_pointer(name)])
        return names

    def _prepare_target(self, plan: Plan, doubtful: list[str], target_exists: bool) -> None:
        """Removes from the target what is in the way or left over, and makes the directories that it lacks."""
        source, top = self._source, self._target.top
        self._remove(plan.in_the_way)
        self._clear_after_kill(plan.changed, set(doubtful))
        if top.backend.guarantees.real_directories:
            if not target_exists:
                basic.create_dirs(top, like=source.top)
                fsync.sync_ancestors(top)
            present = set(self._target.directories)
            new = [name for name in source.directories if name not in present]
            for name in new:
                basic.create_dirs(top.child(name), like=source.top.child(name), limits=plan.guards.of(name))
            replacing.sync_parents(map(top.child, new))

    def _clear_after_kill(self, coming: set[str], unproven: set[str]) -> None:
        """Removes the staging files and the unfinished uploads that a killed sync may have left at the target.

        `coming` has the files that are about to be copied. Without `delete`, a staging file goes only if it was meant
        for one of the files `unproven`, since any other may be another writer's.
        """
        top = self._target.top
        for leftover in self._target.scaffolding:
            meant_for = staged_for(layouts.base_name(leftover))
            while meant_for and (inner := staged_for(meant_for)):  # a shard that waits is staged twice
                meant_for = inner
            # A kill between the link and the unlink of a commit leaves one beside a file that has arrived.
            name = layouts.beside(leftover, meant_for or "")
            is_left_by_a_sync = meant_for and (self._may_delete or name in unproven)
            if is_left_by_a_sync and not replacing.is_journal(leftover):
                basic.discard(top.child(leftover))
        for name in coming:
            if self._source.files[name].stat.length > _MULTIPART_FROM:
                with contextlib.suppress(OpError):  # they are invisible, and only cost money
                    top.backend.drop_unfinished([top.child(name).path])

    def _remember_equal(self, plan: Plan, name: str, at_target: FileVersion | None) -> None:
        """Remembers that the two sides are equal in a file, if any later change to the source's is sure to show."""
        live = plan.live
        # The memo also keeps whether a pin file's pins all came from the source. None leaves that as it is.
        is_from_source = (name in plan.pin_files_from_source) if name in self._arrived else None
        if name in live.pointers:
            # Even under a stamp that no file has, the note tells that this version of the target's came from here.
            version = live.pointers[name].version
            self._memo.note_equal(name, version._replace(stamp=version.stamp or Stamp("?")), at_target, is_from_source)
        elif live.is_steady(name):
            self._done[name] = live.now.files[name].stat
            if live.now.files[name].is_like(live.first.files[name]):
                self._memo.note_equal(name, live.now.files[name], at_target, is_from_source)

    def _keep_equal_files(self, plan: Plan, doubtful: list[str]) -> None:
        """Remembers the files that the plan has found equal, and limits the permissions of all that need no copy.

        Those may have become private since they were copied: with their directory, or by a chmod of their own.
        """
        compared = plan.equal.intersection(doubtful)
        source, top = self._source.top, self._target.top
        limits = {name: plan.guards.of(name) for name in plan.equal}
        for name in compared:
            self._remember_equal(plan, name, self._target.files[name])
            limits[name] = [source.child(name), *limits[name]]
        limited = [name for name in limits if limits[name]]
        parallel.for_each(
            lambda name: _limit_permissions(top.child(name), limits[name]), limited, parallel.for_requests(top)
        )

    def _copy(self, plan: Plan, meter: Meter) -> None:
        """Copies the plan's checkpoints and other files. Its pointers follow only if nothing must be copied again."""
        live, top, failed = plan.live, self._target.top, self._failed

        def on_copied(name: str, made: FileStat | None) -> None:
            self._arrived[name] = see(top.child(name), made)
            self._remember_equal(plan, name, self._arrived[name])

        def on_error(names: list[str], error: OpError) -> None:
            """Notes files that have changed at the source, as those of a live run do. Any other failure is raised."""
            is_explained = isinstance(error, FileNotFoundError | AbortedError) and any(map(live.has_changed, names))
            if not (is_explained or isinstance(error, ReplacedError)):
                raise error
            _log.info("%s changed as it was being copied", self._source.top.child(names[-1]))
            failed.update(names)
            if not plan.was_pruned(names[-1]):
                self._to_retry.add(names[-1])

        def send(copies: dict[str, FileCopy], checkpoints: list[Checkpoint]) -> None:
            copy_many(copies, checkpoints, meter=meter, on_copied=on_copied, on_error=on_error, resumable=True)

        checkpoints, copies, pointers = plan.copies()
        for names in plan.unsteady:
            on_error(names, ReplacedError("it has changed"))
        send(copies, checkpoints)
        # A pointer must not name a step that the target lacks, if another pass can bring that step.
        self._to_retry.update(name for name in pointers if plan.names_missing_step(name, self._arrived.keys() - failed))
        if not self._to_retry:
            send(pointers, [])
        self.copied |= (self._arrived.keys() - failed) & plan.changed
        superseded = set[str]().union(*(each.superseded for each in checkpoints if each.name not in failed))
        self.deleted |= superseded

    def _finish(self, plan: Plan) -> None:
        """Deletes what the source lacks if that is safe, and tidies up. Raises if there is damage, or more to copy."""
        source, top = self._source, self._target.top
        if not (self._to_retry or plan.damaged):
            self._remove(plan.to_delete - self.deleted - plan.still_needed(self._failed))
        replacing.clear_journals(top, self._target.scaffolding, source.files)
        if not top.backend.guarantees.real_directories:
            # Here an empty directory needs a marker. One that the target had may have gone with its last file.
            empty = {"", *source.directories} - set(map(posixpath.dirname, [*source.files, *source.directories]))
            may_be_missing = empty if self.deleted else empty.difference(self._target.directories)
            for name in may_be_missing:
                basic.create_dirs(top.child(name) if name else top)
        wait_out(self._arrived.values())  # so that a later change to a copy cannot keep the stamp that the memo has
        plan.require_no_damage()
        if again := self._to_retry or plan.postponed:
            raise _BehindError.because_of(min(again))

    def _remove(self, names: set[str]) -> None:
        """Deletes these names from the target: pointers, then records, then data, and then directories."""
        target, top = self._target, self._target.top
        files = {name: target.files.pop(name).stat for name in names & target.files.keys()}
        directories = names.intersection(target.directories)
        target.directories = [name for name in target.directories if name not in directories]
        self.deleted.update(files)
        for stage in reversed(Stage):
            some = [name for name in files if layouts.stage(name) is stage]
            parallel.for_each(
                lambda name: basic.discard(top.child(name), files[name]), some, parallel.for_requests(top)
            )
            replacing.sync_parents(map(top.child, some))
        for name in directories:
            if not is_below(name, directories):
                with contextlib.suppress(FileNotFoundError):  # a prefix goes with its last key
                    TreeRemoval().run(top.child(name))
