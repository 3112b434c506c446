"""Sorts a source's tensors into a base's and an adapter's, under the names that a model's folder gives them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from typing import Any

from filesystems import internal as fs
from filesystems.errors import InvalidArgumentError

from ...formats.shared.model_folder import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG
from ...frameworks import hugging_face
from . import adapters, configs, ties
from .bases import local_base
from .configs import Config
from .files import File
from .model import Model, Weights

_BEFORE_A_HEAD = re.compile(r"(.+?\.)(lm_head|classifier|score|qa_outputs|cls\.predictions)\.")
_WRAPPERS = ("module.", "_orig_mod.")  # what DistributedDataParallel and torch.compile put before every name


def _unwrapped(names: dict[str, Any]) -> dict[str, Any]:
    kept = {old: new.replace("._orig_mod.", ".") for old, new in names.items() if isinstance(new, str)}
    while kept and (prefix := next((p for p in _WRAPPERS if all(new.startswith(p) for new in kept.values())), None)):
        kept = {old: new.removeprefix(prefix) for old, new in kept.items()}
    return names | kept


def _inner_model(model: Model, weights: Weights) -> tuple[Weights | None, hugging_face.Record]:
    """The weights without the prefix of a module that only wraps the model, and its record if the save made one.

    None for a module that has more, such as a value head, and is exported as it is.
    """
    found = hugging_face.records_within(weights.whole.reader.extras, weights.subtree).items()
    records = {f"{place}." if place else "": record for place, record in found}
    stored = [name.replace("/", ".") for name in weights.names]
    places = [place for place in records if any(name.startswith(place) for name in stored)]
    prefix = next((place for place in places if "peft" in records[place]), None)
    prefix = next(iter(places), _prefix_by_names(model, stored)) if prefix is None else prefix
    record = records.get(prefix, {})
    if all(name.startswith(prefix) for name in stored):
        names = weights.names.items()  # which `rename` may have given another prefix
        inner = {old: new[len(prefix) :] if new.replace("/", ".").startswith(prefix) else new for old, new in names}
        return weights._replace(names=inner), record
    is_renamed = not any(name.replace("/", ".").startswith(prefix) for name in weights.names.values())
    if not is_renamed and _is_configured_for(model, record):
        subtree = "/".join(filter(None, (weights.subtree, prefix.removesuffix("."))))
        cause = "the model is only a part of it, so from_pretrained would find none of its weights"
        raise InvalidArgumentError(f"{cause}: give subtree={subtree!r}, or keep all the tensors with convert")
    return None, {}


def _prefix_by_names(model: Model, names: list[str]) -> str:
    """Guesses a wrapper's prefix from a state dict's names.

    No model of transformers' has its head and all the rest within one part.
    """
    if prefix := adapters.wrapper_prefix(names):
        return prefix
    config = model.config_at_target
    with contextlib.suppress(InvalidArgumentError):
        config = model.config() or config
    heads = {match[1] for name in names if (match := _BEFORE_A_HEAD.match(name))} if "model_type" in config else ()
    wrappers = (each for each in heads if not each.endswith(adapters.PREFIX))
    return next((each for each in wrappers if all(name.startswith(each) for name in names)), "")


def _is_configured_for(model: Model, record: hugging_face.Record) -> bool:
    """Whether the side files are those of the inner model. A module of the user's may have a config.json of its own."""
    if "config" not in record or "peft" in record:
        return not model.files.keys().isdisjoint((CONFIG, ADAPTER_CONFIG))
    with contextlib.suppress(InvalidArgumentError):
        return bool((model.config() or {}).get("model_type") == record["config"].get("model_type"))
    return False


def sort_weights(model: Model, given: Weights, chosen: str | None = None) -> None:
    """Sorts the weights into `model.base` and `model.adapter`, and notes there what the save recorded of them."""
    if not all(isinstance(name, str) for name in given.names.values()):  # which the conversion refuses
        model.base = given
        return
    is_plain_folder = model.is_a_folder and ADAPTER_CONFIG not in model.files  # whatever its names look like
    inner, record = (None, {}) if is_plain_folder else _inner_model(model, given)
    weights, model.recorded_config = inner or given, record.get("config")
    weights = weights._replace(names=_unwrapped(weights.names))
    if "generation_config" in record and GENERATION_CONFIG not in model.files:
        model.recorded_files[GENERATION_CONFIG] = File.holding(configs.encode(record["generation_config"]))
    names, config = list(weights.names.values()), model.config(ADAPTER_CONFIG)
    found = adapters.split(names, config, record.get("peft", {}), chosen) if inner and names else adapters.Split({}, {})

    def part(new_names: Mapping[str, str]) -> Weights | None:
        chosen = {old: new_names[name] for old, name in weights.names.items() if name in new_names}
        return weights._replace(names=chosen) if chosen else None

    if found.config is None:
        model.base = weights if weights.names else None
    else:
        model.base, model.adapter, model.adapter_config = part(found.base), part(found.adapter), found.config
        model.is_attached, model.is_merged, model.resized = found.is_attached, found.is_merged, found.resized
        if found.is_attached and (head := part(adapters.frozen_head(found.base, found.config, record))):
            model.head = head.names
        if model.base and model.adapter and found.is_attached and not record:
            model.adapter.names.update(_resized(model.base, weights.names, found.config))


def _resized(base: Weights, names: Mapping[str, str], config: Config) -> dict[str, str]:
    """The embeddings of a state dict, for its adapter's file, if the base is at hand and has fewer or more."""
    if not (place := local_base(config)) or not fs.find(place.child(CONFIG)):
        return {}
    size = configs.parse(CONFIG, fs.read_bytes(place.child(CONFIG))).get("vocab_size")
    tables = [old for old, new in base.names.items() if ties.is_embeddings(new) or ties.is_head(new)]
    return {
        old: adapters.PREFIX + names[old].removeprefix(adapters.PREFIX)
        for old in tables
        if size and base.view.spec(old).shape[:1] != (size,) and ".original_module." not in names[old]
    }
