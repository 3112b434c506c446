"""Folds a LoRA adapter into its base, as a stream: each weight W becomes W + scale * B @ A."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from filesystems.errors import FailedPreconditionError, InvalidArgumentError, UnimplementedError

from ...core import casting, dtypes
from ...core.boxes import Shape
from ...core.dtypes import Array, DType
from ...core.notices import some
from ...core.tensors import Tensor, chunks, materialize
from ...read import values
from . import adapters, configs, ties
from .configs import Config

_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_TASKS_HEAD = re.compile(r"^(score|(pre_)?classifier|classification_head|qa_outputs|projector)\.")
_NEW_HEAD = re.compile(rf"{_TASKS_HEAD.pattern}|(^|\.)pooler\.")
_OF_EACH_TOKEN = re.compile(r"(lm_head|predictions|decoder|vocab_projector)\.bias$|final_logits_bias")
_IN_A_BLOCK = re.compile(r"\.(layers?|h|blocks?)\.\d+\.")
_BARE_CLASS = re.compile(r"(?<!Head)(?<!Heads)Model$")
_BY_PEFT = "export the adapter, and use PEFT's merge_and_unload"
# The options that `_scale` follows, or that only say where adapters go or how they start. PEFT gains variants all the
# time, so any other that is set is refused.
_PLAIN_OPTIONS = frozenset({
    "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "fan_in_fan_out", "bias", "modules_to_save",
    "peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode",
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying", "lora_dropout",
    "init_lora_weights", "loftq_config", "eva_config", "corda_config", "megatron_core", "qalora_group_size",
    "runtime_config",
})  # fmt: skip
# These models' sequence classifiers read a pooler, which their language models lack.
_WITH_POOLER = frozenset({
    "albert", "bert", "canine", "deberta", "deberta-v2", "ernie", "fnet", "gte", "layoutlm", "luke", "markuplm",
    "megatron-bert", "mobilebert", "nomic_bert", "rembert", "roc_bert", "squeezebert", "tapas",
})  # fmt: skip
# These models have transformers' Conv1D layers, whose weights are a linear layer's transposed.
_WITH_CONV1D = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_CONV1D = ("c_attn", "q_attn", "c_proj", "c_fc")


class Merged(NamedTuple):
    """A merged model's tensors, and the configuration that fits them."""

    tensors: dict[str, Tensor]
    config: Config | None


def require_plain_lora(config: Config, is_attached: bool) -> None:
    """Refuses any adapter but plain LoRA. One that changes its base passes only if it comes attached to that."""
    if (kind := config.get("peft_type")) != "LORA":
        raise UnimplementedError(f"only plain LoRA can be merged, and this adapter is {kind}: {_BY_PEFT}")
    if options := [key for key, value in config.items() if value and key not in _PLAIN_OPTIONS]:
        shown = "use_dora (DoRA)" if "use_dora" in options else options[0]
        raise UnimplementedError(f"only plain LoRA can be merged, and this adapter has {shown}: {_BY_PEFT}")
    if adapters.changes_base(config) and not is_attached:
        cause = f"this adapter began with init_lora_weights={config['init_lora_weights']!r}, which changes the base"
        raise UnimplementedError(f"only plain LoRA can be merged, and {cause}: {_BY_PEFT}")


def whole_tensors(names: Collection[str]) -> dict[str, str]:
    """Gives those of an adapter's tensors that replace the base's, as a new head does, each with its name there."""
    # With resized embeddings, PEFT also writes a layer's copy under its inner name, and the original, which is unused.
    others = re.compile(r"\.(lora_|trainable_tokens_|modules_to_save\.|original_module\.)")
    whole = (name for name in names if not others.search(name))
    return {
        name: re.sub(r"(\.token_adapter)?\.base_layer\.", ".", name.removeprefix(adapters.PREFIX)) for name in whole
    }


def has_tasks_head(names: Collection[str]) -> bool:
    """Whether a model's tensors include a classifier's head, or the like."""
    return any(map(_TASKS_HEAD.search, names))


