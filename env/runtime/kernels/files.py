"""Defines the operations that read and write files and checkpoints."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from filesystems import atomic_write, gfile
from filesystems import internal as fs
from filesystems.errors import InvalidArgumentError
from filesystems.internal import locate
from tensor_io.internal import Array, raw_bundles

from ...core.datatypes import TF_DataType, from_enum
from ...core.declarations import TFE_AttrDef, TFE_InputDef
from ...core.values import as_buffer, as_str
from ..operations import Definition, define
from ..tensors import Shape, Tensor, numpy_type


def _text(name: str, rank: int | None) -> TFE_InputDef:
    return TFE_InputDef(name, TF_DataType.TF_STRING, rank)


def _named_slices(names: Array, slices: Array, types: Sequence[int], counted: str) -> list[tuple[str, str, Any]]:
    if not len(names) == len(slices) == len(types):
        raise InvalidArgumentError(
            f"there are {len(names)} tensor_names, {len(slices)} shape_and_slices and {len(types)} {counted}"
        )
    return list(zip(map(as_str, names), map(as_str, slices), map(from_enum, types), strict=True))


def _save(prefix: Array, names: Array, slices: Array, tensors: list[Array], dtypes: list[int]) -> None:
    wanted = _named_slices(names, slices, dtypes, "tensors")
    writer = raw_bundles.BundleWriter(prefix.item())
    try:
        for (name, spec, dtype), array in zip(wanted, tensors, strict=True):
            writer.add(name, dtype, array, spec)
        writer.finish()
    finally:
        writer.abort()


def _restore(prefix: Array, names: Array, slices: Array, dtypes: list[TF_DataType]) -> list[Array]:
    if not (wanted := _named_slices(names, slices, dtypes, "dtypes")):
        raise InvalidArgumentError("RestoreV2: attribute 'dtypes' needs at least one type")
    arrays = raw_bundles.restore(prefix.item(), wanted)
    return [array.view(numpy_type(dtype)) for dtype, array in zip(dtypes, arrays, strict=True)]


def _merge(prefixes: Array, destination: Array, delete_old_dirs: bool, allow_missing_files: bool) -> None:
    raw_bundles.merge(
        prefixes.tolist(), destination.item(), delete_old_dirs=delete_old_dirs, allow_missing=allow_missing_files
    )


def _sharded_filename(basename: Array, shard: Array, num_shards: Array) -> Array:
    return np.array(b"%b-%05d-of-%05d" % (basename.item(), shard.item(), num_shards.item()), object)


def _read_file(filename: Array) -> Array:
    return np.array(fs.read_bytes(locate(filename.item())), object)


def _write_file(filename: Array, contents: Array) -> None:
    location = locate(filename.item())
    if location.backend.guarantees.real_directories:
        fs.create_dirs(location.parent)
    with atomic_write(filename.item()) as file:
        file.write(contents.item())


def _matches_shape(pattern: Tensor) -> Shape:
    if (rank := len(pattern.shape or ())) > 1:
        raise InvalidArgumentError(f"input 'pattern' must have rank 0 or 1, not {rank}")
    return (-1,)


def _matching_files(pattern: Array) -> Array:
    return np.array([bytes(as_buffer(each)) for each in sorted(gfile.glob(pattern.ravel().tolist()))], object)


def _define(
    name: str,
    inputs: Sequence[TFE_InputDef],
    outputs: Sequence[TFE_InputDef],
    attrs: Sequence[TFE_AttrDef],
    kernel: Callable[..., Any],
    shapes: Callable[..., Any] | None = None,
) -> None:
    define(Definition(name, inputs, outputs, attrs, kernel, shapes, is_stateful=name != "ShardedFilename"))


_SLICES = [_text("prefix", 0), _text("tensor_names", 1), _text("shape_and_slices", 1)]
_TENSORS, _DTYPES = TFE_InputDef("tensors", is_list=True, type_attr="dtypes"), TFE_AttrDef("dtypes", "list(type)")
_NUMBERS = [TFE_InputDef(name, TF_DataType.TF_INT32, 0) for name in ("shard", "num_shards")]
_MERGING = [TFE_AttrDef("delete_old_dirs", "bool", True), TFE_AttrDef("allow_missing_files", "bool", False)]

_define("SaveV2", [*_SLICES, _TENSORS], [], [_DTYPES], _save)
_define("RestoreV2", _SLICES, [_TENSORS], [_DTYPES], _restore)
_define("MergeV2Checkpoints", [_text("checkpoint_prefixes", 1), _text("destination_prefix", 0)], [], _MERGING, _merge)
_define("ShardedFilename", [_text("basename", 0), *_NUMBERS], [_text("filename", 0)], [], _sharded_filename)
_define("ReadFile", [_text("filename", 0)], [_text("contents", 0)], [], _read_file)
_define("WriteFile", [_text("filename", 0), _text("contents", 0)], [], [], _write_file)
_define("MatchingFiles", [_text("pattern", None)], [_text("filenames", 1)], [], _matching_files, _matches_shape)
