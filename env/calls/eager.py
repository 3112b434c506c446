"""Makes the eager API's contexts and tensor handles, and gives access to a context's key-value store."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, overload

from filesystems.errors import InvalidArgumentError
from filesystems.internal import PathArg, require_type
from tensor_io.distributed import DirectoryStore, KeyValueStore, MemoryStore

from ..core import dlpack
from ..core.datatypes import TF_DataType
from ..core.values import Value, as_buffer, as_str
from .handles import Handle, delete, live, size_at
from .lazy import runtime
from .status import TF_Status, sets_status
from .tensors import TF_Buffer, TF_Tensor


class TFE_ContextOptions(Handle):
    """The settings for `TFE_NewContext`."""

    _store: KeyValueStore | None = None


class TFE_Context(Handle):
    """An eager context, a trace, or a tape's context around one of those. `TFE_NewOp` takes any."""

    def __init__(self, store: KeyValueStore) -> None:
        self._context: runtime.Context = runtime.EagerContext(store)
        self._is_owner = True

    def _release(self) -> None:
        if self._is_owner:
            eager(self).close()
        super()._release()


class TFE_TensorHandle(Handle):
    """A tensor as operations take and give it: on a CPU, on a custom device, or in a trace."""

    def __init__(self, value: runtime.Tensor) -> None:
        self._tensor = value


class TFE_TensorDebugInfo(Handle):
    """A tensor's shape on its device, from `TFE_TensorHandleTensorDebugInfo`."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape


def handle_for(context: runtime.Context) -> TFE_Context:
    """Wraps a runtime context in a handle that does not own it, so deleting that leaves the devices alone."""
    handle = TFE_Context.__new__(TFE_Context)
    handle._context, handle._is_owner = context, False
    return handle


def context_of(ctx: TFE_Context) -> runtime.Context:
    """Gives the runtime context behind a handle."""
    return live(ctx, TFE_Context, "the context")._context


def eager(ctx: TFE_Context) -> runtime.EagerContext:
    """Gives the eager context behind a handle, within any tapes' contexts. It refuses a trace."""
    if not isinstance(root := context_of(ctx).root, runtime.EagerContext):
        raise InvalidArgumentError("this call needs an eager context, not a trace")
    return root


def tensor_of(handle: object, role: str = "the handle") -> runtime.Tensor:
    """Gives the runtime tensor behind a handle. `role` names the argument in an error."""
    return live(handle, TFE_TensorHandle, role)._tensor


def tensors_of(handles: Sequence[TFE_TensorHandle], role: str) -> list[runtime.Tensor]:
    """Gives the runtime tensors behind a list of handles. `role` names the argument in an error."""
    require_type(role, handles, list | tuple, "a list of handles")
    return [tensor_of(each, f"each of {role}") for each in handles]


def handles_of(tensors: Iterable[runtime.Tensor | None]) -> list[Any]:
    """Wraps each tensor in a new handle. None stays None."""
    return [each and TFE_TensorHandle(each) for each in tensors]


def _value(h: TFE_TensorHandle) -> Value:
    if isinstance(tensor := tensor_of(h), runtime.CustomTensor):
        tensor = tensor.home.copy_from(tensor, runtime.HOST)
    if not isinstance(tensor, runtime.Dense):
        raise InvalidArgumentError("the tensor belongs to a trace, and has no values")
    return tensor.as_value()


def _known_shape(h: TFE_TensorHandle) -> tuple[int, ...]:
    if (shape := tensor_of(h).shape) is None or -1 in shape:
        raise InvalidArgumentError("the tensor's shape is not fully known, or differs among its components")
    return shape


def TFE_NewContextOptions() -> TFE_ContextOptions:
    """Makes the default options for `TFE_NewContext`."""
    return TFE_ContextOptions()


def TFE_ContextOptionsSetKeyValueStore(options: TFE_ContextOptions, store: KeyValueStore | PathArg) -> None:
    """Shares the context's keys with other processes, through a store or a directory. By default they are its own."""
    live(options, TFE_ContextOptions)._store = store if isinstance(store, KeyValueStore) else DirectoryStore(store)


