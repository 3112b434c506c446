"""Implements `load_model`. transformers builds the model, and takes each tensor from the store as it comes to it."""

from __future__ import annotations

import contextlib
import copy
import re
import tempfile
from collections.abc import Collection
from typing import Any

import torch
import transformers

from filesystems.errors import FailedPreconditionError, InvalidArgumentError, UnimplementedError
from filesystems.internal import Location, PathArg, locate_expanded, reporting, rereading

from ...core.notices import some
from ...formats.safetensors.header import CODES
from ...formats.shared.model_folder import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG
from ...frameworks import adapters as frameworks
from ...read import assembly
from ...read.checkpoint import Checkpoint
from ...storage.resolve import on_one_commit
from ...tools.models import adapters, configs, merging, ties
from ...tools.models import files as model_files
from ...tools.models.files import File
from ...tools.models.model import Model, Weights
from ...tools.models.source import Step, choose_adapter, open_base, open_model, require_step

_CLASS_FOR_TASK = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
# These say where `from_pretrained` finds files, which it does not do here. Passing over one would give another model.
_OF_THE_FILES = ("revision", "subfolder", "variant", "gguf_file", "state_dict", "adapter_kwargs")
_ADVICE = "give the right cls or subtree, or output_loading_info=True to take the model as it is"


def load_model(
    source: PathArg,
    cls: Any = None,
    *,
    step: Step = None,
    subtree: str | None = None,
    adapter: str | None = None,
    base: PathArg | None = None,
    **from_pretrained_options: Any,
) -> Any:
    """Gives the model that `from_pretrained` would give for an export of `source`, with no weights on local disk.

    Every tensor is verified. An adapter comes attached to its base. Weights that the model needs and the source lacks
    are an error, but for the new head of a `cls` that you give, or with `output_loading_info=True`.

    Args:
        cls: a model's class, or an Auto class. By default, the one that the configuration names.
        step, subtree, adapter, base: as for `export`.
        from_pretrained_options: such as `dtype`, `device_map`, `config`, or values for the configuration.
    """
    with reporting("load a model from", locate_expanded(source)):
        require_step(step)
        if given := [name for name in _OF_THE_FILES if from_pretrained_options.get(name)]:
            raise InvalidArgumentError(f"{given[0]} cannot be used: the source's path alone says which files")
        if from_pretrained_options.get("trust_remote_code"):
            raise InvalidArgumentError("no code from a file is run: import the model's class, and give it as cls")

    def attempt() -> Any:
        with contextlib.ExitStack() as opened:
            with reporting("load a model from", locate_expanded(source)):
                own, given = on_one_commit([source, base]) if base else (source, None)
                model = open_model(own, opened, step, subtree, adapter=adapter)
                choose_adapter(model, None, opened)
                has_config = "config" in from_pretrained_options
                parts = _with_base(model, given, has_config, opened)
                files = _small_files(model, *parts, has_config=has_config, is_given=bool(base))
            directory = opened.enter_context(tempfile.TemporaryDirectory(prefix="tensorenv-"))
            model_files.write(files, locate_expanded(directory))
            return _build(model, parts[0], directory, files.keys(), cls, dict(from_pretrained_options))

    return rereading(attempt)


def _with_base(
    model: Model, given: PathArg | Location | None, has_config: bool, opened: contextlib.ExitStack
) -> list[Model]:
    """The model that has the base's weights, and then any that has its configuration."""
    if not model.adapter:
        if given or not model.base:
            raise InvalidArgumentError("it has no adapter for that base" if given else "it has no model's weights")
        return [model]
    if given or not model.base or model.is_merged or model.adapter_config.get("layer_replication"):
        return [open_base(model, given, opened)]
    if has_config or model.own_config() or not model.adapter_config.get("base_model_name_or_path"):
        return [model]
    return [model, open_base(model, None, opened)]


