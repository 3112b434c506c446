"""Builds and executes operations, and registers a user's own."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from filesystems.errors import InvalidArgumentError

from ..core.declarations import Attr, TFE_AttrDef, TFE_InputDef
from ..core.values import as_str
from .eager import TFE_Context, TFE_TensorHandle, context_of, tensor_of
from .handles import Handle, delete, first, live
from .lazy import runtime
from .status import TF_Status, sets_status
from .tensors import TF_Tensor


class TFE_Op(Handle):
    """An operation that is being given its inputs, attributes and device, for `TFE_Execute`."""

    def __init__(self, context: TFE_Context, name: str | bytes) -> None:
        self._start(context, context_of(context).look_up(name if type(name) is str else as_str(name)), "")

    def _start(self, context: TFE_Context, definition: runtime.Definition, device: str) -> None:
        self._context, self._definition, self._device = context, definition, device
        self._attrs: dict[str, Attr] = {}
        self._inputs: list[runtime.Tensor] = []
        self._lists: dict[int, int] = {}  # for each list that was added: how many additions came before, and its length

    def _added_lengths(self) -> list[int]:
        """Gives the number of tensors in each addition so far: a list's length, or 1."""
        count = len(self._inputs) - sum(self._lists.values()) + len(self._lists)
        return [self._lists.get(place, 1) for place in range(count)]

    def _lengths(self) -> tuple[int, ...]:
        """Gives the number of tensors for each declared input; empty if all came singly, and are yet to be divided."""
        if not self._lists:
            return ()
        lengths = self._added_lengths()
        added_as_list = [place in self._lists for place in range(len(lengths))]
        declared_as_list = [each.is_list for each in self._definition.inputs]
        if added_as_list != declared_as_list:
            raise self._definition.wrong_inputs(len(lengths))
        return tuple(lengths)

    def _known_attrs(self) -> dict[str, Attr]:
        """Gives the attributes that are set, and those that the inputs so far imply."""
        definition, lengths, types = self._definition, self._added_lengths(), (each.dtype for each in self._inputs)
        with contextlib.suppress(InvalidArgumentError):  # some are still to come
            lengths = list(self._lengths() or definition.lengths_for(len(self._inputs), values_in(self._attrs)))
        implied = {
            name: Attr(definition.kinds[name], value)
            for declared, length in zip(definition.inputs, lengths if self._inputs else (), strict=False)
            for name, value in runtime.operations.attrs_from(declared, list(itertools.islice(types, length)))
            if name in definition.kinds
        }
        return implied | self._attrs


def values_in(attrs: dict[str, Attr]) -> dict[str, Any]:
    """Gives the attributes' values, without their kinds."""
    return {name: attr.value for name, attr in attrs.items()}


def op_for(context: TFE_Context, call: runtime.Call, inputs: list[runtime.Tensor], device: str) -> TFE_Op:
    """Makes the `TFE_Op` that a custom device is shown for a call of the runtime's."""
    op = TFE_Op.__new__(TFE_Op)
    op._start(context, call.definition, device)
    op._attrs = {name: Attr(kind, call.attrs[name]) for name, kind in call.definition.kinds.items()}
    op._inputs, declared = list(inputs), call.definition.inputs
    op._lists = {place: length for place, length in enumerate(call.lengths) if declared[place].is_list}
    return op


@sets_status
def TFE_RegisterOp(
    name: str | bytes,
    inputs: Sequence[TFE_InputDef],
    attrs: Sequence[TFE_AttrDef],
    kernel: Callable[..., Any],
    status: TF_Status,
    *,
    outputs: Sequence[TFE_InputDef] | None = None,
    shapes: Callable[..., Any] | None = None,
    is_stateful: bool = True,
) -> None:
    """Defines an operation for all contexts. `kernel(*inputs, **attrs)` is given NumPy arrays, and returns a list of
    arrays or of TF_Tensors, or None.

    To be traced it needs `outputs`, and `shapes(*input_shapes, **attrs)` may give a list of theirs. Optimizers fold or
    drop it only if it is not stateful.
    """

    def as_tensor(given: Any) -> runtime.Dense:
        is_tensor = isinstance(given, TF_Tensor)
        return runtime.Dense.of_value(live(given, TF_Tensor)._value) if is_tensor else runtime.Dense.of(given)

    runtime.own_operations.define(as_str(name), inputs, outputs, attrs, kernel, shapes, is_stateful, as_tensor)


@sets_status
def TFE_NewOp(ctx: TFE_Context, op_or_function_name: str | bytes, status: TF_Status) -> TFE_Op:
    """Begins an operation, or a call of one of the context's functions. An unknown name is NOT_FOUND."""
    return TFE_Op(ctx, op_or_function_name)


