"""Refuses to replace or remove a step that is pinned, or one that a patch needs."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable

from filesystems.errors import DataLossError, FailedPreconditionError, PermissionDeniedError
from filesystems.internal import Location, described, reporting

from .. import formats
from ..formats.bundle.patch import NEEDS_ITS_CHAIN
from . import records
from .run_index import run_metadata
from .run_index.scanning import RunIndex
from .run_index.steps import Run, Step, is_step_name, number_in, stem_of


def require_unpinned(locations: Iterable[Location], verb: str) -> None:
    """Refuses to `verb` any of these checkpoints, or files of checkpoints, that belongs to a pinned step.

    The number counts, whatever the format: a new `ckpt-1` would take the place of a pinned `ckpt-1.safetensors`.
    """
    for directory, group in by_directory(locations):
        named = {_checkpoint_of(each): each for each in group}
        with reporting(verb, directory):
            _require_unneeded(directory, named)
            pinned = run_metadata.read(directory).pinned if any(map(stem_of, named)) else set()
        if suspects := [name for name in named if number_in(name) in pinned]:
            run = RunIndex(directory).scan()
            for name in suspects:
                if _has_number_of_a_step(run, name):
                    raise described(run_metadata.pinned_error(directory, number_in(name)), verb, named[name])


def _publishers_run(directory: Location, names: Collection[str]) -> Run | None:
    """A scan of the directory, if some of these names in it may be a publisher's versions."""
    with contextlib.suppress(PermissionDeniedError, NotADirectoryError):  # credentials may cover only those names
        run = RunIndex(directory).scan() if any(map(is_step_name, names)) else None
        return run if run and any(details.is_published for details in run.recent.values()) else None
    return None


def _require_unneeded(directory: Location, names: Collection[str]) -> None:
    if run := _publishers_run(directory, names):
        for name in filter(is_step_name, names):
            run.require_unneeded(number_in(name), but=names)


def require_no_patches(locations: Iterable[Location], verb: str) -> None:
    """Refuses to `verb` checkpoints one by one, if any is a patch."""
    for directory, group in by_directory(locations):
        named = {each.name: each for each in group}
        if run := _publishers_run(directory, named):
            for step, details in run.details([step for step in run.steps if step.name in named]).items():
                if details.needs:
                    raise described(FailedPreconditionError(NEEDS_ITS_CHAIN), verb, named[step.name])


def require_saveable(location: Location) -> None:
    """Refuses a save that would replace a pinned step, or take its place. An export beside one does neither."""
    directory, name = location.parent, _checkpoint_of(location)
    number, fault = number_in(name), None
    try:
        if stem_of(name) is None or number not in run_metadata.read(directory).pinned:
            return
    except PermissionDeniedError:
        if not directory.backend.guarantees.real_directories:  # credentials may cover only this name, and so no run
            return
        raise
    except DataLossError as error:  # any step may be pinned
        fault = error
    run = RunIndex(directory).scan()
    if _has_number_of_a_step(run, name) and not _keeps_its_place(run, run.find(number), name):
        raise fault or run_metadata.pinned_error(directory, number)


def _checkpoint_of(file: Location) -> str:
    return formats.whole_of(file.name) or records.checkpoint_name(file.name)


def _has_number_of_a_step(run: Run, name: str) -> bool:
    """Whether a checkpoint of this name is a step of the run, or would compete with one for its number."""
    stems = {stem_of(step.name) for step in run.steps if step.number == number_in(name)}
    return stem_of(name) in stems or (bool(stems) and is_step_name(name))


def _keeps_its_place(run: Run, step: Step, newcomer: str) -> bool:
    """Whether the order of the run would still prefer this step to a plain save of its number."""
    details = run.details([step])[step]
    is_listed = step.name in run.listed and step.number <= number_in(run.listed[-1])
    is_placed = details.sequence is not None or is_listed
    return is_placed and not details.damage and newcomer not in (step.name, *run.listed)


def by_directory(locations: Iterable[Location]) -> list[tuple[Location, list[Location]]]:
    """Groups locations by their parent, and gives each parent with its group."""
    groups: dict[str, list[Location]] = {}
    for location in locations:
        groups.setdefault(location.parent.url, []).append(location)
    return [(group[0].parent, group) for group in groups.values()]
