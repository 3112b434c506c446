"""Defines the element types, under TensorFlow's names."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from filesystems.errors import UnimplementedError

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]


class DType:
    """An element type. `storage` is a plain NumPy type of the same width, so moving the bits never needs ml_dtypes."""

    __slots__ = ("from_ml_dtypes", "has_values", "is_raw", "itemsize", "name", "number", "storage")

    def __init__(self, name: str, number: int, storage: Any, *, from_ml_dtypes: bool = False) -> None:
        self.name = name
        self.number = number  # in TensorFlow's enum; 0 for a type that it lacks
        self.has_values = storage is not None  # False: it can be listed, not loaded
        self.storage: np.dtype[Any] = np.dtype(storage if self.has_values else "u1")
        self.is_raw = self.has_values and not self.storage.hasobject  # stored as its bytes in memory
        self.itemsize = self.storage.itemsize
        self.from_ml_dtypes = from_ml_dtypes

    @property
    def numpy(self) -> np.dtype[Any]:
        """The NumPy type of the values, which for bfloat16 and the like is that of ml_dtypes."""
        if not self.from_ml_dtypes:
            return self.storage
        import ml_dtypes

        self.require_in_numpy()
        extension: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.plain.name))
        return extension

    @property
    def needs_upgrade(self) -> bool:
        """Whether the installed ml_dtypes lacks it: its bits can be moved and checked, but not taken as numbers."""
        if not self.from_ml_dtypes:
            return False
        import ml_dtypes

        return not hasattr(ml_dtypes, self.plain.name)

    def require_in_numpy(self, tensor: str | None = None) -> None:
        """Raises UNIMPLEMENTED, which names `tensor`, if the installed ml_dtypes lacks this type."""
        if self.needs_upgrade:
            import ml_dtypes

            subject = "the tensor" if tensor is None else f"tensor {tensor!r}"
            cause = f"{subject} is of type {self}, which ml_dtypes {ml_dtypes.__version__} lacks"
            raise UnimplementedError(f"{cause}: upgrade ml_dtypes to 0.5 or later")

    @property
    def is_float(self) -> bool:
        return self.has_values and self.plain.name.startswith(("float", "bfloat"))

    @property
    def plain(self) -> DType:
        """The type of the values of a quantized or packed one; otherwise this type."""
        if self is PACKED_F4:
            return BY_NAME["float4_e2m1fn"]
        return BY_NAME[self.name[1:]] if self.name.startswith("q") else self

    def __reduce__(self) -> str | tuple[Any, ...]:
        if self is PACKED_F4:
            return "PACKED_F4"
        return (named, (self.name,)) if self.name in BY_NAME else (of_numpy, (self.storage,))

    def __repr__(self) -> str:
        return self.name


_NUMPY = {
    "float32": 1, "float64": 2, "int32": 3, "uint8": 4, "int16": 5, "int8": 6, "complex64": 8, "int64": 9, "bool": 10,
    "uint16": 17, "complex128": 18, "float16": 19, "uint32": 22, "uint64": 23,
}  # fmt: skip
_QUANTIZED = {"qint8": 11, "quint8": 12, "qint32": 13, "qint16": 15, "quint16": 16}
_ONE_BYTE = {
    "float8_e5m2": 24, "float8_e4m3fn": 25, "float8_e4m3fnuz": 26, "float8_e4m3b11fnuz": 27, "float8_e5m2fnuz": 28,
    "int4": 29, "uint4": 30, "int2": 31, "uint2": 32, "float4_e2m1fn": 33, "float8_e8m0fnu": 0,
}  # fmt: skip

STRING = DType("string", 7, object)
VARIANT = DType("variant", 21, None)
# Two to a byte in safetensors and in torch. Here each has its own byte, and a shape counts values.
PACKED_F4 = DType("packed F4", 0, "u1", from_ml_dtypes=True)
BY_NAME = {
    dtype.name: dtype
    for dtype in (
        *(DType(name, number, name) for name, number in _NUMPY.items()),
        *(DType(name, number, name[1:]) for name, number in _QUANTIZED.items()),
        *(DType(name, number, "u1", from_ml_dtypes=True) for name, number in _ONE_BYTE.items()),
        DType("bfloat16", 14, "u2", from_ml_dtypes=True),
        DType("resource", 20, None),
        STRING,
        VARIANT,
    )
}
BY_NUMBER = {dtype.number: dtype for dtype in BY_NAME.values() if dtype.number}
_by_numpy: dict[np.dtype[Any], DType] = {}


def named(name: str) -> DType:
    """Gives the type of this name. Raises KeyError if there is none."""
    return BY_NAME[name]


def numbered(number: int) -> DType:
    """Gives the type with this number in TensorFlow's enum. An unknown one can be listed, but has no values."""
    return BY_NUMBER.get(number) or DType(f"unknown({number})", number, None)


def is_native(dtype: np.dtype[Any]) -> bool:
    """Tells whether all of a dtype is in this machine's byte order.

    NumPy's own answer overlooks those fields of a structured dtype that are arrays.
    """
    return dtype.isnative and (dtype.names is None or dtype == dtype.newbyteorder("="))


def of_numpy(numpy_dtype: np.dtype[Any]) -> DType:
    """Gives our type for NumPy's, whatever its byte order.

    Dates, fixed-width text and structured dtypes get types that only npz holds.
    """
    if (known := _by_numpy.get(numpy_dtype)) is None:
        native = numpy_dtype if is_native(numpy_dtype) else numpy_dtype.newbyteorder("=")
        fields = native.names or ()
        if native.kind == "O":
            known = STRING
        elif len(fields) == 1 and fields[0] in _QUANTIZED and native.itemsize == BY_NAME[fields[0]].itemsize:
            known = BY_NAME[fields[0]]  # as TensorFlow spells a quantized type in NumPy
        else:
            known = BY_NAME.get(native.name) or _by_numpy.setdefault(native, DType(str(native), 0, native))
        _by_numpy[numpy_dtype] = known
    return known
