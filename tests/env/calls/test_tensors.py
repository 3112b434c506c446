import numpy as np
import pytest

import env
import tensor_io
from filesystems import errors
from tests.support.c_calls import fails, handle, ok, tensor, values_of
from tests.support.checkpoints import assert_same, prefix_of, sample
from tests.support.helpers import flip_bit, names
from tests.support.internals import dtypes
from tests.support.stores import on

LOADABLE = [dtype.name for dtype in dtypes.BY_NUMBER.values() if dtype.has_values]


def test_buffers():
    buffer = env.TF_NewBufferFromString(source := bytearray(b"abcdef"), 3)
    source[0] = 0
    assert (env.TF_GetBuffer(buffer).data, env.TF_GetBuffer(buffer).length) == (b"abc", 3)
    freed = []
    buffer.data_deallocator = lambda *arguments: freed.append(arguments)
    env.TF_DeleteBuffer(buffer)
    with pytest.raises(errors.FailedPreconditionError):
        env.TF_DeleteBuffer(buffer)
    assert freed == [(b"abc", 3)] and env.TF_NewBuffer().length == 0


def test_a_tensor_shares_its_arrays_memory():
    array = np.zeros((2, 3), np.float32)
    made = tensor(array)
    env.TF_TensorData(made)[1, 2] = 7
    assert array[1, 2] == 7 and env.TF_TensorType(made) == env.TF_FLOAT
    assert (env.TF_NumDims(made), env.TF_Dim(made, 1), env.TF_TensorElementCount(made)) == (2, 3, 6)
    assert env.TF_TensorByteSize(made) == 6 * env.TF_DataTypeSize(env.TF_FLOAT) == 24
    env.TF_SetShape(made, [6], 1)
    other = env.TF_AllocateTensor(env.TF_INT8, [], 0, 1)
    assert env.TF_TensorIsAligned(other) and env.TF_TensorMaybeMove(other) is other
    fails(env.TF_INVALID_ARGUMENT, env.TF_TensorBitcastFrom, made, env.TF_INT64, other, [6], 1)
    ok(env.TF_TensorBitcastFrom, made, env.TF_INT64, other, [3], 1)
    assert np.shares_memory(env.TF_TensorData(other), array) and env.TF_TensorMaybeMove(other) is None
    assert array.shape == (2, 3)


def test_a_deallocator_runs_once_when_the_last_user_lets_go():
    freed, data = [], bytearray(8)
    made = env.TF_NewTensor(env.TF_INT32, [2], 1, data, 8, lambda *arguments: freed.append(arguments), "argument")
    shared = ok(env.TFE_NewTensorHandle, made)
    resolved = ok(env.TFE_TensorHandleResolve, shared)
    consumer = np.from_dlpack(ok(env.TFE_HandleToDLPack, shared))
    env.TF_DeleteTensor(made)
    env.TFE_DeleteTensorHandle(shared)
    env.TF_DeleteTensor(resolved)
    assert freed == []
    del consumer
    assert freed == [(data, 8, "argument")]


@pytest.mark.parametrize(
    "arguments",
    [
        (env.TF_FLOAT, [3], 1, bytes(8), 8),
        (env.TF_FLOAT, [2], 1, bytes(8), 9),
        (env.TF_FLOAT, [-1], 1, bytes(8), 8),
        (env.TF_FLOAT, [2], 2, bytes(8), 8),
        (99, [2], 1, bytes(8), 8),
        (env.TF_VARIANT, [2], 1, bytes(8), 8),
        (env.TF_STRING, [2], 1, [b"a"], 0),
        (env.TF_DOUBLE, [2, 2], 2, np.eye(2).T[:, ::-1], 32),
    ],
)
def test_a_tensor_that_cannot_be_made_still_frees_its_data(arguments):
    freed = []
    with pytest.raises(errors.InvalidArgumentError):
        env.TF_NewTensor(*arguments, lambda *_: freed.append(1), None)
    assert freed == [1]


def test_handles():
    made = handle(np.zeros((2, 5), np.int64))
    assert env.TFE_TensorHandleDataType(made) == env.TF_INT64
    assert (ok(env.TFE_TensorHandleNumDims, made), ok(env.TFE_TensorHandleDim, made, 1)) == (2, 5)
    assert ok(env.TFE_TensorHandleNumElements, made) == 10 and "CPU:0" in ok(env.TFE_TensorHandleDeviceName, made)
    fails(env.TF_INVALID_ARGUMENT, env.TFE_TensorHandleDim, made, 2)
    assert "TF_Tensor" in fails(env.TF_INVALID_ARGUMENT, env.TFE_NewTensorHandle, made)
    env.TFE_DeleteTensorHandle(made)
    fails(env.TF_FAILED_PRECONDITION, env.TFE_TensorHandleResolve, made)
    with pytest.raises(errors.FailedPreconditionError, match="deleted"):
        env.TFE_TensorHandleDataType(made)