def TFE_DeleteOp(op: TFE_Op | None) -> None:
    """Frees the operation."""
    delete(op, TFE_Op)


@sets_status
def TFE_OpReset(
    op_to_reset: TFE_Op, op_or_function_name: str | bytes, raw_device_name: str | bytes | None, status: TF_Status
) -> None:
    """Reuses the handle for another operation on the same context, with no inputs and no attributes."""
    handle = live(op_to_reset, TFE_Op)._context
    context = context_of(handle)
    device = context.device_named(as_str(raw_device_name or ""))
    op_to_reset._start(handle, context.look_up(as_str(op_or_function_name)), device)


@sets_status
def TFE_OpGetName(op: TFE_Op, status: TF_Status) -> str:
    """Gives the name of the operation or the function."""
    return live(op, TFE_Op)._definition.name


@sets_status
def TFE_OpGetContext(op: TFE_Op, status: TF_Status) -> TFE_Context:
    """Gives the context that the operation was made on."""
    return live(op, TFE_Op)._context


@sets_status
def TFE_OpSetDevice(op: TFE_Op, device_name: str | bytes | None, status: TF_Status) -> None:
    """Places the operation on any `CPU:n`, or on a custom device. None leaves the choice to the context."""
    op._device = context_of(live(op, TFE_Op)._context).device_named(as_str(device_name or ""))


@sets_status
def TFE_OpGetDevice(op: TFE_Op, status: TF_Status) -> str:
    """Gives the full name of the device that was set, or an empty string if none was."""
    return live(op, TFE_Op)._device


@sets_status
def TFE_OpAddInput(op: TFE_Op, input: TFE_TensorHandle, status: TF_Status) -> None:
    """Adds one tensor as the next input."""
    live(op, TFE_Op)._inputs.append(live(input, TFE_TensorHandle, "an input")._tensor)


@sets_status
def TFE_OpAddInputList(op: TFE_Op, inputs: Sequence[TFE_TensorHandle], num_inputs: int, status: TF_Status) -> None:
    """Adds the first `num_inputs` tensors as the next input, which is declared as a list."""
    tensors = [tensor_of(each, "an input") for each in first(inputs, num_inputs, "inputs")]
    live(op, TFE_Op)._lists[len(op._added_lengths())] = len(tensors)
    op._inputs += tensors


@sets_status
def TFE_OpGetFlatInputCount(op: TFE_Op, status: TF_Status) -> int:
    """Gives the number of tensors added so far, counting each item of a list."""
    return len(live(op, TFE_Op)._inputs)


@sets_status
def TFE_OpGetFlatInput(op: TFE_Op, index: int, status: TF_Status) -> TFE_TensorHandle:
    """Gives a new handle to the input tensor at `index`, counting each item of a list."""
    inputs = live(op, TFE_Op)._inputs
    if not 0 <= operator.index(index) < len(inputs):
        raise InvalidArgumentError(f"{op._definition.name} has {len(inputs)} inputs, and none at {index}")
    return TFE_TensorHandle(inputs[index])


def _length(op: TFE_Op, role: str, name: str | bytes) -> int:
    definition = live(op, TFE_Op)._definition
    declared = next((each for each in getattr(definition, f"{role}s") or () if each.name == as_str(name)), None)
    if declared is None:
        raise InvalidArgumentError(f"{definition.name} has no {role} {as_str(name)!r}")
    if (length := runtime.operations.length_of(declared, values_in(op._known_attrs()))) is None:
        raise InvalidArgumentError(
            f"{definition.name}: no input or attribute gives the length of {declared.name!r} yet"
        )
    return length


@sets_status
def TFE_OpGetInputLength(op: TFE_Op, input_name: str | bytes, status: TF_Status) -> int:
    """Gives the number of tensors in the input of that name, as the inputs and attributes so far tell."""
    return _length(op, "input", input_name)


@sets_status
def TFE_OpGetOutputLength(op: TFE_Op, output_name: str | bytes, status: TF_Status) -> int:
    """Gives the number of tensors in the output of that name, as the inputs and attributes so far tell."""
    return _length(op, "output", output_name)


@sets_status
def TFE_Execute(op: TFE_Op, status: TF_Status) -> list[TFE_TensorHandle]:
    """Executes the operation, and gives its outputs. The operation lets go of its inputs, and keeps its attributes."""
    context, definition, inputs = context_of(live(op, TFE_Op)._context), op._definition, op._inputs
    try:
        lengths = op._lengths()
    finally:
        op._inputs, op._lists = [], {}
    attrs = definition.checked(op._attrs) if op._attrs else {}
    call = definition.bind(tuple([each.dtype for each in inputs]), attrs, lengths)
    return list(map(TFE_TensorHandle, context.execute(call, inputs, op._device)))
