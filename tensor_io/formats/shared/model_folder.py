"""Knows the names in a folder of transformers' or PEFT's, and which files `from_pretrained` takes weights from."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection

from filesystems.errors import DataLossError

from .extras import parse_json

CONFIG, ADAPTER_CONFIG, GENERATION_CONFIG = "config.json", "adapter_config.json", "generation_config.json"
MODEL, ADAPTER = "model.safetensors", "adapter_model.safetensors"
MODELS = (MODEL, "pytorch_model.bin")  # the first that is there wins, as a file or else as a set
ADAPTERS = (ADAPTER, "adapter_model.bin")
INDEX_SUFFIX = ".index.json"

_OWN_WEIGHTS = re.compile(
    r"(adapter_)?model(-g\d+)?(-\d+-of-\d+)?\.safetensors(-\d+-of-\d+\.safetensors|\.index\.json)?"
    r"|(adapter|pytorch)_model(-\d+-of-\d+)?\.bin(\.index\.json)?"
)
_ANY_WEIGHTS = re.compile(r".*\.safetensors|(.*/)?(\w*pytorch|adapter)_model(_\d+|-\d+-of-\d+)?\.bin", re.S)
# What the Trainer, accelerate, FSDP and DeepSpeed write so that a run can go on.
_TRAINING_STATE = re.compile(
    r"(rank\d+-of-\d+-)?(optimizer|scheduler|scaler|sampler|dl_state_dict|rng_state|random_states|custom_checkpoint)"
    r"(_\d+)?\.(pt|pth|bin|pkl)(_\d+)?|trainer_state\.json|training_args\.bin|pytorch_model_fsdp.*"
    r"|(optimizer_\d+|global_step\d+|pytorch_model(_\d+)?)/.*|latest|zero_to_fp32\.py",
    re.S,
)
TEMPLATES = "additional_chat_templates"  # the subfolder of a tokenizer's named ones
_TOKENIZER = re.compile(
    r"tokenizer(_config)?\.json|(special_tokens_map|added_tokens|vocab|chat_template)\.json|(vocab|merges)\.txt"
    rf"|(tokenizer|spiece|spm|sentencepiece(\.bpe)?)\.model|(chat_template|{TEMPLATES}/[^/]+)\.jinja"
)


def is_own_weights(name: str) -> bool:
    """Whether a file is the folder's model or adapter, a shard of it or its index, in any format."""
    return bool(_OWN_WEIGHTS.fullmatch(name))


def may_hold_weights(name: str) -> bool:
    """Tells whether a file is named as any model's weights, and not as training state.

    That includes a second model's, such as accelerate's `model_1.safetensors` or one in a subfolder.
    """
    return bool(_ANY_WEIGHTS.fullmatch(name)) and not is_training_state(name)


def is_training_state(name: str) -> bool:
    """Tells whether a file is named as one that only a resumed run needs, such as an optimizer's."""
    return bool(_TRAINING_STATE.fullmatch(name))


def is_of_tokenizer(name: str) -> bool:
    """Tells whether a file is named as a tokenizer's, or as a chat template."""
    return bool(_TOKENIZER.fullmatch(name))


def has_tokenizer(names: Collection[str]) -> bool:
    """Tells whether a folder has a tokenizer's files. A chat template alone is none."""
    return any(is_of_tokenizer(name) and "chat_template" not in name for name in names)


def base_and_adapter(names: Collection[str]) -> list[str]:
    """Gives the records of a model and an adapter, if `from_pretrained` would put one on the other.

    Otherwise it is empty.
    """
    base, adapter = record_among(names, MODELS), record_among(names, ADAPTERS)
    return [base, adapter] if base and adapter and ADAPTER_CONFIG in names else []


def record_among(names: Collection[str], candidates: tuple[str, ...]) -> str | None:
    """Picks the file or index that `from_pretrained` would take, of `MODELS` or `ADAPTERS`; None if there is none."""
    return next((file for each in candidates for file in (each, each + INDEX_SUFFIX) if file in names), None)


def weight_files(names: Collection[str], read: Callable[[str], bytes]) -> list[str]:
    """Lists the files that hold the tensors of a folder's model and adapter.

    It is empty if an index is malformed, or lists a file that is missing.
    """
    found: list[str] = []
    for record in filter(None, (record_among(names, each) for each in (MODELS, ADAPTERS))):
        if not record.endswith(INDEX_SUFFIX):
            found.append(record)
        elif shards := _shards_in(read(record), names):
            found += shards
        else:
            return []
    return found


def _shards_in(index: bytes, names: Collection[str]) -> list[str]:
    try:
        homes = parse_json(index, "the index").get("weight_map")
    except DataLossError:
        return []
    is_whole = isinstance(homes, dict) and all(isinstance(home, str) and home in names for home in homes.values())
    return sorted(set(homes.values())) if homes and is_whole else []
