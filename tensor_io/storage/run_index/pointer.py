"""Keeps a run's `checkpoint` file up to date, and provides the run's lock.

The lock is held to change that file or the metadata, and from before a step is found unpinned until it goes. A writer
may take a step's own lock while it holds the run's, and never the other way round.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from typing import TypeVar

from filesystems import internal as fs
from filesystems.errors import AbortedError, AlreadyExistsError, FailedPreconditionError, OpError, ReplacedError
from filesystems.internal import ANY, Location, Lock, StagedFile, as_seen, described, parallel, rereading, staged_for

from ...core.notices import warn
from ..journal import lock_name
from . import latest, run_metadata, state_file
from .scanning import RECENT_STEPS, RunIndex, read_metadata
from .steps import Run, Step

T = TypeVar("T")


def _has_conditions(directory: Location) -> bool:
    """Whether the store is remote, and can replace a file on the condition that it has not changed."""
    return directory.is_remote and directory.backend.guarantees.conditional_replace


class _RunLock(fs.LockFile):
    """The run's lock. Taking it also scans the run, into `scanned`."""

    def __init__(self, index: RunIndex, just_saved: str | None) -> None:
        super().__init__(index.directory.child(lock_name(state_file.NAME)))
        self._index, self._just_saved = index, just_saved

    def take(self, timeout: float | None = None) -> None:
        take, directory = super().take, self._index.directory

        def scan() -> None:
            self.scanned = self._index.scan(coming=self._just_saved)

        if self._just_saved and _has_conditions(directory):
            with contextlib.suppress(fs.BusyError):  # its holder is changing the run
                parallel.together(directory, lambda: take(0), scan)
                return
        take(timeout)
        scan()


def with_lock(index: RunIndex, work: Callable[[Run, Lock], T], just_saved: str | None = None) -> T:
    """Takes the run's lock, scans the run, and calls `work`. All of it starts again if the scan proves out of date.

    For `announce`, give the name that was `just_saved`. The scan then shares the lock's round trip, if the store has
    conditional writes. Such a scan may miss what the last holder did, which `announce` finds out.
    """

    def attempt() -> T:
        lock_file = _RunLock(index, just_saved)
        return lock_file.run(lambda: work(lock_file.scanned, lock_file.lock))

    return rereading(attempt)


def announce(run: Run, lock: Lock, just_saved: str, expired: Collection[Step], durable: bool) -> None:
    """Rewrites the `checkpoint` file after a save, with all steps but the expired. That ends a rollback by hand.

    The expired steps may be removed once this has returned.
    """
    leaving = set(expired)
    steps = [step for step in run.steps if step not in leaving]
    # Damaged steps are listed too, as nothing else tells their place. None of them is later than a new save.
    at = next((n for n, step in enumerate(steps) if step.name == just_saved), len(steps))
    damaged = {step for step, details in run.recent.items() if details.damage}
    steps[at:] = sorted(steps[at:], key=lambda step: step not in damaged)  # the damaged first

    # The scan may have come before the lock. The condition on the file shows every change since, but for these two.
    def require_same_metadata() -> None:
        is_there = run_metadata.NAME in fs.list_if_present(run.directory, run_metadata.NAME).files
        now = read_metadata(run.directory) if is_there else run_metadata.RunMetadata()
        if isinstance(now, OpError) or run_metadata.encode(now) != run_metadata.encode(run.metadata):  # NaN is not NaN
            raise described(ReplacedError("its pins or metrics changed meanwhile"), "prune", run.directory)

    def require_not_deleted() -> None:
        if not fs.find(run.directory.child(run.candidates[just_saved].record)):
            raise described(ReplacedError(f"{just_saved} was deleted meanwhile"), "prune", run.directory)

    if not steps:  # the step has been deleted already
        if run.named == just_saved:
            _write(run, None, lock, durable)
        return
    checks = []
    if _has_conditions(run.directory):
        if expired:
            checks.append(require_same_metadata)
        would_leave_no_step = expired or len(steps) == 1  # otherwise a reader passes over the name of one that is gone
        if would_leave_no_step and just_saved in run.names:
            checks.append(require_not_deleted)
    content = state_file.encode([step.name for step in steps])
    parallel.together(run.directory, lambda: _write(run, content, lock, durable), *checks)


