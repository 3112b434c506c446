"""Defines custom devices, and TensorFlow's rules for which operations go to one."""

from __future__ import annotations

import contextvars
import functools
import threading
from collections.abc import Callable
from typing import Any, Protocol

from filesystems.errors import CancelledError, InvalidArgumentError

from ..core.datatypes import TF_DataType
from .operations import Call
from .tensors import RESOURCE, Shape, Tensor

# A device that runs several operations at once sets this event when one fails. Whatever loops or waits looks at it.
cancellation: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar("cancellation", default=None)


def require_not_cancelled() -> None:
    """Raises CANCELLED if another component of the running parallel operation has failed."""
    if (event := cancellation.get()) and event.is_set():
        raise CancelledError("another component of the operation has failed")


class CustomDevice(Protocol):
    """A device that executes operations in its own way, as version 4 of `TFE_CustomDevice` does."""

    name: str

    def copy_to(self, tensor: Tensor) -> Tensor:
        """Gives a copy of the tensor on this device."""

    def copy_from(self, tensor: CustomTensor, target: str) -> Tensor:
        """Gives a copy of one of this device's tensors on the device `target`."""

    def execute(self, call: Call, inputs: list[Tensor], device: str) -> list[Tensor]:
        """Executes a call. `device` is the one that was asked for, and so empty if the inputs brought it here."""

    def delete(self) -> None:
        """Frees the device, as its context closes."""

    def pack(self, tensors: list[Tensor]) -> Tensor:
        """Makes one tensor on this device out of several."""

    def shall_pin(self, call: Call, inputs: list[Tensor], device: str) -> bool | None:
        """Whether an operation with inputs here is to run here; None leaves it to the usual rules."""


class CustomTensor(Tensor):
    """A tensor on a custom device.

    `data` means something only to its device. Its shape may be costly to learn, and is asked for when needed.
    """

    def __init__(self, home: CustomDevice, dtype: TF_DataType, data: Any, find_shape: Callable[[], Shape]) -> None:
        super().__init__(dtype, home.name)
        self.home = home
        self.data = data
        self._find_shape = find_shape

    @functools.cached_property
    def shape(self) -> Shape:  # type: ignore[override]
        return self._find_shape()


def choose(call: Call, inputs: list[Tensor], device: str, asked: CustomDevice | None) -> CustomDevice | None:
    """Gives the custom device that is to execute a call, or None for a CPU.

    `asked` is the custom device that `device` names, if it does.
    """
    homes = list({each.home: None for each in inputs if isinstance(each, CustomTensor)})
    if len(homes) > 1:
        names = " and ".join(each.name for each in homes)
        raise InvalidArgumentError(f"{call.definition.name}: its inputs are on different custom devices, {names}")
    if not homes:
        return asked
    if (pins := homes[0].shall_pin(call, inputs, device)) is not None:
        return homes[0] if pins else asked
    if resource := next((each for each in inputs if each.dtype == RESOURCE), None):  # which cannot be copied
        return homes[0] if isinstance(resource, CustomTensor) else asked
    return asked if device else homes[0]
