"""Decodes the forms in which ONNX stores values: a tensor, a sparse tensor, and a node's attribute."""

from __future__ import annotations

import math

import numpy as np

from filesystems.errors import DataLossError, NotFoundError, UnimplementedError
from filesystems.internal import parallel

from ....core import dtypes, packing
from ....core.dtypes import STRING, Array
from ....core.structure import Tree
from ...shared import varints
from ...shared.decoding import packed_piece, whole_piece
from ...shared.file_types import placeholder_in
from ...shared.reader import Extent, Listed, Spec, raw_spec
from ...shared.region import Region
from ...shared.trees import Stored, TreeReader, file_below, stored_opaque, stored_raw
from .messages import LazyMessage

TYPES = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 8: "string", 9: "bool",
    10: "float16", 11: "float64", 12: "uint32", 13: "uint64", 14: "complex64", 15: "complex128", 16: "bfloat16",
    17: "float8_e4m3fn", 18: "float8_e4m3fnuz", 19: "float8_e5m2", 20: "float8_e5m2fnuz", 21: "uint4", 22: "int4",
    23: "float4_e2m1fn", 24: "float8_e8m0fnu", 25: "uint2", 26: "int2",
}  # fmt: skip
_BITS = {"uint4": 4, "int4": 4, "float4_e2m1fn": 4, "uint2": 2, "int2": 2}
# The numbers of the fields that are read, in each message.
_SPARSE_VALUES, _SPARSE_INDICES, _SPARSE_DIMS = 1, 2, 3
_DIMS, _TYPE, _INT32S, _STRINGS, _NAME, _RAW, _EXTERNAL, _IS_EXTERNAL = 1, 2, 5, 6, 8, 9, 13, 14
_FLOAT_FIELDS = {"float32": 4, "complex64": 4, "float64": 10, "complex128": 10}
_INTEGER_FIELDS = {"int64": 7, "uint32": 11, "uint64": 11}
_ATTRIBUTE_TYPE = 20
# An attribute's field for each of its types that has values.
_FLOAT, _INT, _TEXT, _TENSOR, _FLOATS, _INTS, _TEXTS, _TENSORS, _SPARSE, _SPARSES = 2, 3, 4, 5, 7, 8, 9, 10, 22, 23
_FIELD_OF_TYPE = {
    1: _FLOAT, 2: _INT, 3: _TEXT, 4: _TENSOR, 6: _FLOATS, 7: _INTS, 8: _TEXTS, 9: _TENSORS, 11: _SPARSE, 12: _SPARSES,
}  # fmt: skip


def _field_of(attribute: LazyMessage) -> int | None:
    """The field with its value. That may be absent if it is zero or empty; and early exporters give no type."""
    present = (field for field in _FIELD_OF_TYPE.values() if attribute.spans(field))
    return _FIELD_OF_TYPE.get(attribute.number(_ATTRIBUTE_TYPE)) or next(present, None)


def holds_tensors(attribute: LazyMessage) -> bool:
    """Tells whether an attribute is one or more tensors, dense or sparse."""
    return _field_of(attribute) in (_TENSOR, _TENSORS, _SPARSE, _SPARSES)


def holds_list(attribute: LazyMessage) -> bool:
    """Tells whether an attribute is a list of numbers or of strings."""
    return _field_of(attribute) in (_FLOATS, _INTS, _TEXTS)


def name_of_dense(tensor: LazyMessage) -> str:
    """Reads the name of a `TensorProto`."""
    return tensor.text(_NAME)


def name_of_sparse(sparse: LazyMessage) -> str:
    """Gives a sparse tensor's name, which is that of its values."""
    [values] = sparse.messages(_SPARSE_VALUES)
    return values.text(_NAME)


