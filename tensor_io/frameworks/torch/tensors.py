"""Adapts PyTorch's tensors, DTensors included."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from filesystems.errors import InvalidArgumentError

from ...core import dtypes, packing
from ...core.boxes import Box, Shape
from ...core.dtypes import PACKED_F4, Array, DType
from ...core.kinds import Kind
from ..base import Destination, DeviceSink, Fetcher, Framework, Part, Target, as_numpy
from .staging import CudaSource

# torch's int4 and the like are placeholders without storage rules.
_TORCH_TYPES = {
    dtype: getattr(torch, name)
    for name, dtype in dtypes.BY_NAME.items()
    if dtype.is_raw and hasattr(torch, name) and not name.startswith("q") and not name.endswith(("int2", "int4"))
}
if hasattr(torch, "float4_e2m1fn_x2"):
    _TORCH_TYPES[PACKED_F4] = torch.float4_e2m1fn_x2
_SMALLEST_PINNED = 1 << 20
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


def _repeats_memory(tensor: Any) -> bool:
    return bool(0 in tensor.stride() and tensor.numel() > 1)


def _chunk(indices: Array, count: int, number: int) -> Array:
    """As `torch.chunk` cuts: the last pieces may be short, or empty."""
    size = -(-len(indices) // count)
    return indices[number * size : (number + 1) * size]


def _strided_indices(value: Any, axis: int) -> Array:
    """A strided placement cuts an axis into `split_factor` pieces, and gives each rank its chunk of every piece."""
    indices, mesh = np.arange(value.shape[axis]), value.device_mesh
    for count, place, placement in zip(mesh.shape, mesh.get_coordinate(), value.placements, strict=True):
        if getattr(placement, "dim", None) == axis:
            factor = getattr(placement, "split_factor", 1)
            indices = np.concatenate([_chunk(_chunk(indices, factor, n), count, place) for n in range(factor)])
    return indices


def _runs(indices: Array) -> list[tuple[range, slice]]:
    """Each stretch of consecutive indices, and where it lies among them."""
    edges = [0, *(np.flatnonzero(np.diff(indices) != 1) + 1).tolist(), len(indices)]
    return [
        (range(first := int(indices[start]), first + stop - start), slice(start, stop))
        for start, stop in itertools.pairwise(edges)
        if stop > start
    ]


def _strided_boxes(value: Any, local: Any) -> list[tuple[Box | None, Any]]:
    """torch's own list of chunks takes these for one box, even where they are several."""
    indices = [_strided_indices(value, axis) for axis in range(value.ndim)]
    if tuple(map(len, indices)) != tuple(local.shape):
        raise InvalidArgumentError(f"is a DTensor whose local shape does not follow from {value.placements}")
    return [
        (tuple(run for run, _ in runs), local[tuple(where for _, where in runs)])
        for runs in itertools.product(*map(_runs, indices))
    ]


def _own_tensor(value: Any) -> Any:
    """The plain tensor under a parameter, a DTensor or the result of a collective, for which it waits."""
    local = value.detach().to_local() if hasattr(value, "device_mesh") else value.detach()
    return local.wait() if hasattr(local, "wait") else local


def _memory_of(local: Any) -> Hashable:
    """Equal for two plain tensors that are the same view of the same memory. None if that cannot be known.

    A null address tells nothing. A meta or an empty tensor is known by its storage instead. On a lazy or XLA device
    not even that will do, as different views of one storage report the same offset and strides.
    """
    start: Any
    try:
        if local.is_meta or not local.numel():
            start = local.untyped_storage()._cdata, local.storage_offset()
        elif (start := local.data_ptr()) <= local.storage_offset() * local.element_size():
            return None
    except RuntimeError:  # it has no storage
        return None
    return local.device, start, local.shape, local.stride()


def _local(value: Any) -> list[tuple[Box | None, Any]]:
    """The boxes that this process holds, and their values. A rank outside a DTensor's mesh holds none."""
    local = _own_tensor(value)
    if not hasattr(value, "device_mesh"):
        return [(None, local)]
    if value.device_mesh.get_coordinate() is None:
        return []
    if any(hasattr(placement, "split_factor") for placement in value.placements):
        return _strided_boxes(value, local)
    [chunk] = value.__create_chunk_list__()  # the protocol by which torch's own checkpoints ask
    return [(tuple(range(at, at + size) for at, size in zip(chunk.offsets, chunk.sizes, strict=True)), local)]


