"""Signs that a run got further than the step that is about to be taken for its latest."""

from __future__ import annotations

import contextlib
import re

from filesystems import internal as fs
from filesystems.internal import Location

from .. import formats
from ..core.notices import some
from . import records, state_file
from .steps import Run, Step, is_step_name, number_in

_WORDS = r"checkpoint|ckpt|chkpt|snapshot|model|(?:global_?)?step|iter|epoch"
_SOUNDS_SAVED = re.compile(rf"(?:.*[-_.])?(?:{_WORDS})s?(?:[-_=]?\d+|[-_][\w-]+)?(?:\.tar)?|latest|last|best|\d+", re.I)
# Stricter, since a healthy run also holds names such as `eval_step_500` and `20240101`.
_NUMBERED = re.compile(rf"(?:(?:{_WORDS})(?:[-_=.\w]*?step)?[-_=.]?|(?=\d{{1,7}}$))(\d+)(?:\.\w+)*", re.I)


def losses_after(run: Run, step: Step | None) -> list[str]:
    """What is gone, though the `checkpoint` file or its shards show that it came after `step`."""
    pointed, present = run.pointed, {each.location.name for each in run.steps}
    name, number = (step.location.name, step.number) if step else (None, -1)
    later = [] if step else pointed
    if name in pointed:
        later = pointed[len(pointed) - pointed[::-1].index(name) :]
    # Without the file, nothing shows that a lower number was not saved later.
    above = number if pointed else -1
    higher = {each for each in run.orphans if is_step_name(each) and number_in(each) > above}
    lost = higher | run.orphans.intersection(later) if step else run.orphans
    losses = [f"the index of {each} is missing" for each in sorted(lost)]
    if later and later[-1] not in present | lost:
        losses.append(f"{later[-1]} is gone, though the `{state_file.NAME}` file names it as the latest")
    return losses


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
