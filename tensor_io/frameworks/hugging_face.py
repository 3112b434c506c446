"""Records what `export` needs of a transformers or PEFT model beyond its state dict. See docs/formats.md."""

from __future__ import annotations

import contextlib
import json
import math
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

KEY = "models"  # in the extras
TRAINED_IN = "trained_in"  # in the record of an adapter that is stored without its model

# For the kinds whose scale can be set, the name of alpha in a configuration and in a layer.
_ALPHA = {"LORA": "lora_alpha", "LOHA": "alpha", "LOKR": "alpha"}
_FLOAT32_ROUNDING = 1e-6  # for hot swaps under `torch.compile`, PEFT keeps each scale in a tensor
_OF_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "base_layer")

Record: TypeAlias = dict[str, Any]


def extras_of(objects: Mapping[str, Any]) -> dict[str, Any]:
    """Gives extras with a record for each such model in the objects of a state, under the name of its subtree."""
    if "transformers.modeling_utils" not in sys.modules or "torch" not in sys.modules:
        return {}
    records = {
        _dotted(f"{place}.{name}"): _record(model)
        for place, value in objects.items()
        if isinstance(value, sys.modules["torch"].nn.Module)
        for name, model in _models_within(value, "")
    }
    return {KEY: records} if records else {}


def extras_of_adapter(options: Record, of_model: Record) -> dict[str, Any]:
    """Gives the extras of an adapter that is stored alone. PEFT's format has no place for the model's configuration.

    Args:
        options: the adapter's configuration.
        of_model: the model's `config`, and its `generation_config` if that is known; None stands for the usual one.
    """
    note = json.loads(json.dumps(of_model | {"base": base_of(options)}), parse_constant=str)
    return {KEY: {"": {TRAINED_IN: note}}}


def extras_of_folder(model: Any) -> dict[str, Any]:
    """Gives the extras for a folder that this model's `save_pretrained` wrote. Only an adapter's needs any."""
    if not _has_adapters(model) or not (found := _configurations(model)):
        return {}
    options = _config_of(next(iter(model.peft_config.values())), model)
    named = (each for each in model.named_parameters() if "_flat_param" not in each[0])  # FSDP's, which tells nothing
    own = {name: each for name, each in named if _is_of_base(name, model)}
    around = _around_the_backbone(model)
    beyond_the_adapter = {
        "head": [name for name, each in own.items() if id(each) in around],
        "changed": [name for name, each in own.items() if each.requires_grad],
    }
    return extras_of_adapter(options, {"generation_config": None} | found | beyond_the_adapter)


def trained_in(records: Mapping[str, Record]) -> Record:
    """Gives what an export or a Trainer's step has noted of an adapter's model. Empty if nothing."""
    noted = records.get("", {}).get(TRAINED_IN)
    return noted if isinstance(noted, dict) and isinstance(noted.get("config"), dict) else {}


def base_of(options: Record) -> list[Any]:
    """Gives the name and the revision of the base in an adapter's configuration."""
    return [options.get("base_model_name_or_path"), options.get("revision")]


def records_within(extras: Mapping[str, Any], subtree: str | None) -> dict[str, Record]:
    """Gives the model records at or below a subtree, by their places within it."""
    records, start = extras.get(KEY), f"{_dotted(subtree)}." if subtree else ""
    found = records.items() if isinstance(records, dict) else ()
    return {
        place[len(start) :]: record
        for place, record in found
        if f"{place}.".startswith(start) and isinstance(record, dict)
    }


def records_after(records: Mapping[str, Record], new_names: Mapping[str, str]) -> dict[str, Record]:
    """Moves the records to where a conversion has renamed their tensors.

    A record is dropped unless its tensors' names change only in their common prefix.
    """
    names = {_dotted(old): _dotted(new) for old, new in new_names.items()}
    moved = {}
    for place, record in records.items():
        start = f"{place}." if place else ""
        own = [(old.removeprefix(start), new) for old, new in names.items() if old.startswith(start)]
        homes = {new.removesuffix(rest) if f".{new}".endswith(f".{rest}") else None for rest, new in own}
        if len(homes) == 1 and (home := homes.pop()) is not None:
            moved[home.removesuffix(".")] = record
    return moved


