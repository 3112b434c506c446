"""The `device=` of a load, as each framework understands it."""

from __future__ import annotations

from typing import Any

from filesystems.errors import InvalidArgumentError

from ..frameworks.base import Framework


class Placing:
    def __init__(self, device: Any = None) -> None:
        self.given = device
        self._devices: dict[Framework, Any] = {}

    def device(self, framework: Framework) -> Any:
        """None if none was given, or the framework has no devices."""
        if self.given is not None and framework not in self._devices:
            try:
                self._devices[framework] = framework.device(self.given)
            except Exception as error:  # each framework has its own ways to refuse
                cause = f"{framework.name} cannot use device={self.given!r}: {error!s:.300}"
                raise InvalidArgumentError(cause) from error
        return self._devices.get(framework)