def TFE_DeleteContextOptions(options: TFE_ContextOptions | None) -> None:
    """Frees the options."""
    delete(options, TFE_ContextOptions)


@overload
def TFE_NewContext(opts: TFE_ContextOptions | None, status: TF_Status) -> TFE_Context: ...
@overload
def TFE_NewContext(status: TF_Status) -> TFE_Context: ...
@sets_status  # type: ignore[misc]  # it takes the status from any position
def TFE_NewContext(opts: TFE_ContextOptions | None = None, *, status: TF_Status) -> TFE_Context:
    """Makes a context that executes operations at once. The options may be None, or left out."""
    store = None if opts is None else live(opts, TFE_ContextOptions)._store
    return TFE_Context(store or MemoryStore())


def TFE_DeleteContext(ctx: TFE_Context | None) -> None:
    """Frees the context. One from `TFE_NewContext` also deletes its custom devices."""
    delete(ctx, TFE_Context)


def TFE_ContextClearCaches(ctx: TFE_Context) -> None:
    """Drops the optimized functions, so that each is optimized anew before its next run."""
    eager(ctx).clear_caches()


@sets_status
def TFE_GetExecutedOpNames(ctx: TFE_Context, status: TF_Status) -> TF_Buffer:
    """Gives the names of what has run on the CPUs since the last such call, joined by commas. It keeps only the last
    10,000.
    """
    log = eager(ctx).log
    names = ",".join([log.popleft() for _ in range(len(log))]).encode(errors="surrogateescape")
    return TF_Buffer(names, len(names))


@sets_status
def TFE_InsertConfigKeyValue(ctx: TFE_Context, key: str | bytes, value: str | bytes, status: TF_Status) -> None:
    """Sets a key in the context's key-value store. It gives ALREADY_EXISTS if the key is set."""
    eager(ctx).store.insert(as_str(key), bytes(as_buffer(value)))


@sets_status
def TFE_GetConfigKeyValue(ctx: TFE_Context, key: str | bytes, timeout_in_ms: int, status: TF_Status) -> TF_Buffer:
    """Gives a key's value, and waits until it is set. A timeout of 0 waits without limit."""
    if timeout_in_ms < 0:
        raise InvalidArgumentError(f"get {key!r}: the timeout {timeout_in_ms} is negative")
    value = eager(ctx).store.get(as_str(key), timeout_in_ms / 1000 or None)
    return TF_Buffer(value, len(value))


@sets_status
def TFE_DeleteConfigKeyValue(ctx: TFE_Context, key: str | bytes, status: TF_Status) -> None:
    """Removes a key from the context's key-value store."""
    eager(ctx).store.delete(as_str(key))


@sets_status
def TFE_NewTensorHandle(t: TF_Tensor, status: TF_Status) -> TFE_TensorHandle:
    """Makes a handle that shares the tensor's memory, and keeps it after the tensor is deleted."""
    live(t, TF_Tensor)._is_shared = True
    return TFE_TensorHandle(runtime.Dense.of_value(t._value))


def TFE_DeleteTensorHandle(h: TFE_TensorHandle | None) -> None:
    """Frees the handle. The memory stays while anything else shares it."""
    delete(h, TFE_TensorHandle)


def TFE_TensorHandleDataType(h: TFE_TensorHandle) -> TF_DataType:
    """Gives the tensor's element type."""
    return tensor_of(h).dtype


@sets_status
def TFE_TensorHandleNumDims(h: TFE_TensorHandle, status: TF_Status) -> int:
    """Gives the rank, or -1 if it is unknown or differs among the components of a parallel tensor."""
    return -1 if (shape := tensor_of(h).shape) is None else len(shape)