def _dotted(place: str) -> str:
    return ".".join(filter(None, place.replace("/", ".").split(".")))


def _has_adapters(module: Any) -> bool:
    """A wrapper such as `torch.compile`'s passes on `peft_config`, and so counts as its model."""
    configs = getattr(module, "peft_config", None)
    return isinstance(configs, dict) and bool(configs) and all(hasattr(each, "to_dict") for each in configs.values())


def _tuners() -> Any:
    return sys.modules["peft.tuners.tuners_utils"]


def _is_transformers(module: Any) -> bool:
    return isinstance(module, sys.modules["transformers.modeling_utils"].PreTrainedModel)


def _models_within(module: Any, name: str) -> Iterator[tuple[str, Any]]:
    # A tuner, such as a LoraModel, has the model as its child, under a name that PEFT's files do not have.
    is_a_peft_model = _has_adapters(module) and not isinstance(
        getattr(module, "_orig_mod", module), _tuners().BaseTuner
    )
    if is_a_peft_model or _is_transformers(module):
        yield name, module
        return
    for key, child in module.named_children():
        yield from _models_within(child, f"{name}.{key}")


def _record(model: Any) -> Record:
    adapters = {"peft": _adapters_of(model)} if _has_adapters(model) else {}
    return adapters | _configurations(model)


def _transformers_model(model: Any) -> Any:
    return next(filter(_is_transformers, model.modules()), None)


def _configurations(model: Any) -> Record:
    record: Record = {}
    if (inner := _transformers_model(model)) is not None:
        # FSDP2 and the like put a subclass of their own in the class's place.
        name = next(each.__name__ for each in type(inner).__mro__ if not each.__module__.startswith(("torch.", "abc")))
        with contextlib.suppress(TypeError, ValueError):  # a value that JSON cannot hold must not fail a save
            config = json.loads(inner.config.to_json_string(), parse_constant=str)
            record["config"] = config | {"architectures": [name]}
            if generation := _own_generation_config(inner):
                record["generation_config"] = generation
    return record


def _own_generation_config(model: Any) -> dict[str, Any] | None:
    """None if `from_pretrained` would make the same of the model's configuration."""
    if not (given := getattr(model, "generation_config", None)):
        return None
    own, usual = (
        json.loads(each.to_json_string(), parse_constant=str) for each in (given, given.from_model_config(model.config))
    )
    return own if own | {"_from_model_config": None} != usual | {"_from_model_config": None} else None


def _adapters_of(model: Any) -> dict[str, Any]:
    named = {name: each for name, each in model.named_modules() if isinstance(each, _tuners().BaseTunerLayer)}
    layers = list(named.values())
    configs = {name: _config_of(config, model) for name, config in model.peft_config.items()}
    alphas = {name: _alphas_of(name, config, named) for name, config in configs.items()}
    active = {name for layer in layers if not layer.disable_adapters for name in layer.active_adapters}
    is_resized, tables = _is_resized(model), _embeddings_and_head(model)
    around = _around_the_backbone(model)
    of_base = {name: each for name, each in model.named_parameters(remove_duplicate=False) if _is_of_base(name, model)}
    frozen_head = {name: id(each) for name, each in of_base.items() if id(each) in around and not each.requires_grad}
    return {
        "configs": {name: config | _changed_alphas(config, alphas[name]) for name, config in configs.items()},
        "rescaled": [name for name in configs if not all(_is_close(*each) for each in alphas[name].values())],
        "active": sorted(active if layers else model.peft_config),
        "merged": any(layer.merged for layer in layers),
        "changed": [
            name for name, each in of_base.items() if each.requires_grad or (is_resized and id(each) in tables)
        ],
        "resized": [
            name
            for name, each in of_base.items()
            if is_resized is None and id(each) in tables and not each.requires_grad
        ],
        "head": [name for name, each in frozen_head.items() if each not in tables],
        "untied": [name for name, each in frozen_head.items() if each in tables],
    }


def _is_of_base(parameter: str, model: Any) -> bool:
    """Those of an adapter have its name in theirs."""
    return bool(model.peft_config.keys().isdisjoint(parameter.split(".")))


