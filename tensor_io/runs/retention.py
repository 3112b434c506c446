"""Which steps to keep, and the removal of the rest."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self, TypeAlias

from filesystems import internal as fs
from filesystems.errors import InvalidArgumentError
from filesystems.internal import Location, Lock, logger, require_type

from ..storage import journal
from ..storage.claim import Claim
from ..storage.steps import Run, Step, is_step_name

_log = logger(__name__)
Options: TypeAlias = dict[str, Any]  # those fields of a `Retention` that someone has given


@dataclasses.dataclass(frozen=True)
class Retention:
    """Which steps a run keeps. Without `max_to_keep` that is all of them."""

    max_to_keep: int | None = None
    keep_best: int = 0
    best_metric: str | None = None
    best_mode: str = "min"
    keep_every: int | None = None

    @classmethod
    def of(cls, options: Options) -> Self:
        """The policy that the options make. It passes over those that a later release may add."""
        known = {field.name: options[field.name] for field in dataclasses.fields(cls) if field.name in options}
        implied: Options = {"keep_best": 1} if known.get("best_metric") else {}
        return cls(**implied | known)

    def __post_init__(self) -> None:
        for name, least in (("max_to_keep", 1), ("keep_best", 0), ("keep_every", 1)):
            value = getattr(self, name)
            if not (value is None and least) and (not isinstance(value, int) or value < least):
                raise InvalidArgumentError(f"{name} must be an integer of at least {least}, not {value!r}")
        require_type("best_metric", self.best_metric, str | None, "a metric's name")
        if self.best_mode not in ("min", "max"):
            raise InvalidArgumentError(f"best_mode must be 'min' or 'max', not {self.best_mode!r}")

    def require_metric(self) -> None:
        """Refuses a whole policy that cannot rank its steps. A manager's own options may be only a part of one."""
        if self.keep_best and not self.best_metric:
            raise InvalidArgumentError(
                f"keep_best is {self.keep_best}, which needs best_metric: give one, or keep_best=0"
            )

    def is_metric_missing(self, steps: list[Step]) -> bool:
        """Whether no step has `best_metric`. False while the record of some step is unread."""
        return bool(self.best_metric) and all(step.version and self.best_metric not in step.metrics for step in steps)

    def best_first(self, steps: list[Step]) -> list[Step]:
        """Those that have the metric. Of equals, the earlier wins."""
        name, sign = self.best_metric or "", 1 if self.best_mode == "min" else -1
        scored = [step for step in steps if not math.isnan(step.metrics.get(name, math.nan))]
        return sorted(scored, key=lambda step: sign * step.metrics[name])

    def deciding(self, steps: list[Step]) -> list[Step]:
        """Those whose records must be known to tell which expire."""
        counts = collections.Counter(step.number for step in steps)
        twins = [step for step in steps if counts[step.number] > 1]
        last = self.max_to_keep or len(steps)
        if not (loose := [step for step in steps[:-last] if not self._is_milestone(step)]):
            return twins
        return steps if self.keep_best else [*twins, *loose, *steps[-last:]]

    def _is_milestone(self, step: Step) -> bool:
        return bool(self.keep_every and step.number % self.keep_every == 0)

    def expired(self, steps: list[Step], just_saved: str) -> list[Step]:
        """The steps to prune. Only a manager's expire, and only those from before the save just made."""
        if self.keep_best and self.is_metric_missing(steps):  # any of them may be the best
            return []
        ours = [step for step in steps if step.is_managed]
        names = [step.location.name for step in ours]
        newest_of_number = {step.number: step for step in ours}
        current = [step for step in ours if newest_of_number[step.number] is step]
        kept = {
            *current[-(self.max_to_keep or len(current)) :],
            *self.best_first(current)[: self.keep_best],
            *(step for step in current if step.is_pinned or self._is_milestone(step)),
        }
        return [step for step in ours[: names.index(just_saved) if just_saved in names else 0] if step not in kept]


def best_of(run: Run, options: Options) -> Step | None:
    return next(iter(Retention.of(options).best_first(list(run.intact.values()))), None)


def prune(directory: Location, run: Run, lock: Lock, expired: list[Step], durable: bool) -> None:
    chores: dict[str, Callable[[Claim], None]] = dict.fromkeys(_left_unfinished(directory, run), Claim.clear_leftovers)
    for step in expired:
        _log.info("pruning step %d of %s", step.number, directory)
        chores[step.location.name] = functools.partial(Claim.remove, record=step.record, version=step.version)
    for name, chore in chores.items():
        lock.check()  # or a step may have been pinned since
        with contextlib.suppress(fs.BusyError):
            Claim(directory.child(name), durable=durable, wait=0, is_step=True, checked=False).run(chore)


def _left_unfinished(directory: Location, run: Run) -> set[str]:
    """The steps that have a lock, or a journal other than a hold in force."""
    names = set()
    for file in run.listing.files:
        if (name := fs.claimed_name(file)) and is_step_name(name) and name not in names:
            found = journal.read(directory.child(name), file) if journal.is_journal_of(name, file) else None
            if not (found and found.is_holding):
                names.add(name)
    return names
