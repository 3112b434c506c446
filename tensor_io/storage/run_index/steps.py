"""Describes a run and its steps: what the listing shows of them, and what their records say."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, SupportsIndex

from filesystems import internal as fs
from filesystems.errors import (
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    OpError,
    ReplacedError,
)
from filesystems.internal import FileStat, Listing, Location, described, parallel, rereading

from ... import formats
from ...core import structure
from ...core.limits import LimitError
from ...core.notices import some
from ...formats.bundle.patch import Link, chain_in
from ...formats.shared.reader import Reader
from .. import records
from . import state_file
from .run_metadata import RunMetadata

STEM = "ckpt"
_ENDINGS = "|".join(each.ending for each in formats.FORMATS if each.is_native)
_NUMBERED = re.compile(rf"(.*?)-(\d+)(?:{_ENDINGS})", re.S)
_OUR_NAME = re.compile(rf"{STEM}-(?:0|[1-9]\d*)(?:{'|'.join(each.ending for each in formats.WRITABLE.values())})")
_RUN_TYPES = {"sequence": int, "origin": int, "highest_other": int, "unlisted": list, "policy": dict, "retention": dict}


def step_name(number: int, suffix: str | None) -> str:
    """The name that a manager gives a step, such as `ckpt-7` or `ckpt-7.npz`."""
    return f"{STEM}-{number}{suffix or ''}"


def is_step_name(name: str) -> bool:
    """Whether a manager could have given this name."""
    return _OUR_NAME.fullmatch(name) is not None


def number_in(name: str) -> int:
    """7 for `model.ckpt-7.npz`, and 0 for a name that ends in no number."""
    return int(match[2]) if (match := _NUMBERED.fullmatch(name)) else 0


def stem_of(name: str) -> str | None:
    """`model.ckpt` for `model.ckpt-7.npz`, and None for a name that ends in no number."""
    return match[1] if (match := _NUMBERED.fullmatch(name)) else None


def record_of(name: str, files: set[str]) -> str | None:
    """Which of these files commits the checkpoint of that name."""
    return next((record for record in records.candidates(name) if record in files), None)


@dataclasses.dataclass(frozen=True)
class Step:
    """One checkpoint of a run, as the listing shows it."""

    name: str
    record: str  # the name of its commit record
    number: int
    directory: Location = dataclasses.field(compare=False)

    @property
    def location(self) -> Location:
        return self.directory.child(self.name)


@dataclasses.dataclass(frozen=True)
class Details:
    """What one version of a step's record says. Only a step that was saved into the run has a `sequence`."""

    version: FileStat
    nbytes: int = 0
    damage: str | None = None  # why the record cannot be read
    is_foreign: bool = False  # it is another tool's file, which only has a step's name
    sequence: int | None = None
    is_managed: bool = False  # a manager made it, and so may prune it
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    after_rollback: str | None = None  # the rollback by hand that the run's mirror had when this step was saved
    is_published: bool = False
    needs: tuple[Link, ...] = ()  # the steps that it is a patch of
    # What it saw of the steps without a sequence, so that one which comes after it shows as later:
    follows: str | None = None  # the latest of them
    highest_other: int = -1  # their highest number
    unlisted: tuple[str, ...] = ()  # those above its own number that the `checkpoint` file lacked
    # What it hands on to the next step:
    policy: dict[str, Any] | None = None  # the retention options that had been given; None if it does not say
    origin: int | None = None  # the same for all steps of one run, so that a copy from another shows
    spares_state_file: bool = False  # the run's `checkpoint` file is someone else's


def read_details(step: Step, listed: FileStat | None = None, before: Details | None = None) -> Details | None:
    """Reads a step's record as it is now; None if it has gone. An outage or a denial raises.

    `listed` is the record's version, if a listing gave it. An earlier answer, `before`, saves reading it again.
    """
    if (version := listed or fs.find(step.directory.child(step.record))) is None:
        return None
    if before and before.version == version and version.version is not None and not before.damage:
        return before
    try:
        return open_details(step.directory.child(records.checkpoint_name(step.record)), version)
    except InvalidArgumentError:
        return Details(version, is_foreign=True)
    except (DataLossError, LimitError, FileNotFoundError) as error:
        return Details(version, damage=str(error))


