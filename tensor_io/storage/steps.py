"""A run, its steps, and their names."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Hashable
from typing import Any, NamedTuple

from filesystems.errors import (
    NotFoundError,
    OpError,
)
from filesystems.internal import Listing, Location

from .. import formats
from . import state_file

STEM = "ckpt"
_ENDINGS = "|".join(each.ending for each in formats.FORMATS if each.is_native)
_NUMBERED = re.compile(rf"(.*?)-(\d+)(?:{_ENDINGS})", re.S)
_OUR_NAME = re.compile(rf"{STEM}-(?:0|[1-9]\d*)(?:{'|'.join(each.ending for each in formats.WRITABLE.values())})")


def step_name(number: int, suffix: str | None) -> str:
    return f"{STEM}-{number}{suffix or ''}"


def is_step_name(name: str) -> bool:
    return _OUR_NAME.fullmatch(name) is not None


@dataclasses.dataclass(frozen=True)
class Step:
    number: int
    location: Location = dataclasses.field(compare=False)
    record: str  # the name of its commit record
    version: Hashable  # of that record; None if it has never been read, and then only its name is known
    sequence: int | None = None  # its place in the order of commits; None unless it stores one
    metrics: dict[str, float] = dataclasses.field(default_factory=dict, compare=False)
    follows: str | None = None  # the latest checkpoint that no manager had made, so that a later one shows as later
    highest_other: int = -1  # the highest number that such a checkpoint had
    unlisted: tuple[str, ...] = ()  # those with a higher number than its own that the `checkpoint` file lacked
    # The retention options that had been given by then; None if the step does not say.
    policy: dict[str, Any] | None = dataclasses.field(default=None, compare=False)
    spares_state_file: bool = False  # the run has a file of that name that is someone else's
    nbytes: int = 0
    damage: str | None = None  # why its record cannot be read
    is_plain: bool = False  # it has a sequence, but no manager made it
    origin: int | None = None  # the same for all steps of one run, so that a copy from another shows
    is_foreign: bool = False  # it only has a step's name, and is another tool's file
    is_settled: bool = dataclasses.field(default=False, compare=False)  # its record was not looked at just now
    is_pinned: bool = dataclasses.field(default=False, compare=False)

    @property
    def is_managed(self) -> bool:
        """Whether a manager made it, and so may prune it."""
        return self.sequence is not None and not self.is_plain


class Run(NamedTuple):
    steps: list[Step]  # oldest first; a number is in it twice only if it was saved in two formats
    listing: Listing
    state: state_file.State | None
    pointed: list[str]  # the names in the state file, and its latest once more
    orphans: frozenset[str] = frozenset()  # checkpoints that have shards, but no record and no writer
    foreign: frozenset[str] = frozenset()  # other tools' files that are named as steps are
    unreadable: state_file.Unreadable | None = None  # in place of `state`
    pinned: frozenset[int] = frozenset()  # those that are gone too
    notes_fault: OpError | None = None  # why its pins and added metrics are unknown

    @property
    def intact(self) -> dict[int, Step]:
        steps = [step for step in self.steps if not step.damage]
        newest = {step.number: step for step in steps}
        return {step.number: step for step in steps if newest[step.number] is step}

    @property
    def is_edited(self) -> bool:
        """Whether someone has chosen the latest step in the `checkpoint` file, as opposed to its being behind."""
        if self.state is None or self.state.is_edited:
            return self.state is not None
        # We write bare names, so a path to a step of ours is from a person, or TensorFlow's `update_checkpoint_state`.
        is_ours = any(step.sequence is not None and step.location.name == self.pointed[-1] for step in self.steps)
        return is_ours and self.state.latest != self.pointed[-1]

    @property
    def up_to_chosen(self) -> list[Step]:
        """The steps up to the one that an edited `checkpoint` file names, or all if it names none."""
        names = [step.location.name for step in self.steps]
        if self.is_edited and self.pointed[-1] in names:
            return self.steps[: names.index(self.pointed[-1]) + 1]
        return self.steps

    @property
    def policy_holder(self) -> Step | None:
        """The newest step that stores the run's retention options. A copy from another run does not count."""
        holders, names = [step for step in self.steps if step.policy is not None], set(self.pointed)
        listed = next((step for step in reversed(holders) if step.location.name in names), None)
        if listed:
            holders = [step for step in holders if step is listed or step.origin == (listed.origin or listed.sequence)]
        elif len({step.origin for step in holders} - {None}) > 1:
            return None  # nothing tells which are the copies
        return holders[-1] if holders else None

    @property
    def may_have_lost_options(self) -> bool:
        """Whether a step after `policy_holder` is damaged or gone, with whatever options it was given."""
        if (holder := self.policy_holder) is None:
            return False
        later = self.steps[self.steps.index(holder) + 1 :]
        return bool(self.gone_after(holder)) or any(step.damage for step in later)

    def gone_after(self, step: Step) -> list[str]:
        """The names that the `checkpoint` file lists after that step's, and that no step has."""
        names = {each.location.name for each in self.steps}
        listed = list(dict.fromkeys(self.pointed))
        later = listed[listed.index(step.location.name) :] if step.location.name in listed else []
        return [name for name in later if name not in names]

    @property
    def remembered_options(self) -> dict[str, Any]:
        """The retention options that managers have been given. In doubt it leaves out the only one that prunes."""
        options = dict(holder.policy or {}) if (holder := self.policy_holder) else {}
        if self.may_have_lost_options:
            options.pop("max_to_keep", None)
        return options

    def find(self, number: int) -> Step:
        for step in reversed(self.steps):
            if step.number == number:
                return step
        numbers = [step.number for step in self.steps]
        raise NotFoundError(
            f"there is no step {number!r}, only {numbers[-20:]}{' and earlier ones' * (len(numbers) > 20)}"
        )

    @property
    def is_a_run(self) -> bool:
        """As opposed to a directory in which some names happen to end in numbers."""
        return any(step.sequence is not None or step.location.name in self.pointed[-1:] for step in self.steps)


def number_in(name: str) -> int:
    return int(match[2]) if (match := _NUMBERED.fullmatch(name)) else 0


def stem_of(name: str) -> str | None:
    return match[1] if (match := _NUMBERED.fullmatch(name)) else None
