"""What every context does: it executes operations."""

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
    """What it leaves out is taken to be this process, and the first CPU."""
    if (match := _DEVICE_NAME.fullmatch(name)) is None:
        raise InvalidArgumentError(f"{name!r:.200} is not a device's name, such as 'CPU:0'")
    job, kind = match["job"] or "localhost", match["type"] or "CPU"
    job, kind = "localhost" if job.lower() == "localhost" else job, "CPU" if kind.upper() == "CPU" else kind
    replica, task, number = (int(match[part] or 0) for part in ("replica", "task", "number"))
    return f"/job:{job}/replica:{replica}/task:{task}/device:{kind}:{number}"


class Context(ABC):
    functions: dict[str, Definition]

    @abstractmethod
    def execute(self, call: Call, inputs: list[Tensor], device: str = "") -> list[Tensor]:
        """`device` is a full name, or empty to leave the choice to the context."""

    @property
    def root(self) -> Context:
        """The one that does the work, within any that only hand it on."""
        return self

    def look_up(self, name: str) -> Definition:
        return self.functions.get(name) or operations.look_up(name)

    def device_named(self, name: str) -> str:
        """The full name of one that it has."""
        if name and not (name := full_device_name(name)).startswith(CPU_PREFIX):
            raise InvalidArgumentError(f"there is no device {name}, only CPUs and the context's custom devices")
        return name

    def copy(self, tensor: Tensor, device: str) -> Tensor:
        return self.run_all("Identity", [tensor], {}, device)[0]

    def note_packed(self, inputs: list[Tensor], packed: Tensor) -> None:
        """A device has made one tensor of several, which is no operation."""
        return None

    def run_all(self, name: str, inputs: list[Tensor], attrs: dict[str, Any], device: str = "") -> list[Tensor]:
        call = operations.look_up(name).bind(tuple([each.dtype for each in inputs]), attrs)
        return self.execute(call, inputs, device)

    def run(self, name: str, *inputs: Tensor, **attrs: Any) -> Tensor:
        """For an operation with one output."""
        return self.run_all(name, list(inputs), attrs)[0]
