"""Which steps of the first tier the mirror should have, and lacks."""

from __future__ import annotations

import dataclasses
from collections.abc import Container
from typing import Self

from ...storage.run_index import latest, run_metadata
from ...storage.run_index.sequencing import remembered_options
from ...storage.run_index.steps import Run, Step, without_copies
from .. import tiers
from ..retention import Options, Retention


@dataclasses.dataclass(frozen=True)
class MirrorState:
    """What was last seen of the mirror. Pruning goes by this, since a save must not wait for the mirror's store."""

    options: Options  # of its retention
    sequences: dict[int, int] = dataclasses.field(default_factory=dict)  # for each step's number; 0 if not known
    metrics: dict[int, dict[str, float]] = dataclasses.field(default_factory=dict)
    pinned: frozenset[int] = frozenset()
    rollback: str | None = None  # from `tiers.rollback_in`

    @classmethod
    def of(cls, mirror: Run, given: Options, first_tier: Run) -> Self:
        """From a scan of each tier. It reads only those of the mirror's records that `owed` can need."""
        options = remembered_options(mirror) | given
        numbers = {step.number for step in first_tier.steps}
        needs_all = bool(Retention.of(options).keep_best)
        wanted = [step for step in mirror.steps if needs_all or step.number in numbers or step in mirror.recent]
        steps = mirror.readable(wanted)
        sequences = {step.number: details.sequence or 0 for step, details in mirror.details(steps).items()}
        return cls(
            options,
            {step.number: 0 for step in mirror.steps} | sequences,
            {step.number: mirror.metrics(step) for step in steps},
            frozenset(mirror.pinned),
            tiers.rollback_in(mirror),
        )

    @property
    def newest_sequence(self) -> int:
        """The highest sequence among its steps; 0 if none is known."""
        return max(self.sequences.values(), default=0)

    @property
    def keeps_all(self) -> bool:
        """Whether someone has said `max_to_keep=None`. Without any `max_to_keep`, it keeps what it happens to get."""
        return "max_to_keep" in self.options and self.options["max_to_keep"] is None


def owed(first_tier: Run, mirror: MirrorState, rollback_since: int, damaged: Container[int | None]) -> list[Step]:
    """The steps that the mirror should have and lacks, oldest first.

    It should have the newest, the pinned ones, those that it would keep for good, and any that replaces its own.

    Args:
        rollback_since: the earliest that a person can have made the mirror's rollback, if it has one. An upload would
            end that, so nothing is owed until a step has been saved since.
        damaged: the sequences of the steps whose upload has found damage.
    """
    steps = without_copies(latest.up_to_chosen(first_tier))
    recent = first_tier.details([step for step in steps if step in first_tier.recent])
    sound = {step: each.sequence for step, each in recent.items() if each.sequence and each.sequence not in damaged}
    has_saved = any(sequence >= rollback_since for sequence in sound.values())
    if mirror.rollback and not (has_saved or tiers.has_ended(mirror.rollback, first_tier)):
        return []
    retention = Retention.of(mirror.options)
    numbers = {*first_tier.pinned, *mirror.sequences}
    # On a disk that has been away, the newest step may be one that another machine has long overtaken.
    if sound and (has_saved or max(sound.values()) > mirror.newest_sequence):
        numbers.add(list(sound)[-1].number)
    if retention.keep_best:
        unsent = [
            step
            for step, each in first_tier.details(steps).items()
            if (each.sequence or 0) > mirror.sequences.get(step.number, 0)
        ]
        metrics = mirror.metrics | {step.number: first_tier.metrics(step) for step in unsent}
        numbers.update(retention.best_first(metrics)[: retention.keep_best])
    wanted = [step for step in steps if step.number in numbers or mirror.keeps_all or retention.is_milestone(step)]
    return [
        step
        for step, details in first_tier.details(wanted).items()
        if (details.sequence or 0) > mirror.sequences.get(step.number, 0) and details.sequence not in damaged
    ]


def beyond_upload(first_tier: Run, mirror: MirrorState) -> list[Step]:
    """The newest and the pinned steps that the mirror lacks, and that have no sequence to place them there."""
    steps = without_copies(latest.up_to_chosen(first_tier))
    wanted = [step for step in steps if step is steps[-1] or step.number in first_tier.pinned]
    lacking = first_tier.details([step for step in wanted if step.number not in mirror.sequences])
    return [step for step, details in lacking.items() if not (details.sequence or details.damage)]


def with_unsent_metrics(first_tier: Run, mirror: MirrorState) -> list[Step]:
    """The steps that the mirror has, but not with all the metrics that have been added to them here."""
    unsent = set()
    for (number, sequence), added in first_tier.metadata.metrics.items():
        is_sent = run_metadata.has_all(mirror.metrics.get(number, {}), added)
        if not is_sent and mirror.sequences.get(number) == sequence:
            unsent.add(number)
    return [step for step in first_tier.steps if step.number in unsent]


def unannounced(first_tier: Run, mirror: Run, rollback_since: int) -> Step | None:
    """The mirror's last step, if an upload has committed it, and then failed before the `checkpoint` file named it."""
    if not mirror.steps or (last := mirror.steps[-1]).name == mirror.named:
        return None
    sequence, rollback = mirror.recent[last].sequence, tiers.rollback_in(mirror)
    own = next((each for each in first_tier.recent.values() if sequence and each.sequence == sequence), None)
    if own is None or sequence is None:
        return None
    is_rejected = rollback and own.after_rollback != rollback and sequence < rollback_since
    return None if is_rejected else last
