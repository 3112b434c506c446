"""Finds the model in a run, a checkpoint or a directory: its weights, its adapter, and the files that go with them."""

from __future__ import annotations

import contextlib
import math
import numbers
from typing import Literal, SupportsIndex, TypeAlias

from filesystems import internal as fs
from filesystems.errors import DataLossError, FailedPreconditionError, InvalidArgumentError, NotFoundError
from filesystems.internal import Location, PathArg, locate_expanded

from ...core import structure
from ...core.boxes import Shape
from ...core.notices import some
from ...formats.shared import model_folder
from ...formats.shared.model_folder import ADAPTER_CONFIG, ADAPTERS, CONFIG, MODELS
from ...read import views
from ...read.catalog import Catalog
from ...read.views import Rename
from ...runs.manager import CheckpointManager
from ...storage.run_index.latest import latest_in
from ...storage.run_index.scanning import RunIndex
from ...storage.run_index.steps import number_in
from ..convert import require_whole
from . import files as model_files
from . import ties
from .bases import local_base, named_base
from .configs import Config
from .model import Model, Weights
from .sorting import sort_weights
from .steps import BEST, RECORDS

Step: TypeAlias = SupportsIndex | Literal["best", "latest"] | None

_MOST_BYTES_PER_VALUE = 8  # twice float32's, so that a file may also have another head, and its header


def require_step(step: Step) -> None:
    """Refuses a step that is not None, a number, "best" or "latest"."""
    if isinstance(step, bool) or not (isinstance(step, numbers.Integral) or step in (None, "best", "latest")):
        raise InvalidArgumentError(f"step must be a number, 'best' or 'latest', not {step!r}")


def _path_of_step(source: PathArg | Location, step: Step) -> PathArg | Location:
    """Gives the path of a run's step, or the source itself for None. No other step stands in for a damaged one."""
    if step is None:
        return source
    directory = locate_expanded(source).absolute().at_one_commit()
    run = CheckpointManager(directory)  # type: ignore[arg-type]
    if step == "latest":
        if latest := latest_in(directory):
            return latest
    elif (number := _best_step(run, directory) if isinstance(step, str) else step) is not None:
        return directory.child(locate_expanded(run.path(number)).name)
    if not (steps := run.steps()):
        raise NotFoundError(f"step={step!r} needs a run, and this has no steps")
    cause = "the run has no best step, since it has no best_metric, or no step has that"
    cause = cause if step == "best" else "nothing says which of its steps is the latest"
    raise FailedPreconditionError(f"{cause}: give one of the steps {some(list(map(str, steps[::-1])))}")


def _best_step(manager: CheckpointManager, directory: Location) -> int | None:
    """Gives the number of a run's best step, or None. It refuses a run whose damage or loss may hide a better one."""
    run = RunIndex(directory).scan(thorough=True)
    if run.metadata_fault:
        raise DataLossError(f"{run.metadata_fault}, and that may hide the best step: give a step's number")
    # Shards beyond the step that the run names as its latest are on their way, as in a mirror.
    reached = number_in(run.named) if run.named else math.inf
    lost = {name for name in run.orphans if name in run.in_state_file or number_in(name) < reached}
    if unreadable := {*run.names, *lost} - {each.name for each in run.readable(run.steps)}:
        cause = f"the index of {some(sorted(unreadable))} is damaged or missing, and that may be the best step"
        raise DataLossError(f"{cause}: give a step's number, or remove what is left of that one")
    best, metrics = manager.best_step(), manager.metrics()
    named: float | None = best
    if best is not None and RECORDS in metrics[best]:  # a Trainer's run, whose latest step says which was the best
        named = metrics[next(reversed(metrics))].get(BEST, best)
    if named != best:
        cause = f"the Trainer's best step was {named:.0f}, which the run does not have"
        raise FailedPreconditionError(f"{cause}: give a step's number")
    return best


def _open_first(path: PathArg | Location) -> Catalog:
    """The checkpoint at a path; or the base, for a folder that also has an adapter and so names no one checkpoint."""
    try:
        return Catalog(path)
    except InvalidArgumentError:
        folder = locate_expanded(path)
        if not (fs.is_directory(folder) and (both := model_folder.base_and_adapter(fs.list_dir(folder).files))):
            raise
    return Catalog(folder.child(both[0]))


def _saved_beside_a_run(path: PathArg | Location, found: Catalog) -> Location | None:
    """The weights that `from_pretrained` would read in a directory, if another checkpoint was `found` for it."""
    folder = locate_expanded(path)
    if found.reader.location.name in (*MODELS, *ADAPTERS) or not fs.is_directory(folder):
        return None
    files = fs.list_dir(folder).files
    name = model_folder.record_among(files, MODELS) or model_folder.record_among(files, ADAPTERS)
    return folder.child(name) if name and (CONFIG in files or ADAPTER_CONFIG in files) else None


