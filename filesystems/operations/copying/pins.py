"""Keeps the commands that work on whole directories from harming a run's pinned steps. It only reads the pins."""

from __future__ import annotations

import collections
import contextlib
import json
import posixpath
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping

from ...core.failures import described
from ...core.location import Location
from ...errors import DataLossError, FailedPreconditionError, OpError
from ...streams.reading import RandomAccessFile, read_bytes
from .. import layouts
from ..layouts import PIN_FILE
from ..trees import walking


def _numbers_in(content: bytes, file: Location) -> set[int]:
    try:
        return set(map(int, json.loads(content)["pinned"]))
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
        cause = "it is malformed: mend it, or remove it and lose the pins and added metrics"
        raise described(DataLossError(cause), "read", file) from error


def _pinned_steps(pin_file: Location, neighbours: Iterable[str]) -> set[layouts.StepName]:
    """Gives the pinned steps that have a file among `neighbours`.

    Where a manager has saved a step of that number, another name with the same number is no step.
    """
    numbers = _numbers_in(read_bytes(pin_file), pin_file)
    steps = {step for step in map(layouts.step_of, neighbours) if step and step.number in numbers}
    managed = {step for step in steps if layouts.base_name(step.stem) == layouts.OUR_STEM}
    managed_numbers = {step.number for step in managed}
    return managed | {step for step in steps if step.number not in managed_numbers}


def _needed_by(top: Location, pinned: set[layouts.StepName], names: Iterable[str]) -> dict[layouts.StepName, int]:
    """The steps that a pinned patch needs, each with that patch's number."""
    needed: dict[layouts.StepName, int] = {}
    for record in names:
        if (step := layouts.step_of(record)) and step in pinned and layouts.kind_of(record) is layouts.Kind.BUNDLE:
            with contextlib.suppress(DataLossError, FileNotFoundError), RandomAccessFile(top.child(record)) as file:
                needed |= dict.fromkeys(filter(None, map(layouts.step_of, layouts.needs_of(record, file))), step.number)
    return needed


def has_any(pin_file: Location) -> bool:
    """Whether a pin file pins any step."""
    return bool(_numbers_in(read_bytes(pin_file), pin_file))


def _refusal(run: Location, number: int, outcome: str) -> FailedPreconditionError:
    remedy = f"tensor_io.CheckpointManager({str(run)!r}).unpin({number})"
    return FailedPreconditionError(
        f"step {number} of {run} is pinned, and would {outcome}; unpin it first, by {remedy}"
    )


def _raise_unless_passed_over(error: OpError) -> None:
    if not walking.is_passed_over(error):
        raise error


def require_no_pins(top: Location) -> None:
    """Refuses to let a directory be removed or moved if a run in it, at any depth, has a pinned step."""
    for directory, listing, _ in walking.descend(top, follows=walking.never, on_error=_raise_unless_passed_over):
        if PIN_FILE in listing.files:
            pinned = _pinned_steps(directory.location.child(PIN_FILE), listing.files)
            if pinned:
                raise _refusal(directory.location, min(pinned).number, "go")


def _runs_among(present: Collection[str], others: Collection[str] = ()) -> dict[str, list[str]]:
    """Each pin file that is `present`, with the names of either kind that are beside it."""
    pin_files = [name for name in present if layouts.base_name(name) == PIN_FILE]
    if not pin_files:
        return {}
    by_directory: dict[str, list[str]] = collections.defaultdict(list)
    for name in {*present, *others}:
        by_directory[posixpath.dirname(name)].append(name)
    return {pin_file: by_directory[posixpath.dirname(pin_file)] for pin_file in pin_files}


def pinned_among(top: Location, present: Collection[str], wanted: Container[str]) -> Iterator[str]:
    """Yields those `wanted` of the tree's files that belong to a pinned step, or to one that a pinned patch needs."""
    for pin_file, names in _runs_among(present).items():
        if steps := {name: step for name in names if name in wanted and (step := layouts.step_of(name))}:
            pinned = _pinned_steps(top.child(pin_file), names)
            pinned.update(_needed_by(top, pinned, names))
            yield from (name for name in steps if steps[name] in pinned)


def require_pins_kept(
    top: Location,
    present: Collection[str],
    written: Collection[str],
    deleted: Collection[str],
    incoming: Mapping[str, tuple[bytes, Location]],
    is_mirrored: Callable[[str], bool] = lambda name: False,
) -> None:
    """Refuses changes to the tree `top` that would replace or delete a pinned step, or take its pin away.

    Args:
        present: the tree's files, by their names within it.
        written, deleted: the files that are about to be.
        incoming: the content and the place of those of the source's pin files that are among `written`.
        is_mirrored: whether a pin file is only the copy of the source's, which then has the last word on its pins.
    """
    for pin_file, names in _runs_among(present, written).items():
        file = top.child(pin_file)
        # A shard that comes or goes changes nothing by itself: its record would.
        replacing = [name for name in names if name in written and (name in present or not layouts.records_of(name))]
        replaced = set(filter(None, map(layouts.step_of, replacing)))
        removing = [name for name in names if name in deleted and not layouts.records_of(name)]
        removed = set(filter(None, map(layouts.step_of, removing)))
        if not (replaced or removed or pin_file in written or pin_file in deleted):
            continue
        pinned = _pinned_steps(file, [name for name in names if name in present])
        remaining = {step.number for step in pinned}  # the pins that there will be afterwards
        if pin_file in incoming:
            remaining = _numbers_in(*incoming[pin_file]) if pinned else set()
        elif pin_file in deleted:
            remaining = set()
        follows_source = pin_file not in deleted and is_mirrored(pin_file)
        needed = _needed_by(top, pinned, names) if (replaced or removed) and not follows_source else {}
        if needed_but_lost := needed.keys() & (replaced | removed):
            step = next(iter(needed_but_lost))
            raise _refusal(file.parent, needed[step], f"lose step {step.number}, of which it is a patch")
        for step in sorted(pinned):
            if step in removed and step not in replaced and (step.number in remaining or not follows_source):
                raise _refusal(file.parent, step.number, "be deleted")
            if step in replaced and not follows_source:
                raise _refusal(file.parent, step.number, "be replaced")
            if step.number not in remaining and not follows_source:
                raise _refusal(file.parent, step.number, "lose its pin")
