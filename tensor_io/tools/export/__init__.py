"""Implements `export`: `models.source` finds the model, `plan` lays out its folder, and `writing` writes that."""

from __future__ import annotations

import contextlib
from typing import Any

from filesystems.errors import InvalidArgumentError
from filesystems.internal import PathArg, Progress, locate_expanded, reporting, require_meant, rereading

from ...core import casting
from ...formats.shared import model_folder
from ...formats.shared.model_folder import MODEL
from ...read import views
from ...read.views import Rename
from ...storage.resolve import on_one_commit
from ...write.options import SaveOptions, Size
from ...write.plan import plan_for
from ..convert import ConvertReport
from ..models import target
from ..models.source import Step, choose_adapter, open_model, require_step
from . import writing
from .plan import ExportPlan


def export(
    source: PathArg,
    directory: PathArg,
    *,
    step: Step = None,
    subtree: str | None = None,
    rename: Rename = None,
    dtype: Any = None,
    weights_only: bool = False,
    adapter: str | None = None,
    merge_adapter: bool = False,
    base: PathArg | None = None,
    max_shard_size: Size = None,
    overwrite: bool = True,
    progress: Progress = None,
) -> ConvertReport:
    """Writes a folder for `from_pretrained` or for PEFT, from a run, a checkpoint or a model's directory.

    It has the weights as safetensors, and the side files. It refuses a folder in which files of an earlier model would
    change what it gives. The options that are not listed here are as for `convert`.

    Args:
        step: of a run: a number, "best" or "latest".
        subtree: the model's branch. By default a training state gives its "model" or its "state_dict".
        dtype: the type for all floats, which the configuration then names too.
        weights_only: leaves out the files that only serve to resume training, such as the optimizer's.
        adapter: the name of one of several. By default a PEFT model gives its active one.
        merge_adapter: folds a plain LoRA adapter into its base, and so gives a whole model.
        base: that base, if it is not in the source, and not where the adapter's configuration says.
    """
    folder = locate_expanded(directory).absolute()
    with reporting("export", locate_expanded(source), folder):
        require_meant(directory)
        require_step(step)
        views.require_rename(rename)
        if base is not None and not merge_adapter:
            raise InvalidArgumentError("base is the model to merge into, so it needs merge_adapter")
        cast_to = None if dtype is None else casting.float_type(dtype, "dtype")
        options = SaveOptions(overwrite=overwrite, max_shard_size=max_shard_size, progress=progress)
        plan_for(folder.child(MODEL), options)  # which refuses a bad option before anything is read

    def attempt() -> ConvertReport:
        with contextlib.ExitStack() as opened:
            with reporting("export", locate_expanded(source), folder):
                own, given = on_one_commit([source, base]) if base else (source, None)
                model = open_model(own, opened, step, subtree, rename, adapter, target.config_in(folder))
                has_only_a_named_one = len(model.adapter_names()) == 1 and not (model.base or model.adapter)
                if merge_adapter or (has_only_a_named_one and (cast_to or weights_only)):
                    choose_adapter(model, None, opened)
                plan = ExportPlan(model, folder, options, cast_to)
                if weights_only:
                    plan.leave_out(list(filter(model_folder.is_training_state, plan.files)), "it only serves to resume")
                if merge_adapter:
                    plan.plan_merged(given, opened)
                else:
                    plan.plan_as_stored()
                writing.require_room(plan)
            return writing.write(plan)

    return rereading(attempt)
