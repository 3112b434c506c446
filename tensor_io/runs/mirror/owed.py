"""Which steps of the first tier the mirror should have, and lacks."""

from __future__ import annotations

import dataclasses
from collections.abc import Container
from typing import Self

from ...storage.run_index import latest
from ...storage.run_index.sequencing import remembered_options
from ...storage.run_index.steps import Run, Step, without_copies
from ..retention import Options, Retention


@dataclasses.dataclass(frozen=True)
class MirrorState:
    """What was last seen of the mirror. Pruning goes by this, since a save must not wait for the mirror's store."""

    options: Options  # of its retention
    sequences: dict[int, int] = dataclasses.field(default_factory=dict)  # by step number
    metrics: dict[int, dict[str, float]] = dataclasses.field(default_factory=dict)
    is_rolled_back: bool = False

    @classmethod
    def of(cls, mirror: Run, given: Options, first_tier: Run) -> Self:
        """From a scan of each tier. It reads only those of the mirror's records that `owed` can need."""
        options = remembered_options(mirror) | given
        numbers = {step.number for step in first_tier.steps}
        needs_all = bool(Retention.of(options).keep_best)
        wanted = [step for step in mirror.steps if needs_all or step.number in numbers or step in mirror.recent]
        steps = mirror.readable(wanted)
        return cls(
            options,
            {step.number: details.sequence or 0 for step, details in mirror.details(steps).items()},
            {step.number: mirror.metrics(step) for step in steps},
            is_rolled_back=len(latest.up_to_chosen(mirror)) < len(mirror.steps),
        )

    @property
    def keeps_all(self) -> bool:
        """Whether someone has said `max_to_keep=None`. Without any `max_to_keep`, it keeps what it happens to get."""
        return "max_to_keep" in self.options and self.options["max_to_keep"] is None


def owed(first_tier: Run, mirror: MirrorState, started_at: int, damaged: Container[int | None]) -> list[Step]:
    """Those that it lacks of: the newest step, the pinned ones, and those that it would keep for good. Oldest first.

    An upload would end a rollback that a person has made in the mirror. So only steps that were saved since
    `started_at` count then. `damaged` has the sequences of steps whose upload has found damage.
    """
    retention = Retention.of(mirror.options)
    steps = without_copies(latest.up_to_chosen(first_tier))
    recent = first_tier.details([step for step in steps if step in first_tier.recent])
    newest = [step for step, details in recent.items() if details.sequence and details.sequence not in damaged][-1:]
    best: list[int] = []
    if retention.keep_best:
        metrics = mirror.metrics | {step.number: first_tier.metrics(step) for step in steps}
        best = retention.best_first(metrics)[: retention.keep_best]

    def is_kept_for_good(step: Step) -> bool:
        is_chosen = step.number in first_tier.pinned or step.number in best
        return is_chosen or mirror.keeps_all or retention.is_milestone(step)

    wanted = first_tier.details([step for step in steps if step in newest or is_kept_for_good(step)])
    too_early = started_at if mirror.is_rolled_back else 0
    return [
        step
        for step, details in wanted.items()
        if (details.sequence or 0) > max(mirror.sequences.get(step.number, 0), too_early)
        and details.sequence not in damaged
    ]
