"""Tells a PEFT adapter's tensors from its base's, by their names.

In a model's state dict, a layer that has the adapter `default` looks like this. The right column is what PEFT's and
transformers' own files call each tensor.

    base_model.model.fc.base_layer.weight                base:     fc.weight
    base_model.model.fc.lora_A.default.weight            adapter:  base_model.model.fc.lora_A.weight
    base_model.model.head.original_module.weight         base:     head.weight
    base_model.model.head.modules_to_save.default.weight adapter:  base_model.model.head.weight
"""

from __future__ import annotations

import collections
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from filesystems.errors import FailedPreconditionError, InvalidArgumentError, UnimplementedError

from ...core.boxes import Shape
from ...core.notices import some
from ...formats.shared.model_folder import ADAPTER_CONFIG
from . import configs, ties
from .configs import Config

PREFIX = "base_model.model."

# The kinds whose files differ from their state dict only as above, and how their parameters' names begin.
_KINDS = {
    "LORA": "lora_", "IA3": "ia3_", "LOHA": "hada_", "LOKR": "lokr_", "OFT": "oft_", "BOFT": "boft_", "HRA": "hra_",
    "FOURIERFT": "fourierft_", "LN_TUNING": "ln_tuning_",
}  # fmt: skip
_WITH_OTHER_NAMES = ("trainable_token_indices", "arrow_config", "monteclora_config", "velora_config", "kasa_config")
_OWN_PARAMETER = re.compile(rf"\.((?:{'|'.join(_KINDS.values())})\w*|modules_to_save)\.(?!(?:weight|bias)$)([^.]+)")
_AROUND_THE_BASE = re.compile(r"\.(?:base_layer|original_module)(?=\.)")
_ORIGINAL = ".original_module."  # which is unused beside the adapter's own copy
_BY_PEFT_ITSELF = "have PEFT write it with `model.save_pretrained(directory)`, and save that with files=directory"


class Split(NamedTuple):
    """The base's tensors and the adapter's. Each maps a stored name to the one in a folder."""

    base: dict[str, str]
    adapter: dict[str, str]
    config: Config | None = None  # the adapter's
    is_attached: bool = False  # they come from one model's state dict
    is_merged: bool = False  # its base has the adapter in it already
    resized: Collection[str] = ()  # those of the adapter's that it has only in case the vocabulary has changed


def changes_base(config: Config) -> bool:
    """Whether PEFT rewrites the base's weights as it attaches this adapter, as for PiSSA, OLoRA and LoftQ."""
    return config.get("init_lora_weights", True) not in (True, False, "gaussian", "orthogonal", "eva")


def is_unused(name: str) -> bool:
    """Whether this is the base's own of a layer in `modules_to_save`."""
    return _ORIGINAL in f".{name}"


def is_of_pooler(name: str) -> bool:
    """Whether a tensor belongs to a model's pooler."""
    return "pooler" in name.split(".")


def outside_backbone(names: Collection[str]) -> set[str]:
    """Gives the names of a task's head: all outside the backbone, which is the part that has the most tensors."""
    largest = collections.Counter(name.partition(".")[0] for name in names).most_common(1)
    return {name for name in names if name.partition(".")[0] != largest[0][0]}


def frozen_head(names: Collection[str], config: Config, record: dict[str, Any]) -> dict[str, str]:
    """Gives the tensors of a head and a pooler that are not the adapter's own, with their names in its file.

    Args:
        names: the base's tensors, as the state dict has them.
        config: the adapter's configuration.
        record: what a save noted of the model. Without one, only a classifier's head or the like can be told.
    """
    inner = {name: name.removeprefix(PREFIX) for name in names if not is_unused(name)}
    task, trained_in, recorded = config.get("task_type"), configs.trained_class(config) or "", record.get("config")
    has_head = task in configs.TASKS or configs.has_tasks_class(recorded) or trained_in.endswith(configs.TASKS_CLASSES)
    head = outside_backbone(inner.values()) if has_head else set()
    head.update(map(_bare, record.get("peft", {}).get("head", ())), filter(is_of_pooler, inner.values()))
    head = {name for name in head if not (ties.is_head(name) or ties.is_embeddings(name))}
    head.update(name for name in map(_bare, record.get("peft", {}).get("untied", ())) if ties.is_head(in_base(name)))
    return {name: PREFIX + each for name, each in inner.items() if each in head}


def in_base(name: str) -> str:
    """Turns a name in the model, or in an adapter's file, into the one that a base's files have."""
    return _AROUND_THE_BASE.sub("", _bare(name))


def is_supplied(name: str, shape: Shape, base: Mapping[str, Shape]) -> bool:
    """Whether a base's files have this tensor of `frozen_head`. Old ones have other names for a norm's."""
    bare = in_base(name)
    if ties.is_head(bare):  # it is large, and seldom lacking, so a base that is not at hand has one
        return not base or any(map(ties.is_head, base))
    if bare in base:
        return base[bare] == shape
    if is_of_pooler(bare):
        return any(map(is_of_pooler, base))
    old = re.sub(r"LayerNorm\.bias$", "LayerNorm.beta", re.sub(r"LayerNorm\.weight$", "LayerNorm.gamma", bare))
    return old in base


def wrapper_prefix(names: Collection[str]) -> str:
    """Gives what stands before the names of a PEFT model that is a part of another module; empty if it is not."""
    inner = (name.partition(f".{PREFIX}")[0] for name in names if f".{PREFIX}" in name and _OWN_PARAMETER.search(name))
    return next((f"{each}." for each in inner if not f"{each}.".startswith(PREFIX)), "")


