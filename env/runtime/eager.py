"""Implements the context that runs kernels at once."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import threading
import weakref
from typing import Any, NamedTuple

import numpy as np

from filesystems.errors import AlreadyExistsError, InvalidArgumentError, UnimplementedError
from tensor_io.distributed import KeyValueStore

from ..core.datatypes import TF_DataType
from . import devices
from .context import CPU_PREFIX, Context, full_device_name
from .devices import CustomDevice, CustomTensor
from .functions import Function
from .operations import Call, Definition
from .optimizers import ConstantFolding, Optimizer, optimized
from .tensors import HOST, RESOURCE, Dense, Tensor

_LOGGED_OPERATIONS = 10_000


class Site(NamedTuple):
    """Where a kernel runs, for one that keeps state or talks to others."""

    context: EagerContext
    device: str


class EagerContext(Context):
    """Runs each operation at once, on a logical CPU or on one of its custom devices."""

    def __init__(self, store: KeyValueStore) -> None:
        self.store = store
        self.functions = {}
        self.custom_devices: dict[str, CustomDevice] = {}
        self.cpus = {HOST}  # any number names a logical CPU, and these have been named
        self.variables: dict[tuple[str, bytes, bytes], Any] = {}  # those that are shared by name
        self.log: collections.deque[str] = collections.deque(maxlen=_LOGGED_OPERATIONS)
        self._optimizing = threading.RLock()  # the components of a parallel device all come at once
        self._optimizers: list[Optimizer] = [ConstantFolding(self)]
        self._optimized: weakref.WeakKeyDictionary[Function, Function] = weakref.WeakKeyDictionary()

    def close(self) -> None:
        """Deletes the custom devices, the newest first."""
        while self.custom_devices:
            self.custom_devices.popitem()[1].delete()

    def execute(self, call: Call, inputs: list[Tensor], device: str = "") -> list[Tensor]:
        definition = call.definition
        if self.custom_devices and (device in self.custom_devices or CustomTensor in map(type, inputs)):
            if chosen := devices.choose(call, inputs, device, self.custom_devices.get(device)):
                return chosen.execute(call, inputs, device)
            inputs = [self.copy(each, device or HOST) if isinstance(each, CustomTensor) else each for each in inputs]
        self.log.append(definition.name)
        if definition.body:
            return definition.body(self, call, inputs, device)
        arrays, device = [], device or HOST
        for each in inputs:
            if not isinstance(each, Dense):
                raise InvalidArgumentError(f"{definition.name}: an input belongs to another context, or to a trace")
            arrays.append(each.array)
            device = each.device if each.dtype is RESOURCE else device
        call.shapes(inputs)
        arguments = [Site(self, device), *arrays] if definition.needs_site else call.grouped(arrays)
        with np.errstate(all="ignore") if definition.is_quiet else contextlib.nullcontext():
            results = call.kernel(*arguments)
        if call.types is None:
            return [_output(each.array, each.dtype, device, [each, *inputs]) for each in results]
        if definition.has_one_output:
            return [_output(results, call.types[0], device, inputs)]
        return [_output(each, dtype, device, inputs) for each, dtype in zip(results or (), call.types, strict=True)]

    def device_named(self, name: str) -> str:
        if name and (name in self.cpus or (name := full_device_name(name)) in self.custom_devices):
            return name
        self.cpus.add(super().device_named(name) or HOST)
        return name

    def add_device(self, device: CustomDevice) -> None:
        """Registers a custom device, whose name must be a full one that no device has."""
        if full_device_name(device.name) != device.name:
            raise InvalidArgumentError(f"a custom device needs its full name, such as {full_device_name(device.name)}")
        if device.name.startswith(CPU_PREFIX) or self.custom_devices.setdefault(device.name, device) is not device:
            raise AlreadyExistsError(f"the device {device.name} exists")

    def copy(self, tensor: Tensor, device: str) -> Tensor:
        if device in self.custom_devices:
            return self.custom_devices[device].copy_to(tensor)
        if isinstance(tensor, CustomTensor):
            return tensor.home.copy_from(tensor, device)
        if not isinstance(tensor, Dense):
            raise InvalidArgumentError("the tensor belongs to a trace, and has no values to copy")
        return Dense(tensor.array.copy(), tensor.dtype, tensor.device if tensor.dtype == RESOURCE else device)

    def pack(self, tensors: list[Tensor]) -> Tensor:
        """Packs the tensors into one, on the first custom device that any of them is on."""
        if home := next((each.home for each in tensors if isinstance(each, CustomTensor)), None):
            return home.pack(tensors)
        raise UnimplementedError("only a custom device packs tensors, and none of these is on one")

    def add_optimizer(self, optimizer: Optimizer, *, folds_constants: bool = True) -> None:
        """Adds an optimizer after the others. Without `folds_constants`, it also drops the built-in one."""
        kept = [each for each in self._optimizers if folds_constants or not isinstance(each, ConstantFolding)]
        self._optimizers = [*kept, optimizer]
        self.clear_caches()

    def clear_caches(self) -> None:
        """Forgets the optimized functions, so that each is optimized again before it next runs."""
        self._optimized.clear()

    def define_function(self, function: Function) -> Definition:
        """Gives a definition that runs the function, once the optimizers have rewritten it."""

        def body(context: Context, call: Call, inputs: list[Tensor], device: str) -> list[Tensor]:
            with self._optimizing:
                if (ready := self._optimized.get(function)) is None:
                    ready = self._optimized[function] = optimized(function, self._optimizers)
            return ready.run(context, call, inputs, device)

        return dataclasses.replace(function.definition(), body=body)


def _output(result: Any, dtype: TF_DataType, device: str, inputs: list[Any]) -> Dense:
    """Wraps a kernel's result as a tensor.

    A kernel may return a view of an input, whose deallocator must then wait for the output too.
    """
    if (array := np.asarray(result)).base is None:
        return Dense(array, dtype, device)
    owners = (each.owner for each in inputs if each.owner and np.may_share_memory(each.array, array))
    return Dense(array, dtype, device, next(owners, None))
