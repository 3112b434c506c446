"""Imports the runtime at its first use, so that a program that only uses files never loads it."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["runtime"]


class _Runtime:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # as a debugger or `help` asks for
            raise AttributeError(name)
        value = vars(self)[name] = getattr(importlib.import_module("..runtime", __package__), name)
        return value


if TYPE_CHECKING:
    from .. import runtime
else:
    runtime = _Runtime()