def forget(run: Run, lock: Lock, leaving: Collection[Step]) -> None:
    """Takes steps that are about to be deleted off the list. The file goes with the last of them."""
    if run.state:
        names = [step.name for step in run.steps if step not in leaving]
        _write(run, _keeping_latest(run, names) if names else None, lock, durable=True)


def unlist(run: Run, name: str, durable: bool) -> None:
    """Takes an early step off the file's list before it is saved again.

    A scan reads only the last steps of the list. So after a crash, the old place would hide that it is the latest.
    """
    if run.state and not latest.is_edited(run) and name in run.in_state_file[:-RECENT_STEPS]:
        names = [each for each in dict.fromkeys(run.in_state_file) if each != name]
        _replace(run, _keeping_latest(run, names), lambda: None, durable)  # no lock, as the saver has the step's own
        if durable:
            fs.sync_dir(run.directory)


def is_someone_elses(run: Run) -> bool:
    """Whether the run has a `checkpoint` that is neither a state file nor what damage has left of one."""
    if state_file.NAME in run.listing.directories:
        return True
    if run.state or state_file.NAME not in run.listing.files:
        return False
    if run.unreadable is None:  # a checkpoint has that name
        return fs.find(run.directory.child(state_file.NAME)) is not None
    may_be_ours = state_file.KEY in run.unreadable.start or not run.unreadable.start.strip(b" \r\n")
    return not (may_be_ours or run.has_written_state_file)


def _keeping_latest(run: Run, names: list[str]) -> bytes:
    """The file's content for `names`, when no step has been saved. A rollback and the sign of a lost step stay."""
    listed, staying = set(run.in_state_file), set(names)
    if latest.is_edited(run) and run.named in run.names:
        earlier = [step.name for step in latest.up_to_chosen(run) if step.name in staying]
        if not earlier:
            cause = f"the run is rolled back to {run.named}, and only later steps would be left"
            raise FailedPreconditionError(f"{cause}: name another in its `{state_file.NAME}` file first")
        return state_file.encode([*names, *run.gone_after(run.steps[-1])], earlier[-1])
    has_lost_latest = run.named not in run.names and bool(run.names) and run.names[-1] in listed
    if run.named and has_lost_latest:
        return state_file.encode([*(name for name in names if name != run.named), run.named])
    # Only a save vouches for a step that the file lacks, which may be a copy from another run.
    unvouched = {step.name for step, details in run.recent.items() if details.is_managed} - listed
    return state_file.encode([name for name in names if name not in unvouched] or names)


def _write(run: Run, content: bytes | None, lock: Lock, durable: bool) -> None:
    """Replaces the file, or for None deletes it, and clears up after earlier holders of the lock."""
    location = run.directory.child(state_file.NAME)
    if is_someone_elses(run):
        warn(f"{location} is not a state file, so it was left alone, and TensorFlow will not find this run")
    elif content:
        _replace(run, content, lock.check, durable)
    else:
        fs.discard(location)
    for name in run.listing.files:
        if staged_for(name) in (state_file.NAME, run_metadata.NAME):
            fs.discard(run.directory.child(name))
    if durable:
        fs.sync_dir(run.directory)


def _replace(run: Run, content: bytes, check: Callable[[], object], durable: bool) -> None:
    """Writes the `checkpoint` file, and calls `check` just before it appears.

    Where the store can, it writes only over the version that the scan saw. Any other gives a `ReplacedError`.
    """
    stats = run.listing.stats if _has_conditions(run.directory) else None
    over = ANY if stats is None else as_seen(stats.get(state_file.NAME))
    try:
        with StagedFile(run.directory.child(state_file.NAME), over=over, durable=durable, checked=False) as file:
            file.before_commit = check
            file.append(content)
    except (AbortedError, AlreadyExistsError, FileNotFoundError) as error:  # the lock's holder clears staging files
        cause = ReplacedError(f"its `{state_file.NAME}` file could not be replaced: {error.strerror}")
        raise described(cause, "save to", run.directory) from error
