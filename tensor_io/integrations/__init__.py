"""Connects tensorenv to other libraries' trainers: `dcp`, `lightning` and `transformers`.

Each module imports its host, and so is itself imported only when it is named.
"""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name not in ("dcp", "lightning", "transformers"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