def _small_files(
    model: Model, base: Model, named: Model | None = None, *, has_config: bool, is_given: bool
) -> dict[str, File]:
    """The configurations, as an export would have them."""
    assert base.base is not None
    found = (named.files if named else {}) | base.recorded_files | base.files
    if (noted := model.generation_files(base, is_given)) is not None:
        found = {name: file for name, file in found.items() if name != GENERATION_CONFIG} | noted
    found |= model.files
    files = {name: found[name] for name in (CONFIG, GENERATION_CONFIG) if name in found}
    if config := model.config_on(named or base, is_given):
        if not base.is_a_folder:
            config = configs.with_dtype(config, configs.main_dtype(spec[:2] for spec in base.base.specs().values()))
        if model.adapter:
            config = merging.fitted_config(config, model.adapter_config, model.adapter.shapes(), base.base.shapes())
        files[CONFIG] = File.holding(configs.encode(config))
    elif not has_config:
        raise FailedPreconditionError(f"it has no {CONFIG}: save that with files=, or give config=")
    if model.adapter:
        options = model.adapter_config
        if options.get("megatron_config") or options.get("num_virtual_tokens"):
            cause = f"transformers cannot attach this {options.get('peft_type')} adapter"
            raise UnimplementedError(f"{cause}: export it, and load that with PEFT")
        if base.is_attached and adapters.changes_base(options):  # that has been done
            options = options | {"init_lora_weights": True}
        files[ADAPTER_CONFIG] = File.holding(configs.encode(options))
    return files


class _StoredTensor:
    """Stands for a tensor as a slice of the safetensors library does, so that no more than a few are held twice."""

    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        self._checkpoint, self._name = checkpoint, name
        _, self._dtype, self.shape, _ = checkpoint.info(name)
        self.dtype = getattr(torch, self._dtype, None)

    def __getitem__(self, index: Any) -> Any:
        return self._checkpoint[self._name] if index is ... else self._checkpoint.read(self._name, index)

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def get_dtype(self) -> str:
        return CODES[self._dtype]

    def is_floating_point(self) -> bool:
        return bool(self.dtype and self.dtype.is_floating_point)


def _state_dict(weights: Weights) -> dict[str, Any]:
    """Gives the weights for `from_pretrained`: stand-ins that read on demand, or before transformers 5, tensors."""
    checkpoint, reader = Checkpoint(weights.view.giving(frameworks.named("torch"))), weights.view.reader
    keys = list(map(weights.view.key, weights.names))
    assembly.require_readable(reader, [(key, None) for key in keys])
    for key in keys:  # or each of transformers' threads would read all of a file that has only one checksum
        if not reader.block_crcs:
            assembly.require_enclosures(reader, key)
    if int(transformers.__version__.partition(".")[0]) < 5:  # which takes only tensors
        return dict(zip(weights.names.values(), weights.view.giving(frameworks.named("torch")).load(keys), strict=True))
    return {new: _StoredTensor(checkpoint, old) for old, new in weights.names.items()}


def _resized(base: dict[str, Any], adapter: dict[str, Any]) -> dict[str, Any]:
    """An adapter's embeddings and head in place of a base's of another size, so that transformers still ties them."""
    whole = {new: adapter[old] for old, new in merging.whole_tensors(adapter).items()}
    # Where the adapter has trained a copy, what is tied to that layer keeps the original.
    originals = (name for name in adapter if ".original_module." in name)
    whole |= {name.removeprefix(adapters.PREFIX).replace(".original_module.", "."): adapter[name] for name in originals}
    found: dict[str, Any] = {}
    for is_that in (ties.is_embeddings, ties.is_head):
        if (new := next((whole[name] for name in whole if is_that(name)), None)) is not None:
            found |= {name: new for name in base if is_that(name) and base[name].shape[:1] != new.shape[:1]}
    return found


