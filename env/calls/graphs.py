"""Shows the operations of a function, and their attributes.

The function stands where TensorFlow's calls take a graph. A getter gives INVALID_ARGUMENT if the attribute is missing,
or of another kind.
"""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import numpy as np

from filesystems.errors import InvalidArgumentError, OutOfRangeError

from ..core.datatypes import TF_DataType
from ..core.declarations import Attr
from ..core.values import as_buffer, as_str
from .attrs import TF_AttrType, attr_type
from .functions import TF_Function
from .handles import Handle, live
from .lazy import runtime
from .status import TF_Status, sets_status
from .tensors import TF_Buffer, TF_Tensor


class TF_Operation(Handle):
    """A node of a function, or a `Placeholder` for one of its parameters. There is no need to delete it."""

    def __init__(self, node: runtime.NodeDef) -> None:
        self._node = node

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TF_Operation) and other._node is self._node

    def __hash__(self) -> int:
        return id(self._node)


class TF_AttrMetadata(NamedTuple):
    """An attribute's type and sizes. `total_size` counts the bytes of strings or the dimensions of shapes. A size that
    does not apply is -1.
    """

    is_list: bool
    list_size: int
    type: TF_AttrType
    total_size: int


def _node(oper: TF_Operation) -> runtime.NodeDef:
    return live(oper, TF_Operation, "the operation")._node


def _attr(oper: TF_Operation, attr_name: str | bytes) -> Attr:
    node, name = _node(oper), as_str(attr_name)
    if name not in node.attrs:
        raise InvalidArgumentError(f"{node.name}: attribute {name!r} is not among {sorted(node.attrs)}")
    return node.attrs[name]


def _value(oper: TF_Operation, attr_name: str | bytes, kind: str) -> Any:
    attr = _attr(oper, attr_name)
    if attr.kind != kind:
        raise InvalidArgumentError(
            f"{_node(oper).name}: attribute {as_str(attr_name)!r} is a {attr.kind}, not a {kind}"
        )
    return attr.value


def _at_most(items: Any, count: int) -> Any:
    """As much as fits into a C caller's array of that length."""
    return items[: max(0, operator.index(count))]


def _values(oper: TF_Operation, attr_name: str | bytes, kind: str, max_values: int) -> list[Any]:
    return list(_at_most(_value(oper, attr_name, f"list({kind})"), max_values))


def _total_size(items: list[Any]) -> int:
    return sum(len(each) for each in items if each is not None)


def _require_storage(items: list[Any], storage_size: int) -> None:
    if _total_size(items) > operator.index(storage_size):
        raise InvalidArgumentError(f"the values need a storage_size of {_total_size(items)}, not {storage_size}")


def _as_float(value: float) -> float:
    """A graph's floats have 32 bits."""
    with np.errstate(over="ignore"):
        return float(np.float32(value))


def _as_dims(shape: runtime.Shape) -> list[int] | None:
    return None if shape is None else list(shape)


def _as_tensor(tensor: runtime.Dense) -> TF_Tensor:
    """A copy, so that a write to it does not change the function."""
    return TF_Tensor(runtime.Dense(tensor.array.copy(), tensor.dtype).as_value())


def _as_proto(data: bytes) -> TF_Buffer:
    return TF_Buffer(data, len(data))


def TF_GraphNextOperation(graph: TF_Function, pos: int) -> tuple[TF_Operation | None, int]:
    """Gives the operation at `pos`, or None at the end, and the next `pos`. From 0, they come in running order."""
    nodes = live(graph, TF_Function, "the graph")._nodes
    return (TF_Operation(nodes[pos]), pos + 1) if 0 <= pos < len(nodes) else (None, pos)


def TF_GraphOperationByName(graph: TF_Function, oper_name: str | bytes) -> TF_Operation | None:
    """Gives the function's operation of that name, or None if it has none."""
    nodes, name = live(graph, TF_Function, "the graph")._nodes, as_str(oper_name)
    return next((TF_Operation(node) for node in nodes if node.name == name), None)


def TF_OperationName(oper: TF_Operation) -> str:
    """Gives the node's own name, which is unique in its function."""
    return _node(oper).name


def TF_OperationOpType(oper: TF_Operation) -> str:
    """Gives the name of the operation that the node runs, such as "MatMul"."""
    return _node(oper).op


def TF_OperationDevice(oper: TF_Operation) -> str:
    """Gives the device that the node was placed on, or an empty string."""
    return _node(oper).device


def TF_OperationGetNumAttrs(oper: TF_Operation) -> int:
    """Gives the number of the node's attributes."""
    return len(_node(oper).attrs)


def TF_OperationGetAttrNameLength(oper: TF_Operation, i: int) -> int:
    """Gives the length in bytes of the name of attribute `i`, or -1 if there is no such attribute."""
    names = sorted(_node(oper).attrs)
    return len(as_buffer(names[i])) if 0 <= i < len(names) else -1


@sets_status
def TF_OperationGetAttrName(oper: TF_Operation, i: int, status: TF_Status) -> str:
    """Gives the name of attribute `i`, in sorted order."""
    names = sorted(_node(oper).attrs)
    if not 0 <= i < len(names):
        raise OutOfRangeError(f"{_node(oper).name} has {len(names)} attributes, and none at {i}")
    return names[i]


@sets_status
def TF_OperationGetAttrMetadata(oper: TF_Operation, attr_name: str | bytes, status: TF_Status) -> TF_AttrMetadata:
    """Gives an attribute's type, and the sizes that its getter needs."""
    kind, value = _attr(oper, attr_name)
    element, is_list = attr_type(kind)
    has_size = element in (TF_AttrType.TF_ATTR_STRING, TF_AttrType.TF_ATTR_SHAPE)
    if is_list:
        return TF_AttrMetadata(True, len(value), element, _total_size(value) if has_size and value else -1)
    return TF_AttrMetadata(False, -1, element, len(value) if has_size and value is not None else -1)


