"""Changes to steps that are committed, from any process. Each holds the run's lock, and so never races a pruning."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from filesystems import internal as fs
from filesystems.errors import AbortedError, FailedPreconditionError
from filesystems.internal import FileStat, Location, Lock, StagedFile, parallel, reporting

from .. import formats
from ..storage import notes, pointer, records, removal, state_file
from ..storage.notes import Notes
from ..storage.scanning import Scanner, no_more
from ..storage.steps import Run, Step, number_in, stem_of


def _on_steps(
    directory: Location,
    scanner: Scanner,
    numbers: list[int],
    work: Callable[[Run, Lock], None],
    may_be_gone: bool = False,
) -> None:
    def look() -> Run:
        run = scanner.scan(lambda run: [step for step in run.steps if step.number in wanted])
        for number in () if may_be_gone else wanted.difference(step.number for step in run.steps):
            run.find(number)
        if run.notes_fault:
            raise run.notes_fault
        return run

    wanted = set(numbers)
    look()  # before a lock is made where there may be no run
    pointer.with_lock(directory, lambda lock: work(look(), lock))


def annotate(directory: Location, scanner: Scanner, number: int, change: Callable[[Notes, Step], object]) -> None:
    _annotate(directory, scanner, [number], lambda found, run: change(found, run.find(number)), False)


def _annotate(
    directory: Location, scanner: Scanner, numbers: list[int], change: Callable[[Notes, Run], object], may_be_gone: bool
) -> None:
    def work(run: Run, lock: Lock) -> None:
        change(found := notes.read(directory), run)
        commits = {(each.number, each.sequence) for each in run.steps}
        unknown = {each.number for each in run.steps if each.damage or each.is_settled}
        found.metrics = {key: values for key, values in found.metrics.items() if key in commits or key[0] in unknown}
        with StagedFile(directory.child(notes.NAME), checked=False) as file:
            file.before_commit = lock.check
            file.append(notes.encode(found))
        fs.sync_dir(directory)

    _on_steps(directory, scanner, numbers, work, may_be_gone)


def unpin(directory: Location, scanner: Scanner, number: int) -> None:
    """Also a step whose files someone has removed."""
    may_be_gone = number in notes.read(directory).pinned
    _annotate(directory, scanner, [number], lambda found, _: found.pinned.discard(number), may_be_gone)


def _require_unpinned(step: Step) -> None:
    if step.is_pinned:
        raise FailedPreconditionError(f"step {step.number} is pinned; unpin it first")


def require_unpinned(locations: Iterable[Location], verb: str) -> None:
    """For checkpoints, or files of theirs, that are about to be removed or replaced."""
    for directory, group in by_directory(locations):
        named = {formats.whole_of(each.name) or records.checkpoint_name(each.name): each for each in group}
        with reporting(verb, directory):
            pinned = notes.read(directory).pinned if any(map(stem_of, named)) else set()
        if pinned.intersection(map(number_in, named)):
            for step in Scanner(directory).scan(no_more).steps:
                if step.location.name in named:
                    with reporting(verb, named[step.location.name]):
                        _require_unpinned(step)


def by_directory(locations: Iterable[Location]) -> list[tuple[Location, list[Location]]]:
    groups: dict[str, list[Location]] = {}
    for location in locations:
        groups.setdefault(location.parent.url, []).append(location)
    return [(group[0].parent, group) for group in groups.values()]


def delete(directory: Location, scanner: Scanner, number: int) -> None:
    """In every format that has that number."""

    def work(run: Run, lock: Lock) -> None:
        _delete(directory, run, lock, {step: None for step in run.steps if step.number == number})

    _on_steps(directory, scanner, [number], work)


def delete_named(directory: Location, seen: Mapping[str, FileStat | None]) -> set[str]:
    """Those of these names that are steps, which it gives. The versions are as for `removal.remove`."""
    if not any(fs.find(directory.child(name)) for name in (state_file.NAME, notes.NAME)):
        return set()
    scanner = Scanner(directory)
    steps = [step for step in scanner.scan(no_more).steps if step.location.name in seen]

    def work(run: Run, lock: Lock) -> None:
        _delete(directory, run, lock, {s: seen[s.location.name] for s in run.steps if s.location.name in seen})

    if steps:
        _on_steps(directory, scanner, [step.number for step in steps], work)
    return {step.location.name for step in steps}


def _delete(directory: Location, run: Run, lock: Lock, leaving: dict[Step, FileStat | None]) -> None:
    for step, seen in leaving.items():
        _require_unpinned(step)
        if seen not in (None, step.version):
            raise AbortedError(f"step {step.number} has been saved again meanwhile, so it stays")
    if run.state:
        pointer.write(directory, run, lock, list(leaving), "", durable=True)

    def remove(step: Step) -> None:
        lock.check()
        removal.remove(step.location, leaving[step])

    parallel.for_each(remove, list(leaving), parallel.for_requests(directory))
