"""Checks the folder that an export goes to, where nothing left by an earlier model may change what it gives.

The commit replaces the weights of the same name, as a file or as a set. Anything else may be its owner's only copy, so
it is never deleted: the export is refused.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping

from filesystems import internal as fs
from filesystems.errors import DataLossError, FailedPreconditionError, InvalidArgumentError
from filesystems.internal import Location

from ...core.notices import some
from ...formats.shared import model_folder
from ...formats.shared.model_folder import ADAPTER, ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, MODEL, MODELS, TEMPLATES
from ...frameworks import hugging_face
from ...read.catalog import Catalog
from . import configs, inputs
from .files import File, below

_OF_ONE_MODEL = {
    CONFIG: ("model_type", "vocab_size", "bos_token_id", "eos_token_id"),
    ADAPTER_CONFIG: ("base_model_name_or_path",),
}


def files_in(folder: Location) -> set[str]:
    """Gives the names of the files at a folder's top, and of its tokenizer's named templates."""
    top = fs.list_if_present(folder)
    named = fs.list_if_present(folder.child(TEMPLATES)).files if TEMPLATES in top.directories else ()
    return {*top.files, *(f"{TEMPLATES}/{name}" for name in named)}


def config_in(folder: Location) -> configs.Config | None:
    """Gives a folder's config.json, or None if that is missing or is no JSON."""
    with contextlib.suppress(InvalidArgumentError):
        if file := fs.open_if_file(folder.child(CONFIG)):
            with file:
                return configs.parse(CONFIG, file.read_rest(0))
    return None


def require_same_generation(folder: Location, own: File | None, config: configs.Config) -> None:
    """Refuses a folder whose generation settings, which stay, are not this model's, unless they were typed by hand."""
    found = configs.parse(GENERATION_CONFIG, fs.read_bytes(folder.child(GENERATION_CONFIG)))
    settings = configs.parse(GENERATION_CONFIG, own.read()) if own else None
    if "transformers_version" in found and not configs.generates_alike(found, settings, config):
        _refuse(
            [GENERATION_CONFIG],
            "has settings that the source does not show for this model (if they are its own, save them with files=)",
        )


def require_same_tokens(folder: Location, staying: Collection[str], config: configs.Config) -> None:
    """Refuses to put an adapter beside the tokenizer or the processor of another model.

    An adapter alone has no config.json to tell by, but the folder's earlier adapter has noted its model's.
    """
    if not (others := list(filter(inputs.is_of_inputs, staying))) or ADAPTER not in staying:
        return
    with contextlib.suppress(DataLossError, InvalidArgumentError), Catalog(folder.child(ADAPTER)) as earlier:
        noted = hugging_face.trained_in(earlier.model_records(None)).get("config", config)
        _refuse(others if _differ(noted, config, CONFIG) else [], "went with another model")


def _differ(old: configs.Config, new: configs.Config, name: str) -> bool:
    """Whether two configurations, from files of this name, are of models that cannot share a tokenizer."""
    parts = [(old, new), (old.get("text_config") or {}, new.get("text_config") or {})]
    # transformers writes out a default that an older file has left out.
    return any(one[key] != other[key] for one, other in parts for key in one.keys() & other & {*_OF_ONE_MODEL[name]})


def _refuse(names: list[str], effect: str) -> None:
    if names:
        cause = f"the directory has {some(sorted(names))}, which {effect}"
        raise FailedPreconditionError(f"{cause}: remove that first, or export to another directory")


def require_nothing_in_the_way(
    folder: Location, present: Collection[str], files: Mapping[str, File], weights: Collection[str]
) -> None:
    """Refuses a folder with files that would stay, and change the model that `from_pretrained` gives.

    `present` has the folder's files. The export is to write `files`, and weights of these names.
    """

    def is_changed(name: str) -> bool:
        return name not in present or fs.read_bytes(below(folder, name)) != files[name].read()

    staying = [name for name in present if name not in files]
    if ADAPTER not in weights and ADAPTER_CONFIG in staying:
        _refuse([ADAPTER_CONFIG], "would have from_pretrained put an earlier adapter on this model")
    if ADAPTER in weights and MODEL not in weights and CONFIG in staying:
        _refuse([CONFIG], "would have from_pretrained take this adapter's base from there")
    if not weights and (own := model_folder.record_among(files, MODELS)):  # they are copied as files
        winner = model_folder.record_among([*files, *staying], MODELS)
        _refuse([str(winner)] if winner != own else [], f"from_pretrained would take in place of {own}")
    if tokenizer := list(filter(model_folder.is_of_tokenizer, staying)):
        is_another = any(map(is_changed, filter(model_folder.is_of_tokenizer, files)))
        _refuse(tokenizer if is_another else [], "would be read with this model's tokenizer")
    if (name := inputs.PROCESSOR) in staying:
        is_first = inputs.overruling(configs.parse(name, fs.read_bytes(folder.child(name))), files)
        _refuse([name] if is_first else [], "would be read in place of this model's preprocessor")
    others = [name for name in staying if inputs.is_of_inputs(name) or name == GENERATION_CONFIG]
    for name in _OF_ONE_MODEL:
        if others and name in files and name in present and is_changed(name):
            old, new = (configs.parse(name, data) for data in (fs.read_bytes(folder.child(name)), files[name].read()))
            _refuse(others if _differ(old, new, name) else [], "went with another model")
