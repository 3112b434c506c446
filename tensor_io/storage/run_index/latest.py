"""Chooses a run's latest step, and finds the signs that the run got further than that."""

from __future__ import annotations

import contextlib
import re

from filesystems import internal as fs
from filesystems.errors import DataLossError, FailedPreconditionError, NotFoundError
from filesystems.internal import Location

from ... import formats
from ...core.notices import some, warn
from ...formats.shared import file_types
from .. import records
from . import state_file
from .scanning import RunIndex, list_run
from .steps import STEM, Run, Step, is_step_name, number_in

_FILE = f"`{state_file.NAME}` file"
_WORDS = r"checkpoint|ckpt|chkpt|snapshot|model|(?:global_?)?step|iter|epoch"
_SOUNDS_SAVED = re.compile(rf"(?:.*[-_.])?(?:{_WORDS})s?(?:[-_=]?\d+|[-_][\w-]+)?(?:\.tar)?|latest|last|best|\d+", re.I)
# Stricter, since a healthy run also holds names such as `eval_step_500` and `20240101`.
_NUMBERED = re.compile(rf"(?:(?:{_WORDS})(?:[-_=.\w]*?step)?[-_=.]?|(?=\d{{1,7}}$))(\d+)(?:\.\w+)*", re.I)


def latest_in(directory: Location, state_name: str = state_file.NAME, *, is_run: bool = False) -> Location | None:
    """The newest checkpoint of a run, ours or TensorFlow's. None if the directory is not a run, or has no step.

    It never gives an older step in place of one that is lost. `is_run` is for a caller who takes None for a run that
    has yet to save: a missing bucket, or a run that has lost every step, is then an error.
    """
    if state_name != state_file.NAME or not fs.is_directory(directory):  # a server may list nothing
        named = _named_in(directory, state_file.read(directory, state_name))
        if is_run and named is None:
            with contextlib.suppress(NotADirectoryError):
                list_run(directory)
        return named
    run = RunIndex(directory).scan()
    is_decided_by_the_file = is_edited(run) or not run.is_a_run
    if run.state and is_decided_by_the_file and (elsewhere := state_file.latest_elsewhere(directory, run.state)):
        return elsewhere
    if steps := resumable(directory, run):
        require_latest(run, steps[-1])
    if run.is_a_run:
        for sign in unfinished_after(run, steps[-1]):
            warn(f"{directory}: {sign}; the latest that the run has recorded is {steps[-1].name}")
        return steps[-1].location
    if steps and run.state:  # TensorFlow's file names none of the steps
        require_latest(run, None)
    named = _named_in(directory, run.state or state_file.read(directory))
    if is_run and named is None and not steps:
        require_latest(run, None)
    return named


def _named_in(directory: Location, state: state_file.State | state_file.Unreadable | None) -> Location | None:
    """The checkpoint that a state file names, if it exists. A state file that is damaged raises."""
    if isinstance(state, state_file.Unreadable) and state_file.KEY in state.start:
        raise state.error
    return state_file.follow(directory, state.latest) if isinstance(state, state_file.State) else None


def is_edited(run: Run) -> bool:
    """Whether someone has chosen the latest step in the `checkpoint` file, as opposed to its being behind."""
    if run.state is None:
        return False
    # We write bare names, so a path to a step of ours is from a person, or TensorFlow's `update_checkpoint_state`.
    is_ours = any(step.name == run.named and details.sequence is not None for step, details in run.recent.items())
    return run.state.is_edited or (is_ours and run.state.latest != run.named)


def up_to_chosen(run: Run) -> list[Step]:
    """The steps up to the one that an edited `checkpoint` file names, or all if it names none."""
    if run.named and is_edited(run) and run.named in run.names:
        return run.steps[: run.names.index(run.named) + 1]
    return run.steps


def resumable(directory: Location, run: Run) -> list[Step]:
    """The steps that a run can go on from, oldest first: all, or up to the one that a person has rolled it back to.

    It refuses an edit of the `checkpoint` file that it cannot obey.
    """
    _require_readable(run)
    if not (run.state and is_edited(run) and run.steps):
        return run.steps
    if found := state_file.latest_elsewhere(directory, run.state):
        raise NotFoundError(f"its {_FILE} names a checkpoint in another directory: {found}")
    if run.named not in run.names:
        cause = f"its {_FILE} names {run.named!r}, but the steps are {some(run.names[::-1], 5)}"
        raise FailedPreconditionError(f"{cause}; name one of them")
    standing = up_to_chosen(run)
    # Another format of a step that is listed, or that knows its place, is a copy of it.
    placed = {
        *map(number_in, run.in_state_file),
        *(s.number for s, its in run.recent.items() if its.sequence is not None),
    }
    rejected = run.steps[len(standing) :]
    if unknown := [step.name for step in rejected if step.number not in placed and not run.recent[step].damage]:
        cause = f"its {_FILE} was edited to name {run.named}, but {some(unknown, 3)} may have been saved since"
        raise FailedPreconditionError(f"{cause}; name that, or add it to all_model_checkpoint_paths to pass it over")
    return standing


