"""On a cluster of worker processes, which are told nothing about the stores."""

import os
import signal

import dask.array
import numpy as np
import pytest
from dask.distributed import Client

import tensor_io
from filesystems import errors
from tests.support.checkpoints import assert_same, layouts, prefix_of, state_at
from tests.support.helpers import flip_bit, names
from tests.support.internals import shards
from tests.support.stores import on

VALUES = np.arange(600.0).reshape(20, 30)


@pytest.fixture(scope="module", autouse=True)
def client():
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
        yield client


def computed(state):
    return {name: array.compute() for name, array in state.items()}


@on("local", "s3")
def test_workers_save_and_read(store):
    for offset in (1, 0):
        state = {"x": dask.array.from_array(VALUES, (7, 16)) + offset, "local": np.arange(3)}
        tensor_io.save(store.url("c"), state, max_shard_size=2000)
    assert len(names(store.root)) == 5
    assert_same(tensor_io.load(store.url("c")), {"x": VALUES, "local": np.arange(3)})
    lazy = tensor_io.load(store.url("c"), framework="dask")["x"]
    assert lazy.chunks == ((7, 7, 6), (16, 14))
    assert_same(lazy[3:15:2, ::-3].compute(), VALUES[3:15:2, ::-3])


@layouts
def test_any_format_saves_and_opens_lazily(tmp_path, name, options):
    tensor_io.save(tmp_path / name, {"x": dask.array.from_array(VALUES, 9), "y": np.float32(2)}, **options)
    with tensor_io.open(tmp_path / name, framework="dask") as ckpt:
        assert_same(ckpt["x"].compute(), VALUES)
        assert ckpt["y"].compute() == 2


@pytest.mark.parametrize("case", ["max_shard_size", "strings", "big_endian", "v1_sharded", "scalars_and_empty"])
def test_tensorflows_files_open_lazily(case):
    lazy = computed(tensor_io.load(prefix_of(case), framework="dask"))
    wanted = tensor_io.load(prefix_of(case))
    assert_same({name: np.asarray(lazy[name], wanted[name].dtype) for name in lazy}, wanted)


def test_a_lazy_read_meets_damage_and_replacement(tmp_path):
    tensor_io.save(tmp_path / "c", {"x": VALUES})
    lazy = tensor_io.load(tmp_path / "c", framework="dask")["x"]
    flip_bit(tmp_path / "c.data-00000-of-00001", -1)
    with pytest.raises(errors.DataLossError):
        lazy[0].compute()
    lazy = tensor_io.load(tmp_path / "c", framework="dask")["x"]
    tensor_io.save(tmp_path / "c", {"x": VALUES + 1})
    with pytest.raises((errors.AbortedError, errors.DataLossError)):
        lazy.compute()


@on("local", "s3")
def test_a_worker_killed_after_writing_is_retried_harmlessly(store, tmp_path, client):
    marker = tmp_path / "died"

    def die_once_after_a_write():
        write = shards.ShardWriter.write

        def write_and_die(*arguments):
            entries = write(*arguments)
            try:
                marker.touch(exist_ok=False)
            except (FileExistsError, FileNotFoundError):
                return entries
            os.kill(os.getpid(), signal.SIGKILL)

        shards.ShardWriter.write = write_and_die

    client.run(die_once_after_a_write)
    # Each run of a task gives other values, so a mix of two runs would fail its checksum.
    noise = dask.array.zeros(4000, chunks=1000).map_blocks(lambda x: x + np.random.default_rng().random(), dtype=float)
    tensor_io.save(store.url("c"), {"x": noise}, max_shard_size=8000)
    assert marker.exists() and tensor_io.verify(store.url("c")).verified == ["x"] and len(names(store.root)) == 6


@on("local", "s3")
def test_a_failed_task_commits_nothing(store):
    def fail_late(block, block_id):
        return block if block_id[0] < 3 else 1 / 0

    tensor_io.save(store.url("c"), state_at(1))
    with pytest.raises(ZeroDivisionError):
        broken = dask.array.ones(4000, chunks=1000).map_blocks(fail_late, dtype=float)
        tensor_io.save(store.url("c"), {"x": broken}, max_shard_size=8000)
    assert_same(tensor_io.load(store.url("c")), state_at(1))


@pytest.mark.parametrize("name", ["c", "c.safetensors", "c.npz"])
def test_a_few_rows_of_a_large_tensor_are_read_without_the_rest(tmp_path, name):
    values = np.arange(5000 * 1024, dtype="i4").reshape(5000, 1024)
    tensor_io.save(tmp_path / name, {"x": values}, durable=False)
    flip_bit(max(tmp_path.iterdir(), key=os.path.getsize), -100_000)
    lazy = tensor_io.load(tmp_path / name, framework="dask")["x"]
    assert lazy.chunks == ((4096, 904), (1024,))
    assert_same(lazy[100:200].compute(), values[100:200])
    with pytest.raises(errors.DataLossError):
        lazy[4900:].compute()
