"""Shares tensors with other libraries through DLPack, by way of NumPy.

For the types that NumPy lacks, the capsule's type code is swapped with an integer's.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from filesystems.errors import InvalidArgumentError
from tensor_io.internal import dtypes

from .values import Value, value_of

_CPU = 1
_UNSIGNED = 1
_TYPE_CODES = {
    "bfloat16": 4, "float8_e4m3b11fnuz": 9, "float8_e4m3fn": 10, "float8_e4m3fnuz": 11, "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
}  # fmt: skip
_NAMES_BY_CODE = {code: name for name, code in _TYPE_CODES.items()}
_MAX_VERSION = (1, 0) if np.lib.NumpyVersion(np.__version__) >= "2.1.0" else None  # that `np.from_dlpack` takes
_VERSIONED_PREFIX = 16 + 2 * ctypes.sizeof(ctypes.c_void_p)  # version, context, deleter and flags

_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Description(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


def _describe(capsule: Any) -> _Description:
    for name, offset in ((b"dltensor", 0), (b"dltensor_versioned", _VERSIONED_PREFIX)):
        if _is_capsule(capsule, name):
            return _Description.from_address(_pointer(capsule, name) + offset)
    raise InvalidArgumentError(f"expected an array with __dlpack__ or an unused capsule, not {type(capsule).__name__}")


class _Keeper:
    """An array made from this holds it, and so the tensor's owner."""

    def __init__(self, value: Value, read_only: bool) -> None:
        self.value = value
        self.__array_interface__ = {**value.array.__array_interface__, "data": (value.array.ctypes.data, read_only)}


class Exporter:
    """Offers a tensor's memory to any library's `from_dlpack`. It refuses a type that DLPack lacks."""

    def __init__(self, value: Value) -> None:
        dtype = value.dtype
        if not dtype.is_raw or dtype.plain is not dtype or (dtype.from_ml_dtypes and dtype.name not in _TYPE_CODES):
            raise InvalidArgumentError(f"DLPack has no type for {dtype}")
        self._value = value

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU, 0

    def __dlpack__(self, **options: Any) -> Any:
        # The first version of the protocol cannot say "read-only", and NumPy would refuse it such an array.
        read_only = not self._value.array.flags.writeable and (options.get("max_version") or (0,))[0] >= 1
        capsule = np.asarray(_Keeper(self._value, read_only)).__dlpack__(**options)
        if self._value.dtype.from_ml_dtypes:
            _describe(capsule).code = _TYPE_CODES[self._value.dtype.name]
        return capsule


class _Capsule:
    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self._capsule


def _require_cpu(device_type: int) -> None:
    if device_type not in (_CPU, 3, 11):  # the last two are host memory that CUDA or ROCm has pinned
        raise InvalidArgumentError(
            f"the tensor is on DLPack device type {int(device_type)}, and the only device is the CPU"
        )


def consume(source: Any) -> Value:
    """Gives a value over the memory of a capsule, or of an array with `__dlpack__`. It must be contiguous, on a CPU."""
    capsule = source
    try:
        if hasattr(source, "__dlpack__"):
            _require_cpu(source.__dlpack_device__()[0])
            try:
                capsule = source.__dlpack__(max_version=_MAX_VERSION)
            except TypeError:
                capsule = source.__dlpack__()
        description = _describe(capsule)
        _require_cpu(description.device_type)
        if name := _NAMES_BY_CODE.get(description.code):
            description.code = _UNSIGNED
        array = np.from_dlpack(_Capsule(capsule))
    except (BufferError, RuntimeError) as error:
        raise InvalidArgumentError(f"the tensor cannot be shared through DLPack: {error}") from error
    if not array.flags.c_contiguous:
        raise InvalidArgumentError("the tensor is not contiguous in C order, so it cannot be shared without a copy")
    return Value(None, dtypes.named(name), array) if name else value_of(array)
