"""Which steps a run's directory holds, and in which order they were committed."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Hashable
from typing import Any, NamedTuple

from filesystems import operations
from filesystems.backend import Listing
from filesystems.errors import AbortedError, DataLossError, InvalidArgumentError
from filesystems.location import Location

from .. import formats, parallel, records, state_file, structure
from ..formats import v1
from ..formats.base import Extras
from ..formats.bundle.index import INDEX_SUFFIX

_STEM = "ckpt"
_SUFFIXES = "|".join(re.escape(each.suffix) for each in formats.FORMATS.values() if each.suffix)
_NUMBERED = re.compile(rf"(.*?)-(\d+)(?:{_SUFFIXES}|-\?{{5}}-of-\d{{5}})?", re.S)
_OUR_NAME = re.compile(rf"{_STEM}-(?:0|[1-9]\d*)(?:{_SUFFIXES})?")


def step_name(number: int, suffix: str | None) -> str:
    return f"{_STEM}-{number}{suffix or ''}"


def is_step_name(name: str) -> bool:
    return _OUR_NAME.fullmatch(name) is not None


def run_extras(number: int, sequence: int, metrics: dict[str, float], follows: str | None) -> Extras:
    """`follows` is the newest checkpoint that someone else had written, so a later one of theirs shows as later."""
    return {
        "run": {"step": number, "sequence": sequence, "metrics": structure.encode_plain(metrics), "follows": follows}
    }


@dataclasses.dataclass(frozen=True)
class Step:
    number: int
    location: Location = dataclasses.field(compare=False)
    record: str  # the name of its commit record
    version: Hashable  # of that record
    sequence: int | None = None  # its place in the order of commits; None unless a manager of ours made it
    metrics: dict[str, float] = dataclasses.field(default_factory=dict, compare=False)
    follows: str | None = None
    nbytes: int = 0
    damage: str | None = None  # why its record cannot be read


class Run(NamedTuple):
    steps: list[Step]  # oldest first; a number is in it twice only if it was saved in two formats
    listing: Listing
    state: state_file.State | None

    @property
    def is_a_run(self) -> bool:
        """As opposed to a directory in which some names happen to end in numbers."""
        pointed = self.state is not None and any(
            step.location.name == state_file.base_name(self.state.latest) for step in self.steps
        )
        return pointed or any(step.sequence is not None for step in self.steps)


def _number(name: str) -> int:
    return int(match[2]) if (match := _NUMBERED.fullmatch(name)) else 0


def _stem(name: str) -> str | None:
    return match[1] if (match := _NUMBERED.fullmatch(name)) else None


def _candidates(files: set[str], pointed: list[str]) -> dict[str, str]:
    """The record's name for each checkpoint that counts as a step."""
    names = {records.checkpoint_name(name) for name in files} | set(pointed)
    stems = {_STEM, "model.ckpt", *map(_stem, pointed)} - {None}
    chosen = {name for name in names if _stem(name) in stems or name in pointed}
    if not chosen:  # TensorFlow's run under a name of its own, without its state file
        chosen = {name for name in names if _stem(name) and name + INDEX_SUFFIX in files}
        chosen = chosen if len(set(map(_stem, chosen))) == 1 else set()
    found = {}
    for name in chosen:
        options = [record for record, _ in records.candidates(name)]
        if v1.SHARD_NAME.fullmatch(name):
            options = [name.replace("-?????-of-", "-00000-of-")]
        if record := next((option for option in options if option in files), None):
            found[name] = record
    return found


def _in_commit_order(steps: list[Step], pointed: list[str]) -> list[Step]:
    """Ours carry their order. Other people's go by the state file, before ours unless it shows them to be later."""
    ours = [step for step in steps if step.sequence is not None]
    follows = max(ours, key=lambda step: (step.sequence, step.number)).follows if ours else None
    latest = pointed[-1] if pointed else None

    def place(step: Step) -> tuple[int, ...]:
        name = step.location.name
        if step.sequence is not None:
            return (2, step.sequence, step.number)
        if name == latest and (name != follows or step.damage):
            return (3,)
        if name in pointed:
            return (1, pointed.index(name))
        return (
            4 if step.damage and (ours or not pointed) else 0,
            step.number,
        )  # a damaged one may have been the newest

    return sorted(steps, key=place)


class Scanner:
    """Reads each record once, and after that only lists."""

    def __init__(self, directory: Location) -> None:
        self._directory = directory
        self._known: dict[str, Step] = {}

    def scan(self) -> Run:
        while True:
            listing = operations.list_if_present(self._directory)
            state = state_file.read(self._directory) if state_file.NAME in listing.files else None
            pointed = [state_file.base_name(path) for path in (*state.paths, state.latest)] if state else []
            candidates = list(_candidates(set(listing.files), pointed).items())
            threads = parallel.REMOTE_THREADS if self._directory.head and len(candidates) > len(self._known) + 1 else 1
            found = parallel.mapped(lambda item: self._describe(*item, listing), candidates, threads)  # noqa: B023
            self._known = {step.location.name: step for step in found if step}
            # If a step went while we looked, a newer one may have come, which the listing does not show.
            if all(found) or set(operations.list_if_present(self._directory).files) == set(listing.files):
                return Run(_in_commit_order(list(self._known.values()), pointed), listing, state)

    def _describe(self, name: str, record: str, listing: Listing) -> Step | None:
        version = (listing.stats or {}).get(record) or operations.find(self._directory.child(record))
        known = self._known.get(name)
        if version is None or (known and known.version == version and version.version is not None and not known.damage):
            return version and known
        step = Step(_number(name), self._directory.child(name), record, version)
        try:
            reader = records.open_named(step.location.sibling(records.checkpoint_name(record)))
            if reader is None:
                return None
            with reader:
                return _with_run(step, reader.extras.get("run"), sum(spec.nbytes for spec in reader.specs.values()))
        except (DataLossError, InvalidArgumentError, FileNotFoundError) as error:
            return dataclasses.replace(step, damage=str(error))
        except AbortedError:
            return self._describe(name, record, Listing((), ()))


def _with_run(step: Step, run: Any, nbytes: int) -> Step:
    """A copy under another number is somebody's own, and not ours to prune."""
    if not isinstance(run, dict) or run.get("step") != step.number or not is_step_name(step.location.name):
        return dataclasses.replace(step, nbytes=nbytes)
    if type(run.get("sequence")) is not int:
        raise DataLossError(f"open {step.location}: its place in the run is malformed")
    metrics = structure.decode_plain(run.get("metrics"))
    return dataclasses.replace(
        step, sequence=run["sequence"], metrics=metrics, follows=run.get("follows"), nbytes=nbytes
    )


def run_at(location: Location) -> Run | None:
    """None unless this is the directory of a run."""
    run = Scanner(location).scan() if operations.is_directory(location) else None
    return run if run and run.is_a_run else None
