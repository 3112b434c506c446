"""Implements `CheckpointCallback`, which commits the Trainer's folders as a run's steps, and fetches them again."""

from __future__ import annotations

import socket
import tempfile
from typing import Any

from transformers import TrainerCallback

from filesystems import Path, gfile
from filesystems import internal as fs
from filesystems.errors import DataLossError, FailedPreconditionError, InvalidArgumentError, NotFoundError
from filesystems.internal import Location, PathArg, described, locate_expanded

from ...core.notices import warn
from ...formats.shared.model_folder import is_own_weights
from ...runs.manager import REMEMBERED, CheckpointManager
from ...storage.run_index.steps import number_in
from ...tools.models.files import below
from ...tools.models.steps import BEST, write_folder
from .folders import folder_of
from .job import Job
from .training import Training


class _Fetching(CheckpointManager):
    """A manager whose restore writes a step's files into `directory`. With None, it only helps choose the step."""

    directory: Location | None = None

    def _read(self, step: Any, options: object, when_verified: object = None) -> None:
        if self.directory is None:
            return
        folder = folder_of(self.directory, number_in(step.name))
        # Hidden until all is verified, so that the Trainer never takes half a folder for its latest.
        staging = self.directory.child(fs.staging_name(folder.name))
        try:
            if not (names := write_folder(step, staging)):
                raise described(InvalidArgumentError("it holds no folder of a Trainer's"), "fetch", step)
            if not fs.find(folder):
                return fs.rename(staging, folder, overwrite=False, directories=True)
            for name in set(filter(is_own_weights, fs.list_dir(folder).files)).difference(names):
                fs.delete_file(folder.child(name))  # an earlier attempt's single file would outrank this set
            for name in names:
                fs.create_dirs(below(folder, name).parent)
                fs.rename(below(staging, name), below(folder, name))
        finally:
            if fs.find(staging):
                gfile.rmtree(staging.url)


class CheckpointCallback(TrainerCallback):  # type: ignore[misc]
    """For `Trainer(callbacks=[...])`: commits each finished checkpoint folder as a step of the run at `url`.

    It keeps every step unless it has `max_to_keep`; then that many of the last, multiples of `keep_every`, and the
    Trainer's best. The run remembers both options, as a manager's. `dedupe` is a manager's too. `blocking=False` copies
    the folder into memory, and uploads it meanwhile. `timeout` is the longest that one rank waits for another's
    transfer. Each trial of a hyperparameter search is a run below `url`, named as its folder is.

    Several processes need a torch.distributed process group. Without one, it gives FAILED_PRECONDITION at the start.
    """

    def __init__(
        self,
        url: PathArg,
        *,
        max_to_keep: int | None = REMEMBERED,
        keep_every: int | None = REMEMBERED,
        dedupe: bool = False,
        blocking: bool = True,
        timeout: float = 3600,
    ) -> None:
        self._options: dict[str, Any] = {"max_to_keep": max_to_keep, "keep_every": keep_every, "dedupe": dedupe}
        CheckpointManager(url, **self._options)  # which refuses a bad value
        self._url = locate_expanded(url).absolute().url  # Ray runs each trial in another working directory
        self._blocking, self._timeout = blocking, timeout
        self._temporary: tempfile.TemporaryDirectory[str] | None = None
        self._training: Training | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Ray pickles the Trainer for each trial. Only the settings go along, and no credential."""
        return vars(self) | {"_url": Path(self._url), "_temporary": None, "_training": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _url=fs.as_text(state["_url"]))

    def _wait(self) -> None:
        if self._training:
            self._training.manager.wait()

    def _end(self) -> None:
        """Waits for a save in flight, and frees its buffers."""
        if self._training:
            self._training.manager.close()

    def _begin(self, args: Any, state: Any) -> Training:
        try:
            self._end()  # the last training may have ended in an error, with a save in flight
        finally:
            self._training = None
        self._training = Training(args, state, locate_expanded(self._url), self._options, self._timeout)
        return self._training

    def _fetch(self, job: Job, url: str, step: int | None, directory: PathArg) -> str | None:
        """Downloads a step, or the latest, and gives its folder.

        The first rank on each machine fetches for the rest.
        """
        host = socket.gethostname()
        places = job.gather((host, locate_expanded(directory).absolute().url))
        first, home = next((number, path) for number, (its_host, path) in enumerate(places) if its_host == host)
        run = _Fetching(url, group=job.group(self._timeout))
        run.directory = locate_expanded(home) if job.rank == first else None
        restored = run.restore(step)
        return restored and folder_of(home, restored[0]).url

    def fetch_latest(self, directory: PathArg | None = None) -> str | None:
        """Downloads the newest intact checkpoint, and gives its folder for `resume_from_checkpoint`; None if none.

        By default the folder is in a temporary directory, which goes at the next save. Every rank calls this.
        """
        job = Job.of()
        self._wait()
        if directory is None:
            self._temporary = self._temporary or tempfile.TemporaryDirectory(prefix="tensorenv-")
            directory = self._temporary.name
        return self._fetch(job, self._url, None, directory)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Finds this training's run, and fetches the best checkpoint, which the Trainer expects to find at the end.

        If that is damaged or gone, it gives FAILED_PRECONDITION with `load_best_model_at_end`, and otherwise warns.
        """
        training = self._begin(args, state)
        if training.has_disk:
            training.leftovers.note(training.directory, state.global_step)
            if training.trial:  # see `on_epoch_end`
                training.leftovers.note(training.output, state.global_step)
        best = training.manager.metrics().get(state.global_step, {}).get(BEST) if state.global_step else None
        has_it = state.best_model_checkpoint and gfile.isdir(state.best_model_checkpoint)
        if not all(training.job.gather(has_it)) and best is not None:
            try:
                state.best_model_checkpoint = self._fetch(training.job, training.run, int(best), training.directory.url)
            except (DataLossError, NotFoundError) as error:
                lost = f"the Trainer's best checkpoint, step {int(best)}, could not be fetched"
                if args.load_best_model_at_end:
                    advice = "copy an intact one into the run, or resume with load_best_model_at_end=False"
                    cause = f"{lost}, so training could end on another model: {advice}\n  {error}"
                    raise described(FailedPreconditionError(cause), "resume from", training.run) from error
                training.lost_best = int(best)
                warn(f"{lost}: {error}")

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Commits the folder that the Trainer has just written, as the step of that number."""
        training = self._training or self._begin(args, state)  # it may have been added while training ran
        training.commit(state.global_step, training.directory, state, kwargs.get("model"), self._blocking)
        if self._temporary and not training.trial:  # after a search, the fetched folder is still to be used
            self._temporary.cleanup()
            self._temporary = None

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Commits a checkpoint that the Trainer has written on SIGTERM, of which it tells no callback.

        It writes that within its last step, or after it.
        """
        training = self._training
        if not (training and control.should_training_stop and getattr(args, "enable_jit_checkpoint", False)):
            return
        directory = training.output if training.trial else training.directory  # that one goes to no trial's folder
        for step in (state.global_step, state.global_step - 1):
            is_new = step > training.last_step and training.leftovers.is_written(folder_of(directory, step))
            if training.job.gather(is_new)[0]:
                training.commit(step, directory, state, kwargs.get("model"), self._blocking)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Commits any checkpoint that was written on SIGTERM, and waits for a save in flight."""
        self.on_epoch_end(args, state, control, **kwargs)
        self._end()
        self._training = None