def open_model(
    source: PathArg | Location,
    opened: contextlib.ExitStack,
    step: Step = None,
    subtree: str | None = None,
    rename: Rename = None,
    adapter: str | None = None,
    config_at_target: Config | None = None,
    is_base: bool = False,
) -> Model:
    """Opens the model at a source, with options as for `export`. Its checkpoints stay open as long as `opened`."""
    whole = opened.enter_context(_open_first(_path_of_step(source, step)))
    if step is None and (saved := _saved_beside_a_run(source, whole)):
        if not is_base:
            cause = f"it is a run, and also has a model's own {saved.name}"
            raise InvalidArgumentError(f"{cause}: give step= for one of the run's, or the path of that file")
        whole = opened.enter_context(Catalog(saved))  # as PEFT would find it
    require_whole(whole.reader)
    model = None
    if whole.reader.location.name in (*MODELS, *ADAPTERS) and not (whole.files or whole.is_nested):
        is_named = locate_expanded(source).name.removesuffix(model_folder.INDEX_SUFFIX) in MODELS
        model = _in_directory(whole, opened, subtree, rename, without_adapter=is_named)
    model = model or _in_checkpoint(whole, subtree, rename, adapter, config_at_target or {})
    model.is_chosen = subtree is not None
    if adapter and not model.is_attached:
        choose_adapter(model, adapter, opened)
    return model


def choose_adapter(model: Model, name: str | None, opened: contextlib.ExitStack) -> None:
    """Makes one of a folder's adapters the model's only one. The folder does not say which was trained."""
    names = model.adapter_names()
    if (name not in names) if name else len(names) > 1:
        cause = f"it has no adapter {name!r}" if name else "it has several adapters"
        raise FailedPreconditionError(cause + (f": say with adapter= which of {some(names)}" if names else ""))
    files = model.files
    model.files = {file: each for file, each in files.items() if file.partition("/")[0] not in names}
    name = name or next(iter(names), "default")
    if name == "default":
        return
    model.files[ADAPTER_CONFIG] = files[f"{name}/{ADAPTER_CONFIG}"]
    model.adapter_config = model.config(ADAPTER_CONFIG) or {}
    if model.directory:
        catalog = opened.enter_context(Catalog(model.directory.child(name)))
    else:
        model.source.files.find_other_weights()
        found = filter(None, (model.source.files.weights.get(f"{name}/{file}") for file in ADAPTERS))
        if (weights := next(found, None)) is None:
            raise InvalidArgumentError(f"the adapter {name!r} has no weights that can be read")
        catalog = views.of_keys(model.source, weights.keys)
    model.adapter = _weights(catalog, None, None)


def _weights(whole: Catalog, subtree: str | None, rename: Rename) -> Weights:
    view = views.below(whole, subtree)
    names = views.new_names(view, view.select(None), rename)
    return Weights(whole, subtree, view, {old: new for old, new in names.items() if new is not None})


# A checkpoint


def _branches(catalog: Catalog) -> list[str]:
    paths = (path for path, leaf in structure.leaves(catalog.tree) if isinstance(leaf, structure.Ref))
    return list({str(path[0]): None for path in paths if len(path) > 1})


def _model_subtree(whole: Catalog, subtree: str | None) -> str | None:
    """Gives the branch that holds the model, and refuses one that is nested further.

    No `from_pretrained` for torch would know nested names, and it would only warn and keep random weights.
    """
    tops = _branches(whole) or [name.partition("/")[0] for name in whole.keys if "/" in name]  # a conversion is flat
    chosen = subtree or next(filter(tops.__contains__, views.USUAL_SUBTREES), None)
    branches = _branches(views.below(whole, chosen))
    if branches and (subtree is None or whole.reader.extras.get("framework") == "torch"):
        choices = some([f"{chosen}/{each}" if chosen else each for each in branches])
        raise InvalidArgumentError(f"it is nested: say with subtree which of {choices} is the model")
    return chosen


def has_floats(catalog: Catalog) -> bool:
    """Whether any tensor is a float. If not, the state holds no model, but at most counters and random generators."""
    return any(catalog.spec(name).dtype.is_float for name in catalog.keys)


