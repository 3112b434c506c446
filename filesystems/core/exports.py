"""Gives public classes the names that users know them by."""

from __future__ import annotations

import inspect
import sys
import typing


def publish_classes(module_name: str) -> None:
    """Makes a public module the `__module__` of the classes that it exports from its package's inner files.

    Pickles, reprs and tracebacks then say `tensor_io.TensorInfo`, whichever file defines it.
    """
    module, package = sys.modules[module_name], module_name.partition(".")[0]
    for cls in (getattr(module, name) for name in module.__all__):
        if isinstance(cls, type) and cls.__module__.startswith(f"{package}."):
            _evaluate_annotations(cls)
            cls.__module__ = module_name


def _evaluate_annotations(cls: type) -> None:
    """Replaces a class's annotations by their values, since whoever evaluates them later looks in `__module__`."""
    if names := inspect.get_annotations(cls):
        hints = typing.get_type_hints(cls)
        cls.__annotations__ = {name: hints[name] for name in names}
