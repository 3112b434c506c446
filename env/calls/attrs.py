"""Sets and describes an operation's attributes.

Most setters have no status, so `TFE_Execute` is what reports a wrong name or kind.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Sequence
from typing import Any

from filesystems.errors import InvalidArgumentError, NotFoundError

from ..core.datatypes import from_enum, to_enum
from ..core.declarations import KINDS, Attr, Func
from ..core.values import Data, as_str
from .eager import TFE_Context, context_of
from .handles import Handle, first, first_bytes, live, partial_shape
from .lazy import runtime
from .ops import TFE_Op
from .status import TF_Status, sets_status
from .tensors import TF_Buffer, TF_Tensor


class TF_AttrType(enum.IntEnum):
    """The type of an attribute, or of the items of a list attribute."""

    TF_ATTR_STRING = 0
    TF_ATTR_INT = 1
    TF_ATTR_FLOAT = 2
    TF_ATTR_BOOL = 3
    TF_ATTR_TYPE = 4
    TF_ATTR_SHAPE = 5
    TF_ATTR_TENSOR = 6
    TF_ATTR_PLACEHOLDER = 7
    TF_ATTR_FUNC = 8


TF_ATTR_STRING, TF_ATTR_INT, TF_ATTR_FLOAT, TF_ATTR_BOOL, TF_ATTR_TYPE = list(TF_AttrType)[:5]
TF_ATTR_SHAPE, TF_ATTR_TENSOR, TF_ATTR_PLACEHOLDER, TF_ATTR_FUNC = list(TF_AttrType)[5:]


class TFE_OpAttrs(Handle):
    """A snapshot of an operation's attributes, from `TFE_OpGetAttrs`."""

    def __init__(self, func: Func) -> None:
        self._func = func


def _set(op: TFE_Op, name: str | bytes, kind: str, value: Any) -> None:
    live(op, TFE_Op)._attrs[as_str(name)] = Attr(kind, value)


def _func(op: TFE_Op) -> Func:
    return Func(live(op, TFE_Op)._definition.name, op._known_attrs())


def _shape(dims: Sequence[int] | None, num_dims: int) -> tuple[int, ...] | None:
    return partial_shape(None if num_dims < 0 else first(dims, num_dims, "dims"))


def attr_type(kind: str) -> tuple[TF_AttrType, bool]:
    """Splits a kind into its type and whether it is a list: "list(int)" gives TF_ATTR_INT and True."""
    return TF_AttrType(KINDS.index(kind.removeprefix("list(").removesuffix(")"))), kind.startswith("list")


@sets_status
def TFE_OpGetAttrType(op: TFE_Op, attr_name: str | bytes, status: TF_Status) -> tuple[TF_AttrType, bool]:
    """Gives the declared type of an operation's attribute, and whether it is a list of those."""
    return attr_type(live(op, TFE_Op)._definition.kind_of(as_str(attr_name)))


@sets_status
def TFE_OpNameGetAttrType(
    ctx: TFE_Context, op_or_function_name: str | bytes, attr_name: str | bytes, status: TF_Status
) -> tuple[TF_AttrType, bool]:
    """Does what `TFE_OpGetAttrType` does, given the name of an operation or a function."""
    return attr_type(context_of(ctx).look_up(as_str(op_or_function_name)).kind_of(as_str(attr_name)))


@sets_status
def TF_GetNumberAttrForOpListInput(op_name: str | bytes, input_index: int, status: TF_Status) -> str:
    """Gives the name of the attribute that holds an input's length; NOT_FOUND if none does."""
    definition = runtime.operations.look_up(as_str(op_name))
    if not 0 <= operator.index(input_index) < len(definition.inputs):
        raise InvalidArgumentError(f"{definition.name} has {len(definition.inputs)} inputs, and none at {input_index}")
    declared = definition.inputs[input_index]
    if not declared.number_attr:
        raise NotFoundError(f"{definition.name}: no number attribute gives the length of input {declared.name!r}")
    return declared.number_attr


def TFE_OpGetAttrs(op: TFE_Op) -> TFE_OpAttrs:
    """Gives the attributes that are set now, and those that the operation's inputs imply."""
    return TFE_OpAttrs(_func(op))


def TFE_OpAddAttrs(op: TFE_Op, attrs: TFE_OpAttrs) -> None:
    """Copies attributes to the operation. It never overwrites one that is set, or that the inputs imply."""
    known = live(op, TFE_Op)._known_attrs()
    op._attrs |= {name: each for name, each in live(attrs, TFE_OpAttrs)._func.attrs.items() if name not in known}


@sets_status
def TFE_OpAttrsSerialize(attrs: TFE_OpAttrs, status: TF_Status) -> TF_Buffer:
    """Gives the operation's name and attributes as a serialized NameAttrList."""
    data = runtime.protos.encode_func(live(attrs, TFE_OpAttrs)._func)
    return TF_Buffer(data, len(data))


