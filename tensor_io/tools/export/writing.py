"""Checks that a folder can take a planned export, and writes it."""

from __future__ import annotations

import collections

from filesystems import internal as fs
from filesystems.errors import AlreadyExistsError, FailedPreconditionError

from ...core.notices import some, warn
from ...formats.shared import model_folder
from ...formats.shared.model_folder import ADAPTER
from ...frameworks import hugging_face
from ...storage import records
from .. import in_place
from ..convert import ConvertReport
from ..models import files as model_files
from ..models import target
from ..models.bases import local_base
from .plan import ONTO_BASE, ExportPlan


def require_room(plan: ExportPlan) -> None:
    """Refuses a folder where the export would harm its source or its base, or mix with an earlier model."""
    folder, base = plan.folder, local_base(plan.model.adapter_config)
    if base and not (plan.is_in_own_directory and not plan.is_merge) and fs.is_same(base, folder):
        raise FailedPreconditionError(ONTO_BASE)
    adapter = plan.model.adapter
    if plan.is_in_own_directory and adapter and not fs.is_same(adapter.whole.reader.location.parent, folder):
        raise FailedPreconditionError("that would replace its default adapter: export to another directory")
    if not plan.options.overwrite:
        taken = [name for name in plan.files if fs.find(model_files.below(folder, name))]
        taken += [file for name in plan.outputs for file in records.candidates(name) if file in plan.present]
        if taken:
            raise AlreadyExistsError(f"the directory has {some(taken)} already")
    for reader in {id(each): each for each in plan.sources}.values():
        for name in plan.files:
            in_place.require_apart(model_files.below(folder, name), reader)
    kept = plan.model.files.keys() if plan.is_in_own_directory and not plan.is_merge else set()
    target.require_nothing_in_the_way(folder, plan.present - kept, plan.files, plan.outputs)
    extras = plan.outputs[ADAPTER].extras if ADAPTER in plan.outputs else {}
    if noted := hugging_face.trained_in(hugging_face.records_within(extras, None)):
        target.require_same_tokens(folder, plan.present - kept - plan.files.keys(), noted["config"])


def write(plan: ExportPlan) -> ConvertReport:
    """Writes what was planned, and gives the report.

    The weights go first, and what only serves training goes last.
    """
    names = sorted(plan.files, key=model_folder.is_training_state)
    if plan.outputs:
        # Reading a side file verifies it. That comes first, so that damage leaves no new weights beside old files.
        for name in names:
            if not model_folder.is_training_state(name):
                collections.deque(plan.files[name].chunks(), maxlen=0)
    reports = [
        output.conversion.write(list(output.tensors.values()), output.extras) for output in plan.outputs.values()
    ]
    files = model_files.write({name: plan.files[name] for name in names}, plan.folder, plan.options.overwrite)
    if replaced := [name for name in plan.model.left_out if name in plan.model.source.files]:
        warn(f"{plan.model.source.path}: left out the side files {some(replaced)}, whose place its own tensors take")
    lacking = [each.left_out for each in reports] or [dict.fromkeys(plan.model.source.plain_values(), "a plain value")]
    stored = {name for output in plan.outputs.values() for name in output.weights.names}
    stored.update(plan.model.adapter.names if plan.model.adapter else ())  # which a merge has taken in
    return ConvertReport(
        [name for each in reports for name in each.written],
        {name: why for each in lacking for name, why in each.items() if name not in stored} | plan.left_out,
        [],
        [*map(str, files), *(file for each in reports for file in each.files)],
    )
