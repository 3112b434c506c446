"""The steps that a run can go on from: its own, or those of both its tiers in one order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, SupportsIndex

from filesystems import internal as fs
from filesystems.errors import DataLossError, FailedPreconditionError, NotFoundError

from ..core.notices import warn
from ..storage.run_index import latest, state_file
from ..storage.run_index.steps import Run, Step


class Placed(NamedTuple):
    """A step, and its place among those of all tiers."""

    step: Step
    tier: int  # 0, or 1 for the mirror
    sequence: float = 0  # its own, or for a step without one, a neighbour's


def resumable(run: Run) -> list[Step]:
    """The steps to go on from, oldest first. It warns of later ones, and gives none only for a run that is new."""
    if steps := latest.resumable(run.directory, run):
        newest, outcome = steps[-1], f"the latest that is left is step {steps[-1].number}"
        signs = latest.lost_after(run, newest) + latest.unfinished_after(run, newest)
        signs += latest.foreign_checkpoints_after(run, newest)
    else:
        if run.state and (elsewhere := state_file.latest_elsewhere(run.directory, run.state)):
            raise NotFoundError(f"its latest checkpoint is in another directory: {elsewhere}")
        latest.require_latest(run, None)
        is_unlisted = not (run.listing.files or run.directory.backend.guarantees.writable)
        if is_unlisted and fs.find(pointer := run.directory.child(state_file.NAME)):
            raise FailedPreconditionError(f"its server lists no files, so no step can be found: load {pointer} instead")
        outcome = "there is no step to restore"
        signs = latest.foreign_checkpoints_after(run, None) + latest.checkpoint_at(run.directory)
    for sign in signs:
        warn(f"{run.directory}: {sign}; {outcome}")
    return steps


def resumable_in(tiers: Sequence[Run]) -> list[Placed]:
    """`resumable` for all tiers. Of a step that both have, the first tier's comes later, and so is tried first.

    A rollback by hand in either tier holds for both. A tier that has lost every step is an error only if the other has
    none.
    """
    if len(tiers) == 1:
        return [Placed(step, 0) for step in resumable(tiers[0])]
    placed: list[Placed] = []
    losses, chosen = [], math.inf
    for tier, run in enumerate(tiers):
        try:
            steps = resumable(run)
        except DataLossError as error:
            if run.steps:
                raise
            losses.append((run, error))
            continue
        is_over = has_ended(rollback_in(run), tiers[0]) if tier else _has_gone_on_elsewhere(run, tiers[1])
        if is_over:
            steps = run.steps
        placed += _with_sequences(run, tier)[: len(steps)]
        if len(steps) < len(run.steps):
            chosen = min(chosen, placed[-1].sequence)
    for run, loss in losses:
        if not placed:
            raise loss
        warn(f"{run.directory}: {'; '.join(latest.lost_after(run, None))}; only the other tier has steps")
    standing = _in_order([each for each in placed if each.sequence <= chosen])
    _require_known_order(tiers, standing)
    return standing


def _has_gone_on_elsewhere(first_tier: Run, mirror: Run) -> bool:
    """Whether another machine has saved a step since the first tier was rolled back, and so has ended that."""
    if not rollback_in(first_tier) or not (edited := fs.find(first_tier.directory.child(state_file.NAME))):
        return False
    return mirror.newest_sequence > max(first_tier.newest_sequence, edited.mtime_nsec // 1000)


def _require_known_order(tiers: Sequence[Run], standing: list[Placed]) -> None:
    """Refuses to pass over a tier's last step that has a higher number, and no sequence to show that it is older."""
    for step, tier, _ in {each.tier: each for each in standing}.values():
        details, winner = tiers[tier].known[step], standing[-1].step
        is_in_both = tiers[1 - tier].has_step(step.number)
        if step.number > winner.number and not (details.sequence or details.damage or is_in_both):
            cause = f"no manager has saved {step.location}, so nothing tells if it is later than {winner.location}"
            raise FailedPreconditionError(f"{cause}: move it out of the run, load it, and save it with the manager")


def rollback_in(run: Run) -> str | None:
    """Text that tells a rollback by hand from any other in that run; None if it is not rolled back."""
    if len(latest.up_to_chosen(run)) == len(run.steps):
        return None
    edited = fs.find(run.directory.child(state_file.NAME))
    return f"{run.named} {edited and (edited.mtime_nsec or edited.version)}"


def has_ended(rollback: str | None, first_tier: Run) -> bool:
    """Whether the first tier has a step that was saved after this rollback in the mirror, and has yet to get there."""
    return rollback is not None and any(each.after_rollback == rollback for each in first_tier.recent.values())


def is_rolled_back(tiers: Sequence[Run]) -> bool:
    """Whether either of two tiers is rolled back by hand.

    The first tier counts even after another machine's save, since rewriting its file would make the rollback new again.
    """
    in_first, in_mirror = map(rollback_in, tiers)
    return bool(in_first or (in_mirror and not has_ended(in_mirror, tiers[0])))


def find_in(tiers: Sequence[Run], number: SupportsIndex) -> list[Placed]:
    """The last commit of that step, in each tier that has it, ordered as by `resumable_in`. NOT_FOUND if none has."""
    if not (having := {tier: run for tier, run in enumerate(tiers) if run.has_step(number)}):
        max(tiers, key=lambda run: len(run.steps)).find(number)
    found = [Placed(run.find(number), tier) for tier, run in having.items()]
    if len(found) == 1:
        return found
    sequences = {each: tiers[each.tier].details([each.step])[each.step].sequence for each in found}
    last = max(each or 0 for each in sequences.values())
    return _in_order([each for each in found if sequences[each] in (last, None)])  # a damaged record tells none


def metrics_in(tiers: Sequence[Run]) -> dict[int, dict[str, float]]:
    """The metrics of each step's last commit, in the order of commits. Either tier may have been given more."""
    commits: dict[int, tuple[float, dict[str, float]]] = {}
    intact = [set(run.intact()) for run in tiers]
    for step, tier, sequence in _in_order([each for n, run in enumerate(tiers) for each in _with_sequences(run, n)]):
        if step in intact[tier]:
            known_sequence, known = commits.pop(step.number, (None, {}))
            run = tiers[tier]
            added = run.metadata.metrics.get((step.number, run.known[step].sequence), {})
            commits[step.number] = sequence, known | added if known_sequence == sequence else run.metrics(step)
    return {number: metrics for number, (_, metrics) in commits.items()}


def _with_sequences(run: Run, tier: int) -> list[Placed]:
    """A step without a sequence stays right after the one before it.

    A damaged one goes as late as it may have been, so that a restore names it as passed over.
    """
    details, placed, last_known = run.details(run.steps), [], 0
    for step in run.steps:
        last_known = details[step].sequence or last_known
        placed.append(Placed(step, tier, details[step].sequence or last_known + 0.5))
    sequence = math.inf
    for at, each in reversed(list(enumerate(placed))):
        sequence = sequence if details[each.step].damage else each.sequence
        placed[at] = each._replace(sequence=sequence)
    return placed


def _in_order(placed: list[Placed]) -> list[Placed]:
    return sorted(placed, key=lambda each: (each.sequence, -each.tier))
