"""Encodes and decodes attributes as TensorFlow's AttrValue, with its shapes and tensors."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from filesystems.errors import InvalidArgumentError, ResourceExhaustedError
from filesystems.internal import Message, protobuf
from tensor_io.internal import Array, varints

from ..core.datatypes import TF_DataType, from_enum, to_enum
from ..core.declarations import Attr, Func
from ..core.values import as_str
from .tensors import Dense, Shape, numpy_type

MOST_NESTING = 32  # of functions within attributes
MOST_CONSTANT_BYTES = 1 << 30  # in all, since one stored value may stand for any number
MOST_RANK = 32  # NumPy 1's

_FIELDS = {"string": 2, "int": 3, "float": 4, "bool": 5, "type": 6, "shape": 7, "tensor": 8, "func": 10}
_LIST, _FUNC_IN_LIST = 1, 9
_CONTENT, _STRINGS, _SMALL_INTEGERS = 4, 8, 7
_RAW_VALUES = {"float32": 5, "float64": 6, "complex64": 9, "complex128": 12}
_VARINT_VALUES = {"int64": 10, "bool": 11, "float16": 13, "bfloat16": 13, "uint32": 16, "uint64": 17}


def text_field(field: int, text: str) -> bytes:
    """Encodes a str as a protobuf field."""
    return protobuf.bytes_field(field, text.encode(errors="surrogateescape"))


def text_in(message: Message, field: int) -> str:
    """Gives a message's field as a str."""
    return as_str(bytes(message.data(field)))


def _number(field: int, value: int) -> bytes:
    """Encodes a varint field, even for 0, since here a field's presence says which kind a value is."""
    return protobuf.varint(field << 3) + protobuf.varint(value)


def encode_shape(shape: Shape) -> bytes:
    """Serializes a shape as a TensorShapeProto."""
    return _number(3, 1) if shape is None else b"".join(protobuf.bytes_field(2, _number(1, size)) for size in shape)


def _tensor(tensor: Dense) -> bytes:
    head = _number(1, tensor.dtype) + protobuf.bytes_field(2, encode_shape(tensor.shape))
    if tensor.dtype == TF_DataType.TF_STRING:
        return head + b"".join(protobuf.bytes_field(_STRINGS, item) for item in tensor.array.flat)
    return head + protobuf.bytes_field(_CONTENT, tensor.array.tobytes())


def encode_func(func: Func) -> bytes:
    """Serializes a function's name and attributes as a NameAttrList."""
    return text_field(1, func.name) + encode_attrs(2, func.attrs)


def _value(kind: str, field: int, value: Any) -> bytes:
    if kind == "float":
        with np.errstate(over="ignore"):
            return protobuf.varint(field << 3 | protobuf.FIXED32) + np.array(value).astype("<f4").tobytes()
    encoders: dict[str, Callable[[Any], bytes]] = {
        "string": bytes,
        "shape": encode_shape,
        "tensor": _tensor,
        "func": encode_func,
    }
    return protobuf.bytes_field(field, encoders[kind](value)) if kind in encoders else _number(field, int(value))


def encode_attr(attr: Attr) -> bytes:
    """Serializes an attribute as an AttrValue."""
    if attr.kind in _FIELDS:
        return _value(attr.kind, _FIELDS[attr.kind], attr.value)
    kind = attr.kind.removeprefix("list(").removesuffix(")")
    items = (_value(kind, _FUNC_IN_LIST if kind == "func" else _FIELDS[kind], item) for item in attr.value)
    return protobuf.bytes_field(_LIST, b"".join(items))


def encode_attrs(field: int, attrs: Mapping[str, Attr]) -> bytes:
    """Serializes attributes as a map field, in the order of their names."""
    entries = (text_field(1, name) + protobuf.bytes_field(2, encode_attr(attrs[name])) for name in sorted(attrs))
    return b"".join(protobuf.bytes_field(field, entry) for entry in entries)


def _varints(message: Message, field: int) -> Array:
    """A repeated number may be packed or not."""
    packed = b"".join([*map(protobuf.varint, message.all(field, protobuf.VARINT)), *message.all(field)])
    return varints.unpack(packed)


