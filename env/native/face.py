"""Serves the C library, whose functions each call the Python call of the same name, without its status."""

from __future__ import annotations

import ctypes
import inspect
import struct
from collections.abc import Callable, Sequence
from typing import Any

from filesystems import internal as fs
from filesystems.internal import Server, as_bytes
from tensor_io.internal import STRING

from ..calls import checkpoints, files, system, tensors
from ..calls.status import raising
from ..core.datatypes import TF_DataType

_CALLS: dict[str, Callable[..., Any]] = {
    name: raising(call)
    for module in (checkpoints, files, system)
    for name, call in vars(module).items()
    if name.startswith("TF_") and inspect.isfunction(call)
}


def _reshape(name: str, reshape: Callable[[Any], Any]) -> None:
    """Has the call of that name convert its result to a form that the C can read."""
    call = _CALLS[name]
    _CALLS[name] = lambda *arguments: reshape(call(*arguments))


def _integers(numbers: Sequence[int]) -> memoryview:
    return memoryview(struct.pack(f"{len(numbers)}q", *numbers))


def _values(tensor: tensors.TF_Tensor) -> memoryview:
    """Gives a tensor's bytes.

    Strings go as room for each TF_TString, holding its size, and then their texts, each with a NUL after it.
    """
    _, dtype, array = tensor._value
    if dtype is not STRING:
        return as_bytes(array)
    texts = array.ravel().tolist()
    return memoryview(b"".join([*(struct.pack("Q16x", len(text)) for text in texts), b"\0".join(texts), b"\0"]))


def _type_and_shape(reader: checkpoints.TF_CheckpointReader, name: bytes) -> memoryview:
    dtype = checkpoints.TF_CheckpointReaderGetVariableDataType(reader, name)
    return _integers([dtype, *checkpoints.tensor_info(reader, name).shape])


def _add_tensor(writer: object, name: bytes, dtype: int, shape: memoryview, values: memoryview) -> None:
    """Adds a C caller's tensor to a writer. Strings come as the address and the size of each."""
    dims = shape.cast("q").tolist()
    is_text = dtype == TF_DataType.TF_STRING
    data = [ctypes.string_at(*place) for place in struct.iter_unpack("QQ", values)] if is_text else values
    tensor = tensors.TF_NewTensor(dtype, dims, len(dims), data, len(values))
    raising(checkpoints.TF_CheckpointWriterAddTensor)(writer, name, tensor)


_reshape("TF_GetChildren", list)
_reshape("TF_GetMatchingPaths", list)
_reshape("TF_GetLocalTempDirectories", list)
_reshape("TF_NewWritableFile", lambda handle: handle._file)
_reshape("TF_NewAppendableFile", lambda handle: handle._file)
_reshape("TF_CheckpointReaderGetVariableShape", _integers)
_reshape("TF_CheckpointReaderGetTensor", _values)
_CALLS |= {
    "names": lambda reader: reader._names,
    "type_and_shape": _type_and_shape,
    "TF_CheckpointWriterAddTensor": _add_tensor,
}


def attach(flush: int, shut_gate: int, is_embedded: int) -> Server:
    """Gives the server that answers the C library's calls. The library calls this at its first use."""
    if is_embedded:  # and so nobody can have called `configure`
        fs.configure_from_text()
    return Server(_CALLS.__getitem__, flush, shut_gate, is_embedded)
