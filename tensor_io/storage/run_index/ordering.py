"""Sorts a run's steps: by sequence, then by the `checkpoint` file, then by number.

For example, a run saves 10 and 20, and then goes back and saves 15. The sequences give 10, 20, 15, so 15 is the latest.
A copy `ckpt-20.npz` has no sequence and is not listed, so its number puts it just before `ckpt-20`.
"""

from __future__ import annotations

import bisect
import collections
import itertools
from typing import TypeAlias

from ... import formats
from .steps import Details, Run, Step, number_in

_FIRST, _LAST = float("-inf"), float("inf")
# The sequence that a step has or comes after, and its rank among the steps that come after the same one.
_Place: TypeAlias = tuple[float, float]


def in_commit_order(run: Run) -> dict[Step, Details]:
    """Sorts the steps that are `known`, oldest first, and leaves out other tools' files."""
    found = run.known
    steps = _originals_last([step for step, details in found.items() if not details.is_foreign])
    readable = [step for step in steps if not found[step].damage]

    # 1. The steps that have a sequence go by it.
    # A plain save that raced with a manager's save of its number is a copy of that step, whatever its sequence.
    managed = {step.number for step in steps if found[step].is_managed}
    sequences = {
        step: sequence
        for step in readable
        if (sequence := found[step].sequence) is not None and (found[step].is_managed or step.number not in managed)
    }
    places: dict[Step, _Place] = {step: (sequence, _FIRST) for step, sequence in sequences.items()}

    # 2. The `checkpoint` file places the others among those.
    places |= _places_by_file(run, [step for step in readable if found[step].sequence is None], sequences)
    ordered = sorted(places, key=lambda step: (places[step], step.number))

    # 3. Any that are left go by their numbers. Damaged steps come in last, since their records say nothing.
    ordered = _insert_by_number(ordered, [step for step in readable if step not in places])
    _insert_damaged(ordered, [step for step in steps if found[step].damage], run.listed, has_sequences=bool(sequences))
    return {step: found[step] for step in ordered}


def _originals_last(steps: list[Step]) -> list[Step]:
    """Sorts steps so that, of two formats of one number that nothing else orders, the original comes last.

    The original is taken to be the one in the run's commonest format, or else the bundle.
    """
    endings = {step: step.record.rpartition(str(step.number))[2] for step in steps}
    counts = collections.Counter(endings.values())
    return sorted(
        steps, key=lambda step: (counts[endings[step]], endings[step] == formats.DEFAULT.record_suffix, step.record)
    )


def _places_by_file(run: Run, others: list[Step], sequences: dict[Step, int]) -> dict[Step, _Place]:
    """Places steps that have no sequence after the step that the file lists before them. It leaves out what it cannot.

    They all come before the newest step that has one, unless that step shows that it never saw them.
    """
    found, listed = run.known, run.listed
    ranks = {name: rank for rank, name in enumerate(listed)}
    by_name = {step.name: sequence for step, sequence in sequences.items()}
    newest = max(sequences, key=lambda step: (sequences[step], step.number), default=None)
    last_listed = next((step for step in others if listed and step.name == listed[-1]), None)
    # Suppose the file ends with a step of TensorFlow's. If our newest step saw that as the latest, the file is only
    # behind. If not, TensorFlow has gone on since.
    has_gone_on = last_listed is not None and not (newest and found[newest].follows == last_listed.name)
    follows = _sequences_before(
        run.in_state_file[:-1], by_name, _LAST if has_gone_on or not newest else sequences[newest]
    )
    numbers = {step.number for step in sequences}
    is_our_file = not by_name.keys().isdisjoint(ranks)

    places: dict[Step, _Place] = {}
    for step in others:
        if step.name in ranks:
            is_last = has_gone_on and step is last_listed
            places[step] = (_LAST if is_last else follows.get(step.name, _FIRST), ranks[step.name])
        elif step.number in numbers or (listed and step.number <= number_in(listed[-1])):
            continue  # a copy in another format, or an early step
        elif newest and step.number > newest.number and not _has_seen(found[newest], step, newest.name in ranks):
            places[step] = (_LAST, _LAST)  # it came after our newest step, and after all that the file lists
        elif is_our_file:  # we list every step, so it came after the file; TensorFlow drops some when it starts again
            places[step] = (follows.get(listed[-1], _FIRST), _LAST)
    return places


def _sequences_before(listed: list[str], sequences: dict[str, int], end: float) -> dict[str, float]:
    """For each listed name, the last sequence up to it in the list.

    A step that has been saved again since the file was written is no guide to its old neighbours. So a sequence counts
    only if it is below `end`, and below those that count after it.
    """
    guides = {}
    for name in reversed(listed):
        if sequences.get(name, _LAST) < end:
            guides[name] = end = sequences[name]
    return dict(zip(listed, itertools.accumulate((guides.get(name, _FIRST) for name in listed), max), strict=True))


def _has_seen(newest: Details, unlisted: Step, is_newest_listed: bool) -> bool:
    """Whether a step that the file lacks may have been there when the newest was saved."""
    # That save listed all that it saw, and stored what the file lacked. A file from before it proves nothing.
    return unlisted.number <= newest.highest_other and (unlisted.name in newest.unlisted or not is_newest_listed)


def _insert_by_number(ordered: list[Step], rest: list[Step]) -> list[Step]:
    """Puts each of `rest` before the step of its own number, or else before the first of a higher one, or else first.

    So another format of a step does not take its place, but inherits that when the step is removed.
    """
    index_of = {step.number: index for index, step in enumerate(ordered)}
    highest_so_far = list(itertools.accumulate((step.number for step in ordered), max))

    def index_before(step: Step) -> int:
        first_higher = bisect.bisect(highest_so_far, step.number)
        return index_of.get(step.number, first_higher if first_higher < len(ordered) else -1)

    places = {step: (index, 1, step.number) for index, step in enumerate(ordered)}
    places |= {step: (index_before(step), 0, step.number) for step in rest}
    return sorted(places, key=places.__getitem__)


def _insert_damaged(ordered: list[Step], damaged: list[Step], listed: list[str], *, has_sequences: bool) -> None:
    """Puts each as late as the file, or failing that the numbers, allow: a restore then names it as passed over."""
    ranks = {name: rank for rank, name in enumerate(listed)}

    def precedes(other: Step, step: Step) -> bool:
        if step.name in ranks and other.name in ranks:
            return ranks[other.name] < ranks[step.name]
        was_dropped_by_tensorflow = bool(listed) and step.name not in ranks and not has_sequences
        return other.number <= step.number and not was_dropped_by_tensorflow

    for step in sorted(damaged, key=lambda step: (ranks.get(step.name, -1), step.number)):
        at = len(ordered)
        while at and not precedes(ordered[at - 1], step):
            at -= 1
        ordered.insert(at, step)