def split(names: Collection[str], given: Config | None, record: dict[str, Any], chosen: str | None) -> Split:
    """Divides tensors' names into a base's and an adapter's. `chosen` names one of several adapters.

    The adapter's configuration comes from the `record` that a save made of the model, or else from the `given` file. It
    refuses an adapter that has neither.
    """
    in_use = {match[2] for name in names if (match := _OWN_PARAMETER.search(name))}
    has_prefix = any(name.startswith("base_model.") or name == "prompt_embeddings" for name in names)
    has_default = any(".default." in f"{name}." for name in names)
    if record or (given and in_use) or (has_default and (has_prefix or in_use)):
        if record or given:
            return _split_state_dict(names, in_use, given, record, chosen)
    elif given:
        return _split_files(names, given, has_prefix)
    elif not (has_prefix and any(map(_module_of, names))):
        return Split({name: name for name in names}, {})
    cause = f"it has a PEFT adapter's tensors, and no {ADAPTER_CONFIG} that says how to use them"
    raise FailedPreconditionError(f"{cause}: save the model itself, or that file with files=")


def _split_files(names: Collection[str], config: Config, has_prefix: bool) -> Split:
    """Splits names that are as in an adapter's file, and maybe in a model's beside it."""
    if _is_only_an_adapter(names) and not has_prefix:
        return Split({}, {name: PREFIX + name for name in names}, config)
    adapter = {name: name for name in names if name.startswith("base_model.") or name == "prompt_embeddings"}
    return Split({name: name for name in names if name not in adapter}, adapter, config if adapter else None)


def _is_only_an_adapter(names: Collection[str]) -> bool:
    return all(any(f".{start}" in name for start in _KINDS.values()) for name in names)


def _split_state_dict(
    names: Collection[str], in_use: set[str], given: Config | None, record: dict[str, Any], chosen: str | None
) -> Split:
    """Splits the names of a PEFT model's state dict, keeping the one adapter that is chosen or was active."""
    known = list(record.get("configs") or sorted(in_use) or ["default"])
    active = [chosen] if chosen else record.get("active", known)
    if len(active) != 1 or active[0] not in known:
        cause = f"it was saved with the adapters {some(active)} active" if active else "its adapter was disabled"
        cause = f"it has no adapter {chosen!r}" if chosen else f"{cause}, and a folder has one"
        raise FailedPreconditionError(f"{cause}: say with adapter= which of {some(known)}")
    config = record.get("configs", {}).get(active[0]) or given or {}
    if (kind := config.get("peft_type")) not in _KINDS:
        raise UnimplementedError(f"an adapter of the kind {kind} cannot be taken from a state dict: {_BY_PEFT_ITSELF}")
    if options := [option for option in _WITH_OTHER_NAMES if config.get(option)]:
        raise UnimplementedError(f"an adapter with {options[0]} cannot be taken from a state dict: {_BY_PEFT_ITSELF}")
    if active[0] in record.get("rescaled", ()) and changes_base(config):
        cause = (
            f"its scale was changed, and with init_lora_weights={config['init_lora_weights']!r} that changes the base"
        )
        raise UnimplementedError(f"{cause}: save it at its configured scale, and set the scale after loading")
    adapter: dict[str, str] = {}
    frozen: dict[str, str] = {}  # the base's, without the prefix
    for name in names:
        if (inner := name.removeprefix(PREFIX)).startswith(PREFIX):
            raise UnimplementedError("it is a PEFT model within another: give the outer one's adapters to the inner")
        if not (match := _OWN_PARAMETER.search(f".{inner}")):
            frozen[name] = inner
        elif match[2] == active[0]:
            adapter[name] = PREFIX + _in_file(match)
    adapted = {_module_of(new.removeprefix(PREFIX)) for new in adapter.values()}
    whole = {inner.partition(".base_layer.")[0] for inner in frozen.values() if inner.endswith(".weight")}
    # The state has the base if every adapted layer has its own weight too. If not, it has only what was trained.
    has_base = all(layer in whole for layer in adapted if layer)
    resized = {_bare(name) for name in record.get("resized", ())}
    changed = resized.union(map(_bare, record.get("changed", ())))
    if not adapter:
        raise InvalidArgumentError(f"it has no tensor of the adapter {active[0]!r}")
    adapter |= {
        name: PREFIX + inner
        for name, inner in frozen.items()
        if not has_base or inner in changed or _is_saved_with(config, inner, adapted)
        if not is_unused(inner)
    }
    base = {name: _AROUND_THE_BASE.sub("", inner) for name, inner in frozen.items()} if has_base else {}
    return Split(
        base,
        adapter,
        config | {"inference_mode": True},
        is_attached=True,
        is_merged=bool(record.get("merged")),
        resized={PREFIX + name for name in resized},
    )


def _bare(name: str) -> str:
    """A parameter's name as in the state dict, without any prefix."""
    return re.sub(r"(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.", "", name).removeprefix(PREFIX)


def _in_file(match: re.Match[str]) -> str:
    """The name without the adapter's own."""
    before, after = match.string[: match.start()], match.string[match.end() :]
    if match[1] == "modules_to_save":
        return (before + after).lstrip(".")
    return f"{before}.{match[1]}{'' if match[1] == 'lora_magnitude_vector' else after}".lstrip(".")


def _module_of(name: str) -> str:
    """The layer that an adapter's parameter belongs to; empty for any other tensor."""
    match = re.match(rf"(.*?)\.(?:{'|'.join(_KINDS.values())})", name)
    return match[1] if match else ""


def _is_saved_with(config: Config, name: str, adapted: set[str]) -> bool:
    """Whether a tensor of the base is trained with the adapter, as its `bias` option asks."""
    if not name.endswith(".bias") or (bias := config.get("bias", "none")) == "none":
        return False
    return bool(bias == "all") or name.removesuffix(".base_layer.bias") in adapted
