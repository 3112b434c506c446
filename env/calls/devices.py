"""Lists a context's devices, and registers custom devices and the parallel device."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from filesystems.errors import InvalidArgumentError, UnimplementedError
from filesystems.internal import require_type

from ..core.datatypes import from_enum, to_enum
from ..core.values import as_str
from .eager import TFE_Context, TFE_TensorHandle, context_of, eager, handle_for, handles_of, tensor_of, tensors_of
from .handles import Handle, delete, first, live, require_functions
from .lazy import runtime
from .ops import TFE_Op, op_for
from .status import TF_Status, called_back, sets_status

TFE_CUSTOM_DEVICE_VERSION = 4
_Made: TypeAlias = TFE_TensorHandle | None  # None from a function that has set a bad status


class TF_DeviceList(Handle):
    """The names of a context's devices, from `TFE_ContextListDevices`."""

    def __init__(self, names: list[str]) -> None:
        self._names = names


@dataclasses.dataclass
class TFE_CustomDevice:
    """The functions that implement a device of your own, for `TFE_RegisterCustomDevice`.

    They take TensorFlow's arguments, less the output ones, which they return. The last two are optional.

    `copy_tensor_to_device(context, tensor, status, device_info)`
    `copy_tensor_from_device(context, tensor, target_device_name, status, device_info)`
    `execute(op, status, device_info)`, which gives a list of handles
    `delete_device(device_info)`
    `pack(context, handles, num_handles, status, device_info)`
    `shall_pin_to_this_device(op, status)`
    """

    copy_tensor_to_device: Callable[[TFE_Context, TFE_TensorHandle, TF_Status, Any], _Made] | None = None
    copy_tensor_from_device: Callable[[TFE_Context, TFE_TensorHandle, str, TF_Status, Any], _Made] | None = None
    execute: Callable[[TFE_Op, TF_Status, Any], Sequence[TFE_TensorHandle] | None] | None = None
    delete_device: Callable[[Any], object] | None = None
    pack: Callable[[TFE_Context, list[TFE_TensorHandle], int, TF_Status, Any], _Made] | None = None
    shall_pin_to_this_device: Callable[[TFE_Op, TF_Status], bool] | None = None
    version: int = TFE_CUSTOM_DEVICE_VERSION


@dataclasses.dataclass
class TFE_CustomDeviceTensorHandleMethods:
    """The functions that describe and free a custom device's tensor. They are `num_dims(data, status)`, `dim(data,
    dim_index, status)` and `deallocator(data)`. Nothing calls `summarize`.
    """

    num_dims: Callable[[Any, TF_Status], int] | None = None
    dim: Callable[[Any, int, TF_Status], int] | None = None
    deallocator: Callable[[Any], object] | None = None
    summarize: Callable[[Any, TF_Status], object] | None = None
    version: int = TFE_CUSTOM_DEVICE_VERSION


