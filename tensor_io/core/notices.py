"""Issues the warnings of `tensor_io`."""

from __future__ import annotations

import sys
import warnings
from typing import Any


class CheckpointWarning(UserWarning):
    """Something was left out, passed over or changed, and the call went on."""


def warn(message: str) -> None:
    """Issues a `CheckpointWarning`, attributed to the first caller outside this package."""
    frame: Any = sys._getframe()
    level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("tensor_io.", "contextlib")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, CheckpointWarning, stacklevel=level)


def some(names: list[str], most: int = 10) -> str:
    """Lists names for a message: the first `most`, and a count of the rest."""
    return ", ".join(map(repr, names[:most])) + (f" and {len(names) - most} more" if len(names) > most else "")
