"""Handles that several threads share."""

import concurrent.futures
import sys

import numpy as np
import pytest

import env
import tensor_io


@pytest.fixture
def pool():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        yield pool
    sys.setswitchinterval(usual)


def add(writer, number):
    array, status = np.full(20_000, number, np.int32), env.TF_NewStatus()
    tensor = env.TF_NewTensor(env.TF_INT32, [len(array)], 1, array, array.nbytes, None, None)
    env.TF_CheckpointWriterAddTensor(writer, str(number), tensor, status)
    return env.TF_GetCode(status)


def finish(writer):
    env.TF_CheckpointWriterFinish(writer, status := env.TF_NewStatus())
    return env.TF_GetCode(status)


def test_a_checkpoint_has_each_tensor_that_its_writer_accepted(tmp_path, pool):
    writer = env.TF_NewCheckpointWriter(tmp_path / "ckpt", env.TF_NewStatus())
    numbers = [number // 2 for number in range(120)]  # two threads race for each name
    adding = [pool.submit(add, writer, number) for number in numbers[:100]]
    finishing = [pool.submit(finish, writer) for _ in range(2)]
    adding += [pool.submit(add, writer, number) for number in numbers[100:]]
    assert sorted(job.result() for job in finishing) == [env.TF_OK, env.TF_FAILED_PRECONDITION]
    accepted = [number for number, job in zip(numbers, adding, strict=True) if job.result() == env.TF_OK]
    loaded = tensor_io.load(tmp_path / "ckpt")
    assert sorted(map(int, loaded)) == accepted and len(accepted) > 40
    assert all((values == int(name)).all() for name, values in loaded.items())


@pytest.mark.parametrize("name", ["ckpt", "m.safetensors", "m.npz"])
def test_a_checkpoint_reader_gives_each_thread_its_tensor(tmp_path, pool, name):
    tensor_io.save(tmp_path / name, {str(number): np.full(5000, number) for number in range(40)}, durable=False)
    reader = env.TF_NewCheckpointReader(tmp_path / name, env.TF_NewStatus())

    def values(number):
        tensor = env.TF_CheckpointReaderGetTensor(reader, str(number), env.TF_NewStatus())
        return np.unique(env.TF_TensorData(tensor)).tolist()

    assert list(pool.map(values, range(40))) == [[number] for number in range(40)]
    env.TF_DeleteCheckpointReader(reader)