@sets_status
def TFE_TensorHandleDim(h: TFE_TensorHandle, dim_index: int, status: TF_Status) -> int:
    """Gives one dimension's size, or -1 if it is unknown or differs among a parallel tensor's components."""
    return size_at(tensor_of(h).shape, dim_index)


@sets_status
def TFE_TensorHandleNumElements(h: TFE_TensorHandle, status: TF_Status) -> int:
    """Gives the number of elements. The shape must be fully known."""
    return math.prod(_known_shape(h))


@sets_status
def TFE_TensorHandleDeviceName(h: TFE_TensorHandle, status: TF_Status) -> str:
    """Gives the full name of the device that the tensor is on."""
    return tensor_of(h).device


@sets_status
def TFE_TensorHandleBackingDeviceName(h: TFE_TensorHandle, status: TF_Status) -> str:
    """Gives the device that holds the tensor's memory, which here is always its own device."""
    return tensor_of(h).device


@sets_status
def TFE_TensorHandleCopySharingTensor(h: TFE_TensorHandle, status: TF_Status) -> TFE_TensorHandle:
    """Gives a second handle to the tensor, without a copy. To a tape it is the same tensor."""
    return TFE_TensorHandle(tensor_of(h))


@sets_status
def TFE_TensorHandleCopyToDevice(
    h: TFE_TensorHandle, ctx: TFE_Context, device_name: str | bytes, status: TF_Status
) -> TFE_TensorHandle:
    """Copies the tensor to a device. On a tape's context, gradients flow through the copy."""
    context = context_of(ctx)
    return TFE_TensorHandle(context.copy(tensor_of(h), context.device_named(as_str(device_name or "CPU"))))


@sets_status
def TFE_TensorHandleTensorDebugInfo(h: TFE_TensorHandle, status: TF_Status) -> TFE_TensorDebugInfo:
    """Gives the tensor's shape on its device. The shape must be fully known."""
    return TFE_TensorDebugInfo(_known_shape(h))


def TFE_TensorDebugInfoOnDeviceNumDims(debug_info: TFE_TensorDebugInfo) -> int:
    """Gives the tensor's rank on its device."""
    return len(live(debug_info, TFE_TensorDebugInfo)._shape)


def TFE_TensorDebugInfoOnDeviceDim(debug_info: TFE_TensorDebugInfo, dim_index: int) -> int:
    """Gives the size of one dimension of the tensor on its device."""
    return size_at(live(debug_info, TFE_TensorDebugInfo)._shape, dim_index)


def TFE_DeleteTensorDebugInfo(debug_info: TFE_TensorDebugInfo | None) -> None:
    """Frees the debug information."""
    delete(debug_info, TFE_TensorDebugInfo)


@sets_status
def TFE_TensorHandleResolve(h: TFE_TensorHandle, status: TF_Status) -> TF_Tensor:
    """Gives a new `TF_Tensor` over the handle's memory. A custom device's tensor is first copied to CPU:0."""
    return TF_Tensor(_value(h), is_shared=True)


@sets_status
def TFE_HandleToDLPack(h: TFE_TensorHandle, status: TF_Status) -> dlpack.Exporter:
    """Gives an object for any library's `from_dlpack`, over the same memory."""
    return dlpack.Exporter(_value(h))


@overload
def TFE_HandleFromDLPack(dlm: object, status: TF_Status, ctx: TFE_Context | None = None) -> TFE_TensorHandle: ...
@overload
def TFE_HandleFromDLPack(dlm: object, ctx: TFE_Context | None, status: TF_Status) -> TFE_TensorHandle: ...
@sets_status  # type: ignore[misc]  # it takes the status from any position
def TFE_HandleFromDLPack(dlm: object, ctx: TFE_Context | None = None, *, status: TF_Status) -> TFE_TensorHandle:
    """Makes a handle that shares the memory of a DLPack capsule, or of an array with `__dlpack__`."""
    if ctx is not None:
        live(ctx, TFE_Context, "the context")
    return TFE_TensorHandle(runtime.Dense.of_value(dlpack.consume(dlm)))
