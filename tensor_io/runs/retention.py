"""Decides which steps a run keeps, and which expire."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal, Self, TypeAlias, TypeVar

from filesystems.errors import InvalidArgumentError
from filesystems.internal import require_type

from ..core.notices import some, warn
from ..storage.run_index.sequencing import remembered_options
from ..storage.run_index.steps import Run, Step, without_copies

K = TypeVar("K")
BestMode: TypeAlias = Literal["min", "max"]
Options: TypeAlias = dict[str, Any]  # those fields of a `Retention` that someone has given


@dataclasses.dataclass(frozen=True)
class Retention:
    """Which steps a run keeps. Without `max_to_keep` that is all of them."""

    max_to_keep: int | None = None
    keep_best: int = 0
    best_metric: str | None = None
    best_mode: BestMode = "min"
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
            is_unset = value is None and name != "keep_best"
            if not is_unset and (not isinstance(value, int) or value < least):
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

    def best(self, run: Run) -> Step | None:
        """The intact step with the best `best_metric`, or None if none has that metric."""
        return next(iter(self.best_first({step: run.metrics(step) for step in run.intact()})), None)

    def best_first(self, metrics: Mapping[K, Mapping[str, float]]) -> list[K]:
        """Ranks steps by their metrics, and leaves out those that lack `best_metric`. Of equals, the earlier wins."""
        name, sign = self.best_metric or "", 1 if self.best_mode == "min" else -1
        scores = {step: sign * values.get(name, math.nan) for step, values in metrics.items()}
        return sorted((step for step in scores if not math.isnan(scores[step])), key=scores.__getitem__)

    def is_metric_missing(self, run: Run) -> bool:
        """Whether no step has `best_metric`. It reads no record, so it is False while some are unread."""
        if not (self.best_metric and run.steps):
            return False
        return all(step in run.known and self.best_metric not in run.metrics(step) for step in run.steps)

    def warn_of_missing_metric(self, run: Run) -> None:
        """Warns that no step has `best_metric`, and names the metrics that they do have."""
        given = list({name: None for step in run.steps for name in run.metrics(step)})
        others = f"only {some(given)}" if given else "or any other"
        outcome = "none is best or pruned" if self.keep_best else "none is best"
        warn(f"{run.directory}: no step has the best_metric {self.best_metric!r}, {others}, so {outcome}")

    def expired(self, run: Run, just_saved: str) -> list[Step]:
        """Gives the steps to prune: those that a manager saved before `just_saved`, and that no option or pin keeps.

        A step whose record is damaged cannot show that a manager made it, so it is neither counted nor pruned. A
        *patch*, which a `Publisher` stores as differences, also keeps the earlier steps that it needs.
        """
        if run.metadata_fault:
            warn(f"{run.metadata_fault}; nothing is pruned meanwhile")
            return []
        details = run.details(self._deciding(run))
        if self.is_metric_missing(run):
            is_overfull = len(run.steps) > (self.max_to_keep or len(run.steps))
            if is_overfull or any(map(run.metrics, run.steps)):  # else an evaluator may just have yet to begin
                self.warn_of_missing_metric(run)
            if self.keep_best:  # any of them may be the best
                return []
        ours = [step for step in details if details[step].is_managed]
        originals = without_copies(ours)
        best = self.best_first({step: run.metrics(step) for step in originals})[: self.keep_best]
        kept = {
            *originals[-(self.max_to_keep or len(originals)) :],
            *best,
            *filter(self.is_milestone, originals),
            *(step for step in ours if step.number in run.pinned),  # in every format: any may be the one that was meant
        }
        names = [step.name for step in ours]
        earlier = ours[: names.index(just_saved)] if just_saved in names else []
        leaving = {
            step
            for step in earlier
            if step not in kept or (lacks_its_chain(run, step) and step.number not in run.pinned)
        }
        needed = {link.name for step in details.keys() - leaving for link in details[step].needs}
        if expired := [step for step in earlier if step in leaving and step.name not in needed]:
            run.confirm([*best, *expired])
        return expired

    def _deciding(self, run: Run) -> list[Step]:
        """The steps whose records tell which expire. In a long run that keeps most of its steps, they are few."""
        last = self.max_to_keep or len(run.steps)
        at_risk = [step for step in run.steps[:-last] if not self.is_milestone(step)]
        if (at_risk and self.keep_best) or any(details.is_published for details in run.recent.values()):
            return run.steps
        wanted = {*run.known, *at_risk, *(run.steps[-last:] if at_risk else ())}
        formats_of = collections.Counter(step.number for step in run.steps)
        return [step for step in run.steps if step in wanted or formats_of[step.number] > 1]

    def is_milestone(self, step: Step) -> bool:
        """Whether `keep_every` keeps it."""
        return bool(self.keep_every and step.number % self.keep_every == 0)


def lacks_its_chain(run: Run, step: Step) -> bool:
    """Whether it is a patch that can never be read: a step that it needs is gone, or has been published again."""
    if not (needs := run.details([step])[step].needs):
        return False
    present = {each.name: details for each, details in run.details(run.steps).items()}
    return any(
        name not in present or not (present[name].damage or present[name].sequence == sequence)
        for name, sequence in needs
    )


def retention_of(run: Run, given: Options) -> Retention:
    """What the run remembers, with the options that a manager was given on top."""
    return Retention.of(remembered_options(run) | given)
