"""What a new step stores of its place in a run, from which `ordering` tells the order."""

from __future__ import annotations

import time
from typing import Any

from ..core import structure
from ..core.notices import warn
from ..formats.extras import Extras
from .ordering import before_any_edit
from .steps import Run


def now() -> int:
    """The time, in the unit of a step's `sequence`."""
    return time.time_ns() // 1000


def place_after(run: Run, number: int, metrics: dict[str, float], called_at: int, **more: Any) -> Extras:
    """The extras that make a new step the run's latest. `more` has further keys for them.

    A higher step that a plain save has made since `called_at`, as beside a background save, stays later.
    """
    since = range(called_at, now() + 1)
    earlier = (step for step in run.steps if not (step.is_plain and step.number > number and step.sequence in since))
    # The clock also keeps a sequence from being used again after the record that had it was damaged.
    sequence = max([called_at, *(step.sequence + 1 for step in earlier if step.sequence is not None)])
    place = {"step": number, "sequence": sequence, "metrics": structure.encode_plain(metrics)}
    holder = run.policy_holder
    inherited = (
        {"policy": run.remembered_options, "origin": holder.origin or holder.sequence}
        if holder
        else {"origin": sequence}
    )
    stored: dict[str, Any] = place | inherited | _others_before(run, number) | more
    if holder and "max_to_keep" in (holder.policy or {}) and "max_to_keep" not in stored["policy"]:
        cause = f"a step after {holder.location.name} is damaged or gone, and may have had other retention options"
        warn(f"{holder.location.parent}: {cause}, so every step is kept until max_to_keep is given again")
    return {"run": stored}


def _others_before(run: Run, number: int) -> dict[str, Any]:
    """What a new step stores of those without a sequence, so that one which comes after it shows as later."""
    others = [step for step in run.steps if step.sequence is None]
    if not others:
        return {}
    readable = [step.location.name for step in others if step.version and not step.damage]
    follows = [name for name in before_any_edit(run.pointed)[-1:] if name in readable] or readable
    listed = set(run.pointed)
    return {
        "follows": follows[-1] if follows else None,
        "highest_other": max(step.number for step in others),
        "unlisted": [
            step.location.name for step in others if step.number > number and step.location.name not in listed
        ],
    }
