"""Removes a run's expired steps, and what crashed saves have left."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

from filesystems import internal as fs
from filesystems.errors import OpError
from filesystems.internal import Lock, logger, parallel

from ..core.notices import warn
from ..storage import journal
from ..storage.commit import Commit
from ..storage.run_index.steps import Run, Step, is_step_name

_log = logger(__name__)


def prune(run: Run, lock: Lock, expired: list[Step], durable: bool, *, first: Callable[[], object]) -> None:
    """Calls `first`, then removes the expired steps and lets go of the run's lock. A step that is being written stays.

    A failure of `first` raises, and nothing is removed. A failure to remove only warns.

    Usually one step expires. Its own lock is taken while `first` runs, and let go of together with the run's, which
    saves two round trips.
    """

    def commit_of(name: str, record: str | None = None) -> Commit:
        step, thorough = run.directory.child(name), name in unfinished
        return Commit(step, "remove", durable=durable, wait=0, check_parents=False, expected=record, thorough=thorough)

    def take_early() -> None:
        for name, commit in early.items():
            with contextlib.suppress(OpError):  # it is tried again below
                taken[name] = held.enter_context(commit)

    unfinished = _left_unfinished(run)
    early = {step.name: commit_of(step.name, step.record) for step in expired[-1:]}
    taken: dict[str, Commit] = {}
    may_remove = False
    try:
        with contextlib.ExitStack() as held:
            parallel.together(run.directory, first, take_early)
            may_remove = True
            still_needed: set[str] = set()  # by a patch that could not be removed
            for name, removal in _removals(run, expired, unfinished).items():
                if name in still_needed:
                    continue
                lock.check()  # or a step may have been pinned since
                try:
                    if name in taken:
                        removal(taken[name])
                    else:
                        commit_of(name).run(removal)
                except fs.BusyError:
                    details = run.known.get(run.candidates[name]) if name in run.candidates else None
                    still_needed.update(link.name for link in (details.needs if details else ()))
            parallel.together(run.directory, held.close, lock.release)
    except OpError as error:
        if not may_remove:
            raise
        warn(f"{run.directory}: the step is saved, but old files were not removed; the next save tries again: {error}")
    finally:  # Ctrl-C may have come just as `held` began to close
        for commit in early.values():
            commit.unlock()


def _removals(run: Run, expired: list[Step], unfinished: set[str]) -> dict[str, Callable[[Commit], None]]:
    """What is to be done under each step's lock."""
    removals: dict[str, Callable[[Commit], None]] = {}
    for step, details in run.details(expired[::-1]).items():  # a patch goes before the steps that it needs
        _log.info("pruning step %d of %s", step.number, run.directory)
        removals[step.name] = functools.partial(Commit.remove_record, record=step.record, version=details.version)
    return dict.fromkeys(unfinished - removals.keys(), Commit.clear_leftovers) | removals


def _left_unfinished(run: Run) -> set[str]:
    """The names of the steps that may have leftovers: those with a lock's file, or a journal that is settled."""
    names = set()
    for file in run.listing.files:
        if (name := fs.claimed_name(file)) and is_step_name(name) and name not in names:
            found = journal.read(run.directory.child(name), file) if journal.is_journal_of(name, file) else None
            if not found or found.is_settled:
                names.add(name)
    return names
