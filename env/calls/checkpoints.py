"""Reads checkpoints by the calls of c_api_experimental.h, and writes them by calls in the same style."""

from __future__ import annotations

import tensor_io
from filesystems.errors import InvalidArgumentError, OutOfRangeError
from filesystems.internal import PathArg
from tensor_io.internal import dtypes, raw_bundles

from ..core.datatypes import TF_DataType, to_enum
from ..core.values import Value, as_str, value_of
from .handles import Handle, delete, live
from .status import TF_Status, sets_status
from .tensors import TF_Tensor


class TF_CheckpointReader(Handle):
    """An open checkpoint, from `TF_NewCheckpointReader`."""

    def __init__(self, ckpt: tensor_io.Checkpoint) -> None:
        self._ckpt = ckpt
        self._names = sorted(ckpt)

    def _release(self) -> None:
        self._ckpt.close()


class TF_CheckpointWriter(Handle):
    """A bundle that is being written, from `TF_NewCheckpointWriter`."""

    def __init__(self, writer: raw_bundles.BundleWriter) -> None:
        self._writer = writer

    def _release(self) -> None:
        self._writer.abort()


def tensor_info(reader: TF_CheckpointReader, name: str | bytes) -> tensor_io.TensorInfo:
    """Gives the type, shape and size of one of the reader's tensors."""
    return live(reader, TF_CheckpointReader)._ckpt.info(as_str(name))


@sets_status
def TF_NewCheckpointReader(filename: PathArg, status: TF_Status) -> TF_CheckpointReader:
    """Opens a checkpoint for reading. It takes any path and format that `tensor_io.open` does."""
    return TF_CheckpointReader(tensor_io.open(filename))


def TF_DeleteCheckpointReader(reader: TF_CheckpointReader | None) -> None:
    """Closes the checkpoint, and frees the reader."""
    delete(reader, TF_CheckpointReader)


def TF_CheckpointReaderHasTensor(reader: TF_CheckpointReader, name: str | bytes) -> int:
    """Gives 1 if the checkpoint has a tensor of that name, and otherwise 0."""
    return int(as_str(name) in live(reader, TF_CheckpointReader)._ckpt)


def TF_CheckpointReaderSize(reader: TF_CheckpointReader) -> int:
    """Gives the number of tensors in the checkpoint."""
    return len(live(reader, TF_CheckpointReader)._names)


def TF_CheckpointReaderGetVariable(reader: TF_CheckpointReader, index: int) -> str:
    """Gives the name of the tensor at `index`, in sorted order."""
    if not 0 <= index < TF_CheckpointReaderSize(reader):
        raise OutOfRangeError(f"{reader._ckpt.path} has {len(reader._names)} tensors, and none at index {index}")
    return reader._names[index]


def TF_CheckpointReaderGetVariableDataType(reader: TF_CheckpointReader, name: str | bytes) -> TF_DataType:
    """Gives the element type of the tensor of that name."""
    kind = tensor_info(reader, name).dtype
    return to_enum(dtypes.BY_NAME.get(kind) or dtypes.DType(kind, 0, None))


def TF_CheckpointReaderGetVariableNumDims(reader: TF_CheckpointReader, name: str | bytes) -> int:
    """Gives the rank of the tensor of that name."""
    return len(tensor_info(reader, name).shape)


@sets_status
def TF_CheckpointReaderGetVariableShape(
    reader: TF_CheckpointReader, name: str | bytes, num_dims: int, status: TF_Status
) -> list[int]:
    """Gives the shape of the tensor of that name. `num_dims` must be its rank."""
    shape = list(tensor_info(reader, name).shape)
    if num_dims != len(shape):
        raise InvalidArgumentError(f"tensor {name!r} has {len(shape)} dimensions, not {num_dims}")
    return shape


@sets_status
def TF_CheckpointReaderGetTensor(reader: TF_CheckpointReader, name: str | bytes, status: TF_Status) -> TF_Tensor:
    """Reads the tensor of that name into a new `TF_Tensor`."""
    info = tensor_info(reader, name)
    value = value_of(reader._ckpt[info.name])
    return TF_Tensor(Value(None, dtypes.BY_NAME.get(info.dtype, value.dtype), value.array))


@sets_status
def TF_NewCheckpointWriter(filename: PathArg, status: TF_Status) -> TF_CheckpointWriter:
    """Begins a bundle with that prefix. Whatever is there stays until `TF_CheckpointWriterFinish`."""
    return TF_CheckpointWriter(raw_bundles.BundleWriter(filename))


@sets_status
def TF_CheckpointWriterAddTensor(
    writer: TF_CheckpointWriter, name: str | bytes, tensor: TF_Tensor, status: TF_Status
) -> None:
    """Writes a tensor under that name, at once, so it may be changed or deleted afterwards."""
    _, dtype, array = live(tensor, TF_Tensor, "the tensor")._value
    live(writer, TF_CheckpointWriter)._writer.add(as_str(name), dtype, array)


@sets_status
def TF_CheckpointWriterFinish(writer: TF_CheckpointWriter, status: TF_Status) -> None:
    """Commits the bundle, which then replaces any checkpoint of that prefix."""
    live(writer, TF_CheckpointWriter)._writer.finish()


def TF_CheckpointWriterAbort(writer: TF_CheckpointWriter) -> None:
    """Drops what was added. After `TF_CheckpointWriterFinish` it does nothing."""
    live(writer, TF_CheckpointWriter)._writer.abort()


def TF_DeleteCheckpointWriter(writer: TF_CheckpointWriter | None) -> None:
    """Frees the writer, and aborts it if it has not finished."""
    delete(writer, TF_CheckpointWriter)
