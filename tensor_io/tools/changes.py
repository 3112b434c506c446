"""Implements what `convert` can do to a tensor on its way: a cast, and a function of the user's."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container, Iterator
from typing import Any, TypeAlias

import numpy as np

from filesystems.errors import InvalidArgumentError
from filesystems.internal import Closing, Spool, as_bytes, described, reporting

from ..core import casting, dtypes, quantized
from ..core.dtypes import Array, DType
from ..core.structure import Ref
from ..core.tensors import BLOCK_BYTES, Tensor, chunks, in_blocks, materialize
from ..formats.shared.base import WritableFormat
from ..frameworks import adapters
from ..frameworks.base import as_numpy
from ..read.catalog import Catalog
from ..write.flattening import tensors_of

Transform: TypeAlias = Callable[[str, Array], Any]

_CAST_THE_OTHERS = "cast only the others, with convert's cast_names (--cast-filter)"


class Change:
    """Something that a conversion does to each tensor. This base class changes nothing."""

    def apply(self, name: str, tensor: Tensor) -> Tensor:
        """Gives what to store for a tensor, before anything is written. `name` is the source's."""
        return tensor


def quantized_in(catalog: Catalog) -> set[str]:
    """Gives the names of the tensors that are the codes, scales or offsets of quantized weights."""
    keys = quantized.members(catalog.reader.specs, catalog.plain_values())
    return {name for name, key in catalog.keys.items() if key in keys}


class Cast(Change):
    """Casts floats, but for counts. It refuses quantized weights, and values that the new type cannot hold."""

    def __init__(self, catalog: Catalog, dtype: DType, only: Container[str] | None = None) -> None:
        self._catalog, self._dtype, self._only = catalog, dtype, only
        self._quantized = quantized_in(catalog)

    def apply(self, name: str, tensor: Tensor) -> Tensor:
        old, new = tensor.dtype, self._dtype
        if self._only is not None and name not in self._only:
            return tensor
        # Codes that a transform has turned into weights are ordinary floats.
        if name in self._quantized and old is self._catalog.spec(name).dtype:
            cause = f"{name!r} is part of quantized weights, whose codes and scales no cast may change"
            raise described(InvalidArgumentError(f"{cause}: {_CAST_THE_OTHERS}"), "cast", self._catalog.path)
        if not old.is_float or old.plain is new:
            return tensor
        old.require_in_numpy(name)
        new.require_in_numpy(tensor.name)
        if casting.may_be_count(old, tensor.shape):
            value = materialize(tensor)
            tensor = tensor._replace(data=value)
            if casting.keeps_type(self._catalog.keys.get(name, name), value, old, new):
                return tensor
        nbytes = math.prod(tensor.shape) * new.itemsize
        return tensor._replace(dtype=new, nbytes=nbytes, data=functools.partial(self._chunks, name, tensor))

    def _chunks(self, name: str, tensor: Tensor) -> Iterator[Array]:
        advice = f"choose a wider type, or {_CAST_THE_OTHERS}"
        for chunk in chunks(tensor):
            for block in in_blocks(chunk, chunk.shape, dtypes.named("float64")):
                with reporting("cast", self._catalog.path):
                    result = casting.checked_cast(name, block, tensor.dtype, self._dtype, advice)
                yield result


class Transformed(Change, Closing):
    """Applies the user's function to each tensor, and keeps the changed results in a temporary file.

    They must wait there, since a format needs every shape before it writes, and the function is called only once.
    """

    def __init__(self, function: Transform, path: str, format: WritableFormat) -> None:
        self._function, self._path, self._format = function, path, format
        self._spool = Spool()

    def apply(self, name: str, tensor: Tensor) -> Tensor:
        if not tensor.dtype.is_raw:
            return tensor
        tensor.dtype.require_in_numpy(name)
        given = materialize(tensor)
        result = self._function(name, as_numpy(given.copy(), tensor.dtype))
        with reporting("transform", self._path):
            if adapters.of(result) is None:
                raise InvalidArgumentError(f"the result for {name!r} is {type(result).__name__}, not an array")
            try:
                [new] = tensors_of(Ref(tensor.name), result, self._format, in_slices=False)
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"the result for {name!r} {error}") from error
        if new.dtype is tensor.dtype.plain and new.shape == tensor.shape and _holds(new, given):
            return tensor
        return self._kept(new) if new.dtype.is_raw else new

    def _kept(self, tensor: Tensor) -> Tensor:
        start, storage = self._spool.size, tensor.dtype.storage
        with reporting("keep a transformed tensor in", "the temporary directory ($TMPDIR)"):
            for chunk in chunks(tensor):
                self._spool.add(as_bytes(chunk))
        end, step = self._spool.size, max(BLOCK_BYTES // storage.itemsize, 1) * storage.itemsize

        def read() -> Iterator[Array]:
            return (np.frombuffer(self._spool.read(at, min(at + step, end)), storage) for at in range(start, end, step))

        return tensor._replace(data=read)

    def close(self) -> None:
        self._spool.clear()


def _holds(tensor: Tensor, array: Array) -> bool:
    """Tells whether a tensor has the same bytes as an array of its size."""
    rest = np.frombuffer(as_bytes(array), np.uint8)
    for chunk in map(as_bytes, chunks(tensor)):
        if not np.array_equal(np.frombuffer(chunk, np.uint8), rest[: len(chunk)]):
            return False
        rest = rest[len(chunk) :]
    return True
