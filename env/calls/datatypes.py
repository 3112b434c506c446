"""Gives the element types of tf_datatype.h their C names, and tells their sizes."""

from __future__ import annotations

from ..core.datatypes import TF_DataType, from_enum

TF_FLOAT = TF_DataType.TF_FLOAT
TF_DOUBLE = TF_DataType.TF_DOUBLE
TF_INT32 = TF_DataType.TF_INT32
TF_UINT8 = TF_DataType.TF_UINT8
TF_INT16 = TF_DataType.TF_INT16
TF_INT8 = TF_DataType.TF_INT8
TF_STRING = TF_DataType.TF_STRING
TF_COMPLEX64 = TF_DataType.TF_COMPLEX64
TF_INT64 = TF_DataType.TF_INT64
TF_BOOL = TF_DataType.TF_BOOL
TF_QINT8 = TF_DataType.TF_QINT8
TF_QUINT8 = TF_DataType.TF_QUINT8
TF_QINT32 = TF_DataType.TF_QINT32
TF_BFLOAT16 = TF_DataType.TF_BFLOAT16
TF_QINT16 = TF_DataType.TF_QINT16
TF_QUINT16 = TF_DataType.TF_QUINT16
TF_UINT16 = TF_DataType.TF_UINT16
TF_COMPLEX128 = TF_DataType.TF_COMPLEX128
TF_HALF = TF_DataType.TF_HALF
TF_RESOURCE = TF_DataType.TF_RESOURCE
TF_VARIANT = TF_DataType.TF_VARIANT
TF_UINT32 = TF_DataType.TF_UINT32
TF_UINT64 = TF_DataType.TF_UINT64
TF_FLOAT8_E5M2 = TF_DataType.TF_FLOAT8_E5M2
TF_FLOAT8_E4M3FN = TF_DataType.TF_FLOAT8_E4M3FN
TF_FLOAT8_E4M3FNUZ = TF_DataType.TF_FLOAT8_E4M3FNUZ
TF_FLOAT8_E4M3B11FNUZ = TF_DataType.TF_FLOAT8_E4M3B11FNUZ
TF_FLOAT8_E5M2FNUZ = TF_DataType.TF_FLOAT8_E5M2FNUZ
TF_INT4 = TF_DataType.TF_INT4
TF_UINT4 = TF_DataType.TF_UINT4
TF_INT2 = TF_DataType.TF_INT2
TF_UINT2 = TF_DataType.TF_UINT2
TF_FLOAT4_E2M1FN = TF_DataType.TF_FLOAT4_E2M1FN
TF_COMPLEX = TF_COMPLEX64


def TF_DataTypeSize(dt: int) -> int:
    """Gives the bytes in one element of the type, or 0 if its elements have no fixed size."""
    dtype = from_enum(dt)
    return dtype.itemsize if dtype.is_raw else 0