class _UsersDevice:
    """A `runtime.CustomDevice` over the functions of a `TFE_CustomDevice` that has been checked."""

    def __init__(self, ctx: TFE_Context, name: str, functions: Any, info: Any) -> None:
        self.name, self._ctx, self._functions, self._info = name, ctx, functions, info

    def _ask(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return called_back(lambda status: function(*arguments, status, self._info))

    def copy_to(self, tensor: runtime.Tensor) -> runtime.Tensor:
        made = self._ask(self._functions.copy_tensor_to_device, self._ctx, TFE_TensorHandle(tensor))
        return tensor_of(made, "what copy_tensor_to_device gives")

    def copy_from(self, tensor: runtime.CustomTensor, target: str) -> runtime.Tensor:
        made = self._ask(self._functions.copy_tensor_from_device, self._ctx, TFE_TensorHandle(tensor), target)
        return tensor_of(made, "what copy_tensor_from_device gives")

    def execute(self, call: runtime.Call, inputs: list[runtime.Tensor], device: str) -> list[runtime.Tensor]:
        return tensors_of(self._ask(self._functions.execute, op_for(self._ctx, call, inputs, device)), "its outputs")

    def delete(self) -> None:
        self._functions.delete_device(self._info)

    def pack(self, tensors: list[runtime.Tensor]) -> runtime.Tensor:
        if self._functions.pack is None:
            raise UnimplementedError(f"{self.name} does not pack tensors")
        return tensor_of(self._ask(self._functions.pack, self._ctx, handles_of(tensors), len(tensors)), "what it packs")

    def shall_pin(self, call: runtime.Call, inputs: list[runtime.Tensor], device: str) -> bool | None:
        ask = self._functions.shall_pin_to_this_device
        return ask and bool(called_back(functools.partial(ask, op_for(self._ctx, call, inputs, device))))


def _required_functions(struct: Any, kind: type, required: Sequence[str]) -> list[Callable[..., Any]]:
    """Checks the struct's kind and version, and gives its functions of those names."""
    require_type("the struct", struct, kind, f"a {kind.__name__}")
    if struct.version != TFE_CUSTOM_DEVICE_VERSION:
        raise InvalidArgumentError(f"the {kind.__name__} has version {struct.version}, not {TFE_CUSTOM_DEVICE_VERSION}")
    functions = {name: getattr(struct, name) for name in required}
    require_functions(**functions)
    return list(functions.values())


def _custom_device(ctx: TFE_Context, name: str | bytes) -> runtime.CustomDevice:
    context = eager(ctx)
    if (device := context.custom_devices.get(context.device_named(as_str(name)))) is None:
        raise InvalidArgumentError(f"{as_str(name)!r} is no custom device")
    return device


def _packed(ctx: TFE_Context, pack: Callable[..., Any], handles: Sequence[TFE_TensorHandle]) -> TFE_TensorHandle:
    tensors = tensors_of(handles, "handles")
    context = context_of(ctx)
    packed = pack(tensors)
    context.note_packed(tensors, packed)
    return TFE_TensorHandle(packed)


@sets_status
def TFE_ContextListDevices(ctx: TFE_Context, status: TF_Status) -> TF_DeviceList:
    """Lists CPU:0, and each other `CPU:n` that has been named. As in TensorFlow, it omits custom devices."""
    return TF_DeviceList(sorted(eager(ctx).cpus, key=lambda name: (len(name), name)))


def TF_DeviceListCount(list: TF_DeviceList) -> int:
    """Gives the number of devices in the list."""
    return len(live(list, TF_DeviceList)._names)


def _listed(devices: TF_DeviceList, index: int) -> str:
    if not 0 <= index < TF_DeviceListCount(devices):
        raise InvalidArgumentError(f"the list has {TF_DeviceListCount(devices)} devices, and none at {index}")
    return devices._names[index]


@sets_status
def TF_DeviceListName(list: TF_DeviceList, index: int, status: TF_Status) -> str:
    """Gives the full name of the device at `index`."""
    return _listed(list, index)


@sets_status
def TF_DeviceListType(list: TF_DeviceList, index: int, status: TF_Status) -> str:
    """Gives the type of the device at `index`, such as "CPU"."""
    return _listed(list, index).split(":")[-2]


def TF_DeleteDeviceList(list: TF_DeviceList | None) -> None:
    """Frees the list."""
    delete(list, TF_DeviceList)


@sets_status
def TFE_RegisterCustomDevice(
    ctx: TFE_Context, device: TFE_CustomDevice, device_name: str | bytes, device_info: Any, status: TF_Status
) -> None:
    """Adds a device of your own to the context, under the full name `device_name`. `delete_device` runs when the
    context is deleted, or at once if this fails.
    """
    try:
        required = ("copy_tensor_to_device", "copy_tensor_from_device", "execute", "delete_device")
        _required_functions(device, TFE_CustomDevice, required)
        context = eager(ctx)
        root = ctx if context_of(ctx) is context else handle_for(context)  # the device is never shown a tape's context
        context.add_device(_UsersDevice(root, as_str(device_name), dataclasses.replace(device), device_info))
    except BaseException:
        if callable(delete_device := getattr(device, "delete_device", None)):
            delete_device(device_info)
        raise


def TFE_IsCustomDevice(ctx: TFE_Context, device_name: str | bytes) -> bool:
    """Tells whether the context has a custom device of that full name."""
    return as_str(device_name) in eager(ctx).custom_devices


@sets_status
def TFE_NewCustomDeviceTensorHandle(
    ctx: TFE_Context,
    device_name: str | bytes,
    dtype: int,
    data: Any,
    methods: TFE_CustomDeviceTensorHandleMethods,
    status: TF_Status,
) -> TFE_TensorHandle:
    """Wraps `data` as a tensor on a custom device. `deallocator(data)` runs once: when no handle or tape needs the
    tensor any more, or at once if this fails.
    """

    def find_shape() -> tuple[int, ...] | None:
        rank = called_back(functools.partial(num_dims, data))
        return None if rank < 0 else tuple(called_back(functools.partial(dim, data, n)) for n in range(rank))

    required = ("num_dims", "dim", "deallocator")
    num_dims, dim, deallocator = _required_functions(methods, TFE_CustomDeviceTensorHandleMethods, required)
    try:
        tensor = runtime.CustomTensor(_custom_device(ctx, device_name), to_enum(from_enum(dtype)), data, find_shape)
    except BaseException:
        deallocator(data)
        raise
    weakref.finalize(tensor, deallocator, data)
    return TFE_TensorHandle(tensor)


@sets_status
def TFE_TensorHandleDevicePointer(h: TFE_TensorHandle, status: TF_Status) -> Any:
    """Gives a custom tensor's `data`, or the array of a tensor on a CPU."""
    tensor = tensor_of(h)
    return tensor.data if isinstance(tensor, runtime.CustomTensor) else tensor.constant


@sets_status
def TFE_CreatePackedTensorHandle(
    ctx: TFE_Context, handles: Sequence[TFE_TensorHandle], num_handles: int, status: TF_Status
) -> TFE_TensorHandle:
    """Packs tensors into one, through the `pack` of the first custom device that one of them is on."""
    return _packed(ctx, eager(ctx).pack, first(handles, num_handles, "handles"))


@sets_status
def TFE_RegisterParallelDevice(
    ctx: TFE_Context, device_name: str | bytes, underlying_device_names: Sequence[str | bytes], status: TF_Status
) -> None:
    """Adds a device that runs each operation on all the underlying CPUs or custom devices at once."""
    require_type("underlying_device_names", underlying_device_names, list | tuple, "a list of names")
    components = list(map(as_str, underlying_device_names))
    eager(ctx).add_device(runtime.ParallelDevice(eager(ctx), as_str(device_name), components))


@sets_status
def TFE_ParallelDevicePack(
    ctx: TFE_Context, device_name: str | bytes, handles: Sequence[TFE_TensorHandle], status: TF_Status
) -> TFE_TensorHandle:
    """Makes a tensor on a parallel device from one tensor for each component. Their shapes may differ."""
    return _packed(ctx, _custom_device(ctx, device_name).pack, handles)


@sets_status
def TFE_ParallelDeviceUnpack(handle: TFE_TensorHandle, status: TF_Status) -> list[TFE_TensorHandle]:
    """Gives the components of a tensor on a parallel device."""
    tensor = tensor_of(handle)
    if not (isinstance(tensor, runtime.CustomTensor) and isinstance(tensor.home, runtime.ParallelDevice)):
        raise InvalidArgumentError(f"the tensor is on {tensor.device or 'no device'}, which is not a parallel device")
    return handles_of(tensor.data)
