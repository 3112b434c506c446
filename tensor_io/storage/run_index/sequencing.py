"""Makes what a new step stores of its run: its place in the order, and the retention options that it inherits."""

from __future__ import annotations

import time
from typing import Any

from ...core import structure
from ...core.notices import warn
from ...formats.shared.extras import Extras
from .steps import Run, Step


def now() -> int:
    """The time, in the unit of a step's `sequence`."""
    return time.time_ns() // 1000


def place_after(run: Run, number: int, metrics: dict[str, float], called_at: int, **more: Any) -> Extras:
    """The extras that make a new step the run's latest. `more` has further keys for them.

    A higher step that a plain save has made since `called_at`, as beside a background save, stays later.
    """
    since_the_call = range(called_at, now() + 1)
    sequence = called_at  # the clock keeps a sequence from being used again after the record that had it was damaged
    for step, details in run.recent.items():
        if details.sequence is None:
            continue
        stays_later = not details.is_managed and step.number > number and details.sequence in since_the_call
        if not stays_later:
            sequence = max(sequence, details.sequence + 1)
    stored = {"step": number, "sequence": sequence, "metrics": structure.encode_plain(metrics), "origin": sequence}
    if holder := _policy_holder(run):
        inherited = run.recent[holder]
        stored |= {"policy": remembered_options(run), "origin": inherited.origin or inherited.sequence}
        if "max_to_keep" in (inherited.policy or {}) and "max_to_keep" not in (stored | more)["policy"]:
            cause = f"a step after {holder.name} is damaged or gone, and may have had other retention options"
            warn(f"{run.directory}: {cause}, so every step is kept until max_to_keep is given again")
    return {"run": stored | _others_before(run, number) | more}


def _others_before(run: Run, number: int) -> dict[str, Any]:
    """What a new step stores of those that may have no sequence, so that one which comes after it shows as later."""
    others = [step for step in run.steps if step not in run.known or run.known[step].sequence is None]
    if not others:
        return {}
    readable = [step.name for step in others if step in run.known and not run.known[step].damage]
    follows = [name for name in run.listed[-1:] if name in readable] or readable
    listed = set(run.in_state_file)
    return {
        "follows": follows[-1] if follows else None,
        "highest_other": max(step.number for step in others),
        "unlisted": [step.name for step in others if step.number > number and step.name not in listed],
    }


def remembered_options(run: Run) -> dict[str, Any]:
    """The retention options that managers have been given.

    If a later step than the one that has them is damaged or gone, it may have raised `max_to_keep`. So that option,
    the only one that prunes, is then left out.
    """
    if (holder := _policy_holder(run)) is None:
        return {}
    options = dict(run.recent[holder].policy or {})
    later = run.steps[run.steps.index(holder) + 1 :]
    if run.gone_after(holder) or any(run.recent[step].damage for step in later):
        options.pop("max_to_keep", None)
    return options


def _policy_holder(run: Run) -> Step | None:
    """The newest step that stores the run's retention options. A copy from another run does not count."""
    holders = {step: details for step, details in run.recent.items() if details.policy is not None}
    names = set(run.in_state_file)
    if listed := next((step for step in reversed(holders) if step.name in names), None):
        origin = holders[listed].origin or holders[listed].sequence
        return next(step for step in reversed(holders) if step is listed or holders[step].origin == origin)
    origins = {details.origin for details in holders.values()} - {None}
    return next(reversed(holders), None) if len(origins) <= 1 else None  # of several, nothing tells which is the run's
