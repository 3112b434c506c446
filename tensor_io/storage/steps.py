"""Which steps a run's directory holds, and in which order they were committed."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Hashable
from typing import Any, NamedTuple

from filesystems import internal as fs
from filesystems.errors import (
    DataLossError,
    InvalidArgumentError,
    MissingBucketError,
    NotFoundError,
    OpError,
    UnimplementedError,
)
from filesystems.internal import Listing, Location, described, parallel, reporting

from .. import formats
from ..core import structure
from ..core.limits import LimitError
from ..core.rereading import rereading
from ..formats.extras import Extras
from . import notes, records, state_file

_STEM = "ckpt"
_ENDINGS = "|".join(each.ending for each in formats.FORMATS if each.is_native)
_NUMBERED = re.compile(rf"(.*?)-(\d+)(?:{_ENDINGS})", re.S)
_OUR_NAME = re.compile(rf"{_STEM}-(?:0|[1-9]\d*)(?:{'|'.join(each.ending for each in formats.WRITABLE.values())})")


def step_name(number: int, suffix: str | None) -> str:
    return f"{_STEM}-{number}{suffix or ''}"


def is_step_name(name: str) -> bool:
    return _OUR_NAME.fullmatch(name) is not None


def run_extras(number: int, sequence: int, metrics: dict[str, float], **more: Any) -> Extras:
    """`more` has the fields of `Step` that follow `metrics`."""
    return {"run": {"step": number, "sequence": sequence, "metrics": structure.encode_plain(metrics), **more}}


@dataclasses.dataclass(frozen=True)
class Step:
    number: int
    location: Location = dataclasses.field(compare=False)
    record: str  # the name of its commit record
    version: Hashable  # of that record
    sequence: int | None = None  # its place in the order of commits; None unless a manager of ours made it
    metrics: dict[str, float] = dataclasses.field(default_factory=dict, compare=False)
    follows: str | None = None  # the newest checkpoint of someone else's, so that a later one of theirs shows as later
    # The policy in force: empty if nobody has given one, and None from a release that did not store it.
    retention: dict[str, Any] | None = dataclasses.field(default=None, compare=False)
    spares_state_file: bool = False  # the run has a file of that name that is someone else's
    nbytes: int = 0
    damage: str | None = None  # why its record cannot be read
    is_foreign: bool = False  # it only has a step's name, and is another tool's file
    is_pinned: bool = dataclasses.field(default=False, compare=False)


class Run(NamedTuple):
    steps: list[Step]  # oldest first; a number is in it twice only if it was saved in two formats
    listing: Listing
    state: state_file.State | None
    orphans: frozenset[str] = frozenset()  # checkpoints that have shards, but no record and no writer
    foreign: frozenset[str] = frozenset()  # other tools' files that are named as steps are
    notes_fault: OpError | None = None  # why its pins and added metrics are unknown

    @property
    def pointed(self) -> list[str]:
        return _pointed(self.state)

    @property
    def intact(self) -> dict[int, Step]:
        steps = [step for step in self.steps if not step.damage]
        newest = {step.number: step for step in steps}
        return {step.number: step for step in steps if newest[step.number] is step}

    def find(self, number: int) -> Step:
        for step in reversed(self.steps):
            if step.number == number:
                return step
        raise NotFoundError(f"there is no step {number!r}, only {[step.number for step in self.steps]}")

    @property
    def is_a_run(self) -> bool:
        """As opposed to a directory in which some names happen to end in numbers."""
        pointed = self.state is not None and any(
            step.location.name == state_file.base_name(self.state.latest) for step in self.steps
        )
        return pointed or any(step.sequence is not None for step in self.steps)


def _pointed(state: state_file.State | None) -> list[str]:
    return [state_file.base_name(path) for path in (*state.paths, state.latest)] if state else []


def number_in(name: str) -> int:
    return int(match[2]) if (match := _NUMBERED.fullmatch(name)) else 0


def _stem(name: str) -> str | None:
    return match[1] if (match := _NUMBERED.fullmatch(name)) else None


def _candidates(files: set[str], pointed: list[str]) -> dict[str, str]:
    """The record's name for each checkpoint that counts as a step."""
    names = {records.checkpoint_name(name) for name in files} | set(pointed)
    stems = {_STEM, "model.ckpt", *map(_stem, pointed)} - {None}
    chosen = {name for name in names if _stem(name) in stems or name in pointed}
    if not chosen:  # TensorFlow's run under a name of its own, without its state file
        chosen = {name for name in names if _stem(name) and f"{name}{formats.DEFAULT.record_suffix}" in files}
        chosen = chosen if len(set(map(_stem, chosen))) == 1 else set()
    return {name: record for name in chosen if (record := _record_of(name, files))}


def _record_of(name: str, files: set[str]) -> str | None:
    return next((record for record in records.candidates(name) if record in files), None)


