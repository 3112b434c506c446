"""Loads a run's newest intact step, alone or as a group."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, SupportsIndex, TypeAlias

from filesystems.errors import AbortedError, DataLossError, InvalidArgumentError, NotFoundError
from filesystems.internal import Location, described, logger, reporting, rereading

from ..core import ranks
from ..core.notices import warn
from ..distributed.group import place_in
from ..read.options import LoadOptions
from ..read.together import (
    MOST_TRIES,
    OTHER_VERSIONS,
    Agree,
    GroupLoad,
    OtherVersionsError,
    first_fault,
    other_versions_error,
)
from ..read.verifying import non_finite_in
from ..storage.run_index.scanning import RunIndex
from ..storage.run_index.steps import Details, Step
from . import tiers
from .saver import Saver
from .watching import VANISHED, Watcher

_log = logger(__name__)
WhenVerified: TypeAlias = Callable[[], object] | None
Read: TypeAlias = Callable[[Location, LoadOptions, WhenVerified], Any]  # as `load_with`


class _Candidate(NamedTuple):
    """A step that `restore` may try, as it passes between ranks."""

    number: int
    name: str
    version: str | None  # None if its record has yet to be read
    damage: str | None
    tier: int = 0
    sequence: float = 0  # equal for the same commit in both tiers


def _candidate(step: Step, details: Details | None) -> _Candidate:
    version, damage = (repr(details.version), details.damage) if details else (None, None)
    return _Candidate(step.number, step.name, version, damage)


def _may_leave_traces(options: LoadOptions) -> bool:
    """Whether bytes of a damaged step could stay in `into`. A strict load of the next overwrites every target."""
    return options.names is not None or not options.strict


class _PassedOver(Exception):
    """Some rank has found a fault in a step. Its text is the fault."""


class Restorer:
    """Loads a run's steps with `read`, and tells a damaged step from one that a writer has just pruned or replaced.

    `indexes` has the saver's own, and then its mirror's.
    """

    def __init__(self, saver: Saver, indexes: Sequence[RunIndex], read: Read) -> None:
        self._saver, self._indexes, self._read = saver, indexes, read
        self._group, self._directory = saver.group, saver.directory

    def restore(
        self, step: SupportsIndex | None, options: LoadOptions, agree: Agree, finite: bool
    ) -> tuple[int, Any] | None:
        """Loads that step, or else the newest intact one, and gives its number and state. None if there is no step.

        It tries the steps newest first, and starts again with a thorough scan if one has changed.
        """
        is_thorough, begun, disagreements = False, set[int](), 0
        non_finite: set[tuple[str, float]] = set()  # so that the mirror's copy of such a step is not read as well
        while True:
            faults: list[str] = []
            for found in map(_Candidate._make, agree(None, lambda _: self._candidates(step, is_thorough))):  # noqa: B023
                if finite and found.tier and (found.name, found.sequence) in non_finite:
                    continue
                if finite and (fault := self._why_not_finite(found, agree)):
                    non_finite.add((found.name, found.sequence))
                    faults.append(fault)
                    continue
                try:
                    state, fault = self._try_together(found, options, agree, begun)
                except InvalidArgumentError as error:
                    if faults and options.into is not None and not _may_leave_traces(options):
                        error.message += (
                            f"\nIt was tried for a damaged step, whose values into may now hold: {faults[0]}"
                        )
                    raise
                if fault is None:
                    for each in faults:
                        warn(f"passed over a damaged checkpoint, and restored step {found.number}: {each}")
                    return found.number, state
                if fault == OTHER_VERSIONS:
                    disagreements += 1
                if disagreements == MOST_TRIES:
                    raise described(other_versions_error(), "restore", self._directory)
                if fault in (VANISHED, OTHER_VERSIONS):
                    is_thorough = True
                    break
                _log.info("passing over step %d of %s: %s", found.number, self._directory, fault)
                faults.append(fault)
                self._on_damage()  # another rank may have found it
            else:
                if not faults:
                    return None
                which = "every step is" if step is None else f"step {step} is"
                cause = "\n  ".join([f"{which} damaged{' or not finite' if non_finite else ''}", *faults])
                raise described(DataLossError(cause), "restore", self._directory)

    def _candidates(self, number: SupportsIndex | None, is_thorough: bool) -> list[_Candidate]:
        """The steps to try, newest first."""

        def attempt() -> list[_Candidate]:
            runs = self._saver.scan_tiers(is_thorough)
            with reporting("restore", self._directory):
                placed = tiers.resumable_in(runs) if number is None else tiers.find_in(runs, number)
            return [
                _candidate(step, runs[tier].recent.get(step))._replace(tier=tier, sequence=min(sequence, sys.maxsize))
                for step, tier, sequence in reversed(placed)
            ]

        return rereading(attempt)

    def _location(self, step: _Candidate) -> Location:
        return self._indexes[step.tier].directory.child(step.name)

    def _on_damage(self) -> None:
        if self._saver.reuse:
            self._saver.reuse.doubt()

    def _why_not_finite(self, step: _Candidate, agree: Agree) -> str | None:
        """Names a tensor with NaN or Inf, if the step has one. Each rank looks at its share of the tensors."""
        share = slice(self._group.rank, None, self._group.size) if self._group else slice(None)
        found: list[str] = []
        with contextlib.suppress(NotFoundError):  # the load finds out why
            found = [] if step.damage else non_finite_in(self._location(step), share)
        first: str | None = agree(found[:1], lambda all: next(itertools.chain.from_iterable(all), None))
        return first and f"{self._location(step)} is not finite: {first}"

    def _try_together(
        self, step: _Candidate, options: LoadOptions, agree: Agree, begun: set[int]
    ) -> tuple[Any, str | None]:
        """`_try_load`, with the first fault that any rank has found.

        The ranks compare their templates, and then their faults twice: before any changes an object, or a target
        that a fallback might not overwrite, and at the end.
        """
        has_compared = False

        def anyones_fault(mine: str | None) -> str | None:
            found: str | None = agree((mine, together.version), first_fault)
            return found

        def compare(mine: str | None = None) -> None:
            nonlocal has_compared
            if not has_compared:  # a load starts again if its step is replaced
                has_compared = True
                together.settle()
                if fault := anyones_fault(mine):
                    raise _PassedOver(fault)

        together = GroupLoad(self._group, agree, compare, begun)
        try:
            with together.running():
                state, fault = self._try_load(step, options, compare if _may_leave_traces(options) else None)
            compare(fault)
        except _PassedOver as error:
            return None, str(error)
        except OtherVersionsError:
            return None, OTHER_VERSIONS
        return state, anyones_fault(fault)

    def _try_load(self, step: _Candidate, options: LoadOptions, when_verified: WhenVerified) -> tuple[Any, str | None]:
        """The state, or what proved that the step cannot give one."""
        if step.damage:
            return None, step.damage
        location = self._location(step)
        try:
            return self._read(location, options, when_verified), None
        except KeyError:  # a name that was asked for
            raise
        except (DataLossError, NotFoundError, AbortedError) as error:
            if self._has_changed(step):
                return None, VANISHED
            if isinstance(error, AbortedError):  # no writer is the cause, so starting again would never end
                raise
            self._on_damage()
            return None, error.message

    def _has_changed(self, step: _Candidate) -> bool:
        now = self._indexes[step.tier].scan(thorough=True).recent
        return not any(each.name == step.name and repr(now[each].version) == step.version for each in now)

    def watch(
        self, skip_existing: bool, interval: float, timeout: float | None, options: LoadOptions
    ) -> Iterator[tuple[int, Any]]:
        """Gives the number and state of each step as it comes, for `CheckpointManager.watch`."""

        def try_load(step: Step, details: Details) -> tuple[Any, str | None]:
            # It verifies first: a step that is passed over may have no successor for long, and `into` is in use.
            with ranks.acting_as(place_in(self._group)):
                return self._try_load(_candidate(step, details), options, lambda: None)

        watcher = Watcher(self._saver.index, try_load)
        if skip_existing:
            watcher.skip_existing()
        return watcher.follow(interval, timeout)
