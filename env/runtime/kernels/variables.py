"""Defines the operations on variables. An assignment replaces the array, so a value that was read never changes."""

from __future__ import annotations

import threading

import numpy as np

from filesystems.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from tensor_io.internal import Array

from ...core.datatypes import TF_DataType
from ...core.declarations import TFE_AttrDef
from ..eager import Site
from ..tensors import ANONYMOUS, NUMBERS, name_of
from .declaring import flag, operation, typed


class _Variable:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.dtype: TF_DataType | None = None
        self.value: Array | None = None

    def keep(self, value: Array) -> None:
        value.setflags(write=False)  # since a read gives this very array
        self.value = value

    def require_type(self, dtype: TF_DataType) -> None:
        if self.dtype not in (None, dtype):
            raise InvalidArgumentError(f"the variable is of type {name_of(self.dtype or 0)}, not {name_of(dtype)}")

    def require_shape(self, value: Array) -> None:
        if self.value is not None and self.value.shape != value.shape:
            raise InvalidArgumentError(f"the variable has the shape {list(self.value.shape)}, not {list(value.shape)}")


def _handle(site: Site, container: bytes, shared_name: bytes) -> Array:
    shared = {} if shared_name in (b"", ANONYMOUS) else site.context.variables
    return np.array(shared.setdefault((site.device, container, shared_name), _Variable()), object)


def _read(handle: Array, dtype: TF_DataType) -> Array:
    variable: _Variable = handle.item()
    if variable.value is None:
        raise FailedPreconditionError("ReadVariableOp: the variable has not been assigned yet")
    variable.require_type(dtype)
    return variable.value


def _assign(handle: Array, value: Array, dtype: TF_DataType, validate_shape: bool) -> None:
    variable: _Variable = handle.item()
    with variable.lock:
        variable.require_type(dtype)
        if validate_shape:
            variable.require_shape(value)
        variable.dtype = dtype
        variable.keep(value.copy())  # as it may be the caller's own memory


def _assign_add(handle: Array, value: Array, dtype: TF_DataType) -> None:
    variable: _Variable = handle.item()
    with variable.lock:
        if variable.value is None:
            raise NotFoundError("AssignAddVariableOp: the variable has not been assigned yet")
        variable.require_type(dtype)
        variable.require_shape(value)
        variable.keep(np.asarray(variable.value + value))


_DTYPE = typed(name="dtype")
_HANDLE_ATTRS = [
    *(TFE_AttrDef(name, "string", b"") for name in ("container", "shared_name", "debug_name")),
    *(_DTYPE, TFE_AttrDef("shape", "shape"), TFE_AttrDef("allowed_devices", "list(string)", [])),
]
operation("VarHandleOp -> resource:resource", _HANDLE_ATTRS, _handle, lambda: (), is_stateful=True, needs_site=True)
operation("ReadVariableOp resource:resource -> value:dtype", [_DTYPE], _read, None, is_stateful=True)
for _name, _attrs, _kernel in (
    ("AssignVariableOp", [_DTYPE, flag("validate_shape")], _assign),
    ("AssignAddVariableOp", [typed(NUMBERS, "dtype")], _assign_add),
):
    operation(f"{_name} resource:resource value:dtype ->", _attrs, _kernel, None, is_stateful=True)
