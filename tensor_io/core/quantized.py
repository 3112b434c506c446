"""Recognizes quantized weights: codes, and the scales and zero points without which they mean nothing.

No format marks them, so this goes by types, shapes and the names that the libraries use:

    fc.weight (int8, float8), fc.weight_scale     compressed-tensors, FP8, ONNX, quanto
    fc.qweight, fc.qzeros, fc.scales              GPTQ, AWQ
    fc.weight, fc.weight.absmax; fc.SCB           bitsandbytes
    fc.weight (uint32), fc.scales, fc.biases      MLX
    fc.B (int32), fc.s                            Marlin
    fc_blocks, fc_scales                          MXFP4
    fc/values (qint8), fc/scale                   torch
    kernel/qvalue, kernel/scale/0                 AQT
    vars/0 (int8), vars/1, vars/2                 Keras, whose names do not say which is the scale

GGUF's blocks are not among them: its reader applies their scales, and gives ordinary floats.
"""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

from .boxes import Shape
from .dtypes import DType
from .names import last_words, parent_of, telling_part

_Specs: TypeAlias = Mapping[str, tuple[DType, Shape, int]]

_SCALE_WORDS = frozenset({"scale", "scales", "scaler", "absmax", "scb", "qzeros", "codebooks"})
_OFFSET_WORDS = frozenset({"zero", "zeros", "zp", "biases", "offset", "min", "max", "quant"})
_CODE_WORDS = frozenset({
    "weight", "weights", "qweight", "kernel", "embedding", "embeddings", "w", "q", "values", "qvalue", "data", "qdata",
    "blocks", "codes", "packed", "quantized",
})  # fmt: skip
_BUFFER_WORDS = frozenset({"mask", "masks", "ids", "idx", "index", "indices", "count", "counts", "position", "rng"})
_GENERATOR = re.compile(r"rng|random|seed", re.I)  # anywhere in a name
_PROGRESS_WORDS = frozenset({
    "key", "keys", "step", "steps", "epoch", "epochs", "count", "counts", "counter", "counters", "seen", "order",
    "position",
})  # fmt: skip
_BITSANDBYTES = re.compile(r"(.+)\.quant_state\.bitsandbytes__\w+")  # whose codes may be stored in a float type


def _is_integer(dtype: DType) -> bool:
    return dtype.plain.name.startswith(("int", "uint"))


def is_narrow_matrix(dtype: DType, shape: Shape) -> bool:
    """Tells whether a tensor has integers of at most 8 bits, in two dimensions or more."""
    return _is_integer(dtype) and dtype.itemsize == 1 and len(shape) > 1


def _has_type_for_codes(dtype: DType) -> bool:
    return dtype.itemsize <= 4 if _is_integer(dtype) else dtype.is_float and dtype.itemsize == 1


def _may_be_codes(name: str, dtype: DType, shape: Shape) -> bool:
    return _has_type_for_codes(dtype) and bool(shape) and _BUFFER_WORDS.isdisjoint(last_words(name))


def _owners(name: str) -> set[str]:
    """What a scale may belong to: `a` and `a.b` for `a.b_scale`."""
    name = telling_part(name)
    parent = parent_of(name)
    return {parent, *(name[: len(parent) + each.start()] for each in re.finditer(r"[._/]", name[len(parent) :]))}


def _subject(scale: str) -> tuple[str, ...]:
    """What its name says that it scales: `loss` for `loss_scale`, and nothing for `scales`."""
    return tuple(itertools.takewhile(lambda word: word not in _SCALE_WORDS, last_words(scale)))


class _Surroundings:
    """What lies beside a tensor that may be codes."""

    def __init__(self, specs: _Specs, plain_values: Iterable[str]) -> None:
        self._specs = specs
        self.scales: dict[str, list[str]] = {}  # by each owner
        self.offsets: dict[str, list[str]] = {}
        self._subjects: set[tuple[str, tuple[str, ...]]] = set()  # of the scales, each with its parent
        for name in (*specs, *plain_values):
            words = last_words(name)
            is_scale = not _SCALE_WORDS.isdisjoint(words)
            if is_scale:
                self._subjects.add((parent_of(telling_part(name)), _subject(name)))
            if is_scale or not _OFFSET_WORDS.isdisjoint(words):
                for owner in _owners(name):
                    (self.scales if is_scale else self.offsets).setdefault(owner, []).append(name)
        self._floats: dict[tuple[str, int], list[str]] = {}  # by parent and size
        self._sizes: dict[str, set[int]] = {}  # of each parent's floats
        for name, (dtype, shape, _) in specs.items():
            if dtype.is_float and (size := math.prod(shape)):
                self._floats.setdefault((parent_of(name), size), []).append(name)
                self._sizes.setdefault(parent_of(name), set()).add(size)

    def has_named_scale(self, name: str) -> bool:
        """`weight_packed` has one in a sibling `weight_scale` or `scales`, but not in `loss_scale`."""
        parent, words = parent_of(telling_part(name)), tuple(last_words(name))
        return any((parent, words[:count]) in self._subjects for count in range(len(words) + 1))

    def fitting_floats(self, name: str) -> Iterator[str]:
        """The siblings that have one value for each row, column or block of it, or one for all."""
        parent, size = parent_of(name), math.prod(self._specs[name][1])
        for each in sorted(self._sizes.get(parent, ())):
            if each == 1 or (each < size and size % each == 0):
                yield from self._floats[parent, each]

    def has_wider_fitting_float(self, name: str) -> bool:
        return any(self._specs[each][0].itemsize > 1 for each in self.fitting_floats(name))

    def is_mask(self, name: str) -> bool:
        """As `masks/fc.weight` is, and `pruned/fc.weight` if there are floats `model/fc.weight` of its shape."""
        return "mask" in name.lower() or (*last_words(name), self._specs[name][1]) in self._maskable

    @functools.cached_property
    def _maskable(self) -> set[tuple[object, ...]]:
        return {(*last_words(name), shape) for name, (dtype, shape, _) in self._specs.items() if dtype.is_float}


