"""Reads and rewrites a model's config.json, so that it agrees with the weights."""

from __future__ import annotations

import collections
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from filesystems.errors import InvalidArgumentError

from ...core.boxes import Shape
from ...core.dtypes import DType

Config: TypeAlias = dict[str, Any]

_DTYPE_KEYS = ("dtype", "torch_dtype")  # the second up to transformers 4.55
_OF_LABELS = ("id2label", "label2id", "num_labels", "_num_labels")
# The weights decide the type, and how they were quantized for training need not be how they are stored.
_NOT_OF_THE_OUTPUT = ("transformers_version", "use_cache", "quantization_config", *_DTYPE_KEYS, *_OF_LABELS)
# The generation settings that a configuration may have; from `max_length` on, only one from before transformers 5.
_OF_GENERATING = (
    "bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "max_length", "min_length", "num_beams",
    "do_sample", "length_penalty", "no_repeat_ngram_size", "forced_bos_token_id", "suppress_tokens",
)  # fmt: skip
_NOT_OF_GENERATING = {
    "transformers_version",
    "_from_model_config",
    "use_cache",
    "output_attentions",
    "output_hidden_states",
}
_MODEL_DTYPES = ("float16", "bfloat16", "float32", "float64")  # those in which transformers can build a model
_CLASSIFIER = re.compile(r"(score|classifier(\.out_proj|\.1)?|classification_head\.out_proj)\.weight")
TASKS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
TASKS_CLASSES = ("Classification", "QuestionAnswering", "MultipleChoice")  # how their names end
# The Hub has configurations of these that are older than both keys in `is_tied`.
_TIED_FROM_THE_START = ("albert", "bart", "bert", "distilbert", "gpt2", "roberta", "t5", "xlm-roberta")


def parse(name: str, data: bytes) -> Config:
    """Parses a file that must hold a JSON object. `name` is for the error."""
    try:
        config = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{name} is not valid JSON: {error}") from error
    if not isinstance(config, dict):
        raise InvalidArgumentError(f"{name} is not a JSON object")
    return config


def encode(config: Config) -> bytes:
    """Gives a configuration as the bytes of its file."""
    return json.dumps(config, indent=2).encode() + b"\n"


def _is_of_a_part(key: str, value: Any) -> bool:
    """Whether an entry configures a part of the model, as `text_config` does in one that also sees images."""
    return (
        isinstance(value, dict) and key != "quantization_config" and (key.endswith("_config") or "model_type" in value)
    )


def _with_parts(config: Config) -> Iterator[Config]:
    yield config
    for key, value in config.items():
        if _is_of_a_part(key, value):
            yield from _with_parts(value)


def _replaced(config: Config, values: Mapping[str, Any]) -> Config:
    """Gives the configuration with new values for those keys that it has, or a part of it has."""
    return {
        key: _replaced(value, values) if _is_of_a_part(key, value) else values.get(key, value)
        for key, value in config.items()
    }


def main_dtype(tensors: Iterable[tuple[DType, Shape]]) -> str | None:
    """Gives the name of the float type that most values have, or None if there are no floats."""
    counts = collections.Counter[str]()
    for dtype, shape in tensors:
        counts[dtype.plain.name] += math.prod(shape) if dtype.is_float else 0
    return next((name for name, count in counts.most_common(1) if count), None)


def with_dtype(config: Config, dtype: str | None) -> Config:
    """Gives the configuration with this type, to which `from_pretrained` will cast the weights.

    It stays as it is for a quantized model, or a type in which no model can be built.
    """
    if dtype not in _MODEL_DTYPES or config.get("quantization_config"):
        return config
    return _replaced(config, dict.fromkeys(_DTYPE_KEYS, dtype))


def stored_as(config: Config, base: Config) -> Config:
    """Gives `config` with the type, quantization and `use_cache` of a base's files, which training may have changed."""
    dtype = next(filter(None, map(base.get, _DTYPE_KEYS)), None)
    own = {key: value for key, value in config.items() if key != "quantization_config"}
    theirs = {key: value for key, value in base.items() if key == "quantization_config"}
    caching = {"use_cache": all(each.get("use_cache", True) for each in _with_parts(base))}
    return _replaced(own, dict.fromkeys(_DTYPE_KEYS, dtype) | caching) | theirs


def usual_generation(config: Config) -> Config:
    """Gives the generation settings of a model that has no file for them."""
    keys, parts = (*_OF_GENERATING, "transformers_version"), (config.get("text_config") or {}, config)
    return {key: part[key] for part in parts for key in keys if part.get(key) is not None}


def stop_tokens(settings: Config) -> list[int]:
    """Gives the ids at which generation stops, always as a list."""
    found = settings.get("eos_token_id")
    if found is None:
        return []
    return found if isinstance(found, list) else [found]


def generates_alike(settings: Config, own: Config | None, config: Config) -> bool:
    """Whether a file of generation settings has a model's `own`; or, for None, just what its configuration has."""
    theirs, ours = ({key: each[key] for key in each.keys() - _NOT_OF_GENERATING} for each in (settings, own or {}))
    if own is not None:
        return theirs == ours
    is_complete = all(key in theirs for key in _OF_GENERATING if config.get(key) is not None)
    return is_complete and all(any(part.get(key) == theirs[key] for part in _with_parts(config)) for key in theirs)


