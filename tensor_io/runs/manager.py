"""`CheckpointManager`: the public face of a run. `saver`, `restoring` and `editing` do its work."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import numbers
from collections.abc import Iterator
from typing import Any, SupportsIndex, Unpack, overload

from filesystems import Path
from filesystems import internal as fs
from filesystems.errors import (
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    OpError,
)
from filesystems.internal import (
    Closing,
    PathArg,
    locate_expanded,
    reporting,
    require_meant,
    require_type,
)

from .. import formats
from ..core.notices import warn
from ..distributed.group import GroupArg, as_group
from ..distributed.rendezvous import Meeting
from ..formats import FormatName
from ..read.load import load_with
from ..read.options import LoadKeywords, LoadOptions
from ..read.together import Agree
from ..storage.run_index import run_metadata
from ..storage.run_index.scanning import RunIndex
from ..storage.run_index.steps import Run
from ..write.options import StepKeywords
from . import editing, tiers
from .mirror.saver import MirroringSaver
from .restoring import Restorer
from .retention import BestMode, Retention, retention_of
from .saver import Metrics, Saver, check_metrics, check_step


class _Default(enum.Enum):
    REMEMBERED = "what the run remembers"

    def __repr__(self) -> str:
        return "<remembered>"


REMEMBERED: Any = _Default.REMEMBERED
_OF_ONE_PROCESS = ("_saver", "_index", "_indexes", "_restorer")


class CheckpointManager(Closing):
    """Saves and restores the steps of a training run. Creating one touches nothing.

    "Latest" and "last" follow the order of commits, not of step numbers. It keeps every step unless it has
    `max_to_keep`. Then it keeps that many of the last, the `keep_best` best by `best_metric` (1 and "min" unless
    given), and multiples of `keep_every`. The run remembers each of these five options until it is given anew. With a
    `group`, every member makes the same calls to `save` and `restore`. With `dedupe`, a step shares the shards of the
    one before in which nothing has changed.

    `mirror` is a second, durable run: another manager, whose retention holds there, or a URL. Steps go there in the
    background, and `restore` takes the newest of either run.
    """

    _read = staticmethod(load_with)  # the Trainer's callback writes a step's files out instead

    def __init__(
        self,
        directory: PathArg,
        *,
        max_to_keep: int | None = REMEMBERED,
        keep_best: int = REMEMBERED,
        best_metric: str | None = REMEMBERED,
        best_mode: BestMode = REMEMBERED,
        keep_every: int | None = REMEMBERED,
        format: FormatName | None = None,
        group: GroupArg = None,
        dedupe: bool = False,
        mirror: CheckpointManager | PathArg | None = None,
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
            self._format = formats.named(format) if format else formats.DEFAULT
        self._mirror = mirror if isinstance(mirror, CheckpointManager | None) else CheckpointManager(mirror)
        if self._mirror:
            with reporting("open", self._directory):
                self._require_usable(self._mirror)
        self._group = as_group(group)
        self._start_idle(dedupe)

    def _require_usable(self, mirror: CheckpointManager) -> None:
        if mirror._mirror:
            raise InvalidArgumentError("its mirror has a mirror of its own, and a run has at most two tiers")
        if mirror._directory.url.rstrip("/") == self._directory.url.rstrip("/"):
            raise InvalidArgumentError("the mirror is the run's own directory")
        if mirror._format not in (formats.DEFAULT, self._format):
            raise InvalidArgumentError(
                f"a step keeps its format in the mirror: give format={mirror._format.name!r} here"
            )

    def _start_idle(self, dedupe: bool) -> None:
        """Makes all that belongs to one process."""
        settings = (self._directory, self._given_options, self._format, self._group, dedupe)
        if self._mirror:
            mirrors = Saver(self._mirror._directory, self._mirror._given_options, self._format, None, dedupe)
            self._saver: Saver = MirroringSaver(*settings, mirrors)
            self._indexes = [self._saver.index, mirrors.index]
        else:
            self._saver = Saver(*settings)
            self._indexes = [self._saver.index]
        self._index = self._saver.index
        self._restorer = Restorer(self._saver, self._indexes, self._read)

    @property
    def mirror(self) -> CheckpointManager | None:
        """The manager of the second tier, if there is one."""
        return self._mirror

    def __getstate__(self) -> dict[str, Any]:
        """Its settings. The directory goes as a `Path`, which gives its credentials only to multiprocessing."""
        with reporting("pickle the manager of", self._directory):
            if self._saver.job is not None:
                raise FailedPreconditionError("a background save may be in flight: call wait() first")
            if self._group is not None:
                raise FailedPreconditionError("its group belongs to this process: make the manager in the worker")
        settings = {name: value for name, value in vars(self).items() if name not in _OF_ONE_PROCESS}
        directory = Path(fs.url_with_options(self._directory))
        dedupe = self._saver.reuse is not None
        return settings | {"_directory": directory, "_format": self._format.name, "dedupe": dedupe}

    def __setstate__(self, state: dict[str, Any]) -> None:
        dedupe = state.pop("dedupe")
        vars(self).update(state, _directory=fs.locate(state["_directory"]), _format=formats.named(state["_format"]))
        self._start_idle(dedupe)

    # Saving

    def save(
        self,
        step: SupportsIndex,
        state: Any,
        *,
        metrics: Metrics | None = None,
        blocking: bool = True,
        **save_options: Unpack[StepKeywords],
    ) -> None:
        """Commits a step, then prunes. It first waits for a save in flight, and raises that save's error.

        With `blocking=False` it returns once the state is copied, into buffers that the manager keeps until `close`.
        `save_options` are those of `tensor_io.save`. It refuses to replace a pinned step.
        """
        self._saver.save(step, state, metrics, blocking, save_options)

    @property
    def is_busy(self) -> bool:
        """Whether a background save is in flight, for which the next `save` would wait."""
        return self._saver.is_busy

    def wait(self) -> None:
        """Waits for a save in flight, and then until the mirror has the newest step. It raises their errors."""
        try:
            self._saver.wait()
        except Exception:
            with contextlib.suppress(Exception):  # the steps before it may still reach the mirror
                self._saver.wait_for_mirror()
            raise
        self._saver.wait_for_mirror()

    def close(self) -> None:
        """Waits as `wait` does, and frees the buffers of background saves. The manager can still be used."""
        try:
            self.wait()
        except OpError:
            self._saver.give_up()
            raise
        finally:
            self._saver.close()

    # Restoring

    @overload
    def restore(
        self, step: SupportsIndex, *, finite: bool = False, **load_options: Unpack[LoadKeywords]
    ) -> tuple[int, Any]: ...
    @overload
    def restore(
        self, step: SupportsIndex | None = None, *, finite: bool = False, **load_options: Unpack[LoadKeywords]
    ) -> tuple[int, Any] | None: ...
    def restore(
        self, step: SupportsIndex | None = None, *, finite: bool = False, **load_options: Unpack[LoadKeywords]
    ) -> tuple[int, Any] | None:
        """(step, state) for the newest intact step, or None for a run with no checkpoint yet.

        It passes over a damaged step with a warning, and raises if all are damaged. An outage or a denial raises,
        in either tier. With `finite`, a step counts as damaged if any of its tensors holds NaN or Inf.
        A `step` that is asked for has no fallback. `load_options` are those of `tensor_io.load`.
        """
        with self._agreement() as agree:
            with reporting("restore", self._directory):
                options = LoadOptions.of(load_options)
            return self._restorer.restore(step, options, agree, finite)

    @contextlib.contextmanager
    def _agreement(self) -> Iterator[Agree]:
        """Waits for a save in flight, and gives the way in which the ranks decide during one restore."""
        if self._group is None:
            self._saver.wait()
            yield lambda mine, decide: decide([mine])
            return
        with Meeting(self._group, "restore", self._directory) as meeting:
            try:
                self._saver.wait()
            except BaseException as error:  # a rank may be dead, so do not wait to tell them all
                meeting.call_off(error)
                raise
            yield meeting.agree

    def watch(
        self,
        *,
        interval: float = 5.0,
        timeout: float | None = None,
        skip_existing: bool = False,
        **load_options: Unpack[LoadKeywords],
    ) -> Iterator[tuple[int, Any]]:
        """Yields (step, state) for each commit, in order, until none has come for `timeout` seconds.

        A step that is pruned before it is read is passed over, and a damaged one is too, with a warning. Neither
        changes any target of `into`.
        """
        with reporting("watch", self._directory):
            options = LoadOptions.of(load_options)
            require_type("interval", interval, numbers.Real, "a number of seconds")
            require_type("timeout", timeout, numbers.Real | None, "a number of seconds")
        return self._restorer.watch(skip_existing, interval, timeout, options)

    # Asking

    def steps(self) -> list[int]:
        """The first tier's committed steps, oldest commit first. One whose index is damaged is left out."""
        return [step.number for step in self._index.scan(thorough=True).intact()]

    def latest_step(self) -> int | None:
        """The step that `restore` would try first, in either tier; None for a run with no checkpoint yet."""
        runs = [index.scan() for index in self._indexes]
        with reporting("find the latest step of", self._directory):
            placed = tiers.resumable_in(runs)
            recent = [(step, runs[tier].recent[step]) for step, tier, _ in placed if step in runs[tier].recent]
            readable = [step for step, details in recent if not details.damage]
            if recent and not readable:
                raise DataLossError(f"every step is damaged: {recent[-1][1].damage}")
        return readable[-1].number if readable else None

    def best_step(self) -> int | None:
        """The best step of either tier by `best_metric`; None if no step has that."""
        runs = [self._scan_with_metadata(index) for index in self._indexes]
        retention = retention_of(runs[0], self._given_options)
        if self._mirror and not retention.best_metric:
            retention = retention_of(runs[1], self._mirror._given_options)
        if len(runs) == 1 and retention.is_metric_missing(runs[0]):
            retention.warn_of_missing_metric(runs[0])
        metrics = tiers.metrics_in(runs) if self._mirror else _metrics_of(runs[0])
        return next(iter(retention.best_first(metrics)), None)

    def pinned_steps(self) -> list[int]:
        """The pinned steps, in the order of `steps`."""
        run = self._scan_with_metadata(self._index)
        return [step.number for step in run.intact() if step.number in run.pinned]

    def metrics(self) -> dict[int, dict[str, float]]:
        """Each step's metrics, in the order of `steps`."""
        if (run := self._index.scan(thorough=True)).metadata_fault:  # which must not stop a Trainer's saves
            warn(f"{run.metadata_fault}; so no added metric shows")
        return _metrics_of(run)

    @staticmethod
    def _scan_with_metadata(index: RunIndex) -> Run:
        """Scans a run for an answer that would be wrong without its pins and added metrics."""
        if (run := index.scan(thorough=True)).metadata_fault:
            raise run.metadata_fault
        return run

    def path(self, step: SupportsIndex) -> str:
        """Where a committed step is, for `open`, `convert` and the like, in the tier that has its last commit."""
        with reporting("find a step of", self._directory):
            return self._saver.tier_with(step).scan().find(step).location.url

    # Editing

    def add_metrics(self, step: SupportsIndex, metrics: Metrics) -> None:
        """Adds to a committed step's metrics, or replaces some, from any process. They count for `keep_best`."""
        with self._editing("add metrics to"):
            editing.add_metrics(self._saver.tier_with(number := check_step(step)), number, check_metrics(metrics))
        self._saver.note_edit()

    def pin(self, step: SupportsIndex) -> None:
        """Once this returns, nothing prunes or deletes the step until it is unpinned. The mirror gets it too."""
        with self._editing("pin a step of"):
            editing.pin(self._saver.tier_with(number := check_step(step)), number)
        self._saver.note_edit()

    def unpin(self, step: SupportsIndex) -> None:
        """Lifts a pin, in both tiers. The next save prunes the step, if retention does not keep it."""
        with self._editing("unpin a step of"), self._saver.uploading:
            number = check_step(step)
            for index in self._tiers_with(number):
                editing.unpin(index, number)

    def delete(self, step: SupportsIndex) -> None:
        """Removes a step that is not pinned, damaged or not, from both tiers."""
        with self._editing("delete a step of"), self._saver.uploading:
            number = check_step(step)
            if self._mirror and tiers.is_rolled_back([index.scan() for index in self._indexes]):
                cause = "it is rolled back by hand, and without this step the other tier might no longer show that"
                raise FailedPreconditionError(f"{cause}: save a step first")
            indexes = self._tiers_with(number)
            if len(indexes) > 1 and number in self._index.scan().pinned:
                raise run_metadata.pinned_error(self._directory, number)
            for index in reversed(indexes):  # or after a crash between the two, a restore would bring it back
                editing.delete(index, number)
        self._saver.note_edit(deleted=number)

    def _tiers_with(self, number: int) -> list[RunIndex]:
        """Those that have this step or its pin, or else the first."""
        runs = {index: index.scan() for index in self._indexes} if self._mirror else {}
        return [index for index, run in runs.items() if run.has_step(number) or number in run.pinned] or [self._index]

    def _editing(self, operation: str) -> reporting:
        self._saver.wait()  # the step may be the one in flight
        return reporting(operation, self._directory)

    def __repr__(self) -> str:
        return f"CheckpointManager({str(self._directory)!r})"


def _metrics_of(run: Run) -> dict[int, dict[str, float]]:
    return {step.number: run.metrics(step) for step in run.intact()}