@sets_status
def TF_OperationGetAttrString(oper: TF_Operation, attr_name: str | bytes, max_length: int, status: TF_Status) -> bytes:
    """Gives a string attribute, cut to `max_length` bytes."""
    return bytes(_at_most(_value(oper, attr_name, "string"), max_length))


@sets_status
def TF_OperationGetAttrStringList(
    oper: TF_Operation, attr_name: str | bytes, max_values: int, storage_size: int, status: TF_Status
) -> list[bytes]:
    """Gives up to `max_values` strings of a list attribute. Their bytes must fit in `storage_size`."""
    strings = _values(oper, attr_name, "string", max_values)
    _require_storage(strings, storage_size)
    return strings


@sets_status
def TF_OperationGetAttrInt(oper: TF_Operation, attr_name: str | bytes, status: TF_Status) -> int:
    """Gives an integer attribute."""
    return int(_value(oper, attr_name, "int"))


@sets_status
def TF_OperationGetAttrIntList(
    oper: TF_Operation, attr_name: str | bytes, max_values: int, status: TF_Status
) -> list[int]:
    """Gives up to `max_values` integers of a list attribute."""
    return _values(oper, attr_name, "int", max_values)


@sets_status
def TF_OperationGetAttrFloat(oper: TF_Operation, attr_name: str | bytes, status: TF_Status) -> float:
    """Gives a float attribute, rounded to 32 bits."""
    return _as_float(_value(oper, attr_name, "float"))


@sets_status
def TF_OperationGetAttrFloatList(
    oper: TF_Operation, attr_name: str | bytes, max_values: int, status: TF_Status
) -> list[float]:
    """Gives up to `max_values` floats of a list attribute, rounded to 32 bits."""
    return list(map(_as_float, _values(oper, attr_name, "float", max_values)))


@sets_status
def TF_OperationGetAttrBool(oper: TF_Operation, attr_name: str | bytes, status: TF_Status) -> bool:
    """Gives a boolean attribute."""
    return bool(_value(oper, attr_name, "bool"))


@sets_status
def TF_OperationGetAttrBoolList(
    oper: TF_Operation, attr_name: str | bytes, max_values: int, status: TF_Status
) -> list[bool]:
    """Gives up to `max_values` booleans of a list attribute."""
    return _values(oper, attr_name, "bool", max_values)


@sets_status
def TF_OperationGetAttrType(oper: TF_Operation, attr_name: str | bytes, status: TF_Status) -> TF_DataType:
    """Gives the `TF_DataType` that a type attribute holds."""
    return TF_DataType(_value(oper, attr_name, "type"))


@sets_status
def TF_OperationGetAttrTypeList(
    oper: TF_Operation, attr_name: str | bytes, max_values: int, status: TF_Status
) -> list[TF_DataType]:
    """Gives up to `max_values` types of a list attribute."""
    return list(map(TF_DataType, _values(oper, attr_name, "type", max_values)))


@sets_status
def TF_OperationGetAttrShape(
    oper: TF_Operation, attr_name: str | bytes, num_dims: int, status: TF_Status
) -> list[int] | None:
    """Gives up to `num_dims` sizes of a shape attribute, with -1 for an unknown one. For an unknown rank it gives None,
    with the status OK.
    """
    shape = _value(oper, attr_name, "shape")
    return None if shape is None else list(_at_most(shape, num_dims))


@sets_status
def TF_OperationGetAttrShapeList(
    oper: TF_Operation, attr_name: str | bytes, num_shapes: int, storage_size: int, status: TF_Status
) -> list[list[int] | None]:
    """Gives up to `num_shapes` shapes of a list attribute, whose sizes must fit in `storage_size`. Each has -1 for an
    unknown size, and is None for an unknown rank.
    """
    shapes = _values(oper, attr_name, "shape", num_shapes)
    _require_storage(shapes, storage_size)
    return list(map(_as_dims, shapes))


@sets_status
def TF_OperationGetAttrTensorShapeProto(oper: TF_Operation, attr_name: str | bytes, status: TF_Status) -> TF_Buffer:
    """Gives a shape attribute as a serialized TensorShapeProto."""
    return _as_proto(runtime.protos.encode_shape(_value(oper, attr_name, "shape")))


@sets_status
def TF_OperationGetAttrTensorShapeProtoList(
    oper: TF_Operation, attr_name: str | bytes, max_values: int, status: TF_Status
) -> list[TF_Buffer]:
    """Gives up to `max_values` shapes of a list attribute, each as a serialized TensorShapeProto."""
    return [_as_proto(runtime.protos.encode_shape(each)) for each in _values(oper, attr_name, "shape", max_values)]


@sets_status
def TF_OperationGetAttrTensor(oper: TF_Operation, attr_name: str | bytes, status: TF_Status) -> TF_Tensor:
    """Gives a copy of a tensor attribute."""
    return _as_tensor(_value(oper, attr_name, "tensor"))


@sets_status
def TF_OperationGetAttrTensorList(
    oper: TF_Operation, attr_name: str | bytes, max_values: int, status: TF_Status
) -> list[TF_Tensor]:
    """Gives copies of up to `max_values` tensors of a list attribute."""
    return list(map(_as_tensor, _values(oper, attr_name, "tensor", max_values)))


@sets_status
def TF_OperationGetAttrValueProto(oper: TF_Operation, attr_name: str | bytes, status: TF_Status) -> TF_Buffer:
    """Gives any attribute as a serialized AttrValue. As in TensorFlow, only this gives a function attribute."""
    return _as_proto(runtime.protos.encode_attr(_attr(oper, attr_name)))
