"""Writes a Trainer's step back as the folder that it was, to resume from. Unlike `export`, it changes nothing."""

from __future__ import annotations

from filesystems.internal import Location

from ...formats.shared import model_folder
from ...formats.shared.model_folder import ADAPTER, ADAPTER_CONFIG, CONFIG, MODEL
from ...read.catalog import Catalog
from ...write.options import SaveOptions
from ...write.plan import plan_for
from ..convert import Conversion
from . import files as model_files

# A step's metrics: which step was the best when it was saved; and for one that was, how many have been, with it.
BEST, RECORDS = "best_step", "times_bettered"


def write_folder(source: Location, folder: Location) -> list[str]:
    """Writes a step's files into `folder`, and gives their names: none, if the step has no side files."""
    with Catalog(source) as step:
        files = model_files.of_checkpoint(step.files)
        model_files.write(files, folder)
        if step.is_nested or not files or any(map(model_folder.is_own_weights, files)):
            return list(files)
        # A conversion has changed the tensors' names or types, so the files that held them are gone.
        homes: dict[str, dict[str, str]] = {}
        for name in step.keys:
            is_adapters = ADAPTER_CONFIG in files and (CONFIG not in files or name.startswith("base_model."))
            homes.setdefault(ADAPTER if is_adapters else MODEL, {})[name] = name
        for file, names in homes.items():
            conversion = Conversion(step, None, plan_for(folder.child(file), SaveOptions()), names, tensors_only=True)
            conversion.write(conversion.tensors([]), {})
        return [*files, *homes]
