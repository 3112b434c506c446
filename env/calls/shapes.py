"""Infers the shapes of an operation's outputs without running it, and makes the lists that carry shapes."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Sequence

from filesystems.errors import InvalidArgumentError
from filesystems.internal import require_type

from ..core.datatypes import from_enum, to_enum
from .handles import Handle, delete, first, live, partial_shape
from .lazy import runtime
from .ops import TFE_Op
from .status import TF_Status, sets_status
from .tensors import TF_Tensor


@dataclasses.dataclass
class TF_ShapeAndType:
    """A tensor's shape and type. An unknown rank is a `num_dims` of -1, an unknown size -1, and an unknown type 0."""

    num_dims: int = 0
    dims: list[int] = dataclasses.field(default_factory=list)
    dtype: int = 0


@dataclasses.dataclass
class TF_ShapeAndTypeList(Handle):
    """The shapes and types of several tensors, as `TFE_InferShapes` takes and gives them."""

    num_items: int
    items: list[TF_ShapeAndType]

    def _release(self) -> None:
        self.num_items, self.items = 0, []


def _items(shape_list: TF_ShapeAndTypeList) -> Sequence[TF_ShapeAndType]:
    return first(live(shape_list, TF_ShapeAndTypeList, "the list").items, shape_list.num_items, "its items")


def _item(shape_list: TF_ShapeAndTypeList, index: int) -> TF_ShapeAndType:
    items = _items(shape_list)
    if not 0 <= operator.index(index) < len(items):
        raise InvalidArgumentError(f"the list has {len(items)} items, and none at {index}")
    return items[index]


def TF_NewShapeAndTypeList(num_shapes: int) -> TF_ShapeAndTypeList:
    """Makes a list of `num_shapes` items, each of which begins as a scalar of unknown type."""
    if num_shapes < 0:
        raise InvalidArgumentError(f"a list cannot have {num_shapes} items")
    return TF_ShapeAndTypeList(num_shapes, [TF_ShapeAndType() for _ in range(num_shapes)])


def TF_ShapeAndTypeListSetShape(
    shape_list: TF_ShapeAndTypeList, index: int, dims: Sequence[int] | None, num_dims: int
) -> None:
    """Sets the shape of the item at `index`. A size of -1 is unknown."""
    item, shape = _item(shape_list, index), partial_shape(first(dims, num_dims, "dims")) or ()
    item.num_dims, item.dims = len(shape), list(shape)


def TF_ShapeAndTypeListSetUnknownShape(shape_list: TF_ShapeAndTypeList, index: int) -> None:
    """Marks the rank of the item at `index` as unknown."""
    item = _item(shape_list, index)
    item.num_dims, item.dims = -1, []


def TF_ShapeAndTypeListSetDtype(shape_list: TF_ShapeAndTypeList, index: int, dtype: int) -> None:
    """Sets the type of the item at `index`. A type of 0 is unknown."""
    _item(shape_list, index).dtype = 0 if dtype == 0 else to_enum(from_enum(dtype))


def TF_DeleteShapeAndTypeList(shape_list: TF_ShapeAndTypeList | None) -> None:
    """Frees the list."""
    delete(shape_list, TF_ShapeAndTypeList)


def TF_DeleteShapeAndTypeListArray(
    shape_list_array: Sequence[TF_ShapeAndTypeList | None] | None, num_items: int
) -> None:
    """Frees the first `num_items` lists of the array."""
    if shape_list_array is not None:
        for each in first(shape_list_array, num_items, "the array"):
            TF_DeleteShapeAndTypeList(each)


def _input(item: TF_ShapeAndType, tensor: TF_Tensor | None) -> runtime.Dense | runtime.Shape:
    if tensor is not None:
        return runtime.Dense.of_value(live(tensor, TF_Tensor, "each of input_tensors")._value)
    return partial_shape(None if item.num_dims == -1 else first(item.dims, item.num_dims, "dims"))


@sets_status
def TFE_InferShapes(
    op: TFE_Op,
    input_shapes: TF_ShapeAndTypeList,
    input_tensors: Sequence[TF_Tensor | None] | None,
    input_tensor_as_shapes: TF_ShapeAndTypeList | None,
    input_resource_shapes_and_types: Sequence[TF_ShapeAndTypeList | None] | None,
    status: TF_Status,
) -> tuple[TF_ShapeAndTypeList, None]:
    """Gives an operation's output shapes, from its attributes, a shape for each input, and any inputs' values.

    It needs no inputs and no types. Like TensorFlow's, it does not read `input_tensor_as_shapes` or the resources'
    shapes, and gives none of the latter.
    """
    definition, items = live(op, TFE_Op)._definition, _items(input_shapes)
    tensors = [None] * len(items) if input_tensors is None else input_tensors
    require_type("input_tensors", tensors, list | tuple, "a list of tensors and Nones")
    if len(tensors) != len(items):
        raise InvalidArgumentError(f"{definition.name}: there are {len(tensors)} input tensors for {len(items)} shapes")
    inputs = list(map(_input, items, tensors))
    shapes = runtime.output_shapes(definition, definition.checked(op._known_attrs()), inputs)
    outputs = [TF_ShapeAndType(-1) if shape is None else TF_ShapeAndType(len(shape), list(shape)) for shape in shapes]
    return TF_ShapeAndTypeList(len(outputs), outputs), None