def fitted_config(config: Config, adapter: Config, shapes: Mapping[str, Shape], base: Mapping[str, Shape]) -> Config:
    """Gives the base's configuration as it must be for an adapter and a base whose tensors have these shapes."""
    whole = {new: shapes[old] for old, new in whole_tensors(shapes).items()}
    rows = _vocabularies(whole) or _vocabularies(base)
    return configs.fitted(config, adapter, whole, rows.pop() if len(rows) == 1 else None)


def _vocabularies(shapes: Mapping[str, Shape]) -> set[int]:
    return {shape[0] for name, shape in shapes.items() if shape and (ties.is_embeddings(name) or ties.is_head(name))}


def merge(
    base: Mapping[str, Tensor],
    adapter: Mapping[str, Tensor],
    options: Config,
    config: Config | None,
    dtype: DType | None,
    base_config: Config | None,
) -> Merged:
    """Gives the base's tensors with the adapter folded in. The sums are computed as the tensors are read.

    It refuses what it cannot merge before any value is given.

    Args:
        options, config: the adapter's configuration, and the one for the merged model.
        dtype: for the merged weights, so that they are rounded only once. By default each has its base's.
        base_config: the base's own, which tells whether it has a task's head.
    """
    has_new_head = configs.has_tasks_class(config) and not configs.has_tasks_class(base_config)
    factors, whole_names = _factors(adapter), whole_tensors(adapter)
    tensors, in_base = _matched(base, [f"{module}.weight" for module in factors], whole_names.values(), has_new_head)
    whole = {in_base[new]: adapter[old]._replace(name=in_base[new]) for old, new in whole_names.items()}
    adapted = [in_base[f"{module}.weight"] for module in factors]
    has_bases_names = all(f"{module}.weight" in base for module in factors)
    is_tied = config is not None and _is_tied(tensors, config, options, has_bases_names)
    if is_tied:
        _require_tie_kept(tensors, adapted, whole, options, config or {})
    elif any(map(ties.is_shared, tensors)):  # an encoder's and a decoder's embeddings are tied, whatever the head is
        _require_tie_kept(tensors, list(filter(ties.is_embeddings, adapted)), whole, options, config or {})
    _require_tasks_head(tensors, whole.keys() - tensors.keys(), options, base_config or {})
    tensors |= whole
    _require_pooler(tensors, options, config or {})
    _require_one_vocabulary(base, tensors)
    for module, pair in factors.items():
        if (weight := tensors.get(in_base[f"{module}.weight"])) is None:
            raise InvalidArgumentError(f"the base has no weight for the adapter's {module!r}: is it the right base?")
        delta = _Delta(module, weight, pair, options, config or {})
        new = dtype or weight.dtype
        data = functools.partial(_merged_runs, weight, delta, new)
        tensors[weight.name] = weight._replace(dtype=new, nbytes=math.prod(weight.shape) * new.itemsize, data=data)
    if config is not None:
        shapes = ({name: tensor.shape for name, tensor in each.items()} for each in (adapter, base))
        config = fitted_config(config, options, *shapes)
        if is_tied and any(ties.is_head(name) or ties.is_embeddings(name) for name in whole):
            config = _tied_as_before(tensors, config)
    return Merged(tensors, config)


# Which tensors


class _Factors(NamedTuple):
    a: Tensor
    b: Tensor
    is_embedding: bool


def _factors(adapter: Mapping[str, Tensor]) -> dict[str, _Factors]:
    """Gives the adapter's pairs of LoRA matrices, by the name of their layer."""
    found: dict[str, dict[str, Tensor]] = {}
    for name in (each for each in adapter if ".lora_" in each):
        if not (match := _FACTOR.fullmatch(name.removeprefix(adapters.PREFIX))):
            raise UnimplementedError(f"only plain LoRA can be merged, and this adapter has {name!r}: {_BY_PEFT}")
        found.setdefault(match[1], {})[match[2] or match[3]] = adapter[name]
    if lone := [module for module, pair in found.items() if len(pair) < 2]:
        raise InvalidArgumentError(f"the adapter has only one of its two matrices for {some(lone)}")
    if not found:
        raise InvalidArgumentError("the adapter has no LoRA matrices")
    return {
        module: _Factors(pair["A"], pair["B"], ".lora_embedding_" in pair["A"].name) for module, pair in found.items()
    }


