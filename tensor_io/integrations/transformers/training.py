"""Follows one call of `Trainer.train`, and saves its folders as the steps of one run."""

from __future__ import annotations

import contextlib
import math
import socket
from typing import Any

from filesystems import internal as fs
from filesystems.errors import DataLossError, FailedPreconditionError
from filesystems.internal import Location, described, locate_expanded

from ...frameworks import hugging_face
from ...read.catalog import Catalog
from ...runs.manager import CheckpointManager
from ...storage.run_index.steps import number_in
from ...tools.models.files import below
from ...tools.models.steps import BEST, RECORDS
from .folders import STATE_FILE, Leftovers, folder_of
from .job import Job
from .trials import Trial, find_output

_TRIAL = "trial"  # in the metadata of a trial's step, its id


def _run_of(trial: Trial, root: Location) -> Location:
    """Gives a trial's run. `hp_name` may give two trials one name, and the later then has its id added."""
    run = below(root, trial.name)
    manager = CheckpointManager(run.url)
    if steps := manager.steps():
        with Catalog(locate_expanded(manager.path(steps[-1]))) as catalog:
            if catalog.metadata().get(_TRIAL) != trial.id:
                return below(root, f"{trial.name}-{trial.id}")
    return run


class _Saving(CheckpointManager):
    """A manager whose steps can be given extras, since a folder is saved without its model."""

    def add_to_steps(self, extras: dict[str, Any]) -> None:
        """Sets the extras that each later save stores."""
        self._saver.extras = extras


class Training:
    """The folders that a training writes, and the run that they go to. Every rank makes one."""

    def __init__(self, args: Any, state: Any, root: Location, options: dict[str, Any], timeout: float) -> None:
        self.job = Job.of(args)
        self.directory, self.trial = find_output(args, state)
        self.output = locate_expanded(args.output_dir).absolute()
        self.run = root.url
        if self.trial:
            self.run = self.job.gather(_run_of(self.trial, root).url)[0]
        places = self.job.gather((socket.gethostname(), self.directory.url))
        # One rank looks at each disk. Containers may have one host name, and XLA may give no local index.
        self.has_disk = places.index(places[self.job.rank]) == self.job.rank or args.local_process_index == 0
        self.leftovers = Leftovers()
        self.last_step = state.global_step
        # The Trainer forgets a best step that it lacks. The run must not, or a later resume would not be refused.
        self.lost_best: int | None = None
        self._options: dict[str, Any] = options | {"group": self.job.group(timeout)}
        self._keeps_best = False
        # It stays from save to save, since it knows which of the shards that it shares need no second check.
        self.manager = _Saving(self.run, **self._options)

    def _best_step(self, state: Any) -> int | None:
        """Gives the number of the Trainer's best step, or None.

        It is None also for a trial's best, which a training that resumes from that trial has in no step of its run.
        """
        if not state.best_model_checkpoint:
            return self.lost_best
        best = locate_expanded(state.best_model_checkpoint).absolute()
        is_a_trials = state.is_hyper_param_search and best.parent.url != self.directory.url
        return None if is_a_trials and fs.is_inside(best, self.output) else number_in(best.name)

    def _own_files(self, folder: Location) -> dict[str, Location]:
        """This rank's share of the folder's files. It refuses, on every rank, a folder that is not whole."""
        self.job.gather(None)  # so that each has written its random state
        found = self.leftovers.written_in(folder) if self.has_disk else {}
        names_by_rank = self.job.gather(list(found))
        if not any(STATE_FILE in names for names in names_by_rank):
            cause = f"it has no {STATE_FILE}, so the run is left as it is: let the Trainer finish its folder first"
            raise described(FailedPreconditionError(cause), "commit", folder)
        taken = {name for names in names_by_rank[: self.job.rank] for name in names}  # machines may share a disk
        return {name: file for name, file in found.items() if name not in taken}

    def _is_anothers(self, best: int) -> bool:
        """Whether the run's step of that number is not the Trainer's folder, as when two trainings share the run."""
        if self.job.rank or not fs.find(state := folder_of(self.directory, best).child(STATE_FILE)):
            return False
        path = locate_expanded(self.manager.path(best))
        with contextlib.suppress(DataLossError, FileNotFoundError), Catalog(path) as stored:
            return STATE_FILE in stored.files and stored.files.read(STATE_FILE) != fs.read_bytes(state)
        return False  # damage to an earlier step must not stop this one's save

    def _mark_best(self, best: int, step: int) -> dict[str, float]:
        """Has the run keep the Trainer's best step. Gives what the new `step` needs in its metrics for that."""
        known = self.job.gather(self.manager.metrics() if self.job.rank == 0 else None)[0]
        if best != step and (best not in known or self.job.gather(self._is_anothers(best))[0]):
            return {RECORDS: math.nan}  # which is never best. A run in which no step has the metric prunes none.
        highest = max([0, *(each.get(RECORDS, 0) for each in known.values())])
        if best != step and 0 < highest == known[best].get(RECORDS):
            return {}
        record = {RECORDS: highest + 1.0}
        if not self._keeps_best:  # from here on the run remembers it
            self.manager.close()
            self.manager = _Saving(self.run, best_metric=RECORDS, best_mode="max", **self._options)
            self._keeps_best = True
        if best == step:
            return record
        # It was evaluated after its save, as at the end of an epoch, or the training has gone back to it.
        if self.job.rank == 0:
            with contextlib.suppress(DataLossError):  # of the run's notes, which has been warned of and stops pruning
                self.manager.add_metrics(best, record)
        return {}

    def commit(self, step: int, directory: Location, state: Any, model: Any, blocking: bool) -> None:
        """Saves the folder that the Trainer has written for this step."""
        self.manager.wait()
        files = self._own_files(folder_of(directory, step))
        metrics: dict[str, float] = {}
        if (best := self.job.gather(self._best_step(state))[0]) is not None:  # another machine may lack its folder
            metrics[BEST] = best
            metrics |= self._mark_best(best, step)
        metadata = {_TRIAL: self.trial.id} if self.trial else None
        self.manager.add_to_steps(hugging_face.extras_of_folder(model))
        self.manager.save(step, {}, files=files, metrics=metrics, metadata=metadata, blocking=blocking)
        self.last_step = step