def _configuration(cls: Any, directory: str, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The configuration with those of the options that are its values, and the others."""
    options = dict(options)
    if isinstance(config := options.pop("config", directory), transformers.PretrainedConfig):
        return config, options
    kept = {name: options.pop(name) for name in ("dtype", "torch_dtype", "quantization_config") if name in options}
    reading = getattr(cls, "config_class", None) or transformers.AutoConfig
    config, rest = reading.from_pretrained(config, return_unused_kwargs=True, **options | {"trust_remote_code": False})
    return config, {
        name: value for name, value in rest.items() if name not in ("name_or_path", "trust_remote_code")
    } | kept


def _default_class(config: Any, model: Model) -> Any:
    """The class that was saved, or else the one for the adapter's task, or else the configuration's."""
    auto = getattr(transformers, _CLASS_FOR_TASK.get(model.adapter_config.get("task_type", ""), "?"), None)
    if auto and not model.recorded_config and type(config) in auto._model_mapping:
        return auto
    name = next(iter((model.recorded_config or {}).get("architectures") or config.architectures or ()), "")
    cls = getattr(transformers, str(name), None)
    if not (isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)):
        cause = f"transformers has no model class {name!r}" if name else "its configuration names no architecture"
        raise FailedPreconditionError(f"{cause}: give cls, such as transformers.AutoModelForCausalLM")
    return cls


def _concrete(cls: Any, config: Any) -> tuple[Any, Any]:
    """The class that an Auto class stands for, whose own `from_pretrained` needs a path, and its configuration."""
    if issubclass(cls, transformers.PreTrainedModel):
        return cls, config
    with torch.device("meta"):
        sample = cls.from_config(copy.deepcopy(config), trust_remote_code=False)
    return type(sample), config if isinstance(config, type(sample.config)) else sample.config


def _build(model: Model, base: Model, directory: str, files: Collection[str], cls: Any, given: dict[str, Any]) -> Any:
    """Has transformers make the model, attaches any adapter, and refuses a result with weights that are missing."""
    assert base.base is not None
    wants_report = given.pop("output_loading_info", False)
    config, options = _configuration(cls, directory, given)
    with reporting("load a model from", model.source.path):
        default = None if cls else _default_class(config, model)
    chosen, config = _concrete(cls or default, config)
    if model.adapter:  # which may bring a head of another size
        options.setdefault("ignore_mismatched_sizes", True)
    weights = _state_dict(base.base)
    if model.adapter:
        weights |= _resized(weights, _state_dict(model.adapter))
    built, report = chosen.from_pretrained(None, config=config, state_dict=weights, output_loading_info=True, **options)
    built.config.name_or_path = built.name_or_path = base.name
    if "generation_config" not in options and built.can_generate() and files:
        settings = {} if GENERATION_CONFIG in files else {"config_file_name": CONFIG, "_from_model_config": True}
        built.generation_config = transformers.GenerationConfig.from_pretrained(directory, **settings)
    lacking = set(report["missing_keys"])
    if model.adapter:
        lacking |= {each if isinstance(each, str) else each[0] for each in report["mismatched_keys"]}
        lacking -= set(merging.whole_tensors(model.adapter.specs()).values())
        lacking |= _attach(built, model.adapter, directory)
        if adapters.changes_base(model.adapter_config):  # which whoever loads it on the original base must do again
            built.peft_config["default"].init_lora_weights = model.adapter_config["init_lora_weights"]
    if wants_report:
        return built, report
    with reporting("load a model from", model.source.path):
        new = {name for name in lacking if cls and _may_be_new(built, name, model.adapter)}
        if lacking := lacking - new.difference(model.noted_names("head")):
            cause = (
                f"{chosen.__name__} would have random weights for {some(sorted(lacking), 5)}, which the source lacks"
            )
            raise InvalidArgumentError(f"{cause}: {_ADVICE}")
        # A configuration that was given with a state may name the class of the model that this one was made from.
        if not (cls or base.is_a_folder or base.recorded_config) and (unused := sorted(report["unexpected_keys"])):
            raise InvalidArgumentError(f"{chosen.__name__} has no use for {some(unused, 5)}: {_ADVICE}")
    return built


def _may_be_new(model: Any, name: str, adapter: Weights | None) -> bool:
    """Whether a weight is part of a new head. None is if an adapter brings a part that was trained with the rest."""

    def is_of_head(each: str) -> bool:
        part = each.partition(".")[0]
        return model.base_model is not model and part != model.base_model_prefix and hasattr(model, part)

    brought = merging.whole_tensors(adapter.specs()).values() if adapter else ()
    if any(is_of_head(each) and not ties.is_head(each) for each in brought):
        return False
    return not merging.has_tasks_head(brought) if adapters.is_of_pooler(name) else is_of_head(name)


def _attach(model: Any, adapter: Weights, directory: str) -> set[str]:
    """Attaches an adapter to the model, and gives the names of its parameters that got no values."""
    import peft

    checkpoint = Checkpoint(adapter.view.giving(frameworks.named("torch")))
    # PEFT's files name DoRA's vector as it was before it became a module, and transformers does not know that.
    tensors = {
        re.sub("(lora_magnitude_vector)$", r"\1.weight", new): checkpoint[old] for old, new in adapter.names.items()
    }
    load_adapter = transformers.PreTrainedModel.load_adapter  # Wav2Vec2's own is for adapters of another sort
    report = load_adapter(model, peft_config=peft.PeftConfig.from_pretrained(directory), adapter_state_dict=tensors)
    own = (name for name in getattr(report, "missing_keys", ()) if "default" in name.split("."))
    return {name for name in own if ".ranknum." not in name}  # AdaLoRA's, which its configuration gives