def TFE_OpSetAttrString(op: TFE_Op, attr_name: str | bytes, value: Data, length: int) -> None:
    """Sets a string attribute to the first `length` bytes of `value`."""
    _set(op, attr_name, "string", bytes(first_bytes(value, length)))


def TFE_OpSetAttrInt(op: TFE_Op, attr_name: str | bytes, value: int) -> None:
    """Sets an integer attribute."""
    _set(op, attr_name, "int", operator.index(value))


def TFE_OpSetAttrFloat(op: TFE_Op, attr_name: str | bytes, value: float) -> None:
    """Sets a float attribute."""
    _set(op, attr_name, "float", float(value))


def TFE_OpSetAttrBool(op: TFE_Op, attr_name: str | bytes, value: bool | int) -> None:
    """Sets a boolean attribute."""
    _set(op, attr_name, "bool", bool(value))


def TFE_OpSetAttrType(op: TFE_Op, attr_name: str | bytes, value: int) -> None:
    """Sets a type attribute to a `TF_DataType`."""
    _set(op, attr_name, "type", to_enum(from_enum(value)))


@sets_status
def TFE_OpSetAttrShape(
    op: TFE_Op, attr_name: str | bytes, dims: Sequence[int] | None, num_dims: int, status: TF_Status
) -> None:
    """Sets a shape attribute. A size of -1 is unknown, and a `num_dims` of -1 is an unknown rank."""
    _set(op, attr_name, "shape", _shape(dims, num_dims))


@sets_status
def TFE_OpSetAttrTensor(op: TFE_Op, attr_name: str | bytes, tensor: TF_Tensor, status: TF_Status) -> None:
    """Sets a tensor attribute to a copy of the tensor."""
    shared = runtime.Dense.of_value(live(tensor, TF_Tensor, "the tensor")._value)
    _set(op, attr_name, "tensor", runtime.Dense(shared.array.copy(), shared.dtype))


def TFE_OpSetAttrFunction(op: TFE_Op, attr_name: str | bytes, value: TFE_Op) -> None:
    """Sets a function attribute to the name and the present attributes of the operation `value`."""
    _set(op, attr_name, "func", _func(value))


def TFE_OpSetAttrFunctionName(op: TFE_Op, attr_name: str | bytes, data: Data, length: int) -> None:
    """Sets a function attribute to the function named by the first `length` bytes of `data`."""
    _set(op, attr_name, "func", Func(as_str(bytes(first_bytes(data, length))), {}))


def TFE_OpSetAttrStringList(
    op: TFE_Op, attr_name: str | bytes, values: Sequence[Data], lengths: Sequence[int], num_values: int
) -> None:
    """Sets a list attribute to the first `num_values` strings, each cut to its entry in `lengths`."""
    pairs = zip(first(values, num_values, "values"), first(lengths, num_values, "lengths"), strict=True)
    _set(op, attr_name, "list(string)", [bytes(first_bytes(value, length)) for value, length in pairs])


def TFE_OpSetAttrIntList(op: TFE_Op, attr_name: str | bytes, values: Sequence[int], num_values: int) -> None:
    """Sets a list attribute to the first `num_values` integers."""
    _set(op, attr_name, "list(int)", list(map(operator.index, first(values, num_values, "values"))))


def TFE_OpSetAttrFloatList(op: TFE_Op, attr_name: str | bytes, values: Sequence[float], num_values: int) -> None:
    """Sets a list attribute to the first `num_values` floats."""
    _set(op, attr_name, "list(float)", list(map(float, first(values, num_values, "values"))))


def TFE_OpSetAttrBoolList(op: TFE_Op, attr_name: str | bytes, values: Sequence[bool | int], num_values: int) -> None:
    """Sets a list attribute to the first `num_values` booleans."""
    _set(op, attr_name, "list(bool)", list(map(bool, first(values, num_values, "values"))))


def TFE_OpSetAttrTypeList(op: TFE_Op, attr_name: str | bytes, values: Sequence[int], num_values: int) -> None:
    """Sets a list attribute to the first `num_values` types."""
    _set(op, attr_name, "list(type)", [to_enum(from_enum(value)) for value in first(values, num_values, "values")])


@sets_status
def TFE_OpSetAttrShapeList(
    op: TFE_Op,
    attr_name: str | bytes,
    dims: Sequence[Sequence[int] | None],
    num_dims: Sequence[int],
    num_values: int,
    status: TF_Status,
) -> None:
    """Sets a list attribute to the first `num_values` shapes, each as for `TFE_OpSetAttrShape`."""
    shapes = map(_shape, first(dims, num_values, "dims"), first(num_dims, num_values, "num_dims"))
    _set(op, attr_name, "list(shape)", list(shapes))


def TFE_OpSetAttrFunctionList(op: TFE_Op, attr_name: str | bytes, value: Sequence[TFE_Op], num_values: int) -> None:
    """Sets a list attribute to the first `num_values` functions, each as for `TFE_OpSetAttrFunction`."""
    _set(op, attr_name, "list(func)", list(map(_func, first(value, num_values, "value"))))