def _require_readable(run: Run) -> None:
    """A file that does not parse is passed over only if it cannot be a person's choice of another step."""
    if run.unreadable is None:
        return
    text = run.unreadable.start
    is_cut_short = bool(run.steps) and state_file.encode(run.names).startswith(text)
    names_a_step = run.has_written_state_file and f"{STEM}-".encode() in text
    if (state_file.KEY in text or names_a_step) and not is_cut_short:
        cause = f"its {_FILE} may name the step to go on from, but {run.unreadable.error.strerror}"
        raise type(run.unreadable.error)(f"{cause}; mend the file, or remove it to take the latest step")


def lost_after(run: Run, step: Step | None) -> list[str]:
    """Describes each step that is gone, but may have been committed after `step`; or at all, if that is None."""
    if step and is_edited(run):  # a person has chosen it
        return []
    later = _listed_after(run, step) if step else run.in_state_file
    if step is None:
        without_index = run.orphans
    elif run.state:
        without_index = run.orphans.intersection(later)
    else:  # without the file, nothing shows that a lower number was not saved later
        without_index = set(filter(is_step_name, run.orphans))
    losses = [f"the index of {each} is missing" for each in sorted(without_index)]
    if later and later[-1] not in {*run.names, *without_index}:
        losses.append(f"{later[-1]} is gone, though the {_FILE} names it as the latest")
    if step is None and run.pinned:
        losses.append(f"step {max(run.pinned)} is gone, though it is pinned")
    return losses


def _listed_after(run: Run, step: Step) -> list[str]:
    """The names in the `checkpoint` file that are later than this step."""
    if step.name in run.in_state_file:
        return run.in_state_file[len(run.in_state_file) - run.in_state_file[::-1].index(step.name) :]
    # Either the file is behind this step, or this is what a mirror or a backup has kept from long before.
    return run.in_state_file if run.named and number_in(run.named) > step.number else []


def require_latest(run: Run, step: Step | None) -> None:
    """Refuses to take `step` for the run's latest, or None for a new run, where a later one is lost."""
    if not (losses := lost_after(run, step)):
        return
    if step:
        advice = f"the latest that is left is {step.name}: give its path, or name it in the {_FILE}"
    else:
        advice = "no other step is left: to start afresh, use another directory, or empty this one"
    raise DataLossError("; ".join([*losses, advice]))


def unfinished_after(run: Run, step: Step) -> list[str]:
    """Describes the higher steps that have only shards, and were never listed, as while a run is being copied."""
    unlisted = run.orphans.difference(run.in_state_file) if run.state else ()
    higher = (name for name in unlisted if is_step_name(name) and number_in(name) > step.number)
    return [f"the index of {name} is missing" for name in sorted(higher)]


def _is_checkpoint_file(name: str) -> bool:
    return name.lower().endswith(file_types.CHECKPOINTS) or bool(formats.by_suffix(records.checkpoint_name(name)))


def foreign_checkpoints_after(run: Run, step: Step | None) -> list[str]:
    """Describes another trainer's checkpoints in the directory. With a `step`, only higher numbers count."""
    own = {*run.names, *run.orphans}
    own.update(filter(None, map(fs.claimed_name, run.listing.files)))
    names = {*run.listing.files, *run.listing.directories} - ({state_file.NAME} if run.state else set())
    foreign = {each.record for each, details in run.known.items() if details.is_foreign}
    found = [
        name
        for name in names
        if not name.startswith(".")
        and (name in foreign or _is_checkpoint_file(name) or _SOUNDS_SAVED.fullmatch(name))
        and (formats.whole_of(name) or records.checkpoint_name(name)) not in own
    ]
    if step:
        found = [name for name in found if (match := _NUMBERED.fullmatch(name)) and int(match[1]) > step.number]
    return [f"it holds {some(sorted(found), 3)}, which a manager does not restore"] if found else []


def checkpoint_at(directory: Location) -> list[str]:
    """Gives a sentence that says so if the path is the prefix of one checkpoint, and otherwise none."""
    with contextlib.suppress(PermissionError):  # credentials may cover only what is below it
        if not directory.is_root and fs.find(directory.plus(f"{formats.DEFAULT.record_suffix}")):
            return ["it is the prefix of one checkpoint, which tensor_io.load opens"]
    return []
