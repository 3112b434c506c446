"""Defines what every context does, which is to execute operations, and how devices are named."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from typing import Any

from filesystems.errors import InvalidArgumentError

from . import operations
from .operations import Call, Definition
from .tensors import Tensor

_DEVICE_NAME = re.compile(
    r"(?:/job:(?P<job>\w+))?(?:/replica:(?P<replica>\d+))?(?:/task:(?P<task>\d+))?"
    r"(?:/?(?:device:)?(?P<type>[a-z]\w*)(?::(?:(?P<number>\d+)|\*))?)?",
    re.I | re.A,
)
CPU_PREFIX = "/job:localhost/replica:0/task:0/device:CPU:"


def full_device_name(name: str) -> str:
    """Completes a device's name. What that leaves out is taken to be this process, and the first CPU."""
    if (match := _DEVICE_NAME.fullmatch(name)) is None:
        raise InvalidArgumentError(f"{name!r:.200} is not a device's name, such as 'CPU:0'")
    job, kind = match["job"] or "localhost", match["type"] or "CPU"
    job, kind = "localhost" if job.lower() == "localhost" else job, "CPU" if kind.upper() == "CPU" else kind
    replica, task, number = (int(match[part] or 0) for part in ("replica", "task", "number"))
    return f"/job:{job}/replica:{replica}/task:{task}/device:{kind}:{number}"


class Context(ABC):
    """Something that executes operations: at once, into a trace, or onto a tape."""

    functions: dict[str, Definition]

    @abstractmethod
    def execute(self, call: Call, inputs: list[Tensor], device: str = "") -> list[Tensor]:
        """Executes a call, and gives its outputs. `device` is a full name, or empty to let the context choose."""

    @property
    def root(self) -> Context:
        """The context that does the work, within any that only hand it on."""
        return self

    def look_up(self, name: str) -> Definition:
        """Gives the context's function of that name, or else the registered operation."""
        return self.functions.get(name) or operations.look_up(name)

    def device_named(self, name: str) -> str:
        """Gives the full name of one of the context's devices, and refuses any other. Empty stays empty."""
        if name and not (name := full_device_name(name)).startswith(CPU_PREFIX):
            raise InvalidArgumentError(f"there is no device {name}, only CPUs and the context's custom devices")
        return name

    def copy(self, tensor: Tensor, device: str) -> Tensor:
        """Gives a copy of the tensor on the device of that full name."""
        return self.run_all("Identity", [tensor], {}, device)[0]

    def note_packed(self, inputs: list[Tensor], packed: Tensor) -> None:
        """Hears that a device has made one tensor of several. That is no operation, so a tape would miss it."""
        return None

    def run_all(self, name: str, inputs: list[Tensor], attrs: dict[str, Any], device: str = "") -> list[Tensor]:
        """Executes the registered operation of that name, and gives all its outputs."""
        call = operations.look_up(name).bind(tuple([each.dtype for each in inputs]), attrs)
        return self.execute(call, inputs, device)

    def run(self, name: str, *inputs: Tensor, **attrs: Any) -> Tensor:
        """Executes the registered operation of that name, and gives its only output."""
        return self.run_all(name, list(inputs), attrs)[0]
