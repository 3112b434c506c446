"""Saves the steps of one run, one at a time. A save has three stages, and a crash between any two leaves a sound run:

1. Save: commit the step, which stores its own place in the order. From here on it is the latest.
2. Announce: name it in the `checkpoint` file, and take the expired steps off the list there.
3. Prune: remove those steps.

The last two hold the run's lock, so that no step is pruned once `pin` has returned.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, SupportsFloat, SupportsIndex, TypeAlias

from filesystems import internal as fs
from filesystems.errors import AbortedError, AlreadyExistsError, InvalidArgumentError
from filesystems.internal import Location, Lock, require_type, rereading

from ..core.staging import Staging
from ..distributed.group import Group
from ..distributed.rendezvous import Meeting
from ..formats.shared.base import WritableFormat
from ..formats.shared.extras import Extras
from ..storage.run_index import pointer, run_metadata, sequencing
from ..storage.run_index.scanning import RunIndex
from ..storage.run_index.steps import Run, Step, step_name
from ..write import saving
from ..write.dedupe import Reuse
from ..write.options import SaveOptions, StepKeywords
from ..write.plan import Plan
from .background import BackgroundJob, staged
from .pruning import prune
from .retention import Options, retention_of

Metrics: TypeAlias = Mapping[str, SupportsFloat]  # which any framework's scalar is


class Saver:
    """The saving half of a manager. The savers of a mirrored run and of a `Publisher` extend it.

    Args:
        options: the retention options that were given, which go on top of those that the run remembers.

    Attributes:
        extras: what each step stores besides its own.
    """

    prunes_patches = False  # whether it may replace a published version, and so lose the patches that need it

    def __init__(
        self, directory: Location, options: Options, format: WritableFormat, group: Group | None, dedupe: bool
    ) -> None:
        self.directory, self.options, self.format, self.group = directory, options, format, group
        self.index = RunIndex(directory)
        self.reuse = Reuse() if dedupe else None
        self.staging = Staging()
        self.extras: Extras = {}
        # Held for each upload to a mirror, and by an edit that must not meet one.
        self.uploading: AbstractContextManager[object] = contextlib.nullcontext()
        self.job: BackgroundJob | None = None  # the last background save, until someone has waited for it

    def save(
        self, step: SupportsIndex, state: Any, metrics: Metrics | None, blocking: bool, save_options: StepKeywords
    ) -> None:
        """Saves one step after waiting for the save before it. `CheckpointManager.save` documents the arguments."""
        meeting = Meeting(self.group, "save", self.directory) if self.group else None
        with saving.telling(meeting):
            earlier_error = self._wait_in(meeting)
            try:
                with saving.describing(self.directory):
                    plan = self._plan(step, state, metrics, blocking, save_options)
                if blocking:
                    self._write(plan, meeting)
                else:
                    self._start_writing(plan, meeting)
            except Exception as error:
                if earlier_error:
                    error.add_note(f"The save before it has failed too: {earlier_error}")
                raise
        if earlier_error:
            raise earlier_error

    @property
    def is_busy(self) -> bool:
        """Whether a background save is in flight."""
        return self.job is not None and self.job.is_running

    def wait(self) -> None:
        """Waits for a save in flight, and raises its error."""
        if self.job is not None:
            self.job.wait()
            self.job = None

    def wait_for_mirror(self) -> None:
        """Waits until the run's mirror, if it has one, lacks nothing."""

    def note_edit(self, deleted: int | None = None) -> None:
        """Says that a step has been pinned, given metrics or `deleted`, which the mirror must learn."""

    def give_up(self) -> None:
        """Says that the mirror has had its last try, so that an exit need not make another."""

    def close(self) -> None:
        """Frees what it keeps between saves."""
        self.staging.free()

    def scan_tiers(self, thorough: bool = False) -> list[Run]:
        """A scan of the run, and then one of its mirror, if it has one."""
        return [self.index.scan(thorough=thorough)]

    def tier_with(self, number: SupportsIndex) -> RunIndex:
        """The index of the tier that has the last commit of this step."""
        return self.index

    def _wait_in(self, meeting: Meeting | None) -> Exception | None:
        """`wait`, at the start of a save. A group saves despite the earlier save's error, which this gives back.

        Other ranks may have raised it already, and begun this save. If it failed too, they would call off the next.
        """
        try:
            self.wait()
        except Exception as error:
            if meeting and not isinstance(error, TimeoutError):  # after which a rank is most likely dead
                return error
            if meeting:
                meeting.call_off(AbortedError(f"its last save failed: {error}"))
            raise
        return None

    # 1. Save

    def _plan(
        self, step: SupportsIndex, state: Any, metrics: Metrics | None, blocking: bool, save_options: StepKeywords
    ) -> Plan:
        """Checks the arguments, and makes the plan of a step that takes its place in the run and then prunes it."""
        dedupe = self.reuse is not None
        options = SaveOptions.from_keywords(save_options, StepKeywords, format=self.format.name, dedupe=dedupe)
        number, scores = check_step(step), check_metrics({} if metrics is None else metrics)
        self._require_whole_policy()
        name = step_name(number, self.format.suffix)
        plan = saving.prepare(self.directory.child(name), state, self.group, options)
        if not blocking and self.group and not plan.format.holds_slices:
            cause = f"a group's save of {plan.format.name} runs collectives, which would meet the training's own"
            raise InvalidArgumentError(f"{cause}: give blocking=True, or save bundles")
        plan.extras |= self.extras
        called_at = sequencing.now()

        def place() -> Extras:
            return self.place_in_run(self.index.scan(), name, number, scores, called_at, options)

        plan.run, plan.has_seen_directory = self.directory, self.index.has_seen_files
        plan.late_extras = functools.partial(rereading, place)
        plan.after_commit = functools.partial(self.announce_and_prune, name, options.durable)
        return plan

    def _require_whole_policy(self) -> None:
        """Refuses `keep_best` without a `best_metric`. It reads the run only if the given options may cause that."""
        given = self.options
        # An empty `best_metric` that is given may take the metric from a `keep_best` that the run remembers.
        may_keep_best = given.get("keep_best", "best_metric" in given)
        if may_keep_best and not given.get("best_metric"):
            retention_of(self.index.scan(), given).require_metric()

    def _start_writing(self, plan: Plan, meeting: Meeting | None) -> None:
        with saving.describing(self.directory):
            work = self._detached(plan, meeting)
            fs.connect(self.directory)
        self.job = BackgroundJob(work)

    def _detached(self, plan: Plan, meeting: Meeting | None) -> Callable[[], None]:
        """Copies the state now, and gives the work that writes the copy."""
        return staged(plan, self.staging, functools.partial(self._write, meeting=meeting))

    def _write(self, plan: Plan, meeting: Meeting | None) -> None:
        if self.group and meeting:
            from ..write.group import write_together

            write_together(plan, self.group, meeting, self.reuse, self.step_to_share)
        elif self.reuse:
            self.reuse.write(plan, self.step_to_share())
        else:
            saving.write(plan)

    def step_to_share(self) -> Location | None:
        """The step whose unchanged shards `dedupe` reuses."""
        run = self.index.scan()
        readable = run.readable(list(run.recent))
        return readable[-1].location if readable else None

    def place_in_run(
        self, run: Run, name: str, number: int, metrics: dict[str, float], called_at: int, options: SaveOptions
    ) -> Extras:
        """What a step stores of its run. The commit asks while it has the step's lock, and before the record."""
        require_free(run, number, options.overwrite)
        if not self.prunes_patches:
            run.require_unneeded(number)
        pointer.unlist(run, name, options.durable)
        more: dict[str, Any] = {"policy": sequencing.remembered_options(run) | self.options}
        if pointer.is_someone_elses(run):
            more["spares_state_file"] = True
        return sequencing.place_after(run, number, metrics, called_at, **more)

    # 2 and 3. Announce and prune

    def announce_and_prune(self, name: str, durable: bool) -> None:
        """Names the step that was just committed in the `checkpoint` file, and removes the expired steps."""

        def work(run: Run, lock: Lock) -> None:
            expired = self._expired(run, name)
            announce = functools.partial(pointer.announce, run, lock, name, expired, durable)
            prune(run, lock, expired, durable, first=announce)

        pointer.with_lock(self.index, work, just_saved=name)

    def _expired(self, run: Run, just_saved: str) -> list[Step]:
        return retention_of(run, self.options).expired(run, just_saved)


def require_free(run: Run, number: int, overwrite: bool) -> None:
    """Refuses to save a step of this number, if that would replace one which must stay."""
    if not run.has_step(number):  # in any format, since pruning would take its place
        return
    if not overwrite:
        raise AlreadyExistsError(f"step {number} exists, as {run.find(number).name}, and overwrite is off")
    if run.metadata_fault:
        raise run.metadata_fault
    would_be_lost = [number, *(patch.number for patch in run.patches_of(number))]
    if pinned := run.pinned.intersection(would_be_lost):
        raise run_metadata.pinned_error(run.directory, next(iter(pinned)))


def check_step(step: Any) -> int:
    """A user's step number, as an int."""
    with contextlib.suppress(TypeError):
        if (number := operator.index(step)) >= 0:
            return number
    raise InvalidArgumentError(f"a step is an integer of at least 0, not {step!r}")


def check_metrics(metrics: Mapping[str, Any]) -> dict[str, float]:
    """A user's metrics, as floats."""
    require_type("metrics", metrics, Mapping, "a dict of numbers")
    scores = {}
    for name, value in metrics.items():
        try:
            scores[str(name)] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise InvalidArgumentError(f"the metric {name!r} is not a number: {value!r}") from error
    return scores
