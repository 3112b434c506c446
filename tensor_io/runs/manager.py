"""`CheckpointManager`."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import numbers
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from filesystems import internal as fs
from filesystems.errors import DataLossError, InvalidArgumentError, OpError
from filesystems.internal import (
    Closing,
    Lock,
    PathArg,
    described,
    locate_expanded,
    reporting,
    require_meant,
    require_options,
    require_type,
)

from .. import formats
from ..core.notices import some, warn
from ..core.tensors import snapshot
from ..distributed.group import as_group
from ..distributed.meeting import Meeting
from ..formats.extras import Extras
from ..read.catalog import listed
from ..read.loading import LOAD_OPTIONS
from ..storage import pointer, sequencing
from ..storage.notes import Notes
from ..storage.scanning import Scanner, no_more
from ..storage.steps import Run, Step, step_name
from ..write import saving
from ..write.plan import PLAN_OPTIONS, Plan
from ..write.reusing import Reuse
from . import editing
from .background import BackgroundJob
from .restoring import Agree, Restorer, load_step
from .retention import Options, Retention, best_of, prune

_SAVE_OPTIONS = ("metadata", "files", "object_graph", *PLAN_OPTIONS)


class _Default(enum.Enum):
    REMEMBERED = "what the run remembers"

    def __repr__(self) -> str:
        return "<remembered>"


REMEMBERED: Any = _Default.REMEMBERED


class CheckpointManager(Closing):
    """Saves and restores the steps of a training run. Creating one touches nothing.

    "Latest" and "last" follow the order of commits, not of step numbers. It keeps every step unless it has
    `max_to_keep`. Then it keeps that many of the last, the `keep_best` best by `best_metric` (1 and "min" unless
    given), and multiples of `keep_every`. The run remembers each of these five options until it is given anew. With a
    `group`, every member makes the same calls to `save` and `restore`. With `dedupe`, a step shares the shards of the
    one before in which nothing has changed.
    """

    _read = staticmethod(load_step)  # the Trainer's callback writes a step's files out instead

    def __init__(
        self,
        directory: PathArg,
        *,
        max_to_keep: int | None = REMEMBERED,
        keep_best: int = REMEMBERED,
        best_metric: str | None = REMEMBERED,
        best_mode: str = REMEMBERED,
        keep_every: int | None = REMEMBERED,
        format: str | None = None,
        group: Any = None,
        dedupe: bool = False,
    ) -> None:
        self._directory = locate_expanded(directory).absolute()
        with reporting("open", self._directory):
            if not self._directory.path:
                raise InvalidArgumentError("the directory's path is empty")
            require_meant(directory)
            values = (max_to_keep, keep_best, best_metric, best_mode, keep_every)
            fields = zip(dataclasses.fields(Retention), values, strict=True)
            self._given_options = {field.name: value for field, value in fields if value is not REMEMBERED}
            Retention.of(self._given_options)  # which refuses a bad value
            if dedupe and group is not None:
                raise InvalidArgumentError("dedupe cannot be used with group")
            self._format = formats.named(format) if format else formats.DEFAULT
        self._group = as_group(group)
        self._scanner = Scanner(self._directory)
        self._reuse = Reuse() if dedupe else None
        on_damage = self._reuse.doubt if self._reuse else lambda: None
        self._restorer = Restorer(self._directory, self._scanner, self._read, on_damage)
        self._job: BackgroundJob | None = None

    def _policy(self, run: Run) -> Options:
        return run.remembered_options | self._given_options

    def _require_whole_policy(self) -> None:
        """Looks at the run only if the given options need its `best_metric`, or take that away."""
        given = self._given_options
        if not given.get("best_metric") and given.get("keep_best", "best_metric" in given):
            Retention.of(self._policy(self._scanner.scan(no_more))).require_metric()

    def _noted(self) -> Run:
        """For answers that pins and added metrics bear on."""
        if (run := self._scanner.scan()).notes_fault:
            warn(f"{run.notes_fault}; so no pin or added metric shows")
        return run

    def steps(self) -> list[int]:
        """The committed steps, oldest commit first. One whose index is damaged is left out."""
        return list(self._scanner.scan().intact)

    def latest_step(self) -> int | None:
        """The step that `restore` would try first; None for a run with no checkpoint yet."""
        steps = self._restorer.resumable(self._scanner.scan(no_more))
        numbers = [step.number for step in steps if not step.damage]
        if steps and not numbers:
            cause = DataLossError(f"every step is damaged: {steps[-1].damage}")
            raise described(cause, "find the latest step of", self._directory)
        return numbers[-1] if numbers else None

    def best_step(self) -> int | None:
        policy = self._policy(run := self._noted())
        if run.steps:
            self._warn_of_missing_metric(run, Retention.of(policy))
        return best.number if (best := best_of(run, policy)) else None

    def pinned_steps(self) -> list[int]:
        return [number for number, step in self._noted().intact.items() if step.is_pinned]

    def _warn_of_missing_metric(self, run: Run, retention: Retention) -> None:
        if retention.is_metric_missing(run.steps):
            given = list({name: None for step in run.steps for name in step.metrics})
            others = f"only {some(given)}" if given else "or any other"
            outcome = "none is best or pruned" if retention.keep_best else "none is best"
            warn(f"{self._directory}: no step has the best_metric {retention.best_metric!r}, {others}, so {outcome}")

    def metrics(self) -> dict[int, dict[str, float]]:
        """Each step's metrics, in the order of `steps`."""
        return {number: dict(step.metrics) for number, step in self._noted().intact.items()}

    def path(self, step: int) -> str:
        """Where a committed step is, for `open`, `convert` and the like."""
        return self._restorer.find(step).location.url

    def add_metrics(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Adds to a committed step's metrics, or replaces some, from any process. They count for `keep_best`."""
        with self._editing("add metrics to"):
            scores = _check_metrics(metrics)
            self._annotate(
                step, lambda notes, it: notes.metrics.setdefault((it.number, it.sequence), {}).update(scores)
            )

    def pin(self, step: int) -> None:
        """Once this returns, nothing prunes or deletes the step until it is unpinned."""
        with self._editing("pin a step of"):
            self._annotate(step, lambda notes, it: notes.pinned.add(it.number))

    def unpin(self, step: int) -> None:
        """The next save prunes it, if retention does not keep it."""
        with self._editing("unpin a step of"):
            editing.unpin(self._directory, self._scanner, _check_step(step))

    def delete(self, step: int) -> None:
        """Removes a step that is not pinned, damaged or not."""
        with self._editing("delete a step of"):
            editing.delete(self._directory, self._scanner, _check_step(step))

    def _editing(self, operation: str) -> reporting:
        self.wait()  # the step may be the one in flight
        return reporting(operation, self._directory)

    def _annotate(self, step: int, change: Callable[[Notes, Step], object]) -> None:
        editing.annotate(self._directory, self._scanner, _check_step(step), change)

    def save(
        self,
        step: int,
        state: Any,
        *,
        metrics: Mapping[str, Any] | None = None,
        blocking: bool = True,
        **save_options: Any,
    ) -> None:
        """Commits a step, then prunes. It first waits for a save in flight, and raises that save's error.

        With `blocking=False` it returns once the state is copied. `save_options` are those of `tensor_io.save`.
        """
        self.wait()
        with saving.telling(self._group, self._directory):
            require_options(save_options, _SAVE_OPTIONS)
            number, scores = _check_step(step), _check_metrics({} if metrics is None else metrics)
            self._require_whole_policy()
            location = self._directory.child(step_name(number, self._format.suffix))
            save_options |= {"format": self._format.name, "dedupe": self._reuse is not None}
            plan = saving.prepare(location, state, self._group, **save_options)
            if not blocking:
                plan.tensors, plan.dask_arrays = snapshot(plan.tensors), {}
        plan.run, plan.has_seen_directory = self._directory, self._scanner.has_seen_files
        called_at = sequencing.now()
        plan.late_extras = lambda: self._place_in_run(location.name, number, scores, called_at, durable)
        plan.after_commit = lambda: self._tidy(location.name, durable)
        durable = plan.durable
        if blocking:
            self._write(plan)
        else:
            fs.connect(self._directory)
            self._job = BackgroundJob(lambda: self._write(plan))

    def _write(self, plan: Plan) -> None:
        if self._reuse is None:
            return saving.write(plan, self._group)
        latest = next(reversed(self._scanner.scan(no_more).intact.values()), None)
        self._reuse.write(plan, latest.location if latest else None)

    def _place_in_run(self, name: str, number: int, metrics: dict[str, float], called_at: int, durable: bool) -> Extras:
        pointer.unlist(self._directory, run := self._scanner.scan(no_more), name, durable)
        more: dict[str, Any] = {"policy": self._policy(run)}
        if pointer.is_someone_elses(self._directory, run):
            more["spares_state_file"] = True
        return sequencing.place_after(run, number, metrics, called_at, **more)

    def _tidy(self, just_saved: str, durable: bool) -> None:
        def find_expired(run: Run) -> list[Step]:
            if run.notes_fault:
                warn(f"{run.notes_fault}; nothing is pruned meanwhile")
                return []
            retention = Retention.of(self._policy(run))
            is_overfull = len(run.steps) > (retention.max_to_keep or len(run.steps))
            if is_overfull or any(step.metrics for step in run.steps):
                self._warn_of_missing_metric(run, retention)
            return retention.expired(run.steps, just_saved)

        def deciding(run: Run) -> list[Step]:
            return [step for step in Retention.of(self._policy(run)).deciding(run.steps) if not step.version]

        def tidy(lock: Lock) -> None:
            expired = find_expired(run := self._scanner.scan(deciding, coming=just_saved))
            pointer.write(self._directory, run, lock, expired, just_saved, durable)
            try:
                prune(self._directory, run, lock, expired, durable)
            except OpError as error:
                warn(f"{just_saved} is saved, but old files were not removed; the next save tries again: {error}")

        pointer.with_lock(self._directory, tidy)

    def wait(self) -> None:
        """Waits for a save in flight, and raises its error."""
        if self._job is not None:
            self._job.wait()
            self._job = None

    def close(self) -> None:
        self.wait()

    def restore(self, step: int | None = None, **load_options: Any) -> tuple[int, Any] | None:
        """(step, state) for the newest intact step, or None for a run with no checkpoint yet.

        It passes over a damaged step with a warning, and raises if all are damaged. An outage or a denial raises.
        A `step` that is asked for has no fallback. `load_options` are those of `tensor_io.load`.
        """
        self.wait()
        with self._agreement() as agree:
            with reporting("restore", self._directory):
                _check_load_options(load_options)
            return self._restorer.restore(step, load_options, agree)

    @contextlib.contextmanager
    def _agreement(self) -> Iterator[Agree]:
        if self._group is None:
            yield lambda mine, decide: decide([mine])
            return
        with Meeting(self._group, "restore", self._directory) as meeting:
            yield meeting.agree

    def watch(
        self, *, interval: float = 5.0, timeout: float | None = None, skip_existing: bool = False, **load_options: Any
    ) -> Iterator[tuple[int, Any]]:
        """Yields (step, state) for each commit, in order, until none has come for `timeout` seconds.

        A step that is pruned before it is read is passed over, and a damaged one is too, with a warning. Neither
        changes any target of `into`.
        """
        with reporting("watch", self._directory):
            _check_load_options(load_options)
            require_type("interval", interval, numbers.Real, "a number of seconds")
            require_type("timeout", timeout, numbers.Real | None, "a number of seconds")
        return self._restorer.watch(skip_existing, interval, timeout, load_options)

    def __repr__(self) -> str:
        return f"CheckpointManager({str(self._directory)!r})"


def _check_load_options(options: dict[str, Any]) -> None:
    require_options(options, LOAD_OPTIONS)
    options["names"] = listed(options.get("names"))  # several steps may be loaded with them


def _check_step(step: Any) -> int:
    with contextlib.suppress(TypeError):
        if (number := operator.index(step)) >= 0:
            return number
    raise InvalidArgumentError(f"a step is an integer of at least 0, not {step!r}")


def _check_metrics(metrics: Mapping[str, Any]) -> dict[str, float]:
    require_type("metrics", metrics, Mapping, "a dict of numbers")
    scores = {}
    for name, value in metrics.items():
        try:
            scores[str(name)] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise InvalidArgumentError(f"the metric {name!r} is not a number: {value!r}") from error
    return scores
