"""Traces functions, adds them to a context, and exchanges them with TensorFlow."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from filesystems.errors import InvalidArgumentError

from ..core.datatypes import from_enum, to_enum
from ..core.values import Data, as_str
from .eager import TFE_Context, TFE_TensorHandle, context_of, handle_for, tensors_of
from .handles import Handle, delete, first_bytes, live, partial_shape
from .lazy import runtime
from .status import TF_Status, sets_status
from .tensors import TF_Buffer


class TF_Function(Handle):
    """A traced or imported function, from `TF_FinalizeFunction` or `TF_FunctionImportFunctionDef`."""

    def __init__(self, function: runtime.Function) -> None:
        self._function = function

    @functools.cached_property
    def _nodes(self) -> list[runtime.NodeDef]:
        return runtime.graph_defs.node_defs(runtime.Graph(self._function.parameters, self._function.nodes))


def _trace(ctx: TFE_Context) -> runtime.TracingContext:
    if not isinstance(root := context_of(ctx).root, runtime.TracingContext):
        raise InvalidArgumentError("this call needs a context from TF_CreateFunction, not an eager one")
    return root


def _function(func: TF_Function) -> runtime.Function:
    return live(func, TF_Function, "the function")._function


@sets_status
def TF_CreateFunction(fn_name: str | bytes, status: TF_Status) -> TFE_Context:
    """Begins a trace: a context whose operations become the function's body. An eager tensor that they use becomes a
    constant.
    """
    return handle_for(runtime.TracingContext(as_str(fn_name)))


@sets_status
def TF_AddFunctionParameter(
    func: TFE_Context, dtype: int, shape: Sequence[int] | None, status: TF_Status
) -> TFE_TensorHandle:
    """Adds a parameter to a trace, and gives the handle that stands for it. `shape` has -1 for an unknown size, and is
    None for an unknown rank.
    """
    return TFE_TensorHandle(_trace(func).add_parameter(to_enum(from_enum(dtype)), partial_shape(shape)))


@sets_status
def TF_FinalizeFunction(ctx: TFE_Context, outputs: Sequence[TFE_TensorHandle], status: TF_Status) -> TF_Function:
    """Ends a trace, and gives the function that computes these outputs."""
    return TF_Function(_trace(ctx).finalize(tensors_of(outputs, "outputs")))


def TF_FunctionName(func: TF_Function) -> str:
    """Gives the function's name."""
    return _function(func).name


def TF_DeleteFunction(func: TF_Function | None) -> None:
    """Frees the handle. A context to which the function was added keeps it."""
    delete(func, TF_Function)


@sets_status
def TF_FunctionToFunctionDef(func: TF_Function, status: TF_Status) -> TF_Buffer:
    """Gives the function as a serialized FunctionDef."""
    data = runtime.graph_defs.export_function(_function(func))
    return TF_Buffer(data, len(data))


@sets_status
def TF_FunctionImportFunctionDef(proto: Data, proto_len: int, status: TF_Status) -> TF_Function:
    """Makes a function from a serialized FunctionDef. An operation that is not here is NOT_FOUND."""
    return TF_Function(runtime.graph_defs.decode_function(first_bytes(proto, proto_len)))


@sets_status
def TFE_ContextAddFunction(ctx: TFE_Context, function: TF_Function, status: TF_Status) -> None:
    """Adds a function, so that `TFE_NewOp` takes its name. A trace inlines one that it executes."""
    runtime.library.add(context_of(ctx), _function(function))


@sets_status
def TFE_ContextAddFunctionDef(ctx: TFE_Context, serialized_function_def: Data, size: int, status: TF_Status) -> None:
    """Imports a serialized FunctionDef, and adds it as `TFE_ContextAddFunction` does."""
    runtime.library.add(context_of(ctx), runtime.graph_defs.decode_function(first_bytes(serialized_function_def, size)))


@sets_status
def TFE_ContextRemoveFunction(ctx: TFE_Context, name: str | bytes, status: TF_Status) -> None:
    """Removes the function of that name. It gives INVALID_ARGUMENT if the context has none."""
    runtime.library.remove(context_of(ctx), as_str(name))


def TFE_ContextHasFunction(ctx: TFE_Context, name: str | bytes) -> bool:
    """Tells whether a function of that name has been added to the context."""
    return as_str(name) in context_of(ctx).functions
