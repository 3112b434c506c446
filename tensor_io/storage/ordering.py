"""The order in which a run's steps came.

A step that tensorenv saved as the run's latest carries its order. The others, such as TensorFlow's and copies, are
placed by the `checkpoint` file, and by what the newest of the former knew of them.
"""

from __future__ import annotations

import bisect
import collections
import itertools

from .. import formats
from .steps import Step, number_in

_FIRST, _LAST = float("-inf"), float("inf")


def before_any_edit(pointed: list[str]) -> list[str]:
    """The file's names, with the last of its list for the latest. A rollback chooses a step, and changes no order."""
    return [*pointed[:-1], pointed[-2]] if len(pointed) > 1 else pointed


def in_commit_order(steps: list[Step], pointed: list[str]) -> list[Step]:
    """Oldest first. `pointed` has the names in the `checkpoint` file, and its latest once more."""
    pointed = before_any_edit(pointed)
    steps = _originals_last(steps)
    ranks = {name: rank for rank, name in enumerate(pointed)}
    # A plain save that raced with a manager's save of its number is that step in another format.
    managed = {step.number for step in steps if step.is_managed}
    twins = [step for step in steps if step.is_plain and step.number in managed]
    readable = [step for step in steps if not step.damage and step not in twins]
    ordered = _with_the_rest(_order_readable(readable, pointed, ranks), twins)
    has_sequences = any(step.sequence is not None for step in steps)

    def precedes(step: Step, damaged: Step) -> bool:
        """A damaged record cannot give its place. The file can, and failing that the step numbers."""
        name, other = damaged.location.name, step.location.name
        if name in ranks and other in ranks:
            return ranks[other] < ranks[name]
        return step.number <= damaged.number and bool(name in ranks or has_sequences or not pointed)

    damaged_steps = (step for step in steps if step.damage)
    for damaged in sorted(damaged_steps, key=lambda step: (ranks.get(step.location.name, -1), step.number)):
        after = next((n + 1 for n in reversed(range(len(ordered))) if precedes(ordered[n], damaged)), 0)
        ordered.insert(after, damaged)
    return ordered


def _originals_last(steps: list[Step]) -> list[Step]:
    """For two formats of one number that nothing else orders: the original has the run's usual, or is a bundle."""
    endings = {step: step.record.rpartition(str(step.number))[2] for step in steps}
    counts = collections.Counter(endings.values())
    return sorted(
        steps, key=lambda step: (counts[endings[step]], endings[step] == formats.DEFAULT.record_suffix, step.record)
    )


def _still_in_place(listed: list[str], sequences: dict[str, int], end: float) -> dict[str, int]:
    """The sequences of the listed steps, without those that have been saved again since, or are not below `end`."""
    found = {}
    for name in reversed(listed):
        if name in sequences and sequences[name] < end:
            found[name] = end = sequences[name]
    return found


def _order_readable(steps: list[Step], pointed: list[str], ranks: dict[str, int]) -> list[Step]:
    """Orders by sequence. A step without one goes right after the step that it followed, or before or after all."""
    sequences = {step.location.name: step.sequence for step in steps if step.sequence is not None}
    sequenced = (step for step in steps if step.sequence is not None)
    newest = max(sequenced, key=lambda step: (step.sequence, step.number), default=None)
    numbers = set(map(number_in, sequences))
    latest_named = pointed[-1] if pointed else None
    # The file is written after a commit, so its latest counts only if the newest step has not superseded that.
    names_an_other = any(step.location.name == latest_named and step.sequence is None for step in steps)
    is_other_last = names_an_other and not (newest and newest.follows == latest_named)
    is_our_file = not sequences.keys().isdisjoint(ranks)

    end = _LAST if is_other_last else max(sequences.values(), default=_LAST)
    anchors = _still_in_place(pointed[:-1], sequences, end)
    followed: dict[str, float] = {}  # for each name in the file, the last sequence before it
    last_anchor = _FIRST
    for name in pointed[:-1]:
        followed[name] = last_anchor = anchors.get(name, last_anchor)

    def place_of_other(step: Step) -> tuple[float, float] | None:
        """The sequence that it comes after, and its rank among the others there. None if only its number can tell."""
        name = step.location.name
        if name in ranks:
            return _LAST if is_other_last and name == latest_named else followed.get(name, _FIRST), ranks[name]
        if step.number in numbers or (latest_named and step.number <= number_in(latest_named)):
            return None
        if newest and _is_later(step, newest, is_listed=newest.location.name in ranks):
            return _LAST, _LAST
        # It is above the file's latest, and unknown to the file. TensorFlow leaves such steps when it starts again.
        return (last_anchor, _LAST) if is_our_file else None

    places: dict[Step, tuple[float, ...]] = {}
    for step in steps:
        if step.sequence is not None:
            places[step] = (step.sequence, 0, step.number)
        elif place := place_of_other(step):
            places[step] = (place[0], 1, place[1], step.number)
    return _with_the_rest(sorted(places, key=places.__getitem__), [step for step in steps if step not in places])


def _with_the_rest(ordered: list[Step], rest: list[Step]) -> list[Step]:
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


def _is_later(unlisted: Step, newest: Step, *, is_listed: bool) -> bool:
    """Whether a step that the file lacks has a higher number than the newest with a sequence, and came after that."""
    if unlisted.number <= newest.number:
        return False
    if unlisted.number > newest.highest_other:
        return True
    # Our file lists all that was there, and a step names what the file lacked. An older file proves nothing.
    return is_listed and unlisted.location.name not in newest.unlisted
