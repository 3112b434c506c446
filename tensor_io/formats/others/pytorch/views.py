"""Works out where a tensor's bytes are, from a storage and a view of it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from filesystems.errors import DataLossError

from ....core import boxes, dtypes, limits, packing
from ....core.boxes import Shape
from ....core.dtypes import PACKED_F4, Array, DType
from ...shared.decoding import packed_piece, stored_whole, whole_piece
from ...shared.reader import Extent, Listed, Piece, Reader, raw_spec
from ...shared.trees import Stored, stored_opaque
from ..pickles import name_of

_STORAGE_TYPES = {
    "Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Long": "int64", "Int": "int32",
    "Short": "int16", "Char": "int8", "Byte": "uint8", "Bool": "bool", "ComplexDouble": "complex128",
    "ComplexFloat": "complex64", "QInt8": "qint8", "QInt32": "qint32", "QUInt8": "quint8", "Untyped": "uint8",
}  # fmt: skip


def dtype_named(stand_in: Any) -> DType:
    """Gives our type for a name such as `torch.float16` or `torch.cuda.HalfStorage`. One that we lack has no values."""
    name = name_of(stand_in).rpartition(".")[2]
    name = _STORAGE_TYPES.get(name.removesuffix("Storage"), name)
    known = PACKED_F4 if name == "float4_e2m1fn_x2" else dtypes.BY_NAME.get(name)
    # torch's int4 and the like are placeholders without storage rules.
    return known if known and known.is_raw and not name.endswith(("int2", "int4")) else DType(f"torch.{name}", 0, None)


def count(value: Any) -> int:
    """Gives a size, a stride or an offset. Raises DATA_LOSS unless it is an int that could be one."""
    if type(value) is not int or not 0 <= value < 1 << 63:
        raise DataLossError("a size, stride or offset is not a possible one")
    return value


def counts(values: Any) -> tuple[int, ...]:
    """Does `count` for each item of a tuple, a list or a `torch.Size`."""
    values = values.args[0] if name_of(values) == "torch.Size" and values.args else values
    if not isinstance(values, tuple | list) or len(values) > limits.RANK:
        raise DataLossError(f"a shape is no list of at most {limits.RANK} sizes")
    return tuple(map(count, values))


@dataclasses.dataclass(eq=False)
class Storage:
    """What a pickle refers to by a key. The rest is filled in once the file has told where the bytes are."""

    dtype: DType
    length: int
    extent: Extent | None = None
    inflate: Callable[[], bytes | memoryview] | None = None  # if its bytes do not lie in the file as they are
    is_big_endian: bool = False
    base: Storage | None = None  # the oldest files have storages that are parts of others
    first: int = 0  # its place in `base`

    @property
    def nbytes(self) -> int:
        return self.length * self.dtype.itemsize


def _dense_order(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...] | None:
    """The order of the axes in which the view has no gap or repeat; () for C order, and None if there is none."""
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    moving, expected = [axis for axis in order if shape[axis] > 1], 1
    for axis in reversed(moving):
        if strides[axis] != expected:
            return None
        expected *= shape[axis]
    return () if moving == sorted(moving) else tuple(order)


def view(
    reader: Reader, storage: Any, offset: Any, size: Any, stride: Any, *, dtype: DType | None = None, flags: Any = ()
) -> Stored:
    """Describes the tensor that views a storage with this offset, size and stride.

    `flags` may hold "conj" and "neg", which torch applies lazily.
    """
    if not isinstance(storage, Storage):
        raise DataLossError("a tensor has no storage")
    tensor = _view(reader, storage, offset, counts(size), counts(stride), dtype or storage.dtype, flags)
    tensor.source = storage.base or storage
    return tensor


def _view(
    reader: Reader, storage: Storage, offset: Any, shape: Shape, strides: tuple[int, ...], dtype: DType, flags: Any
) -> Stored:
    if not dtype.has_values or (dtype is PACKED_F4 and not shape):
        return stored_opaque(dtype.name, shape)
    spec = raw_spec(dtype, (*shape[:-1], 2 * shape[-1]) if dtype is PACKED_F4 else shape)
    if len(shape) != len(strides):
        raise DataLossError("a tensor's shape and strides do not go together")
    if not spec.nbytes:
        return Stored(spec)
    strides = tuple(step if length > 1 else 0 for length, step in zip(shape, strides, strict=True))
    start = count(offset) * dtype.itemsize
    span = (1 + sum((length - 1) * step for length, step in zip(shape, strides, strict=True))) * dtype.itemsize
    if start + span > storage.nbytes:
        raise DataLossError(f"a view of shape {list(shape)} reaches beyond its storage of {storage.nbytes} bytes")
    if storage.base:
        start, storage = start + storage.first * storage.dtype.itemsize, storage.base
    if (whole := storage.extent) is None:
        raise DataLossError("a tensor's storage is missing")
    extent = whole if span == whole.size else Extent(whole.file, whole.offset + start, span)
    stored_as = dtype.storage.newbyteorder(">") if storage.is_big_endian and dtype.itemsize > 1 else None
    order, byte_strides = _dense_order(shape, strides), tuple(step * dtype.itemsize for step in strides)
    listed = Listed(dtype.name, spec.nbytes // 2) if dtype is PACKED_F4 else None

    def decode() -> Array:
        data: Any = storage.inflate() if storage.inflate else stored_whole(reader, extent)
        skip = start if storage.inflate else 0
        values: Array = np.ndarray(shape, stored_as or dtype.storage, data, skip, byte_strides).astype(dtype.storage)
        values = np.conj(values) if "conj" in flags else values
        values = np.negative(values.view(dtype.numpy)) if "neg" in flags and dtype.name != "bool" else values
        return packing.unpack(values.view(np.uint8)) if dtype is PACKED_F4 else values

    if dtype is PACKED_F4 and order == () and extent is whole and not storage.inflate:
        return Stored(spec, [packed_piece(reader, whole, spec.shape, 4)], listed)
    if dtype is PACKED_F4 or flags or storage.inflate:
        piece = whole_piece(spec.shape, whole.file, decode, has_checksum=whole.crc is not None)
        is_part = whole.crc is not None and extent is not whole and not storage.inflate
        return Stored(spec, [piece._replace(within=whole if is_part else None)], listed)
    piece = Piece(boxes.whole(shape), extent, stored_as=stored_as, order=order or None)
    if order is None:
        piece = piece._replace(extent=extent._replace(crc=None), strides=byte_strides)
    if whole.crc is not None and (order is None or extent is not whole):
        piece = piece._replace(within=whole)
    return Stored(spec, [piece])