def _has_pinned_copies(device: Any) -> bool:
    return bool(device.type == "cuda")


def _pinned(shape: Any, dtype: Any) -> Any:
    """torch keeps pinned memory that is freed, and hands it out again."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=torch.cuda.is_available())


def _fetch(local: Any, index: Any) -> Array:
    part = local[index].resolve_conj().resolve_neg()
    is_worth_pinning = _has_pinned_copies(part.device) and part.nbytes >= _SMALLEST_PINNED
    return _as_array(_pinned(part.shape, part.dtype).copy_(part) if is_worth_pinning else part.cpu())


def _host_values(local: Any) -> Any:
    if _is_plain_memory(local):
        return _as_array(local)
    return Fetcher(functools.partial(_fetch, local), CudaSource(local) if _has_pinned_copies(local.device) else None)


def _device_sink(local: Any) -> DeviceSink | None:
    if not (_has_pinned_copies(local.device) and local.is_contiguous()) or local.is_conj() or local.is_neg():
        return None
    if local.is_cuda:  # other threads copy on the default stream, which does not wait for the caller's
        torch.cuda.current_stream(local.device).synchronize()

    def put(offset: int, data: Array) -> None:
        with torch.inference_mode():  # the caller's mode, in which the tensor may have been made, is not this thread's
            flat = local.as_strided((local.numel(),), (1,)).view(torch.uint8)
            flat[offset : offset + len(data)].copy_(torch.from_numpy(data))

    return DeviceSink(lambda size: _pinned(size, torch.uint8).numpy(), put)


def _with_local_memory(value: Any) -> Any:
    """A DTensor like one on the meta device. Its mesh says which device each rank uses."""
    mesh, local = value.device_mesh, _own_tensor(value)
    memory = torch.empty(local.shape, dtype=local.dtype, device=mesh.device_type)
    return type(value).from_local(memory, mesh, value.placements, shape=value.shape, stride=value.stride())


def _unpacked_box(box: Box | None) -> Box | None:
    """torch counts pairs of FP4 values along the last axis."""
    return box and (*box[:-1], range(2 * box[-1].start, 2 * box[-1].stop))


def _unpacked_values(local: Any) -> Fetcher:
    def fetch(index: Any) -> Array:
        *outer, last, _ = index
        pairs = local.view(torch.uint8)[(*outer, slice(last.start // 2, (last.stop + 1) // 2))]
        return packing.unpack(pairs.cpu().numpy())[..., last.start % 2 :][..., : last.stop - last.start]

    return Fetcher(fetch)


def _dtype_named(name: str) -> Any:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):  # `getattr` would import a lazy submodule
        raise ValueError(f"torch {torch.__version__} has no such dtype")
    return dtype


def _require_own_values(value: Any) -> None:
    if torch.nn.parameter.is_lazy(value):
        raise InvalidArgumentError("is not initialised yet: run its module on one batch first")
    local = value.detach().to_local() if hasattr(value, "device_mesh") else value
    if type(local).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and not hasattr(local, "wait"):
        advice = "use its plain tensors, or give its class to register_type"
        raise InvalidArgumentError(f"is a {type(local).__name__}, which keeps its values in its own way: {advice}")


class TorchAdapter(Framework):
    """Fills a tensor in place, on whatever device it is. Of a DTensor, only this rank's boxes are touched."""

    name = "torch"
    kinds = (
        (lambda value: isinstance(value, torch.device), Kind("torch.device", str, torch.device)),
        (
            lambda value: isinstance(value, torch.dtype),
            Kind("torch.dtype", lambda dtype: str(dtype).removeprefix("torch."), _dtype_named),
        ),
    )

    def describe(self, value: Any) -> tuple[DType, Shape]:
        if not isinstance(value, torch.Tensor):
            raise InvalidArgumentError(f"is a {type(value).__name__}, not a tensor")
        if type(value) is not torch.Tensor:
            _require_own_values(value)
        if value.layout != torch.strided or value.is_nested:
            raise InvalidArgumentError("is a sparse or nested tensor: save its dense form, or its components")
        if value.dtype not in _OUR_TYPES:
            raise InvalidArgumentError(f"has dtype {value.dtype}, which no format can hold")
        if any(placement.is_partial() for placement in getattr(value, "placements", ())):
            raise InvalidArgumentError("is a DTensor with a pending reduction: redistribute it first")
        if _OUR_TYPES[value.dtype] is not PACKED_F4:
            return _OUR_TYPES[value.dtype], tuple(value.shape)
        if not value.ndim:
            raise InvalidArgumentError("is a pair of FP4 values with no axis to lie along: reshape it to [1]")
        return PACKED_F4, (*value.shape[:-1], 2 * value.shape[-1])

    def parts(self, value: Any) -> list[Part]:
        if value.is_meta:
            raise InvalidArgumentError("is on the meta device, and has no values")
        if _OUR_TYPES[value.dtype] is PACKED_F4:
            return [Part(_unpacked_box(box), _unpacked_values(local)) for box, local in _local(value)]
        return [Part(box, _host_values(local)) for box, local in _local(value)]

    def target(self, value: Any) -> Target:
        if not hasattr(value, "device_mesh") and _repeats_memory(value):  # nothing to write to
            return super().target(value)
        parts = [(box, local) for box, local in _local(value) if box is None or local.numel()]
        destinations = [self._destination(box, local, _memory_of(local) or (id(value), box)) for box, local in parts]
        return Target(destinations, lambda: value)

    def _destination(self, box: Box | None, local: Any, home: Hashable) -> Destination:
        dtype = _OUR_TYPES[local.dtype]
        if dtype is PACKED_F4:
            pairs = local.view(torch.uint8)
            return Destination(
                _unpacked_box(box), None, lambda array: pairs.copy_(torch.from_numpy(packing.pack(array))), home
            )
        if _is_plain_memory(local):
            return Destination(box, _as_array(local))
        return Destination(
            box, deliver=lambda array: local.copy_(self.wrap(array, dtype)), home=home, sink=_device_sink(local)
        )

    def identity(self, value: Any) -> Hashable:
        if value.is_meta and not isinstance(value, torch.nn.Parameter):  # a description, which may serve for several
            return None
        if not value.numel() or (_repeats_memory(value) and not value.is_meta):
            return None
        local = _own_tensor(value)
        if (memory := _memory_of(local)) is None:
            return id(value)
        return memory, value.shape, value.dtype, getattr(value, "placements", None), local.is_conj(), local.is_neg()

    def addresses(self, value: Any) -> tuple[range, range]:
        if value.is_meta or _memory_of(local := _own_tensor(value)) is None or not local.numel():
            return super().addresses(value)
        last = sum((size - 1) * stride for size, stride in zip(local.shape, local.stride(), strict=True))
        start, storage = local.data_ptr(), local.untyped_storage()
        own = range(start, start + (last + 1) * local.element_size())
        return own, range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())

    def with_memory(self, value: Any, device: Any) -> Any:
        if not value.is_meta:
            return value
        if hasattr(value, "device_mesh"):
            return _with_local_memory(value)
        return torch.empty(value.shape, dtype=value.dtype, device=device or "cpu")

    def twin(self, value: Any, dtype: DType) -> Any:
        if hasattr(value, "device_mesh") and value.dtype == _TORCH_TYPES.get(dtype):
            return value  # there may be no room for a second one
        return torch.empty_like(value, dtype=_TORCH_TYPES[dtype]) if dtype in _TORCH_TYPES else None

    def device(self, given: Any) -> Any:
        return torch.empty(0, device=given).device

    def empty_on(self, device: Any, shape: Shape, dtype: DType) -> Any:
        has_sink = _has_pinned_copies(device) and dtype in _TORCH_TYPES and dtype is not PACKED_F4
        return torch.empty(shape, dtype=_TORCH_TYPES[dtype], device=device) if has_sink else None

    def place(self, value: Any, device: Any) -> Any:
        return value.to(device) if isinstance(value, torch.Tensor) else value

    def can_wrap(self, dtype: DType) -> bool:
        return dtype in _TORCH_TYPES or super().can_wrap(dtype)

    def wrap(self, array: Array, dtype: DType) -> Any:
        if dtype is PACKED_F4 and dtype in _TORCH_TYPES and array.ndim and array.shape[-1] % 2 == 0:
            return torch.from_numpy(packing.pack(array)).view(_TORCH_TYPES[dtype])
        if dtype.plain not in _TORCH_TYPES:
            return as_numpy(array, dtype)
        tensor = torch.from_numpy(array if array.flags.aligned else array.copy())
        return tensor.view(_TORCH_TYPES[dtype]) if dtype.from_ml_dtypes else tensor


ADAPTER = TorchAdapter()