def _raw(message: Message, field: int) -> bytes:
    return b"".join(
        part for kind in (protobuf.FIXED32, protobuf.FIXED64, protobuf.BYTES) for part in message.all(field, kind)
    )


def decode_shape(message: Message) -> Shape:
    """Parses a TensorShapeProto. An unknown rank gives None."""
    sizes = tuple(max(each.number(1), -1) for each in message.messages(2))
    if len(sizes) > MOST_RANK:
        raise InvalidArgumentError(f"rank {len(sizes)} is above the limit of {MOST_RANK}")
    return None if message.number(3) else sizes


class Decoder:
    """Decodes the attributes of one graph, whose constants share a limit on their bytes."""

    def __init__(self, most_bytes: float = MOST_CONSTANT_BYTES) -> None:
        self._room = most_bytes

    def attrs(self, message: Message, field: int, depth: int = 0) -> dict[str, Attr]:
        """Decodes a map of attributes, without TensorFlow's internal ones, whose names start with an underscore."""
        if depth > MOST_NESTING:
            raise ResourceExhaustedError(f"its attributes are nested over {MOST_NESTING} deep")
        entries = {text_in(entry, 1): entry for entry in message.messages(field)}
        return {name: self.attr(each.message(2), depth) for name, each in entries.items() if not name.startswith("_")}

    def attr(self, message: Message, depth: int = 0) -> Attr:
        """Decodes one AttrValue. An empty list has the kind "list()", since nothing tells its items' type."""
        is_list = bool(message.all(_LIST))
        holder, fields = (message.message(_LIST), _FIELDS | {"func": _FUNC_IN_LIST}) if is_list else (message, _FIELDS)
        for kind, field in fields.items():
            is_present = any(holder.all(field, each) for each in (protobuf.VARINT, protobuf.FIXED32, protobuf.BYTES))
            if is_present and (values := self._values(kind, holder, field, depth)):
                return Attr(f"list({kind})", values) if is_list else Attr(kind, values[-1])
        if not is_list:
            raise InvalidArgumentError("an attribute has no value, or is a template's placeholder")
        return Attr("list()", [])

    def _values(self, kind: str, message: Message, field: int, depth: int) -> list[Any]:
        match kind:
            case "string":
                return list(map(bytes, message.all(field)))
            case "float":
                return [value for (value,) in struct.iter_unpack("<f", _raw(message, field))]
            case "shape":
                return list(map(decode_shape, message.messages(field)))
            case "tensor":
                return list(map(self._tensor, message.messages(field)))
            case "func":
                return [Func(text_in(each, 1), self.attrs(each, 2, depth + 1)) for each in message.messages(field)]
        numbers: list[Any] = _varints(message, field).view(np.int64).tolist()
        return numbers if kind == "int" else [bool(n) if kind == "bool" else to_enum(from_enum(n)) for n in numbers]

    def _tensor(self, message: Message) -> Dense:
        stored, shape = from_enum(message.number(1)), decode_shape(message.message(2))
        if shape is None or -1 in shape or not stored.has_values:
            raise InvalidArgumentError(f"a constant cannot be a {stored} tensor of shape {shape}")
        dtype, count = to_enum(stored), math.prod(shape)
        self._room -= count * stored.itemsize
        if self._room < 0:
            raise ResourceExhaustedError(f"its constants take more than the limit of {MOST_CONSTANT_BYTES} bytes")
        if not stored.is_raw:
            values = np.array(list(map(bytes, message.all(_STRINGS))) or [b""], object)
        elif content := message.data(_CONTENT):
            return Dense(np.frombuffer(content, numpy_type(dtype)).reshape(shape).copy(), dtype)
        elif stored.name in _RAW_VALUES or stored.name.startswith("float8"):
            values = np.frombuffer(_raw(message, _RAW_VALUES.get(stored.name, 18)), stored.storage)
        else:
            numbers = _varints(message, _VARINT_VALUES.get(stored.name, _SMALL_INTEGERS))
            values = numbers.astype(f"u{stored.itemsize}").view(stored.storage)
        array = np.zeros(count, stored.storage)
        array[: len(values)] = values[:count]
        array[len(values) :] = values[-1:] if len(values) else 0  # the last one stands for all the rest
        return Dense(array.view(numpy_type(dtype)).reshape(shape), dtype)
