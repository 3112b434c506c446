"""Finds where a Trainer writes its checkpoints, which in a hyperparameter search differs for each trial."""

from __future__ import annotations

import inspect
import os
import sys
from typing import Any, NamedTuple

from transformers import Trainer

from filesystems.errors import FailedPreconditionError
from filesystems.internal import Location, locate_expanded


class Trial(NamedTuple):
    """One training of a hyperparameter search."""

    name: str  # of its directory: `run-<id>`, or what `hp_name` gave
    id: str  # as in `BestRun.run_id`


def _calling_trainer(state: Any) -> Any:
    """Finds the Trainer on the call stack, or None.

    A callback is given neither the Trainer nor the trial, and the state has no trial's id.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        caller = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
        if isinstance(caller, Trainer) and caller.state is state:
            return caller
    return None


def _id_of(trainer: Any) -> str:
    if trainer.hp_search_backend == "ray":
        return str(sys.modules["ray.tune"].get_context().get_trial_id())
    if trainer.hp_search_backend == "wandb":
        return str(sys.modules["wandb"].run.id)
    return str(trainer._trial.number)


def _name_below(output: Location, directory: Location) -> str:
    """Gives a trial's directory relative to `output`, without any `..`.

    `hp_name` may give a path. One that leads out of `output_dir` must not lead out of the callback's URL.
    """
    parts = os.path.relpath(directory.path, output.path).split(os.sep)
    return "/".join(part for part in parts if part not in (os.curdir, os.pardir))


def find_output(args: Any, state: Any) -> tuple[Location, Trial | None]:
    """Gives the directory for this training's `checkpoint-N` folders, and the trial, if it is one of a search.

    The state alone would mislead: a plain training that resumes from a trial's folder inherits its name and its flag.
    """
    output = locate_expanded(args.output_dir).absolute()
    if trainer := _calling_trainer(state):
        directory = locate_expanded(trainer._get_output_dir(trainer._trial)).absolute()
        if trainer.hp_search_backend is None or trainer._trial is None:
            return directory, None
        trial_id = _id_of(trainer)
        return directory, Trial(_name_below(output, directory) or f"run-{trial_id}", trial_id)
    if not state.is_hyper_param_search:
        return output, None
    if not state.trial_name:
        cause = "CheckpointCallback cannot tell this trial's folder, since no Trainer is calling it"
        raise FailedPreconditionError(f"{cause}: give hyperparameter_search an hp_name")
    directory = output.child(state.trial_name)
    return directory, Trial(_name_below(output, directory), state.trial_name)
