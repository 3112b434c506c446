"""Copies many files at once, in an order that keeps checkpoints whole.

It is the one copier behind `rename`, `cp`, `mv`, `sync` and `cached`.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

from ...core import parallel
from ...core.backend import FileStat
from ...core.conditions import ABSENT
from ...core.failures import described
from ...core.location import Location
from ...core.progress import SILENT, Meter
from ...errors import FailedPreconditionError, OpError, ReplacedError
from .. import basic, identity, layouts
from ..layouts import Stage
from . import transfer
from .grouping import Checkpoint
from .replacing import Arrival, OnCopied, sync_parents
from .transfer import FileCopy

# Is given the names that have failed together, and the failure. If it returns, the others go on.
OnError = Callable[[list[str], OpError], object]


class LetterCaseError(FailedPreconditionError):
    """Two files of the source would be one at the target."""


def _reraise(names: list[str], error: OpError) -> None:
    raise error


def copy_many(
    copies: Mapping[str, FileCopy],
    checkpoints: Sequence[Checkpoint] = (),
    *,
    meter: Meter = SILENT,
    on_copied: OnCopied = lambda name, made: None,
    on_error: OnError = _reraise,
    resumable: bool = False,
) -> None:
    """Copies files, by their names within the target, several at once. Their directories must exist.

    Of `copies`, data goes first, then records, then pointers. Each stage is durable before the next begins, so
    whatever is visible is whole. Files of like size go in the order given.

    Each of `checkpoints`, whose files are not among `copies`, is committed as soon as its own shards are there, and
    replaces the target's as `replacing` describes. If it fails, its shards are taken back, unless `resumable` keeps
    them for another try. A *patch*, which is a step that a `Publisher` has stored as differences, waits for the steps
    that it needs, and fails if one of them has.
    """
    arrivals = [Arrival(each, meter, on_copied) for each in checkpoints if each.changed]
    files = {name: copy for arrival in arrivals for name, copy in arrival.checkpoint.files.items()} | dict(copies)
    if not files:
        return
    any_copy = next(iter(files.values()))
    # A checkpoint has a task for each changed shard, and one under its own name, in case no shard has changed.
    arrival_of = {name: each for each in arrivals for name in (*each.changed_shards, each.checkpoint.name)}
    patches = sorted((each for each in arrivals if each.checkpoint.needs), key=lambda each: len(each.checkpoint.needs))
    # A patch's own task comes after all other data, in the order of its chain. That holds back its commit.
    patch_tasks = dict.fromkeys(each.checkpoint.name for each in patches)
    early_tasks = [name for name in arrival_of if name not in patch_tasks]
    unfinished, failed = set(arrivals), set[Arrival]()

    def copy_alone(name: str) -> None:
        try:
            on_copied(name, transfer.send(files[name], meter.add))
        except OpError as error:
            on_error([name], error)

    def run_checkpoint_task(name: str, arrival: Arrival) -> None:
        """Does one task of a checkpoint, and commits it if that was the last. Only a shard's task sends a file."""
        try:
            if name in patch_tasks and arrival not in failed:
                lacking = [each for each in arrival.checkpoint.needs if arrival_of.get(each) in failed]
                if lacking:
                    raise ReplacedError(f"{lacking[0]}, which it needs, has not arrived")
            if name != arrival.checkpoint.name and arrival not in failed:
                arrival.send(name)
            if arrival.count_down() and arrival not in failed:
                arrival.commit()
                unfinished.remove(arrival)
        except OpError as error:
            arrival.has_unanswered_request |= isinstance(error, ConnectionError | TimeoutError)
            on_error(list(arrival.checkpoint.files), error)
            failed.add(arrival)

    def copy_one(name: str) -> None:
        if name in arrival_of:
            run_checkpoint_task(name, arrival_of[name])
        else:
            copy_alone(name)

    try:
        parallel.for_each(Arrival.begin, arrivals, parallel.for_requests(any_copy.target))
        for stage in Stage:
            names = [name for name in copies if layouts.stage(name) is stage]
            tasks = [*early_tasks, *names] if stage is Stage.DATA else names
            for batch in _apart_by_case(tasks, files):
                sizes = {name: files[name].listed.length for name in batch}
                parallel.for_files(copy_one, sizes, any_copy.source, any_copy.target)
            if stage is Stage.DATA:
                parallel.for_each(copy_one, patch_tasks, 1)
            sync_parents(files[name].target for name in names)
    finally:
        for arrival in unfinished:
            arrival.abandon(kept=arrival.changed_shards if resumable and arrival not in failed else ())


def _apart_by_case(names: list[str], files: Mapping[str, FileCopy]) -> Iterator[list[str]]:
    """Gives the names in batches. One that differs from another only in case waits: the target may ignore case."""
    first_of: dict[str, str] = {}
    twins = [name for name in names if first_of.setdefault(name.lower(), name) != name]
    yield list(first_of.values())
    for name in twins:
        copy, earlier = files[name], files[first_of[name.lower()]]
        if identity.is_same(copy.target, earlier.target):
            cause = f"the target ignores letter case, so this would replace the copy of {earlier.source}"
            raise described(LetterCaseError(cause), "copy", copy.source, copy.target)
        yield [name]


def by_depth(directories: Sequence[str]) -> list[list[str]]:
    """Groups directory names by level, from the top, which is "". Those of one level can be worked on at once."""

    def depth(name: str) -> int:
        return name.count("/") if name else -1

    return [list(level) for _, level in itertools.groupby(sorted(directories, key=depth), depth)]


def remove_if_empty(directory: Location) -> None:
    """Tries to remove a directory, and ignores any failure."""
    with contextlib.suppress(OpError):
        basic.delete_dir(directory)


@contextlib.contextmanager
def undoing(
    top: Location, directories: Sequence[str], make_directory: Callable[[str, Location], bool]
) -> Iterator[Callable[[Mapping[str, FileCopy], Sequence[Checkpoint], Meter], None]]:
    """Makes directories within `top`, and gives `copy_many` for a block. If that fails, what was new goes again.

    `make_directory` is given a name and its place, and says whether it has made one. What was replaced stays replaced.
    """
    made: list[Location] = []

    def make(name: str) -> None:
        directory = top.child(name) if name else top
        if make_directory(name, directory):
            undo.callback(remove_if_empty, directory)
            made.append(directory)

    def copy(copies: Mapping[str, FileCopy], checkpoints: Sequence[Checkpoint], meter: Meter) -> None:
        new = {name: each for name, each in copies.items() if each.over is ABSENT}
        for checkpoint in checkpoints:
            if all(record.over is ABSENT for record in checkpoint.records.values()):
                new |= {name: each for name, each in checkpoint.files.items() if each.over is ABSENT}

        def note(name: str, version: FileStat | None) -> None:
            if name in new:
                undo.callback(transfer.take_back, new[name].target, version)

        copy_many(copies, checkpoints, meter=meter, on_copied=note)

    with contextlib.ExitStack() as undo:  # of what this has made, and nothing that came from someone else
        for level in by_depth(directories):
            parallel.for_each(make, level, parallel.for_requests(top))
        sync_parents(made)
        yield copy
        undo.pop_all()