def open_details(location: Location, version: FileStat | None = None) -> Details | None:
    """Reads the record of the checkpoint of this name; None if there is none. Damage raises."""
    if (reader := rereading(lambda: records.open_named(location, native_only=True))) is None:
        return None
    with reader:
        return Details(version or reader.record.stat, reader.total_bytes(), **_place_in_run(location, reader))


def _place_in_run(location: Location, reader: Reader) -> dict[str, Any]:
    """The fields of `Details` that the extras give. None count for a step that someone has copied to another name."""
    run = reader.extras.get("run")
    if not isinstance(run, dict) or run.get("step") != number_in(location.name):
        return {}
    if not (run.get("plain") or is_step_name(location.name)):
        return {}
    if "sequence" not in run or any(type(run[key]) is not kind for key, kind in _RUN_TYPES.items() if key in run):
        raise described(DataLossError("its place in the run is malformed"), "open", location)
    policy = run.get("policy")
    if policy is None and "retention" in run:  # 0.1.0 filled in defaults, so its `keep_best` of 0 was nobody's wish
        policy = {name: value for name, value in run["retention"].items() if (name, value) != ("keep_best", 0)}
    return {
        "sequence": run["sequence"],
        "is_managed": not run.get("plain"),
        "after_rollback": run.get("after_rollback"),
        "is_published": bool(run.get("published")),
        "needs": chain_in(reader.extras),
        "metrics": structure.decode_plain(run.get("metrics")),
        "follows": run.get("follows"),
        "highest_other": run.get("highest_other", number_in(str(run.get("follows")))),
        "unlisted": tuple(map(str, run.get("unlisted", ()))),
        "policy": policy,
        "origin": run.get("origin"),
        "spares_state_file": bool(run.get("spares_state_file")),
    }