def _are_codes(name: str, dtype: DType, shape: Shape, around: _Surroundings) -> bool:
    """Guesses whether a tensor holds quantized codes, when no scale's name begins with its name."""
    words = last_words(name)
    if dtype.name.startswith("q") or words == ["qweight"]:
        return True
    is_unnamed = telling_part(name) != name and len(shape) == 2
    if dtype.is_float:
        return parent_of(telling_part(name)) in around.scales or (is_unnamed and around.has_wider_fitting_float(name))
    is_matrix_or_bytes = len(shape) > 1 or dtype.itemsize == 1
    if is_matrix_or_bytes and not _CODE_WORDS.isdisjoint(words) and around.has_named_scale(name):
        return True
    if words in (["b"], ["q"]) and any(last_words(each) == ["s"] for each in around.fitting_floats(name)):
        return True
    if not is_narrow_matrix(dtype, shape):
        return False
    # Bytes without a sign are as often images or masks, so they need a weight's name, or no name of their own.
    is_likely = dtype.name != "uint8" or is_unnamed or not {"weight", "kernel"}.isdisjoint(words)
    if is_likely and (around.has_named_scale(name) or any(around.fitting_floats(name))):
        return True
    return words in (["weight"], ["kernel"]) and not around.is_mask(name)  # its scale is kept elsewhere


def groups(specs: _Specs, plain_values: Iterable[str] = ()) -> list[tuple[list[str], list[str]]]:
    """Finds quantized weights, as pairs: the names of codes, and those of their scales and offsets.

    The scales and offsets may be among `plain_values`.
    """
    candidates = {name: spec for name, spec in specs.items() if _may_be_codes(name, *spec[:2])}
    if not candidates:
        return []
    around = _Surroundings(specs, plain_values)
    codes: dict[str, list[str]] = {}  # by the name under which their scales are found
    for name, (dtype, shape, _) in candidates.items():
        told = telling_part(name)
        if packed := _BITSANDBYTES.fullmatch(name):
            codes.setdefault(packed[1], []).extend([packed[1], name])
        elif told in around.scales:
            codes.setdefault(told, []).append(name)
        elif _SCALE_WORDS.isdisjoint(last_words(name)) and _are_codes(name, dtype, shape, around):
            codes.setdefault(parent_of(told), []).append(name)
    found = []
    for owner, names in codes.items():
        unnamed_scales = itertools.chain.from_iterable(map(around.fitting_floats, names))
        scales = around.scales.get(owner) or list(dict.fromkeys(unnamed_scales))
        found.append((names, scales + around.offsets.get(owner, [])))
    return found


def members(specs: _Specs, plain_values: Iterable[str] = ()) -> set[str]:
    """Names all the codes, scales and offsets."""
    return {name for codes, scales in groups(specs, plain_values) for name in (*codes, *scales)}


def suspected_codes(specs: _Specs) -> list[str]:
    """Lists what may be codes under names that `groups` does not know.

    That is any matrix of bytes, and any tensor of a type for codes that shares a module with a smaller, wider float.
    A bias is no scale, and generators and counters are no codes. The top level of a state is no module.
    """
    smallest_float: dict[str, int] = {}  # by parent
    for name, (dtype, shape, _) in specs.items():
        if dtype.is_float and dtype.itemsize > 1 and parent_of(name) and "bias" not in last_words(name):
            size = math.prod(shape)
            smallest_float[parent_of(name)] = min(size, smallest_float.get(parent_of(name), size))

    def is_suspect(name: str, dtype: DType, shape: Shape) -> bool:
        has_scale = math.prod(shape) > smallest_float.get(parent_of(name), math.inf)
        if _GENERATOR.search(name):
            return False
        is_progress = not _PROGRESS_WORDS.isdisjoint(last_words(name))  # never of a matrix, such as `key_w`
        return is_narrow_matrix(dtype, shape) or (has_scale and _has_type_for_codes(dtype) and not is_progress)

    return [name for name, spec in specs.items() if is_suspect(name, *spec[:2])]
