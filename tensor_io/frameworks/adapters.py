"""Finds the adapter for an array or a name. A framework is imported only then."""

from __future__ import annotations

import contextlib
import functools
import importlib
import re
import sys
from collections.abc import Hashable
from typing import Any, Literal, TypeAlias, get_args

from filesystems.errors import InvalidArgumentError, UnimplementedError

from ..core import structure
from ..core.kinds import Kind
from .base import Framework

FrameworkName: TypeAlias = Literal["numpy", "torch", "jax", "tensorflow", "dask"]
_NAMES = get_args(FrameworkName)  # of the modules here, and of the packages that they adapt
OLDEST = {"torch": "2.5", "jax": "0.4.38", "tensorflow": "2.18", "dask": "2024.12"}  # no install can enforce these
_MODULES = {"torch": "torch.tensors", "keras": "keras.objects"}  # where that is not the framework's name
OWN_CLASSES: dict[type, Framework] = {}  # which wrap another framework's array, and so add themselves


def _release(version: str) -> list[int]:
    """The leading numbers, so that a vendor's "2.5.0a0+git" counts as 2.5.0. Empty for "0+unknown", which passes."""
    numbers = re.match(r"\d+(\.\d+)+", version)
    return list(map(int, numbers[0].split("."))) if numbers else []


def _require_recent(package: str) -> None:
    installed = str(getattr(importlib.import_module(package), "__version__", ""))
    release = _release(installed)
    if release and release < _release(OLDEST[package]):
        raise UnimplementedError(f"{package} {installed} is too old: upgrade it to {OLDEST[package]} or later")


@functools.cache
def _adapter(module: str) -> Framework:
    if module in OLDEST:
        _require_recent(module)
    adapter: Framework = importlib.import_module(f"{__package__}.{_MODULES.get(module, module)}").ADAPTER
    return adapter


def named(name: str) -> Framework:
    """Gives the adapter of this name, and imports its package. Raises UNIMPLEMENTED if that is missing or too old."""
    if not isinstance(name, str) or name not in _NAMES:
        raise InvalidArgumentError(f"framework must be one of {', '.join(_NAMES)}, not {name!r}")
    try:
        return _adapter(name)
    except ImportError as error:
        raise UnimplementedError(f"framework={name!r} needs that package: {error}") from error


def in_use(name: object) -> Framework | None:
    """Gives the adapter of this name only if its package is already imported.

    A name that a file gives must not cause an import.
    """
    return named(str(name)) if name in _NAMES and sys.modules.get(str(name)) else None


def _package(cls: type) -> str:
    return cls.__module__.partition(".")[0].replace("jaxlib", "jax")


@functools.cache
def _for_class(cls: type) -> Framework | None:
    is_array = (hasattr(cls, "dtype") and hasattr(cls, "shape")) or cls.__name__ == "ShapeDtypeStruct"
    for base in cls.__mro__:
        if base in OWN_CLASSES:
            return OWN_CLASSES[base]
        if is_array and _package(base) in (*_NAMES, "keras"):
            return _adapter(_package(base))
    return None


def of(value: Any) -> Framework | None:
    """Gives the adapter for an array; None for what is not an array."""
    cls: type = type(value)
    return _for_class(cls)


def identity_of(value: Any) -> Hashable:
    """Gives a key that is equal for two arrays that are tied.

    It is None for one that cannot be tied, or that cannot be stored or filled.
    """
    with contextlib.suppress(InvalidArgumentError):
        if framework := of(value):
            framework.describe(value)
            return framework.identity(value)
    return None


def label_of(array: Any) -> Hashable:
    """Gives a key that is equal for an array and itself, and for two that are tied."""
    return identity_of(array) or id(array)


def is_data(value: Any) -> bool:
    """Tells whether a value is made of containers, arrays and plain values alone."""
    if structure.is_plain(value) or of(value):
        return True
    return (items := structure.children(value)) is not None and all(is_data(item) for _, item in items)


def kind_of(value: Any) -> Kind | None:
    """Gives the kind that stores a framework's dtype or device, or None. One such as `np.float32` is itself a class."""
    framework = in_use(_package(type(value))) or named("numpy")
    return next((kind for fits, kind in framework.kinds if fits(value)), None)


def kind_named(name: str) -> Kind | None:
    """Gives the kind for a stored name such as "torch.dtype"; None unless its framework is already imported."""
    framework = in_use(name.partition(".")[0])
    return next((kind for _, kind in framework.kinds if kind.name == name), None) if framework else None
