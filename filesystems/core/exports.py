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
            _anchor_annotations(cls)
            cls.__module__ = module_name


def _anchor_annotations(cls: type) -> None:
    """Ties a class's annotations to the file that defines it, since `typing.get_type_hints` looks in `__module__`."""
    for name, annotation in inspect.get_annotations(cls).items():
        text = annotation.__forward_arg__ if isinstance(annotation, typing.ForwardRef) else annotation
        if isinstance(text, str):
            cls.__annotations__[name] = typing.ForwardRef(text, module=cls.__module__, is_class=True)
