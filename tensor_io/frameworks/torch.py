"""PyTorch's tensors, DTensors included."""

from __future__ import annotations

from typing import Any

import torch

from filesystems.errors import InvalidArgumentError

from .. import dtypes
from ..boxes import Box, Shape
from ..dtypes import Array, DType
from .base import Fetcher, Framework, Part, Slot, Target, as_numpy

# torch's int4 and the like are placeholders without storage rules.
_TORCH_TYPES = {
    dtype: getattr(torch, name)
    for name, dtype in dtypes.BY_NAME.items()
    if dtype.is_raw and hasattr(torch, name) and not name.startswith("q") and not name.endswith(("int2", "int4"))
}
_OUR_TYPES = {theirs: ours for ours, theirs in _TORCH_TYPES.items()}


def _as_array(tensor: Any) -> Array:
    """Shares the memory of a tensor on the CPU."""
    dtype = _OUR_TYPES[tensor.dtype]
    if dtype.from_ml_dtypes:
        tensor = tensor.view(getattr(torch, dtype.storage.name))
    array: Array = tensor.numpy()
    return array


def _is_plain_memory(tensor: Any) -> bool:
    return bool(tensor.is_cpu and not tensor.is_conj() and not tensor.is_neg())


def _local(value: Any) -> tuple[Box | None, Any]:
    """The box that this process holds, and its values. A rank outside a DTensor's mesh holds an empty box."""
    if not hasattr(value, "device_mesh"):
        return None, value.detach()
    local = value.detach().to_local()
    local = local.wait() if hasattr(local, "wait") else local
    if value.device_mesh.get_coordinate() is None:
        return (range(0),) * max(value.ndim, 1), local
    [chunk] = value.__create_chunk_list__()  # the protocol by which torch's own checkpoints ask
    return tuple(range(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True)), local


class TorchAdapter(Framework):
    name = "torch"

    def describe(self, value: Any) -> tuple[DType, Shape]:
        if not isinstance(value, torch.Tensor):
            raise InvalidArgumentError(f"is a {type(value).__name__}, not a tensor")
        if value.layout != torch.strided or value.is_nested:
            raise InvalidArgumentError("is a sparse or nested tensor: save its dense form, or its components")
        if value.dtype not in _OUR_TYPES:
            raise InvalidArgumentError(f"has dtype {value.dtype}, which no format can hold")
        if any(placement.is_partial() for placement in getattr(value, "placements", ())):
            raise InvalidArgumentError("is a DTensor with a pending reduction: redistribute it first")
        return _OUR_TYPES[value.dtype], tuple(value.shape)

    def parts(self, value: Any) -> list[Part]:
        box, local = _local(value)
        if local.is_meta:
            raise InvalidArgumentError("is on the meta device, and has no values")
        if _is_plain_memory(local):
            return [Part(box, _as_array(local))]
        return [Part(box, Fetcher(lambda index: _as_array(local[index].resolve_conj().resolve_neg().cpu())))]

    def target(self, value: Any) -> Target:
        box, local = _local(value)
        if box is None and (local.is_meta or (0 in local.stride() and local.numel() > 1)):  # nothing to write to
            return super().target(value)
        if local.is_meta:
            raise InvalidArgumentError("is a DTensor on the meta device: call to_empty first")
        if box is not None and not local.numel():
            return Target([], lambda: value)
        if _is_plain_memory(local):
            return Target([Slot(box, _as_array(local))], lambda: value)
        dtype = _OUR_TYPES[local.dtype]
        return Target([Slot(box, deliver=lambda array: local.copy_(self.wrap(array, dtype)))], lambda: value)

    def wrap(self, array: Array, dtype: DType) -> Any:
        if dtype.plain not in _TORCH_TYPES:
            return as_numpy(array, dtype)
        tensor = torch.from_numpy(array if array.flags.aligned else array.copy())
        return tensor.view(_TORCH_TYPES[dtype]) if dtype.from_ml_dtypes else tensor


ADAPTER = TorchAdapter()