def _in_commit_order(steps: list[Step], pointed: list[str]) -> list[Step]:
    """Ours carry their order. Other people's go by the state file, before ours unless it shows them to be later."""
    ours = [step for step in steps if step.sequence is not None]
    follows = max(ours, key=lambda step: (step.sequence, step.number)).follows if ours else None
    ranks = {name: rank for rank, name in enumerate(pointed)}

    def place(step: Step) -> tuple[int, ...]:
        name = step.location.name
        if step.sequence is not None:
            return (2, step.sequence, step.number)
        if pointed and name == pointed[-1] != follows:
            return (3,)
        return (1, ranks[name]) if name in ranks else (0, step.number)

    def precedes(step: Step, damaged: Step) -> bool:
        """A damaged record cannot give its place. The state file can, and failing that the step numbers."""
        name, other = damaged.location.name, step.location.name
        if name in ranks and other in ranks:
            return ranks[other] < ranks[name]
        return step.number <= damaged.number and bool(name in ranks or ours or not pointed)

    ordered = sorted((step for step in steps if not step.damage), key=place)
    for damaged in sorted((step for step in steps if step.damage), key=place):
        after = next((n + 1 for n in reversed(range(len(ordered))) if precedes(ordered[n], damaged)), 0)
        ordered.insert(after, damaged)
    return ordered


def list_run(directory: Location) -> Listing:
    """Empty for a run that has yet to save. A place where it never could is an error."""
    with reporting("list", directory):
        try:
            return directory.backend.list_dir(directory.path)
        except MissingBucketError:
            raise
        except FileNotFoundError:
            fs.explain_link(directory)
            return Listing((), ())


def _orphans(files: set[str]) -> set[str]:
    wholes = {formats.whole_of(file) for file in files if "-of-" in file}
    unrecorded = {name for name in wholes if name and not _record_of(name, files)}
    return unrecorded.difference(map(fs.claimed_name, files))


class Scanner:
    """Reads each record once, and after that only lists."""

    def __init__(self, directory: Location) -> None:
        self._directory = directory
        self._known: dict[str, Step] = {}
        self._absent: set[str] = set()

    def scan(self) -> Run:
        while True:
            listing = list_run(self._directory)
            files = set(listing.files)
            state = state_file.read(self._directory) if state_file.NAME in files else None
            pointed = _pointed(state)
            candidates = list(_candidates(files, pointed).items())
            threads = parallel.for_requests(self._directory) if len(candidates) > len(self._known) + 1 else 1
            found = parallel.mapped(lambda item: self._describe(*item, listing), candidates, threads)  # noqa: B023
            self._known = known = {step.location.name: step for step in found if step}
            orphans = _orphans(files)
            # A writer may be between two of our looks, so only what is absent twice in a row counts as absent.
            absent, absent_before = orphans.union(pointed[-1:]).difference(known), self._absent
            self._absent = absent
            # If a step went while we looked, a newer one may have come, which the listing does not show.
            if absent <= absent_before and (all(found) or set(list_run(self._directory).files) == files):
                steps = _in_commit_order([step for step in known.values() if not step.is_foreign], pointed)
                foreign = frozenset(step.record for step in known.values() if step.is_foreign)
                run = Run(steps, listing, state, frozenset(orphans), foreign)
                return _with_notes(run, self._directory) if notes.NAME in files else run

    def _describe(self, name: str, record: str, listing: Listing) -> Step | None:
        version = (listing.stats or {}).get(record) or fs.find(self._directory.child(record))
        known = self._known.get(name)
        if version is None:
            return None
        if known and known.version == version and version.version is not None and not known.damage:
            return known
        step = Step(number_in(name), self._directory.child(name), record, version)
        try:
            location = step.location.sibling(records.checkpoint_name(record))
            reader = rereading(lambda: records.open_named(location, native_only=True))
            if reader is None:
                return None
            with reader:
                step = dataclasses.replace(step, nbytes=sum(spec.nbytes for spec in reader.specs.values()))
                return _with_run(step, reader.extras.get("run"))
        except InvalidArgumentError:
            return dataclasses.replace(step, is_foreign=True)
        except (DataLossError, LimitError, FileNotFoundError) as error:
            return dataclasses.replace(step, damage=str(error))


def _with_notes(run: Run, directory: Location) -> Run:
    try:
        found = notes.read(directory)
    except (DataLossError, LimitError, UnimplementedError) as error:
        return run._replace(notes_fault=error)

    def noted(step: Step) -> Step:
        metrics = step.metrics | found.metrics.get((step.number, step.sequence), {})
        return dataclasses.replace(step, metrics=metrics, is_pinned=step.number in found.pinned)

    return run._replace(steps=list(map(noted, run.steps)))


def _with_run(step: Step, run: Any) -> Step:
    """A copy under another number is somebody's own, and not ours to prune."""
    if not isinstance(run, dict) or run.get("step") != step.number or not is_step_name(step.location.name):
        return step
    if type(run.get("sequence")) is not int or not isinstance(run.get("retention", {}), dict):
        raise described(DataLossError("its place in the run is malformed"), "open", step.location)
    return dataclasses.replace(
        step,
        sequence=run["sequence"],
        metrics=structure.decode_plain(run.get("metrics")),
        follows=run.get("follows"),
        retention=run.get("retention"),
        spares_state_file=bool(run.get("spares_state_file")),
    )


def run_at(location: Location) -> Run | None:
    """None unless this is the directory of a run."""
    run = Scanner(location).scan() if fs.is_directory(location) else None
    return run if run and run.is_a_run else None
