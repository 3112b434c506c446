"""Checks the side files of `average`'s sources, since it takes all of them from the last."""

from __future__ import annotations

from filesystems import internal as fs
from filesystems.errors import InvalidArgumentError

from ...formats.shared import model_folder
from ...formats.shared.model_folder import ADAPTER_CONFIG, ADAPTERS
from ...frameworks import hugging_face
from ...read.catalog import Catalog
from ..analysis import differ_in_bytes
from . import configs
from .source import has_floats

_OF_AN_ADAPTERS_SCALE = ("lora_alpha", "alpha", "alpha_pattern", "use_rslora")


def require_alike_folders(catalog: Catalog, last: Catalog, is_selection: bool) -> None:
    """Refuses sources whose mean would have only the last's weights, or would scale an adapter wrongly."""
    if (own := _scales(catalog)) and (of_last := _scales(last)) and own != of_last:
        cause = f"the adapters of {catalog.path} and {last.path} differ in {' or '.join(_OF_AN_ADAPTERS_SCALE)}"
        raise InvalidArgumentError(f"{cause}: export each with merge_adapter=True, and average those")
    # Beside a model, the folder's own weights are these tensors or a stale copy, which `export` leaves out.
    has_model = has_floats(last)
    names = [
        name
        for name in last.files
        if model_folder.may_hold_weights(name) and name in catalog.files
        if not (has_model and (is_selection or model_folder.is_own_weights(name)))
    ]
    if not has_model and not names and any(map(model_folder.is_training_state, last.files)):
        names = [name for name in last.files if name in catalog.files]  # as DeepSpeed and FSDP keep their shards
    theirs, taken = catalog.files.streams(names), last.files.streams(names)
    for name in names:
        if catalog.files.size(name) != last.files.size(name) or differ_in_bytes(theirs[name], taken[name]):
            cause = f"the side file {name!r} differs between {catalog.path} and {last.path}, and would not be averaged"
            advice = ", or select the tensors with names, to take it from the last" if has_model else ""
            raise InvalidArgumentError(f"{cause}: export the sources, and average the weights in those folders{advice}")


def _scales(catalog: Catalog) -> list[list[object]]:
    """What is the same for adapters whose tensors count alike; empty without any."""
    records = hugging_face.records_within(catalog.reader.extras, None).values()
    found = [config for record in records for config in record.get("peft", {}).get("configs", {}).values()]
    if not found and ADAPTER_CONFIG in catalog.files:
        found = [configs.parse(ADAPTER_CONFIG, catalog.files.read(ADAPTER_CONFIG))]
    if not found and (weights := catalog.reader.location).name in ADAPTERS:  # as in a folder of PEFT's
        beside = weights.sibling(ADAPTER_CONFIG)
        found = [configs.parse(ADAPTER_CONFIG, fs.read_bytes(beside))] if fs.find(beside) else []
    return [[config.get(key) or None for key in _OF_AN_ADAPTERS_SCALE] for config in found]
