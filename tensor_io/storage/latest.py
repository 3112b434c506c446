"""Which of a run's steps is its latest, and the signs that it got further than that."""

from __future__ import annotations

import contextlib
import re

from filesystems import internal as fs
from filesystems.errors import DataLossError, FailedPreconditionError, NotFoundError
from filesystems.internal import Location

from .. import formats
from ..core.notices import some
from . import records, state_file
from .steps import STEM, Run, Step, is_step_name, number_in

_FILE = f"`{state_file.NAME}` file"
_WORDS = r"checkpoint|ckpt|chkpt|snapshot|model|(?:global_?)?step|iter|epoch"
_SOUNDS_SAVED = re.compile(rf"(?:.*[-_.])?(?:{_WORDS})s?(?:[-_=]?\d+|[-_][\w-]+)?(?:\.tar)?|latest|last|best|\d+", re.I)
# Stricter, since a healthy run also holds names such as `eval_step_500` and `20240101`.
_NUMBERED = re.compile(rf"(?:(?:{_WORDS})(?:[-_=.\w]*?step)?[-_=.]?|(?=\d{{1,7}}$))(\d+)(?:\.\w+)*", re.I)


def resumable(directory: Location, run: Run) -> list[Step]:
    """The steps that a run can go on from, oldest first: all, or up to the one that a person has rolled it back to.

    It refuses an edit of the `checkpoint` file that it cannot obey.
    """
    _require_readable(run)
    if not (run.state and run.is_edited and run.steps):
        return run.steps
    chosen, names = run.pointed[-1], [step.location.name for step in run.steps]
    if found := state_file.latest_elsewhere(directory, run.state):
        raise NotFoundError(f"its {_FILE} names a checkpoint in another directory: {found}")
    if chosen not in names:
        cause = f"its {_FILE} names {chosen!r}, but the steps are {some(names[::-1], 5)}"
        raise FailedPreconditionError(f"{cause}; name one of them")
    standing = run.up_to_chosen
    # Another format of a step that is listed, or that knows its place, is a copy of it.
    numbers = {*map(number_in, run.pointed), *(step.number for step in run.steps if step.sequence is not None)}
    unplaced = [step for step in run.steps[len(standing) :] if step.sequence is None and not step.damage]
    if unknown := [step.location.name for step in unplaced if step.number not in numbers]:
        cause = f"its {_FILE} was edited to name {chosen}, but {some(unknown, 3)} may have been saved since"
        raise FailedPreconditionError(f"{cause}; name that, or add it to all_model_checkpoint_paths to pass it over")
    return standing


def _require_readable(run: Run) -> None:
    """A file that does not parse is passed over only if it cannot be a person's choice of another step."""
    if run.unreadable is None:
        return
    text, names = run.unreadable.start, [step.location.name for step in run.steps]
    is_cut_short = bool(names) and state_file.encode(names).startswith(text)
    newest = next((step for step in reversed(run.steps) if step.is_managed), None)
    names_a_step = newest and not newest.spares_state_file and f"{STEM}-".encode() in text
    if (state_file.KEY in text or names_a_step) and not is_cut_short:
        cause = f"its {_FILE} may name the step to go on from, but {run.unreadable.error.strerror}"
        raise type(run.unreadable.error)(f"{cause}; mend the file, or remove it to take the latest step")


def lost_after(run: Run, step: Step | None) -> list[str]:
    """What is gone, though what is left shows that it may have been committed after `step`. None is for no step."""
    if step and run.is_edited:  # a person has chosen it
        return []
    pointed, present = run.pointed, {each.location.name for each in run.steps}
    if step is None:
        later, without_index = pointed, run.orphans
    elif run.state:
        if (name := step.location.name) in pointed:
            later = pointed[len(pointed) - pointed[::-1].index(name) :]
        else:  # the file is behind this step, or this is what a mirror or a backup has kept from long before
            later = pointed if number_in(pointed[-1]) > step.number else []
        without_index = run.orphans.intersection(later)
    else:  # without the file, nothing shows that a lower number was not saved later
        later, without_index = [], frozenset(filter(is_step_name, run.orphans))
    losses = [f"the index of {each} is missing" for each in sorted(without_index)]
    if later and later[-1] not in present | without_index:
        losses.append(f"{later[-1]} is gone, though the {_FILE} names it as the latest")
    if step is None and run.pinned:
        losses.append(f"step {max(run.pinned)} is gone, though it is pinned")
    return losses


def require_latest(run: Run, step: Step | None) -> None:
    """Refuses to take `step` for the run's latest, or None for a new run, where a later one is lost."""
    if not (losses := lost_after(run, step)):
        return
    if step:
        advice = f"the latest that is left is {step.location.name}: give its path, or name it in the {_FILE}"
    else:
        advice = "no other step is left: to start afresh, use another directory, or empty this one"
    raise DataLossError("; ".join([*losses, advice]))


def unfinished_after(run: Run, step: Step) -> list[str]:
    """Shards of higher steps that the `checkpoint` file never came to list, as while a run is being copied."""
    unlisted = run.orphans.difference(run.pointed) if run.state else ()
    higher = (name for name in unlisted if is_step_name(name) and number_in(name) > step.number)
    return [f"the index of {name} is missing" for name in sorted(higher)]


def _is_checkpoint_file(name: str) -> bool:
    return name.lower().endswith(formats.foreign.CHECKPOINTS) or bool(formats.by_suffix(records.checkpoint_name(name)))


def strangers_after(run: Run, step: Step | None) -> list[str]:
    """Another trainer's checkpoints. Beside a step of the run, only those with a higher number count."""
    own = {each.location.name for each in run.steps} | run.orphans
    own.update(filter(None, map(fs.claimed_name, run.listing.files)))
    names = {*run.listing.files, *run.listing.directories} - ({state_file.NAME} if run.state else set())
    found = [
        name
        for name in names
        if not name.startswith(".")
        and (name in run.foreign or _is_checkpoint_file(name) or _SOUNDS_SAVED.fullmatch(name))
        and (formats.whole_of(name) or records.checkpoint_name(name)) not in own
    ]
    if step:
        found = [name for name in found if (match := _NUMBERED.fullmatch(name)) and int(match[1]) > step.number]
    return [f"it holds {some(sorted(found), 3)}, which a manager does not restore"] if found else []


def checkpoint_at(directory: Location) -> list[str]:
    """For a path that names one checkpoint, and no run."""
    with contextlib.suppress(PermissionError):  # credentials may cover only what is below it
        if not directory.is_root and fs.find(directory.plus(f"{formats.DEFAULT.record_suffix}")):
            return ["it is the prefix of one checkpoint, which tensor_io.load opens"]
    return []