def _around_the_backbone(model: Any) -> set[int]:
    """The ids of the parameters that transformers counts as a head. Empty for a class that has no backbone."""
    if (inner := _transformers_model(model)) is None:
        return set()
    return set(map(id, inner.parameters())) - set(map(id, inner.base_model.parameters()))


class _Alpha(NamedTuple):
    now: float  # the one that gives a layer's scale
    at_first: float


def _alphas_of(adapter: str, config: Record, layers: Mapping[str, Any]) -> dict[str, _Alpha]:
    """By each layer's target. Empty for a kind whose scale cannot be set."""
    found = {}
    key = _ALPHA.get(config.get("peft_type", ""))
    for name, layer in layers.items():
        if key and adapter in getattr(layer, "scaling", ()):
            rank = layer.r[adapter]
            now = float(layer.scaling[adapter]) * (math.sqrt(rank) if config.get("use_rslora") else rank)
            found[_target_of(name, layer)] = _Alpha(now, getattr(layer, key)[adapter])
    return found


def _is_close(alpha: float, other: float) -> bool:
    return math.isclose(alpha, other, rel_tol=_FLOAT32_ROUNDING)


def _changed_alphas(config: Record, alphas: Mapping[str, _Alpha]) -> Record:
    """What a configuration needs to give the scales that the layers have now. Empty if it gives them already.

    PEFT's `set_scale`, `scale_layer` and hot swaps change only the layers, and an edit of `peft_config` changes none.
    """
    if not alphas:
        return {}
    key, now = _ALPHA[config["peft_type"]], {target: each.now for target, each in alphas.items()}
    with contextlib.suppress(re.error, TypeError):  # an edit that PEFT could not use must not fail a save
        if all(_is_close(alpha, _configured_alpha(config, key, target)) for target, alpha in now.items()):
            return {}
    if len(set(now.values())) == 1:
        return {key: next(iter(now.values())), "alpha_pattern": {}}
    return {"alpha_pattern": {f"^{re.escape(target)}": alpha for target, alpha in now.items()}}


def _configured_alpha(config: Record, key: str, target: str) -> Any:
    patterns = (config.get("alpha_pattern") or {}).items()
    return next((alpha for each, alpha in patterns if re.match(rf"(.*\.)?({each})$", target)), config.get(key))


def _target_of(name: str, layer: Any) -> str:
    """The name that PEFT holds an `alpha_pattern` against: the layer's in the bare model, or its parameter's."""
    inner = ".".join(part for part in name.split(".") if part not in _OF_WRAPPERS).split("base_model.model.", 1)[-1]
    return f"{inner}.{layer.parameter_name}" if hasattr(layer, "parameter_name") else inner


def _config_of(config: Any, model: Any) -> Any:
    """As JSON. Sets are sorted, so that all ranks agree, and what JSON cannot hold does not fail a save."""
    values = config.to_dict()
    values["base_model_name_or_path"] = values.get("base_model_name_or_path") or getattr(model, "name_or_path", None)
    text = json.dumps(
        values, default=lambda value: sorted(value) if isinstance(value, set) else str(value), skipkeys=True
    )
    return json.loads(text, parse_constant=str)


def _is_resized(model: Any) -> bool | None:
    """Whether it has another number of tokens than its base. None if that is not on this machine."""
    config: Any = getattr(model, "config", None)
    if not (getattr(config, "name_or_path", None) and (size := getattr(_text_part(config), "vocab_size", None))):
        return False
    with contextlib.suppress(OSError, ValueError):
        return bool(
            _text_part(type(config).from_pretrained(config.name_or_path, local_files_only=True)).vocab_size != size
        )
    return None


def _embeddings_and_head(model: Any) -> set[int]:
    """The ids of their parameters."""
    with contextlib.suppress(NotImplementedError, AttributeError):
        layers = (model.get_input_embeddings(), model.get_output_embeddings())
        return {id(each) for layer in layers if layer is not None for each in layer.parameters()}
    return set()


def _text_part(config: Any) -> Any:
    return config.get_text_config() if hasattr(config, "get_text_config") else config