@pytest.mark.parametrize("dtype", ["float32", "bool", "complex128", "uint64", "float16"])
def test_dlpack_with_numpy(dtype):
    array = sample(dtype)
    made = ok(env.TFE_HandleFromDLPack, array)
    for shared in (values_of(made), np.from_dlpack(ok(env.TFE_HandleToDLPack, made))):
        assert_same(shared, array)
        assert np.shares_memory(shared, array)
    assert np.shares_memory(values_of(ok(env.TFE_HandleFromDLPack, array.__dlpack__())), array)


def test_what_dlpack_cannot_share():
    class OnGpu:
        __dlpack__ = None

        def __dlpack_device__(self):
            return 2, 0

    assert "CPU" in fails(env.TF_INVALID_ARGUMENT, env.TFE_HandleFromDLPack, OnGpu())
    assert "contiguous" in fails(env.TF_INVALID_ARGUMENT, env.TFE_HandleFromDLPack, np.eye(3)[:, ::2])
    fails(env.TF_INVALID_ARGUMENT, env.TFE_HandleToDLPack, handle([b"text"]))
    ok(env.TFE_HandleFromDLPack, capsule := np.eye(2).__dlpack__())
    fails(env.TF_INVALID_ARGUMENT, env.TFE_HandleFromDLPack, capsule)


@on("local", "memory", "s3")
def test_the_writer_and_the_reader(store):
    arrays = {name: sample(name) for name in LOADABLE if not dtypes.named(name).needs_upgrade}
    writer = ok(env.TF_NewCheckpointWriter, store.url("new/c"))
    for name, array in arrays.items():
        ok(env.TF_CheckpointWriterAddTensor, writer, name, tensor(array))
    fails(env.TF_INVALID_ARGUMENT, env.TF_CheckpointWriterAddTensor, writer, "bool", tensor(np.int32(1)))
    fails(env.TF_NOT_FOUND, env.TF_NewCheckpointReader, store.url("new/c"))
    ok(env.TF_CheckpointWriterFinish, writer)
    fails(env.TF_FAILED_PRECONDITION, env.TF_CheckpointWriterFinish, writer)
    env.TF_DeleteCheckpointWriter(writer)

    reader = ok(env.TF_NewCheckpointReader, store.url("new/c"))
    listed = [env.TF_CheckpointReaderGetVariable(reader, n) for n in range(env.TF_CheckpointReaderSize(reader))]
    assert listed == sorted(arrays)
    for name, array in arrays.items():
        assert (
            env.TF_CheckpointReaderHasTensor(reader, name)
            and env.TF_CheckpointReaderGetVariableNumDims(reader, name) == 2
        )
        assert ok(env.TF_CheckpointReaderGetVariableShape, reader, name, 2) == [3, 5]
        found = ok(env.TF_CheckpointReaderGetTensor, reader, name)
        assert env.TF_TensorType(found) == env.TF_CheckpointReaderGetVariableDataType(reader, name)
        assert env.TF_TensorType(found) == dtypes.named(name).number
        assert_same(env.TF_TensorData(found), array[name] if name.startswith("q") else array)
    assert not env.TF_CheckpointReaderHasTensor(reader, "other")
    fails(env.TF_NOT_FOUND, env.TF_CheckpointReaderGetTensor, reader, "other")
    fails(env.TF_INVALID_ARGUMENT, env.TF_CheckpointReaderGetVariableShape, reader, "bool", 1)
    with pytest.raises(errors.OutOfRangeError):
        env.TF_CheckpointReaderGetVariable(reader, len(listed))
    env.TF_DeleteCheckpointReader(reader)
    fails(env.TF_FAILED_PRECONDITION, env.TF_CheckpointReaderGetTensor, reader, "bool")


@pytest.mark.parametrize("end", [env.TF_CheckpointWriterAbort, env.TF_DeleteCheckpointWriter, id])
def test_an_unfinished_writer_leaves_the_old_checkpoint(tmp_path, end):
    tensor_io.save(tmp_path / "c", old := {"x": np.arange(3)})
    before = names(tmp_path)
    writer = ok(env.TF_NewCheckpointWriter, tmp_path / "c")
    ok(env.TF_CheckpointWriterAddTensor, writer, "x", tensor(np.ones(9)))
    end(writer)
    del writer
    assert names(tmp_path) == before
    assert_same(tensor_io.load(tmp_path / "c"), old)


def test_the_reader_reports_damage_and_lists_a_variant(tmp_path):
    tensor_io.save(tmp_path / "c", {"x": np.arange(3)})
    flip_bit(tmp_path / "c.data-00000-of-00001", 2)
    fails(env.TF_DATA_LOSS, env.TF_CheckpointReaderGetTensor, ok(env.TF_NewCheckpointReader, tmp_path / "c"), "x")
    reader = ok(env.TF_NewCheckpointReader, prefix_of("variant_iterator"))
    listed = [env.TF_CheckpointReaderGetVariable(reader, n) for n in range(env.TF_CheckpointReaderSize(reader))]
    name = next(name for name in listed if env.TF_CheckpointReaderGetVariableDataType(reader, name) == env.TF_VARIANT)
    fails(env.TF_UNIMPLEMENTED, env.TF_CheckpointReaderGetTensor, reader, name)