@dataclasses.dataclass
class Run:
    """One look at a run's directory, as `RunIndex.scan` gives it."""

    directory: Location
    listing: Listing
    state: state_file.State | None = None  # the `checkpoint` file
    unreadable: state_file.Unreadable | None = None  # in place of `state`
    metadata: RunMetadata = dataclasses.field(default_factory=RunMetadata)  # its pins and added metrics
    metadata_fault: OpError | None = None  # why `metadata` is empty
    candidates: dict[str, Step] = dataclasses.field(default_factory=dict)  # by name; some may be gone, or foreign
    steps: list[Step] = dataclasses.field(default_factory=list)  # oldest first; two formats may share a number
    # The last of `steps`, which the scan has read to make sure of their order. It may be all of them.
    recent: dict[Step, Details] = dataclasses.field(default_factory=dict)
    known: dict[Step, Details] = dataclasses.field(default_factory=dict)  # what `details` need not read
    is_refuted: bool = False  # `details` has found that the `checkpoint` file was wrong about the earlier steps

    def details(self, steps: Sequence[Step]) -> dict[Step, Details]:
        """What these steps' records say, in the order given. It reads each record once.

        The scan took the file's word for the steps before the recent ones. If one of those proves to be gone or out
        of place, this raises a `ReplacedError`, and the next scan is thorough.
        """
        if unread := [step for step in steps if step not in self.known]:
            found = self.read(unread, {})
            self.known = self.known | found
            if len(found) < len(set(unread)) or not self.is_borne_out():
                self.is_refuted = True
                raise ReplacedError("its steps changed while they were being read")
        return {step: self.known[step] for step in steps}

    def confirm(self, steps: Iterable[Step]) -> None:
        """Makes sure that what is known of these steps still holds, or else raises as `details` does.

        Where a listing gives no versions, a scan trusts what the last one knew of the early steps.
        """
        unsure = [step for step in steps if step not in self.recent] if self.listing.stats is None else []
        if any(self.known[step].version != fs.find(self.directory.child(step.record)) for step in unsure):
            self.is_refuted = True
            raise ReplacedError("its steps changed while they were being read")

    def read(self, steps: Sequence[Step], before: Mapping[Step, Details]) -> dict[Step, Details]:
        """`read_details` for many steps at once, without those that have gone."""
        listed = self.listing.stats or {}
        threads = parallel.for_requests(self.directory) if sum(step not in before for step in steps) > 1 else 1
        found = parallel.mapped(
            lambda step: read_details(step, listed.get(step.record), before.get(step)), steps, threads
        )
        return {step: details for step, details in zip(steps, found, strict=True) if details}

    def is_borne_out(self) -> bool:
        """Whether all that is known of the steps agrees with their order."""
        known = [self.known[step] for step in self.steps if step in self.known]
        sequences = (each.sequence for each in known if each.sequence is not None)
        return all(a <= b for a, b in itertools.pairwise(sequences)) and not any(each.is_foreign for each in known)

    @functools.cached_property
    def in_state_file(self) -> list[str]:
        """The names in the `checkpoint` file: its list, and then the one that it calls the latest."""
        return list(map(state_file.name_in, [*self.state.paths, self.state.latest])) if self.state else []

    @property
    def listed(self) -> list[str]:
        """The order that the file gives. A rollback chooses a step, and changes no order."""
        return self.in_state_file[:-1] or self.in_state_file

    @property
    def named(self) -> str | None:
        """What the file calls the latest."""
        return self.in_state_file[-1] if self.in_state_file else None

    @functools.cached_property
    def orphans(self) -> set[str]:
        """The steps that have shards, but no record and no writer."""
        files = set(self.listing.files)
        wholes = {formats.whole_of(file) for file in files if "-of-" in file}
        unrecorded = {name for name in wholes if name and not record_of(name, files)}
        return {name for name in unrecorded if stem_of(name) or name in self.in_state_file} - set(
            map(fs.claimed_name, files)
        )

    @property
    def names(self) -> list[str]:
        return [step.name for step in self.steps]

    @property
    def pinned(self) -> set[int]:
        """The numbers of the pinned steps, including those that are gone."""
        return self.metadata.pinned

    @property
    def is_a_run(self) -> bool:
        """Whether it is a run, as opposed to a directory in which some names happen to end in numbers."""
        return self.named in self.names or any(each.sequence is not None for each in self.recent.values())

    @property
    def has_written_state_file(self) -> bool:
        """Whether a manager has written the `checkpoint` file, as opposed to finding someone else's there."""
        managed = [details for details in self.recent.values() if details.is_managed]
        return bool(managed) and not managed[-1].spares_state_file

    def metrics(self, step: Step) -> dict[str, float]:
        """A step's metrics: those that it was saved with, and those that were added."""
        details = self.details([step])[step]
        return details.metrics | self.metadata.metrics.get((step.number, details.sequence), {})

    def readable(self, steps: Sequence[Step]) -> list[Step]:
        """Those of these steps whose record is not damaged."""
        return [step for step, details in self.details(steps).items() if not details.damage]

    def intact(self) -> list[Step]:
        """All readable steps, without their copies in other formats."""
        return without_copies(self.readable(self.steps))

    @property
    def newest_sequence(self) -> int:
        """The highest sequence among its steps; 0 if none has one."""
        return max((details.sequence or 0 for details in self.recent.values()), default=0)

    def has_step(self, number: SupportsIndex) -> bool:
        """Whether a step has that number, in any format."""
        return any(step.number == number for step in self.steps)

    def find(self, number: SupportsIndex) -> Step:
        """The step of that number, and not its copy; NOT_FOUND if there is none."""
        for step in reversed(self.steps):
            if step.number == number:
                return step
        numbers = [step.number for step in self.steps]
        earlier = " and earlier ones" if len(numbers) > 20 else ""
        raise NotFoundError(f"there is no step {number!r}, only {numbers[-20:]}{earlier}")

    def patches_of(self, number: int) -> list[Step]:
        """The steps that need the step of that number, as it is now."""
        own = self.details([step for step in self.steps if step.number == number])
        if not any(details.is_published for details in own.values()):
            return []
        links = {Link(step.name, details.sequence or 0) for step, details in own.items()}
        return [step for step, details in self.details(self.steps).items() if links.intersection(details.needs)]

    def require_unneeded(self, number: int, but: Container[str] = ()) -> None:
        """Refuses to lose a step that a patch needs, other than the patches whose names are in `but`."""
        if patches := [step.name for step in self.patches_of(number) if step.name not in but]:
            raise FailedPreconditionError(
                f"step {number} is needed by the patches {some(patches, 3)}: remove them first"
            )

    def gone_after(self, step: Step) -> list[str]:
        """The names that the `checkpoint` file lists after that step's, and that no step has."""
        names, listed = set(self.names), list(dict.fromkeys(self.in_state_file))
        later = listed[listed.index(step.name) :] if step.name in listed else []
        return [name for name in later if name not in names]


def without_copies(steps: list[Step]) -> list[Step]:
    """Keeps the last step of each number."""
    last = {step.number: step for step in steps}
    return [step for step in steps if last[step.number] is step]