class Tensors:
    """Describes the values of one model, and remembers which lie in other files."""

    def __init__(self, reader: TreeReader, number: int) -> None:
        self._reader, self._number = reader, number
        self._external: dict[int, list[tuple[Extent, Stored]]] = {}

    def sparse(self, sparse: LazyMessage) -> Tree:
        """Describes a sparse tensor as a dict of its values, indices and size."""
        [values], [indices] = sparse.messages(_SPARSE_VALUES), sparse.messages(_SPARSE_INDICES)
        size = tuple(sparse.numbers(_SPARSE_DIMS))
        return {"values": self.dense(values), "indices": self.dense(indices), "size": size}

    def of_attribute(self, attribute: LazyMessage) -> Tree:
        """Describes an attribute's values.

        None if it has no values, as a graph has not. Numbers and strings become what Constant makes of them.
        """
        if (field := _field_of(attribute)) is None:
            return None
        if not holds_tensors(attribute):
            return self._plain_values(attribute, field)
        describe = self.dense if field in (_TENSOR, _TENSORS) else self.sparse
        tensors = list(map(describe, attribute.messages(field)))
        return tensors if field in (_TENSORS, _SPARSES) else (tensors or [None])[-1]

    def _plain_values(self, attribute: LazyMessage, field: int) -> Stored:
        is_list = holds_list(attribute)

        def encoded(region: Region | None) -> list[bytes]:
            parts = attribute.all(field, region)
            zero = {_FLOAT: bytes(4), _INT: bytes(1), _TEXT: b""}
            return parts if is_list else parts[-1:] or [zero[field]]

        def decode() -> Array:
            parts = encoded(Region(self._reader.file(self._number)))
            if field in (_TEXT, _TEXTS):
                return np.array(parts, object)
            return (
                varints.unpack(b"".join(parts)) if field in (_INT, _INTS) else np.frombuffer(b"".join(parts), np.uint8)
            )

        parts = encoded(None)
        size = sum(map(len, parts))
        if field in (_TEXT, _TEXTS):
            dtype, count = STRING, len(parts)
        elif field in (_INT, _INTS):
            dtype, count = dtypes.named("int64"), sum(map(varints.count_packed, parts))
        else:
            dtype, count = dtypes.named("float32"), size // 4
        shape = (count,) if is_list else ()
        spec = Spec(STRING, shape, size) if dtype is STRING else raw_spec(dtype, shape)
        return Stored(spec, [whole_piece(shape, self._number, decode)])

    def dense(self, tensor: LazyMessage) -> Stored:
        """Describes a tensor, whose values may be raw bytes, a list, or in another file."""
        shape, kind = tuple(tensor.numbers(_DIMS)), tensor.number(_TYPE)
        if kind not in TYPES:
            return stored_opaque(f"unknown({kind})", shape, fault=UnimplementedError(f"it has ONNX's type {kind}"))
        dtype = dtypes.named(TYPES[kind])
        spec, bits = raw_spec(dtype, shape), _BITS.get(dtype.name)
        size = -(-spec.nbytes * bits // 8) if bits else spec.nbytes
        listed = Listed(dtype.name, size) if bits else None
        floats = tensor.spans(_FLOAT_FIELDS.get(dtype.name, 0))
        if is_external := tensor.number(_IS_EXTERNAL) and dtype is not STRING:
            place = tensor.properties(_EXTERNAL)
            file = self._reader.number_of(file_below(self._reader.location.parent, place["location"]))
            extent = Extent(file, int(place.get("offset", 0)), int(place.get("length", size)))
        elif (spans := tensor.spans(_RAW)[-1:] or floats) and len(spans) == 1 and dtype is not STRING:
            extent = Extent(self._number, spans[0].start, spans[0].size)
        else:
            return self._listed_values(tensor, spec, listed)
        if extent.size != size or extent.offset < 0:
            raise DataLossError(f"tensor {tensor.text(_NAME)!r} of {dtype}{list(shape)} has {extent.size} bytes")
        stored = (
            Stored(spec, [packed_piece(self._reader, extent, shape, bits)], listed)
            if bits
            else stored_raw(dtype, shape, extent)
        )
        if is_external and size:
            self._external.setdefault(extent.file, []).append((extent, stored))
        return stored

    def _listed_values(self, tensor: LazyMessage, spec: Spec, listed: Listed | None) -> Stored:
        """For values that are written one by one."""
        dtype, count = spec.dtype, math.prod(spec.shape)
        field = _STRINGS if dtype is STRING else (_FLOAT_FIELDS | _INTEGER_FIELDS).get(dtype.name, _INT32S)
        size = sum(span.size for span in tensor.spans(field))
        if count > 4 * size + len(tensor.spans(field)):
            raise DataLossError(f"tensor {tensor.text(_NAME)!r} has fewer values than its shape")

        def decode() -> Array:
            parts = tensor.all(field, Region(self._reader.file(self._number)))
            if dtype is STRING:
                return np.array(parts, object)
            if dtype.name in _FLOAT_FIELDS:
                return np.frombuffer(b"".join(parts), np.uint8)
            values = varints.unpack(b"".join(parts)).astype(f"u{dtype.itemsize}")
            return packing.unpack(values, _BITS[dtype.name])[:count] if listed else values

        spec = spec._replace(nbytes=size) if dtype is STRING else spec
        return Stored(spec, [whole_piece(spec.shape, self._number, decode)], listed)

    def check_external(self) -> None:
        """Marks the tensors whose file is missing or too short."""
        parallel.for_each(self._check_file, list(self._external), parallel.for_requests(self._reader.location))

    def _check_file(self, number: int) -> None:
        name = self._reader.data_files[number].name
        try:
            file = self._reader.file(number)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            file = None
        for extent, tensor in self._external[number]:
            if file is None:
                tensor.fault = NotFoundError(f"its data is in {name}, which is missing")
            elif extent.offset + extent.size > file.size:
                tensor.fault = DataLossError(
                    f"{name}: {placeholder_in(file) or f'it is truncated to {file.size} bytes'}"
                )
