"""Which steps to keep, and the removal of the rest."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator

from filesystems import locks, operations
from filesystems.errors import DeadlineExceededError, InvalidArgumentError
from filesystems.location import Location
from filesystems.paths import hidden_name, staged_for
from filesystems.writing import StagedFile

from .. import state_file
from ..commit import LOCK_SUFFIX, Claim
from .steps import Run, Scanner, Step, is_step_name


@dataclasses.dataclass(frozen=True)
class Retention:
    max_to_keep: int | None
    keep_best: int
    best_metric: str | None
    best_mode: str
    keep_every: int | None

    def __post_init__(self) -> None:
        for name, least in (("max_to_keep", 1), ("keep_best", 0), ("keep_every", 1)):
            value = getattr(self, name)
            if not (value is None and least) and (not isinstance(value, int) or value < least):
                raise InvalidArgumentError(f"{name} must be an integer of at least {least}, not {value!r}")
        if self.best_mode not in ("min", "max"):
            raise InvalidArgumentError(f"best_mode must be 'min' or 'max', not {self.best_mode!r}")
        if self.keep_best and not self.best_metric:
            raise InvalidArgumentError("keep_best needs best_metric")

    def best_first(self, steps: list[Step]) -> list[Step]:
        """Those that have the metric. Of equals, the earlier wins."""
        name, sign = self.best_metric or "", 1 if self.best_mode == "min" else -1
        scored = [step for step in steps if not math.isnan(step.metrics.get(name, math.nan))]
        return sorted(scored, key=lambda step: sign * step.metrics[name])

    def expired(self, steps: list[Step], just_saved: str) -> list[Step]:
        """Only ours expire, and only those from before the save just made."""
        ours = [step for step in steps if step.sequence is not None]
        names = [step.location.name for step in ours]
        newest_of_number = {step.number: step for step in ours}
        current = [step for step in ours if newest_of_number[step.number] is step]
        kept = {
            *current[-(self.max_to_keep or len(current)) :],
            *self.best_first(current)[: self.keep_best],
            *(step for step in current if self.keep_every and step.number % self.keep_every == 0),
        }
        return [step for step in ours[: names.index(just_saved) if just_saved in names else 0] if step not in kept]


def update_pointer(
    directory: Location, scanner: Scanner, retention: Retention, just_saved: str, durable: bool
) -> tuple[Run, list[Step]]:
    """Writes the `checkpoint` file, which leaves out the expired steps. Returns the run, and those steps."""
    lock = locks.acquire(directory.child(hidden_name(state_file.NAME, LOCK_SUFFIX)))
    try:
        run = scanner.scan()
        expired = retention.expired(run.steps, just_saved)
        if names := [step.location.name for step in run.steps if not step.damage and step not in expired]:
            with StagedFile(directory.child(state_file.NAME), durable=durable, checked=False) as file:
                file.append(state_file.encode(names))
        for name in run.listing.files:
            if staged_for(name) == state_file.NAME:
                operations.discard(directory.child(name))
        if durable:
            operations.sync_dir(directory)
    finally:
        lock.release()
    return run, expired


@contextlib.contextmanager
def _unless_busy(location: Location, durable: bool) -> Iterator[Claim | None]:
    with contextlib.ExitStack() as stack:
        try:
            claim = stack.enter_context(Claim(location, durable=durable, wait=0))
        except DeadlineExceededError:  # a live writer has it
            claim = None
        yield claim


def prune(directory: Location, run: Run, expired: list[Step], durable: bool) -> None:
    for step in expired:
        with _unless_busy(step.location, durable) as claim:
            if claim and operations.find(directory.child(step.record)) == step.version:  # else it was saved again
                claim.remove()
    # A lock file without a holder is the proof that the files around it are a crashed save's, and not someone else's.
    for file in run.listing.files:
        name = file.removeprefix(".").removesuffix(LOCK_SUFFIX)
        if file == hidden_name(name, LOCK_SUFFIX) and is_step_name(name):
            with _unless_busy(directory.child(name), durable) as claim:
                if claim:
                    claim.clear_leftovers()
