"""Finds tied weights, which a state dict has under several names, and a model's folder under one.

A name may only be left out if `from_pretrained` will tie it again, or the model would get random weights there. So this
goes by the names that transformers ties, and not by which tensors happen to be equal.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

import numpy as np

from ...core.tensors import Tensor, chunks
from ..analysis import differ_in_bytes

_HEAD = re.compile(
    r"(.*\.)?(lm_head|embed_out|proj_out|vocab_projector|generator_lm_head|(lm_head|predictions)\.decoder)\.weight"
)
_EMBEDDINGS = re.compile(r"(.*\.)?(embed_tokens|wte|embed_in|word_embeddings|shared)\.weight")
_HEADS_BIAS = re.compile(r"(.*(?:lm_head|predictions))\.decoder\.bias")


def is_head(name: str) -> bool:
    """Whether this is the weight of a language model's output layer, which may be tied to the embeddings."""
    return bool(_HEAD.fullmatch(name))


def is_embeddings(name: str) -> bool:
    """Whether this is the weight of a model's token embeddings."""
    return bool(_EMBEDDINGS.fullmatch(name))


def is_shared(name: str) -> bool:
    """Whether these are the embeddings of both an encoder and a decoder."""
    return name.split(".")[-2:] == ["shared", "weight"]


def candidates(names: Collection[str]) -> dict[str, str]:
    """Maps each name that a model with tied embeddings takes from another to that other."""
    tables = list(filter(is_embeddings, names))
    shared = list(filter(is_shared, tables))
    if len(first := shared or tables) != 1:
        return {}
    stacks = {first[0].replace("shared.", f"{stack}.embed_tokens.") for stack in ("encoder", "decoder")} - {first[0]}
    found = {name: first[0] for name in names if is_head(name) or name in stacks}
    biases = {name: f"{match[1]}.bias" for name in names if (match := _HEADS_BIAS.fullmatch(name))}
    return found | {name: other for name, other in biases.items() if other in names}


def are_equal(one: Tensor, other: Tensor) -> bool:
    """Whether two tensors have the same type, shape and bytes. It reads both."""
    if (one.dtype, one.shape) != (other.dtype, other.shape) or not one.dtype.is_raw:
        return False
    return not differ_in_bytes(*((run.reshape(-1).view(np.uint8) for run in chunks(each)) for each in (one, other)))


def repeats(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Gives those of `candidates` that have the same values as the tensor that they would be tied to."""
    return {name: other for name, other in candidates(tensors).items() if are_equal(tensors[name], tensors[other])}
