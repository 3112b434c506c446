"""Recognizes quantized weights: codes, and the scales and zero points without which they mean nothing.

No format marks them, so this goes by the types and names that the libraries use:

    fc.weight (int8, float8), fc.weight_scale     compressed-tensors, FP8, Keras, ONNX, quanto
    fc.qweight, fc.qzeros, fc.scales              GPTQ, AWQ
    fc.weight, fc.weight.absmax; fc.SCB           bitsandbytes
    fc.weight (uint32), fc.scales, fc.biases      MLX
    fc_blocks, fc_scales                          MXFP4
    fc/values (qint8), fc/scale                   torch

GGUF's blocks are not among them: its reader applies their scales, and gives ordinary floats.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping

from .boxes import Shape
from .dtypes import DType
from .names import last_words, parent_of

_SCALE_WORDS = frozenset({"scale", "scales", "scaler", "absmax", "scb", "qzeros", "codebooks"})
_OFFSET_WORDS = frozenset({"zero", "zeros", "zp", "biases", "offset", "min", "max", "quant"})
_CODE_WORDS = frozenset({
    "weight", "weights", "qweight", "kernel", "embedding", "embeddings", "w", "q", "values", "qvalue", "data", "qdata",
    "blocks", "codes", "packed", "quantized",
})  # fmt: skip
_BUFFER_WORDS = frozenset({"mask", "ids", "idx", "index", "indices", "count", "counts", "position", "rng", "shape"})
_BITSANDBYTES = re.compile(r"(.+)\.quant_state\.bitsandbytes__\w+")  # whose codes may be stored in a float type


def _is_narrow_float(dtype: DType) -> bool:
    return dtype.is_float and dtype.itemsize == 1


def _may_be_codes(name: str, dtype: DType, shape: Shape) -> bool:
    is_integer = dtype.plain.name.startswith(("int", "uint")) and dtype.itemsize <= 4
    return bool(shape) and (is_integer or _is_narrow_float(dtype)) and _BUFFER_WORDS.isdisjoint(last_words(name))


def _are_surely_codes(name: str, dtype: DType, shape: Shape) -> bool:
    """Even if no scale is found for them."""
    words = last_words(name)
    is_matrix_of_bytes = dtype.itemsize == 1 and not dtype.is_float and len(shape) > 1
    return (
        dtype.name.startswith("q") or words == ["qweight"] or (is_matrix_of_bytes and words in (["weight"], ["kernel"]))
    )


def _stems(name: str) -> Iterator[str]:
    """`a.b_c` gives `a` and `a.b`."""
    return (name[: separator.start()] for separator in re.finditer(r"[._/]", name))


def groups(
    specs: Mapping[str, tuple[DType, Shape, int]], plain_values: Iterable[str] = ()
) -> list[tuple[list[str], list[str]]]:
    """The names of codes, each time with those of their scales and offsets, which may be among `plain_values`."""
    candidates = {name: spec for name, spec in specs.items() if _may_be_codes(name, *spec[:2])}
    if not candidates:
        return []
    scales: dict[str, list[str]] = {}  # by the name of their parent, and by each stem
    offsets: dict[str, list[str]] = {}
    for name in (*specs, *plain_values):
        words = last_words(name)
        is_scale = not _SCALE_WORDS.isdisjoint(words)
        if is_scale or not _OFFSET_WORDS.isdisjoint(words):
            table = scales if is_scale else offsets
            for owner in {parent_of(name), *(stem for stem in _stems(name) if len(stem) > len(parent_of(name)))}:
                table.setdefault(owner, []).append(name)
    codes: dict[str, list[str]] = {}  # by the name under which their scales are found
    for name, (dtype, shape, _) in candidates.items():
        words = last_words(name)
        is_named_as_codes = not _CODE_WORDS.isdisjoint(words[-1:]) or _is_narrow_float(dtype)
        if packed := _BITSANDBYTES.fullmatch(name):
            codes.setdefault(packed[1], []).extend([packed[1], name])
        elif name in scales:
            codes.setdefault(name, []).append(name)
        elif not _SCALE_WORDS.isdisjoint(words):
            continue
        elif _are_surely_codes(name, dtype, shape) or (is_named_as_codes and parent_of(name) in scales):
            codes.setdefault(parent_of(name), []).append(name)
    return [(names, scales.get(owner, []) + offsets.get(owner, [])) for owner, names in codes.items()]


def members(specs: Mapping[str, tuple[DType, Shape, int]], plain_values: Iterable[str] = ()) -> set[str]:
    """All the codes, scales and offsets."""
    return {name for codes, scales in groups(specs, plain_values) for name in (*codes, *scales)}
