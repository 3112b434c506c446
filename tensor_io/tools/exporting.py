"""`export`."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from filesystems import internal as fs
from filesystems.errors import AlreadyExistsError, InvalidArgumentError
from filesystems.internal import Location, PathArg, StagedFile, as_bytes, locate, reporting

from .. import formats
from ..core import casting, structure
from ..core.notices import some, warn, warn_of_unexpanded
from ..core.progress import Progress
from ..core.rereading import rereading
from ..read import assembly, narrowing
from ..read.catalog import Catalog
from ..read.narrowing import Rename
from ..storage import records
from ..write.plan import plan_for
from .converting import ConvertReport, write_converted

_WEIGHTS = "model.safetensors"
_USUAL_SUBTREES = ("model", "state_dict")


def below(directory: Location, name: str) -> Location:
    return functools.reduce(Location.child, name.split("/"), directory)


def write_files(catalog: Catalog, names: Iterable[str], directory: Location, overwrite: bool = True) -> list[Location]:
    """Each side file appears once it is whole and verified."""
    keys = {name: catalog.files[name] for name in names}
    streams, written = assembly.Streams(catalog.reader, keys.values()), []
    for name, key in keys.items():
        fs.create_dirs((target := below(directory, name)).parent)
        with StagedFile(target, overwrite=overwrite, size=catalog.reader.specs[key].nbytes) as file:
            for chunk in streams.chunks(key):
                file.append(as_bytes(chunk))
        written.append(target)
    for parent in {each.parent.path: each.parent for each in written}.values():
        fs.sync_dir(parent)
    return written


def _model_in(catalog: Catalog) -> str | None:
    """No `from_pretrained` would know the nested names of a whole training state, and some would only warn."""
    paths = (path for path, leaf in structure.leaves(catalog.tree) if isinstance(leaf, structure.Ref))
    if not (branches := list({str(path[0]): None for path in paths if len(path) > 1})):
        return None
    if usual := next(filter(branches.__contains__, _USUAL_SUBTREES), None):
        return usual
    raise InvalidArgumentError(f"it is nested: say with subtree which of {some(branches)} is the model")


def _is_weights(name: str) -> bool:
    return _WEIGHTS in (records.checkpoint_name(name), formats.whole_of(name))


def export(
    source: PathArg,
    directory: PathArg,
    *,
    subtree: str | None = None,
    rename: Rename = None,
    dtype: Any = None,
    max_shard_size: int | str | None = None,
    overwrite: bool = True,
    progress: Progress = None,
) -> ConvertReport:
    """Writes a folder for `from_pretrained`: `model.safetensors` and the side files, from a checkpoint or a run.

    Without `subtree`, a training state gives its "model" or its "state_dict". The other options are as for `convert`.
    """
    warn_of_unexpanded(directory)
    folder = locate(directory).absolute()
    with reporting("export", locate(source), folder):
        narrowing.require_rename(rename)
        cast_to = None if dtype is None else casting.float_type(dtype, "dtype")
        plan = plan_for(folder.child(_WEIGHTS), overwrite=overwrite, max_shard_size=max_shard_size, progress=progress)

    def attempt() -> ConvertReport:
        with Catalog(source) as whole:
            with reporting("export", whole.path, folder):
                model = narrowing.below(whole, _model_in(whole) if subtree is None else subtree)
                names = [name for name in whole.files if not (model.keys and _is_weights(name))]
                if not (model.keys or names):
                    raise InvalidArgumentError("it holds neither tensors nor side files")
                if not overwrite and (taken := [name for name in names if fs.find(below(folder, name))]):
                    raise AlreadyExistsError(f"the directory has {some(taken)} already")
            report = ConvertReport([], {}, [])
            if model.keys:
                for name in names:  # first, so that damage leaves no new weights beside an old configuration
                    assembly.check(whole.reader, whole.files[name])
                changes = narrowing.new_names(model, list(model.keys), rename)
                report = write_converted(model, plan, changes, cast_to, {}, tensors_only=True)
            report.files[:0] = map(str, write_files(whole, names, folder, overwrite))
            if replaced := [name for name in whole.files if name not in names]:
                warn(f"{whole.path}: left out the side files {some(replaced)}, whose place its own tensors take")
            return report

    return rereading(attempt)