def _in_checkpoint(
    whole: Catalog, subtree: str | None, rename: Rename, adapter: str | None, at_target: Config
) -> Model:
    """Gives the model in a checkpoint's tensors and side files."""
    model, tensors = Model(whole, model_files.of_checkpoint(whole.files), config_at_target=at_target), whole
    if not (whole.files.weights or has_floats(whole)) and (keys := whole.files.find_own_weights()):
        tensors = views.of_keys(whole, keys)
    model.is_a_folder = bool(whole.files.weights)
    sort_weights(model, _weights(tensors, _model_subtree(tensors, subtree), rename), adapter)
    for name in list(model.files) if model.base or model.adapter else ():
        if model_folder.is_own_weights(name) or (name == ADAPTER_CONFIG and not model.adapter):
            del model.files[name]
            if name not in whole.files.of_tensors():
                model.left_out[name] = "a side file, whose place the tensors take"
    if model.left_out and subtree is None and not model.is_a_folder:
        _require_place_taken(model)
    return model


def _require_place_taken(model: Model) -> None:
    """Weights among the side files pass for an older copy of the state's. Refuses those that cannot be one."""
    files = model.source.files
    found = model_folder.weight_files(files, files.read)
    of_adapter = [name for name in found if name in ADAPTERS]
    of_base = [name for name in found if name not in of_adapter]
    values = sum(math.prod(spec.shape) for spec in model.base.specs().values()) if model.base else 0
    is_too_small = sum(map(files.size, of_base)) > _MOST_BYTES_PER_VALUE * values
    if lost := (of_base if is_too_small else []) + ([] if model.adapter else of_adapter):
        cause = f"its side files {some(lost)} have weights that its state lacks"
        advice = "give subtree= for the state's model, or take the files' from a copy made by convert(..., names=[])"
        raise InvalidArgumentError(f"{cause}: {advice}")


# A directory


def _in_directory(
    found: Catalog, opened: contextlib.ExitStack, subtree: str | None, rename: Rename, without_adapter: bool
) -> Model | None:
    """Gives the model in a folder of transformers' or PEFT's, or None if no configuration lies beside the weights."""
    directory = found.reader.location.parent
    if not any(fs.find(directory.child(name)) for name in (CONFIG, ADAPTER_CONFIG)):
        return None
    files, others = model_files.of_directory(directory, found.reader.folder)
    left_out = dict.fromkeys(others, "a file of the directory that is no part of the model")
    model = Model(found, files, left_out=left_out, directory=directory, is_a_folder=True)

    def beside(names: tuple[str, ...]) -> Weights | None:
        for name in names:
            if found.reader.location.name in names:
                return _weights(found, subtree, rename)
            if any(fs.find(directory.child(name + ending)) for ending in ("", model_folder.INDEX_SUFFIX)):
                return _weights(opened.enter_context(Catalog(directory.child(name))), subtree, rename)
        return None

    base, adapter = beside(MODELS), beside(ADAPTERS) if ADAPTER_CONFIG in files and not without_adapter else None
    if adapter:
        model.base, model.adapter = base if CONFIG in files else None, adapter
        model.adapter_config = model.config(ADAPTER_CONFIG) or {}
    else:
        sort_weights(model, base or _weights(found, subtree, rename))
    if not model.adapter:
        files.pop(ADAPTER_CONFIG, None)
    return model


# An adapter's base


def open_base(model: Model, given: PathArg | Location | None, opened: contextlib.ExitStack) -> Model:
    """Opens the model that an adapter goes on, at `given` or where the adapter's configuration says.

    It also fits `model.adapter` to that base, by adding a head that the base lacks and dropping embeddings that it has.
    """
    path = given or named_base(model.adapter_config)
    try:
        base = open_model(path, opened, is_base=True)
    except OSError as error:
        if not given:
            error.add_note(f"That is the base model in {ADAPTER_CONFIG}. Give another with base=.")
        raise
    if base.adapter or not base.base:
        advice = ": to leave that out, give base= the path of its weights" if base.base else ""
        raise InvalidArgumentError(f"the base {locate_expanded(path)} must be a model without an adapter{advice}")
    # Embeddings that were not trained must not replace those of a base that has as many.
    sizes = {spec.shape[:1] for name, spec in base.base.specs().items() if ties.is_embeddings(name)}
    specs = model.adapter.specs() if model.adapter else {}
    if model.adapter and all(spec.shape[:1] in sizes for name, spec in specs.items() if name in model.resized):
        names = {old: new for old, new in model.adapter.names.items() if new not in model.resized}
        model.adapter = model.adapter._replace(names=names)
    model.add_head(base.base.shapes())
    model.require_what_was_trained()
    return base


def shapes_of_named_base(model: Model) -> dict[str, Shape]:
    """Gives the shapes of the base that the adapter names, or none if that base is not on this machine."""
    if place := local_base(model.adapter_config):
        with contextlib.suppress(InvalidArgumentError, NotFoundError), Catalog(place) as base:
            return {name: base.spec(name).shape for name in base.keys}
    return {}
