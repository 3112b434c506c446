"""Reads tensors into new arrays, which are cast or put on a device on the way."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from filesystems.errors import InvalidArgumentError
from filesystems.internal import Progress, described, reporting

from ..core import casting, quantized
from ..core.dtypes import Array, DType
from ..core.notices import some
from ..frameworks.base import Destination
from . import assembly
from .catalog import Catalog
from .destinations import Filling, fill_destinations
from .options import device_for


def load_converted(
    catalog: Catalog, keys: Sequence[str], cast_to: DType | None, given_device: Any, progress: Progress = None
) -> list[Any]:
    """As `catalog.load`, with floats cast and all placed, and only a few tensors in their stored form at a time."""
    framework, reader = catalog.framework, catalog.reader
    with reporting("load", catalog.path):
        device = device_for(framework, given_device)
    if cast_to is None and device is None:
        return catalog.load(keys, progress)
    types = [reader.specs[key].dtype for key in keys]
    catalog.require_types(keys, types)
    if cast_to:
        _refuse_quantized(catalog, keys)
    assembly.require_whole(reader, keys, types)  # before memory is allocated
    loaded: dict[str, Any] = {}

    def keep(key: str, dtype: DType, array: Array) -> None:
        value = framework.wrap(array, dtype)
        loaded[key] = value if device is None else framework.place(value, device)

    def keep_cast(key: str, old: DType, new: DType, array: Array) -> None:
        if casting.keeps_type(key, array, old, new):
            return keep(key, old, array)
        with reporting("load", catalog.path):
            array = casting.checked_cast(key, array, old, new, "cast to a wider type, or load it without cast")
        keep(key, new, array)

    def destination_for(key: str) -> Destination:
        dtype, shape, _ = reader.specs[key]
        if cast_to and dtype.is_float and dtype is not cast_to:
            dtype.require_in_numpy(key)
            cast_to.require_in_numpy(key)
            return Destination(None, deliver=functools.partial(keep_cast, key, dtype, cast_to))
        if device is not None and key in reader.extents:
            loaded[key] = framework.empty_on(device, shape, dtype)
            if loaded[key] is not None:  # so its bytes can go straight there
                return framework.target(loaded[key]).destinations[0]
        return Destination(None, deliver=functools.partial(keep, key, dtype))

    fill_destinations(
        catalog, [Filling(key, reader.specs[key], framework, destination_for(key)) for key in keys], progress
    )
    return [loaded[key] for key in keys]


def _refuse_quantized(catalog: Catalog, keys: Sequence[str]) -> None:
    members = quantized.members(catalog.reader.specs, catalog.plain_values())
    if found := [key for key in keys if key in members]:
        cause = f"{some(found, 3)} are quantized weights, whose codes and scales no cast may change"
        raise described(InvalidArgumentError(f"{cause}: load them without cast"), "load", catalog.path)
