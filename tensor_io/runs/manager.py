"""`CheckpointManager`."""

from __future__ import annotations

import contextlib
import operator
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from filesystems import operations
from filesystems.errors import AbortedError, DataLossError, InvalidArgumentError, NotFoundError, OpError
from filesystems.failures import reporting
from filesystems.paths import PathArg
from filesystems.registry import locate

from .. import formats, saving, state_file
from ..formats.base import Extras
from ..loading import load
from ..notices import warn
from ..tensors import snapshot
from ..verifying import verify
from .background import BackgroundJob
from .retention import Retention, prune, update_pointer
from .steps import Run, Scanner, Step, run_extras, step_name

_VANISHED = "it was pruned or replaced while it was being read"


class CheckpointManager:
    """Saves and restores the steps of a training run. Creating one touches nothing.

    "Latest" and "last" follow the order of commits, not of step numbers. It removes only checkpoints that a manager
    made: the last `max_to_keep` (None for all), the `keep_best` best by `best_metric`, and multiples of `keep_every`
    stay. With a `group`, every member makes the same calls to `save` and `restore`.
    """

    def __init__(
        self,
        directory: PathArg,
        *,
        max_to_keep: int | None = 5,
        keep_best: int = 0,
        best_metric: str | None = None,
        best_mode: str = "min",
        keep_every: int | None = None,
        format: str | None = None,
        group: Any = None,
    ) -> None:
        self._directory = locate(directory).absolute()
        with reporting("open", self._directory):
            if not self._directory.path:
                raise InvalidArgumentError("the directory's path is empty")
            self._retention = Retention(max_to_keep, keep_best, best_metric, best_mode, keep_every)
            self._format = formats.named(format or "bundle")
        self._group = saving.as_group(group)
        self._scanner = Scanner(self._directory)
        self._job: BackgroundJob | None = None
        self._is_connected = False

    def _intact(self) -> dict[int, Step]:
        steps = [step for step in self._scanner.scan().steps if not step.damage]
        newest = {step.number: step for step in steps}
        return {step.number: step for step in steps if newest[step.number] is step}

    def steps(self) -> list[int]:
        """The committed steps, oldest commit first. One whose index is damaged is left out."""
        return list(self._intact())

    def latest_step(self) -> int | None:
        return next(reversed(self._intact()), None)

    def best_step(self) -> int | None:
        return next((step.number for step in self._retention.best_first(list(self._intact().values()))), None)

    def metrics(self) -> dict[int, dict[str, float]]:
        """Each step's metrics, in the order of `steps`."""
        return {number: dict(step.metrics) for number, step in self._intact().items()}

    def path(self, step: int) -> str:
        """Where a committed step is, for `open`, `convert` and the like."""
        return self._find(self._scanner.scan(), step).location.url

    def _find(self, run: Run, number: int) -> Step:
        for step in reversed(run.steps):
            if step.number == number:
                return step
        raise NotFoundError(
            f"restore {self._directory}: there is no step {number}, only {[s.number for s in run.steps]}"
        )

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
        with reporting("save", self._directory):
            number, scores = _check_step(step), _check_metrics(metrics or {})
        location = self._directory.child(step_name(number, self._format.suffix))
        plan = saving.prepare(location, state, self._group, format=self._format.name, **save_options)
        plan.late_extras = lambda: self._place_in_run(number, scores)
        plan.after_commit = lambda: self._tidy(location.name, durable)
        durable = plan.durable
        if blocking:
            saving.write(plan, self._group)
            return
        if self._directory.head and not self._is_connected:
            # A driver's first request starts threads, which early 3.12 refuses once the main thread has ended.
            with contextlib.suppress(OpError):
                operations.is_directory(self._directory)
            self._is_connected = True
        plan.tensors, plan.dask_arrays = snapshot(plan.tensors), {}
        self._job = BackgroundJob(lambda: saving.write(plan, self._group))

    def _place_in_run(self, number: int, metrics: dict[str, float]) -> Extras:
        steps = self._scanner.scan().steps
        theirs = [step.location.name for step in steps if step.sequence is None and not step.damage]
        # The clock only keeps a number from being used again after the record that had it was damaged.
        sequence = max([time.time_ns() // 1000, *(step.sequence + 1 for step in steps if step.sequence is not None)])
        return run_extras(number, sequence, metrics, theirs[-1] if theirs else None)

    def _tidy(self, just_saved: str, durable: bool) -> None:
        run, expired = update_pointer(self._directory, self._scanner, self._retention, just_saved, durable)
        try:
            prune(self._directory, run, expired, durable)
        except OpError as error:
            warn(f"{just_saved} is saved, but old files were not removed; the next save tries again: {error}")

    def wait(self) -> None:
        """Waits for a save in flight, and raises its error."""
        if self._job is not None:
            self._job.wait()
            self._job = None

    def close(self) -> None:
        self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def restore(self, step: int | None = None, **load_options: Any) -> tuple[int, Any] | None:
        """(step, state) for the newest intact step, or None for a run with no checkpoint yet.

        It passes over a damaged step with a warning, and raises if all are damaged. An outage or a denial raises.
        A `step` that is asked for has no fallback. `load_options` are those of `tensor_io.load`.
        """
        self.wait()
        with self._agreement() as agree:
            while True:
                candidates = agree(None, lambda _: self._candidates(step))
                faults: list[str] = []
                for number, name, record, damage in candidates:
                    state, fault = (None, damage) if damage else self._try_load(name, record, load_options)
                    fault = agree(fault, lambda faults: next(filter(None, faults), None))
                    if fault is None:
                        for each in faults:
                            warn(f"passed over a damaged checkpoint, and restored step {number}: {each}")
                        return number, state
                    if fault == _VANISHED:
                        break
                    faults.append(fault)
                else:
                    if not faults:
                        return None
                    which = "every step is" if step is None else f"step {step} is"
                    raise DataLossError("\n  ".join([f"restore {self._directory}: {which} damaged", *faults]))

    @contextlib.contextmanager
    def _agreement(self) -> Iterator[Callable[[Any, Callable[[list[Any]], Any]], Any]]:
        """Gives `agree(mine, decide)`: what one member decides from everyone's values."""
        if self._group is None:
            yield lambda mine, decide: decide([mine])
            return
        from ..distributed.meeting import Meeting

        with Meeting(self._group, "restore", self._directory) as meeting:
            yield meeting.agree

    def _candidates(self, number: int | None) -> list[tuple[int, str, str, str | None]]:
        run = self._scanner.scan()
        steps = run.steps[::-1] if number is None else [self._find(run, number)]
        if not steps and run.state:
            latest = state_file.base_name(run.state.latest)
            if any(name.startswith(latest + ".") for name in run.listing.files):
                raise DataLossError(
                    f"restore {self._directory}: the index of its latest checkpoint, {latest}, is missing"
                )
            if elsewhere := state_file.follow(self._directory, run.state.latest):
                raise NotFoundError(
                    f"restore {self._directory}: its latest checkpoint is in another directory: {elsewhere}"
                )
        return [(step.number, step.location.name, step.record, step.damage) for step in steps]

    def _try_load(self, name: str, record: str, options: dict[str, Any]) -> tuple[Any, str | None]:
        """The state, or what proved that the step cannot give one."""
        location = self._directory.child(name)
        try:
            # A strict load of an older step overwrites every target; any other could leave this one's bytes behind.
            is_partial = options.get("names") is not None or not options.get("strict", True)
            if options.get("into") is not None and is_partial and not (report := verify(location)):
                raise DataLossError(str(report))
            return load(location, **options), None
        except KeyError:  # a name that was asked for
            raise
        except (DataLossError, NotFoundError, AbortedError) as error:
            if isinstance(error, AbortedError) or operations.find(self._directory.child(record)) is None:
                return None, _VANISHED
            return None, error.message

    def watch(
        self, *, interval: float = 5.0, timeout: float | None = None, skip_existing: bool = False, **load_options: Any
    ) -> Iterator[tuple[int, Any]]:
        """Yields (step, state) for each commit, in order, until none has come for `timeout` seconds.

        A step that is pruned before it is read is passed over, and a damaged one is too, with a warning.
        """
        seen = set(self._scanner.scan().steps) if skip_existing else set()
        return self._watch(seen, interval, timeout, load_options)

    def _watch(
        self, seen: set[Step], interval: float, timeout: float | None, options: dict[str, Any]
    ) -> Iterator[tuple[int, Any]]:
        def identity(step: Step) -> object:
            return step.sequence or (step.record, step.version)  # a replaced record keeps its sequence

        known = set(map(identity, seen))
        idle_since = time.monotonic()
        while True:
            for step in self._scanner.scan().steps:
                if identity(step) not in known:
                    known.add(identity(step))
                    state, fault = (
                        (None, step.damage) if step.damage else self._try_load(step.location.name, step.record, options)
                    )
                    if fault is None:
                        yield step.number, state
                    elif fault != _VANISHED:
                        warn(f"passed over the damaged step {step.number}: {fault}")
                    idle_since = time.monotonic()
                    break  # look again: the evaluator may have taken long
            else:
                left = interval if timeout is None else idle_since + timeout - time.monotonic()
                if left <= 0:
                    return
                time.sleep(min(interval, left))

    def __repr__(self) -> str:
        return f"CheckpointManager({str(self._directory)!r})"


def _check_step(step: Any) -> int:
    with contextlib.suppress(TypeError):
        if (number := operator.index(step)) >= 0:
            return number
    raise InvalidArgumentError(f"a step is an integer of at least 0, not {step!r}")


def _check_metrics(metrics: Mapping[str, Any]) -> dict[str, float]:
    scores = {}
    for name, value in metrics.items():
        try:
            scores[str(name)] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InvalidArgumentError(f"the metric {name!r} is not a number: {value!r}") from error
    return scores
