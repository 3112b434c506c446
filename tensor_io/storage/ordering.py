"""The order in which a run's steps came.

A manager's steps carry their order. The others, which TensorFlow or a plain `save` put there, are placed by the
`checkpoint` file, and by what the manager's newest step knew of them.
"""

from __future__ import annotations

from .steps import Step, number_in

_FIRST, _LAST = float("-inf"), float("inf")


def in_commit_order(steps: list[Step], pointed: list[str]) -> list[Step]:
    """Oldest first. `pointed` has the names in the `checkpoint` file, and its latest once more."""
    ranks = {name: rank for rank, name in enumerate(pointed)}
    ordered = _order_readable([step for step in steps if not step.damage], pointed, ranks)
    has_managed = any(step.sequence is not None for step in steps)

    def precedes(step: Step, damaged: Step) -> bool:
        """A damaged record cannot give its place. The file can, and failing that the step numbers."""
        name, other = damaged.location.name, step.location.name
        if name in ranks and other in ranks:
            return ranks[other] < ranks[name]
        return step.number <= damaged.number and bool(name in ranks or has_managed or not pointed)

    damaged_steps = (step for step in steps if step.damage)
    for damaged in sorted(damaged_steps, key=lambda step: (ranks.get(step.location.name, -1), step.number)):
        after = next((n + 1 for n in reversed(range(len(ordered))) if precedes(ordered[n], damaged)), 0)
        ordered.insert(after, damaged)
    return ordered


def _order_readable(steps: list[Step], pointed: list[str], ranks: dict[str, int]) -> list[Step]:
    """Each of the others goes right after the manager's step that it followed, or before or after them all."""
    sequences = {step.location.name: step.sequence for step in steps if step.sequence is not None}
    managed = (step for step in steps if step.sequence is not None)
    newest = max(managed, key=lambda step: (step.sequence, step.number), default=None)
    latest_named = pointed[-1] if pointed else None

    followed: dict[str, float] = {}  # for each name in the file, the sequence of the manager's step before it
    last_listed: float = _FIRST
    for name in pointed[:-1]:
        followed[name] = last_listed = sequences.get(name, last_listed)

    def place_of_other(step: Step) -> tuple[float, float]:
        """The sequence that it comes after, and its rank among the others there."""
        name = step.location.name
        if name == latest_named and not (newest and newest.follows == name):
            return _LAST, ranks[name]
        if name in ranks:
            return followed.get(name, _FIRST), ranks[name]
        if latest_named and step.number <= number_in(latest_named):
            return _FIRST, _FIRST
        # It is above the file's latest, and unknown to the file. Where a manager has written that, it came since.
        if newest and step.number > newest.number:
            is_file_current = newest.location.name in ranks
            if is_file_current or step.number > newest.highest_other:
                return _LAST, _LAST
        # TensorFlow leaves such steps when it is rolled back, but its own have no extras.
        has_come_since = last_listed != _FIRST or (latest_named and step.has_extras)
        if not has_come_since:
            return _FIRST, _FIRST
        return last_listed if newest else _LAST, _LAST

    def place(step: Step) -> tuple[float, ...]:
        if step.sequence is not None:
            return step.sequence, 0, step.number
        sequence, rank = place_of_other(step)
        return sequence, 1, rank, step.number

    return sorted(steps, key=place)
