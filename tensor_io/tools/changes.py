"""What `convert` can do to a tensor on its way: a cast, and a function of the user's."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container, Iterator
from typing import Any, TypeAlias

import numpy as np

from filesystems.errors import InvalidArgumentError
from filesystems.internal import Closing, Spool, as_bytes, reporting

from ..core import casting, dtypes
from ..core.dtypes import Array, DType
from ..core.notices import some, warn
from ..core.structure import Ref
from ..core.tensors import BLOCK_BYTES, Tensor, chunks, in_blocks, materialize
from ..formats.base import WritableFormat
from ..frameworks import adapters
from ..frameworks.base import as_numpy
from ..write.flattening import tensors_of

Transform: TypeAlias = Callable[[str, Array], Any]


class Change:
    """This one changes nothing."""

    def apply(self, name: str, tensor: Tensor) -> Tensor:
        """`name` is the source's."""
        return tensor

    def finish(self, path: str) -> list[str]:
        """Once all is written, it gives its warnings, and the tensors that overflowed."""
        return []


class Cast(Change):
    def __init__(self, dtype: DType, only: Container[str] | None = None) -> None:
        self._dtype, self._only = dtype, only
        self._overflowed: dict[str, None] = {}
        self._rounded_counts: dict[str, None] = {}

    def apply(self, name: str, tensor: Tensor) -> Tensor:
        old, new = tensor.dtype, self._dtype
        if not old.is_float or old.plain is new or (self._only is not None and name not in self._only):
            return tensor
        old.require_in_numpy(name)
        new.require_in_numpy(tensor.name)
        nbytes = math.prod(tensor.shape) * new.itemsize
        return tensor._replace(dtype=new, nbytes=nbytes, data=functools.partial(self._chunks, tensor))

    def _chunks(self, tensor: Tensor) -> Iterator[Array]:
        on_overflow = functools.partial(self._overflowed.setdefault, tensor.name)
        for chunk in chunks(tensor):
            for block in in_blocks(chunk, chunk.shape, dtypes.named("float64")):
                yield (result := casting.cast(block, tensor.dtype, self._dtype, on_overflow))
                if not tensor.shape:
                    before, after = float(as_numpy(block, tensor.dtype).flat[0]), as_numpy(result, self._dtype).flat[0]
                    if before.is_integer() and before != float(after) and tensor.name not in self._overflowed:
                        self._rounded_counts[tensor.name] = None

    def finish(self, path: str) -> list[str]:
        if overflowed := list(self._overflowed):
            warn(f"{path}: values of {some(overflowed)} are too large for {self._dtype}, and became Inf or NaN")
        if counts := list(self._rounded_counts):
            advice = "limit the cast with cast_names (--cast-filter)"
            warn(f"{path}: {self._dtype} has rounded the whole numbers {some(counts, 3)}; if they are counts, {advice}")
        return overflowed


class Transformed(Change, Closing):
    """A format needs every shape before it writes, and the function is called only once, so its results must wait."""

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
    rest = np.frombuffer(as_bytes(array), np.uint8)
    for chunk in map(as_bytes, chunks(tensor)):
        if not np.array_equal(np.frombuffer(chunk, np.uint8), rest[: len(chunk)]):
            return False
        rest = rest[len(chunk) :]
    return True
