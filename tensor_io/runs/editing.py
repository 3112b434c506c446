"""Changes to steps that are committed, from any process. Each holds the run's lock, and so never races a pruning."""

from __future__ import annotations

from collections.abc import Callable

from filesystems import internal as fs
from filesystems.errors import AbortedError, FailedPreconditionError
from filesystems.internal import FileStat, Location, Lock, StagedFile

from ..storage import notes, removal
from ..storage.notes import Notes
from ..storage.scanning import Scanner
from ..storage.steps import Run, Step
from . import pointer


def _on_step(directory: Location, scanner: Scanner, number: int, work: Callable[[Run, Step, Lock], None]) -> None:
    def named(run: Run) -> list[Step]:
        return [step for step in run.steps if step.number == number]

    def locked(lock: Lock) -> None:
        if (run := scanner.scan(named)).notes_fault:
            raise run.notes_fault
        work(run, run.find(number), lock)

    scanner.scan(named).find(number)  # before a lock is made where there may be no run
    pointer.with_lock(directory, locked)


def annotate(directory: Location, scanner: Scanner, number: int, change: Callable[[Notes, Step], object]) -> None:
    def work(run: Run, step: Step, lock: Lock) -> None:
        found = notes.read(directory)
        change(found, step)
        commits = {(each.number, each.sequence) for each in run.steps}
        unknown = {each.number for each in run.steps if each.damage or each.is_settled}
        found.metrics = {key: values for key, values in found.metrics.items() if key in commits or key[0] in unknown}
        with StagedFile(directory.child(notes.NAME), checked=False) as file:
            file.before_commit = lock.check
            file.append(notes.encode(found))
        fs.sync_dir(directory)

    _on_step(directory, scanner, number, work)


def require_unpinned(step: Step) -> None:
    if step.is_pinned:
        raise FailedPreconditionError(f"step {step.number} is pinned; unpin it first")


def delete(
    directory: Location, scanner: Scanner, number: int, name: str | None = None, seen: FileStat | None = None
) -> None:
    """In every format that has that number, or only under one `name`. `seen` is as for `removal.remove`."""

    def work(run: Run, step: Step, lock: Lock) -> None:
        require_unpinned(step)
        leaving = [each for each in run.steps if each.number == number and name in (None, each.location.name)]
        if seen and seen not in (each.version for each in leaving):
            raise AbortedError("it has been saved again meanwhile, so it stays")
        if run.state:
            pointer.write(directory, run, lock, leaving, "", durable=True)
        for each in leaving:
            lock.check()
            removal.remove(each.location, seen)

    _on_step(directory, scanner, number, work)