def is_tied(config: Config) -> bool:
    """Whether `from_pretrained` is sure to tie the head to the embeddings."""
    flags = [each["tie_word_embeddings"] for each in _with_parts(config) if "tie_word_embeddings" in each]
    if flags:
        return all(flags) and "tie_word_embeddings" in config
    version = config.get("transformers_version")  # before 5, the key was left out where it was true
    return str(version).startswith("4.") if version else config.get("model_type") in _TIED_FROM_THE_START


def untied(config: Config) -> Config:
    """Gives the configuration with the head no longer tied to the embeddings, in its parts too."""
    return _replaced(config, {"tie_word_embeddings": False}) | {"tie_word_embeddings": False}


def padding(config: Config) -> Any:
    """Gives the padding token's id. A model that also sees images has it in its text's part."""
    text = config.get("text_config") or {}
    return config.get("pad_token_id") if text.get("pad_token_id") is None else text["pad_token_id"]


def with_padding(config: Config, token: Any) -> Config:
    """Gives the configuration with this id for the padding token, in its text's part too."""
    text = {"text_config": config["text_config"] | {"pad_token_id": token}} if config.get("text_config") else {}
    return config | text | {"pad_token_id": token}


def _label_count(config: Config) -> int:
    """Counts a classifier's labels. A configuration that lists none has transformers' default of two."""
    return len(config.get("id2label") or ()) or 2


def as_saved(given: Config, saved: Config) -> Config:
    """Updates a given file, which may be the base model's, with the values that the model had when it was saved.

    The file keeps what changes no output, and its names for labels that the model only numbered.
    """
    if given.get("model_type") != saved.get("model_type"):
        return given
    config = given | {key: value for key, value in saved.items() if key not in _NOT_OF_THE_OUTPUT}
    for key, part in given.items():
        if _is_of_a_part(key, part) and isinstance(saved.get(key), dict):
            config[key] = as_saved(part, saved[key])
    labels = saved.get("id2label") or {}
    are_named = any(label != f"LABEL_{number}" for number, label in labels.items())
    if are_named or _label_count(saved) != _label_count(given):
        config = {key: value for key, value in config.items() if key not in _OF_LABELS}
        config |= {key: saved[key] for key in _OF_LABELS if key in saved}
    return config | _older_rope_keys(given, saved.get("rope_parameters") or {})


def _older_rope_keys(given: Config, rope: Config) -> Config:
    """The two keys that transformers 4 has for `rope_parameters`, if the file has them. Version 5 prefers them too."""
    if "rope_theta" not in rope:
        return {}
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    older = {"rope_theta": rope["rope_theta"], "rope_scaling": None if rope.get("rope_type") == "default" else scaling}
    return {key: value for key, value in older.items() if key in given}


def has_tasks_class(config: Config | None) -> bool:
    """Whether it names a class that is a backbone with a classifier's head, or the like."""
    return any(str(each).endswith(TASKS_CLASSES) for each in (config or {}).get("architectures") or ())


def classifies_texts(config: Config, adapter: Config) -> bool:
    """Whether an adapter was trained in a sequence classifier. Without a task or a class, the configuration tells."""
    if task := adapter.get("task_type"):
        return bool(task == "SEQ_CLS")
    name = trained_class(adapter) or next(iter(config.get("architectures") or ()), "")
    return str(name).endswith(TASKS["SEQ_CLS"])


def trained_class(adapter: Config) -> str | None:
    """Gives the class that an adapter was trained in. PEFT records it only for an adapter without a task."""
    name: str | None = (adapter.get("auto_mapping") or {}).get("base_model_class")
    return name


def fitted(config: Config, adapter: Config, shapes: Mapping[str, Shape], vocabulary: int | None) -> Config:
    """Adapts a base's configuration to an adapter that brings a new head or more tokens.

    Args:
        shapes: of the tensors that the adapter has whole, by their names in the model.
        vocabulary: the rows of the model's embeddings, if they may not be the base's.
    """
    config = dict(config)
    if vocabulary and "vocab_size" in (text := config.get("text_config") or {}):
        config["text_config"] = text | {"vocab_size": vocabulary}
    if vocabulary and "vocab_size" in config:
        config["vocab_size"] = vocabulary
    ending = TASKS.get(adapter.get("task_type", ""))
    if trained_in := trained_class(adapter):
        config["architectures"] = [trained_in]
    elif ending and not any(str(each).endswith(ending) for each in config.get("architectures") or ()):
        config.pop("architectures", None)
    labels = next((shape[0] for name, shape in shapes.items() if _CLASSIFIER.fullmatch(name)), None)
    if labels is not None and labels != _label_count(config):
        config = {key: value for key, value in config.items() if key not in ("num_labels", "_num_labels")}
        config["id2label"] = {str(number): f"LABEL_{number}" for number in range(labels)}
        config["label2id"] = {f"LABEL_{number}": number for number in range(labels)}
    return config
