"""`exists`, `remove` and `copy`."""

import shutil

import numpy as np
import pytest

import tensor_io
from filesystems import errors, gfile
from tests.support.checkpoints import assert_same, layouts, prefix_of, state_at
from tests.support.helpers import contents, flip_bit, names, write
from tests.support.stores import ONE_OF_EACH, on


@on(*ONE_OF_EACH)
@layouts
def test_exists_copy_and_remove(store, tmp_path, name, options):
    neighbours = {f"{name}-2.index": b"1", f"{name}.txt": b"2"}
    store.fill(neighbours)
    assert not tensor_io.exists(store.url(name))
    tensor_io.save(tmp_path / name, state_at(1), files={"config.json": b"{}"}, **options)
    tensor_io.copy(tmp_path / name, store.root)
    tensor_io.copy(store.url(name), other := store.url(f"d/other-{name}"))
    assert tensor_io.exists(store.url(name)) and tensor_io.exists(other)
    tensor_io.remove(store.url(name))
    assert not tensor_io.exists(store.url(name)) and names(store.root) == sorted([*neighbours, "d"])
    with tensor_io.open(other) as copy:
        assert copy.files["config.json"] == b"{}"
    with pytest.raises(errors.NotFoundError, match=name):
        tensor_io.remove(store.url(name))

    tensor_io.save(tmp_path / name, state_at(2))
    with pytest.raises(errors.AlreadyExistsError):
        tensor_io.copy(tmp_path / name, other)
    assert_same(tensor_io.load(other), state_at(1))
    tensor_io.copy(tmp_path / name, other, overwrite=True)
    assert_same(tensor_io.load(other), state_at(2))
    tensor_io.remove(other)
    assert contents(store.root) == neighbours


@layouts
def test_a_damaged_checkpoint_exists_and_can_be_removed(tmp_path, name, options):
    tensor_io.save(tmp_path / name, state_at(1), **options)
    record = next((file for file in tmp_path.iterdir() if ".index" in file.name), tmp_path / name)
    write(record, record.read_bytes()[:20])
    assert tensor_io.exists(tmp_path / name)
    tensor_io.remove(record)
    assert names(tmp_path) == []


def test_what_is_no_checkpoint_stays(tmp_path):
    tensor_io.save(tmp_path / "run/c", state_at(1))
    write(tmp_path / "notes.txt", b"hello")
    before = contents(tmp_path)
    assert not tensor_io.exists(tmp_path / "notes.txt") and not tensor_io.exists(tmp_path / "notes.txt/c")
    for name, advice in [("notes.txt", "gfile.remove"), ("run", "rmtree"), ("run/c.data-00000-of-00001", "a shard")]:
        with pytest.raises(errors.OpError, match=advice):
            tensor_io.remove(tmp_path / name)
    assert contents(tmp_path) == before


def test_tensorflows_own_checkpoint_goes_with_its_graph(tmp_path):
    source = prefix_of("strings")
    shutil.copytree(source.parent, tmp_path / "d", ignore=shutil.ignore_patterns("expected*", "checkpoint"))
    write(tmp_path / f"d/{source.name}.meta", b"graph")
    tensor_io.copy(tmp_path / "d" / source.name, tmp_path / "e/new")
    tensor_io.remove(tmp_path / "d" / source.name)
    assert names(tmp_path / "d") == [] and (tmp_path / "e/new.meta").read_bytes() == b"graph"


def test_a_copy_keeps_its_format(tmp_path):
    tensor_io.save(tmp_path / "a.npz", state_at(1))
    with pytest.raises(errors.InvalidArgumentError, match="convert"):
        tensor_io.copy(tmp_path / "a.npz", tmp_path / "b.safetensors")
    tensor_io.copy(tmp_path / "a.npz", tmp_path / "a.npz", overwrite=True)
    assert names(tmp_path) == ["a.npz"] and tensor_io.verify(tmp_path / "a.npz")
    flip_bit(tmp_path / "a.npz", 200)
    assert tensor_io.exists(tmp_path / "a.npz")


@on("s3", "minio")
@pytest.mark.slow
def test_an_outage_is_no_absence_and_the_record_goes_first(store):
    tensor_io.save(store.url("c"), state_at(1), max_shard_size=64)
    proxy = store.proxy(deadline=3)
    proxy.fail(503)
    with pytest.raises((ConnectionError, TimeoutError)):
        tensor_io.exists(store.url("c"))
    proxy.fail(403, method="DELETE", containing=".data-")
    with pytest.raises(errors.PermissionDeniedError):
        tensor_io.remove(store.url("c"))
    proxy.fail(None)
    assert not tensor_io.exists(store.url("c"))
    tensor_io.remove(store.url("c"))
    assert gfile.listdir(store.root) == []


@pytest.mark.filterwarnings("ignore:.*one of 2 shards")
def test_one_shard_is_copied_only_under_a_shards_name(tmp_path):
    tensor_io.save(tmp_path / "set.safetensors", {"a": np.ones(100), "b": np.ones(100)}, max_shard_size=1000)
    shard = tmp_path / "set-00001-of-00002.safetensors"
    with pytest.raises(errors.FailedPreconditionError, match="only one shard of set.safetensors"):
        tensor_io.copy(shard, tmp_path / "one.safetensors")
    assert not tensor_io.exists(tmp_path / "one.safetensors")
    for target in (tmp_path / "other-00001-of-00002.safetensors", tmp_path / "folder" / shard.name):
        tensor_io.copy(shard, target)
        assert target.read_bytes() == shard.read_bytes()
