"""Changes committed steps, from any process. Each change holds the run's lock, and so never races a pruning."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping

from filesystems import internal as fs
from filesystems.errors import AbortedError
from filesystems.internal import FileStat, Location, Lock, StagedFile, parallel

from .. import formats
from ..storage import commit, journal
from ..storage.run_index import pointer, run_metadata, state_file
from ..storage.run_index.scanning import RunIndex
from ..storage.run_index.steps import Run, Step, number_in, step_name


def _edit(index: RunIndex, numbers: Collection[int], work: Callable[[Run, Lock], None]) -> None:
    """Calls `work` under the run's lock. It refuses if one of these steps is missing, or its metadata is damaged."""

    def checked(run: Run) -> Run:
        for number in set(numbers).difference(step.number for step in run.steps):
            run.find(number)
        if run.metadata_fault:
            raise run.metadata_fault
        return run

    checked(index.scan())  # before a lock is made where there may be no run
    pointer.with_lock(index, lambda run, lock: work(checked(run), lock))


def _edit_metadata(index: RunIndex, numbers: Collection[int], change: Callable[[Run], object]) -> None:
    """Writes the run's metadata as `change` leaves it, without the metrics of steps that are gone or saved again."""

    def work(run: Run, lock: Lock) -> None:
        change(run)
        sequences = {step: details.sequence for step, details in run.known.items() if not details.damage}
        commits = {(step.number, sequence) for step, sequence in sequences.items()}
        unknown = {step.number for step in run.steps if step not in sequences}
        metrics = {key: values for key, values in run.metadata.metrics.items() if key in commits or key[0] in unknown}
        with StagedFile(run.directory.child(run_metadata.NAME), checked=False) as file:
            file.before_commit = lock.check
            file.append(run_metadata.encode(run_metadata.RunMetadata(run.pinned, metrics)))
        fs.sync_dir(run.directory)

    _edit(index, numbers, work)


def add_metrics(index: RunIndex, number: int, scores: dict[str, float]) -> None:
    """Adds metrics to a step as it is now committed. They lapse if the step is saved again."""

    def change(run: Run) -> None:
        [details] = run.details([run.find(number)]).values()
        run.metadata.metrics.setdefault((number, details.sequence), {}).update(scores)

    _edit_metadata(index, [number], change)


def pin(index: RunIndex, number: int) -> None:
    """Pins a step, so that it is neither pruned, replaced nor removed.

    It holds the step's own lock too, and so waits for a save that is replacing it, which has found no pin.
    """
    with contextlib.ExitStack() as locked:

        def change(run: Run) -> None:
            in_any_format = {step_name(number, format.suffix) for format in formats.WRITABLE.values()}
            for name in sorted(in_any_format.union(step.name for step in run.steps if step.number == number)):
                lock_file = journal.lock_file_of(run.directory.child(name))
                locked.callback(_release_as_found, lock_file)
                lock_file.take()
            run.pinned.add(number)

        _edit_metadata(index, [number], change)


def copy_metadata(source: Run, target: Run, index: RunIndex) -> bool:
    """Gives the commits that both runs have the source's pins and added metrics. False if they had them all.

    `index` is the target's.
    """
    noted = source.pinned.union(number for number, _ in source.metadata.metrics)

    def commits_in(run: Run) -> set[run_metadata.StepCommit]:
        steps = [step for step in run.steps if step.number in noted]
        return {(step.number, details.sequence) for step, details in run.details(steps).items()}

    has_changed = False
    for number, sequence in commits_in(source) & commits_in(target):
        if number in source.pinned - target.pinned:
            pin(index, number)
            has_changed = True
        added, known = (run.metadata.metrics.get((number, sequence), {}) for run in (source, target))
        if not run_metadata.has_all(known, added):
            add_metrics(index, number, added)
            has_changed = True
    return has_changed


def _release_as_found(lock_file: fs.LockFile) -> None:
    """Releases a lock, and leaves any sign of an earlier crash for a writer who will clear up."""
    lock_file.lock.release(leave_file=lock_file.lock.was_abandoned)


def unpin(index: RunIndex, number: int) -> None:
    """Takes a step's pin away, even if someone has removed its files."""
    must_exist = [] if number in run_metadata.read(index.directory).pinned else [number]
    _edit_metadata(index, must_exist, lambda run: run.pinned.discard(number))


def delete(index: RunIndex, number: int) -> None:
    """Removes a step in every format that has that number."""
    _edit(index, [number], lambda run, lock: _delete(run, lock, {s: None for s in run.steps if s.number == number}))


def delete_named(directory: Location, seen: Mapping[str, FileStat | None]) -> set[str]:
    """Removes those of these names that are steps, and gives them. The versions are as for `commit.remove`."""
    if not any(fs.find(directory.child(name)) for name in (state_file.NAME, run_metadata.NAME)):
        return set()
    index = RunIndex(directory)

    def work(run: Run, lock: Lock) -> None:
        _delete(run, lock, {step: seen[step.name] for step in run.steps if step.name in seen})

    if names := set(index.scan().names).intersection(seen):
        _edit(index, [number_in(name) for name in names], work)
    return names


def _delete(run: Run, lock: Lock, leaving: dict[Step, FileStat | None]) -> None:
    """Takes these steps off the list and removes them, unless one is pinned, needed, or not of the given version."""
    names = {step.name for step in leaving}
    for step, details in run.details(list(leaving)).items():
        if step.number in run.pinned:
            raise run_metadata.pinned_error(run.directory, step.number)
        run.require_unneeded(step.number, but=names)
        if leaving[step] not in (None, details.version):
            raise AbortedError(f"step {step.number} has been saved again meanwhile, so it stays")
    pointer.forget(run, lock, leaving)

    def remove(step: Step) -> None:
        lock.check()
        commit.remove(step.location, leaving[step])

    parallel.for_each(remove, list(leaving), parallel.for_requests(run.directory))