def _matched(
    base: Mapping[str, Tensor], adapted: list[str], whole: Collection[str], has_new_head: bool
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The base's tensors, and the name among them for each that the adapter changes or adds.

    The names may differ by a prefix, as the Hub's gpt2 has no `transformer.`. They may also differ in ways that only
    transformers knows, and then a tensor that seems new would be passed over for the base's. So only a head may be new.
    """
    first = next(
        (name for name in adapted if not ties.is_head(name) and not (has_new_head and name in whole)), adapted[0]
    )
    own_prefix = first.partition(".")[0] + "."
    candidates = [("", ""), (own_prefix, ""), *(("", name.partition(".")[0] + ".") for name in base)]
    old, new = next((each for each in candidates if each[1] + first.removeprefix(each[0]) in base), ("", ""))
    heads = list(filter(ties.is_head, base))
    new_head = {name for name in whole if has_new_head and not name.startswith(own_prefix)}
    new_head.update(filter(_NEW_HEAD.search, [*adapted, *whole]))
    found = {}
    for name in [*adapted, *whole]:
        if (same := new + name.removeprefix(old)) in base or name in base:
            found[name] = same if same in base else name
        elif ties.is_head(name) and len(heads) == 1 and "decoder" not in name + heads[0]:
            found[name] = heads[0]
        elif name in new_head or (ties.is_head(name) and not heads) or _is_a_stacks_embeddings(name, base):
            found[name] = name
        else:
            cause = f"the base has no weight for the adapter's {name.removesuffix('.weight')!r}"
            raise InvalidArgumentError(
                f"{cause}: give the right base, or if transformers renames its weights, {_BY_PEFT}"
            )
    adds_tensors = any(name not in base for name in found.values())
    if (old or new) and adds_tensors:  # beside a new head, the rest needs its usual names
        renamed = {name: name if ties.is_head(name) else old + name.removeprefix(new) for name in base}
        found = {name: renamed.get(each, each) for name, each in found.items()}
        return {renamed[name]: tensor._replace(name=renamed[name]) for name, tensor in base.items()}, found
    return dict(base), found


def _require_tasks_head(base: Collection[str], new: Collection[str], options: Config, base_config: Config) -> None:
    """Refuses an adapter for a task if neither it nor the base has a head for that.

    PEFT does not save every classifier's head, and does not check that the model was one.
    """
    task, trained_in = options.get("task_type") or "", configs.trained_class(options) or ""
    ending = configs.TASKS.get(task) or next(filter(trained_in.endswith, configs.TASKS_CLASSES), None)
    brought = [
        name for name in new if not (ties.is_head(name) or ties.is_embeddings(name) or adapters.is_of_pooler(name))
    ]
    if not ending or brought or has_tasks_head(base):
        return
    if not any(str(each).endswith(ending) for each in base_config.get("architectures") or ()):
        cause = f"the adapter's task is {task or trained_in}, and neither it nor the base has a head for that"
        raise InvalidArgumentError(f"{cause}: correct its task_type, or train with the head in modules_to_save")


def _require_pooler(merged: Collection[str], options: Config, config: Config) -> None:
    """Refuses a classifier whose pooler is missing.

    Where the base has none, the head was trained on a random pooler, which PEFT does not save.
    """
    has_one = config.get("model_type") in _WITH_POOLER and config.get("classifier_activation", True)  # MobileBERT's
    if has_one and configs.classifies_texts(config, options) and not any(map(adapters.is_of_pooler, merged)):
        cause = "the classifier's head was trained on a pooler that neither the adapter nor the base has"
        advice = "export a save of the model itself, or train with 'pooler' in modules_to_save"
        raise InvalidArgumentError(f"{cause}: {advice}")


def _require_one_vocabulary(base: Mapping[str, Tensor], merged: Mapping[str, Tensor]) -> None:
    """Refuses a merge in which some tensors have the new vocabulary's size, and others the old.

    With added tokens, PEFT does not always save both the embeddings and the head, nor the head's bias.
    """
    old, new = (_vocabularies({name: each.shape for name, each in side.items()}) for side in (base, merged))
    has_new_size = bool(new - old)
    if not has_new_size:
        return
    for name, tensor in merged.items():
        is_a_table = ties.is_embeddings(name) or ties.is_head(name)
        sizes = tensor.shape[:1] if is_a_table else tensor.shape[-1:] if _OF_EACH_TOKEN.search(name) else ()
        if not old.isdisjoint(sizes):
            raise UnimplementedError(f"the adapter has added tokens, and no {name!r} for them: {_BY_PEFT}")


def _is_a_stacks_embeddings(name: str, base: Collection[str]) -> bool:
    """Whether these are an encoder's or a decoder's embeddings, which are tied, and stored only as `shared`."""
    return name in ties.candidates([*base, name])


def _is_tied(base: Mapping[str, Tensor], config: Config, options: Config, has_bases_names: bool) -> bool:
    """Whether the model that the adapter was trained in has a head that is its embeddings.

    A tied head is not stored, so one is assumed unless the task or the class is known to have none.
    """
    task = options.get("task_type")
    if task in configs.TASKS:
        return False
    if any(map(ties.is_head, base)):
        return configs.is_tied(config) and any(map(ties.is_head, ties.repeats(base)))
    if name := configs.trained_class(options):
        has_head = not (_BARE_CLASS.search(name) or name.endswith(configs.TASKS_CLASSES))
    else:  # a bare base that was loaded with a head has a prefix to its names
        is_bare = has_bases_names and _BARE_CLASS.search(str((config.get("architectures") or [""])[0]))
        has_head = task in ("CAUSAL_LM", "SEQ_2_SEQ_LM") or not is_bare
    return has_head and config.get("tie_word_embeddings", True) is not False


def _require_tie_kept(
    base: Mapping[str, Tensor], adapted: list[str], whole: Collection[str], options: Config, config: Config
) -> None:
    """Refuses an adapter that changes one end of a tie.

    PEFT's merge would change both ends of a tie where training has changed one, so no result agrees with both.
    """
    for name in base.keys() & {*adapted, *whole}:  # an end under a name that is not known here has a row for each token
        is_a_table = len(base[name].shape) == 2 and base[name].shape[0] == config.get("vocab_size")
        if is_a_table and not (ties.is_head(name) or ties.is_embeddings(name) or _IN_A_BLOCK.search(name)):
            raise UnimplementedError(f"it changes {name!r}, which may be tied to another layer: {_BY_PEFT}")
    if found := [name for name in adapted if ties.is_head(name) or ties.is_embeddings(name)]:
        cause = f"it adapts {found[0]!r}, which is tied to another layer of the base"
        raise UnimplementedError(f"{cause}: serve it as an adapter, or train on a base without that tie")
    copies = tuple(f"{module}.weight" for module in options.get("modules_to_save") or ())
    own = [name for name in whole if ties.is_embeddings(name) and name.endswith(copies)]
    if own and (ties.is_shared(own[0]) or not any(map(ties.is_head, [*base, *whole]))):
        raise UnimplementedError(f"it has its own {own[0]!r}, while other layers are tied to the base's: {_BY_PEFT}")


def _tied_as_before(tensors: dict[str, Tensor], config: Config) -> Config:
    """The configuration for a tied model whose adapter has brought embeddings or a head."""
    if ties.repeats(tensors).keys() == ties.candidates(tensors).keys():
        return config | {"tie_word_embeddings": True}
    if config.get("is_encoder_decoder"):  # where that option also scales the decoder's output
        raise FailedPreconditionError(
            f"its head and its embeddings have come apart, and this model ties them: {_BY_PEFT}"
        )
    return configs.untied(config)


# Their values


def _scale(module: str, rank: int, options: Config) -> float:
    """Gives the factor for one layer's product: alpha over the rank, or over its square root for rsLoRA."""

    def setting(key: str, patterns: str) -> float:
        given = (options.get(patterns) or {}).items()
        return float(
            next((value for end, value in given if re.fullmatch(rf"(.*\.)?({end})", module)), options.get(key, 8))
        )

    try:
        expected, alpha = setting("r", "rank_pattern"), setting("lora_alpha", "alpha_pattern")
    except (re.error, AttributeError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"the adapter's ranks or alphas are malformed: {error}") from error
    if rank != expected or not rank:
        raise InvalidArgumentError(f"the adapter's {module!r} has rank {rank}, and its configuration says {expected:g}")
    return alpha / (math.sqrt(rank) if options.get("use_rslora") else rank)


class _Delta:
    """What an adapter adds to one weight, seen as a matrix of `width` columns."""

    def __init__(self, module: str, weight: Tensor, factors: _Factors, options: Config, config: Config) -> None:
        a, b = self._a, self._b = factors.a, factors.b
        if not all(each.dtype.is_float and each.dtype.itemsize > 1 and len(each.shape) > 1 for each in (weight, a, b)):
            cause = f"the weight of {module!r} is {weight.dtype}{list(weight.shape)}, as a quantized one is"
            raise UnimplementedError(f"{cause}: give the base in floats, with base=")
        rank, outputs, inputs = a.shape[0], b.shape[0], a.shape[1:]
        is_plain = weight.shape == (outputs, *inputs)
        is_transposed = weight.shape == (*inputs, outputs) and not inputs[1:]
        if factors.is_embedding:
            is_plain = False
        elif is_plain and is_transposed:  # it is square
            is_known = config.get("model_type") in _WITH_CONV1D
            is_plain = not (module.endswith(_CONV1D) if is_known else options.get("fan_in_fan_out"))
        if not (is_plain or is_transposed) or math.prod(b.shape[1:]) != rank:
            shapes = f"{list(b.shape)} and {list(a.shape)}, which do not fit the base's {list(weight.shape)}"
            raise InvalidArgumentError(f"the adapter's {module!r} has matrices of {shapes}: is it the right base?")
        self._is_transposed, self._scale = not is_plain, _scale(module, rank, options)
        self.width = math.prod(weight.shape[1:])
        self.type = np.dtype(np.float64 if max(weight.dtype.itemsize, a.dtype.itemsize) == 8 else np.float32)

    def matrices(self) -> tuple[Array, Array, float]:
        """Reads the left and the right matrix, and gives them with the factor for their product."""
        a, b = (
            materialize(each).view(each.dtype.numpy).astype(self.type).reshape(each.shape[0], -1)
            for each in (self._a, self._b)
        )
        return (a.T, b.T, self._scale) if self._is_transposed else (b, a, self._scale)


def _merged_runs(weight: Tensor, delta: _Delta, dtype: DType) -> Iterator[Array]:
    """Yields a merged weight run by run, and computes only the rows of the product that each run needs."""
    left, right, scale = delta.matrices()
    done = 0
    for run in values.runs(chunks(weight), weight.dtype):
        first, skipped = divmod(done, delta.width)
        rows = left[first : -(-(done + len(run)) // delta.width)]
        with np.errstate(all="ignore"):
            total = run + ((rows @ right) * delta.type.type(scale)).reshape(-1)[skipped : skipped + len(run)]
        done += len(run)
        yield casting.checked_cast(weight.name, total, dtypes.of_numpy(delta.type), dtype, "choose a wider dtype")
