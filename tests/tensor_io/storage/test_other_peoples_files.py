"""A save replaces the checkpoint that was named, whoever wrote it, and no other file."""

import concurrent.futures
import itertools
import json
import os
import stat
import zipfile

import numpy as np
import pytest

import tensor_io
from filesystems import errors, gfile
from tensor_io import CheckpointManager, CheckpointWarning
from tensor_io.distributed import Group, MemoryStore
from tests.support.checkpoints import assert_same, layouts, prefix_of, state_at
from tests.support.helpers import copy_tree, names, read, symlink, write
from tests.support.internals import copying, locate, raw_bundles
from tests.support.scenarios import SHARDED, torch_file
from tests.support.stores import on


def contents(directory):
    return {name: read(gfile.join(directory, name)) for name in names(directory)}


def index_of(**homes):
    return json.dumps({"metadata": {}, "weight_map": homes}).encode()


BESIDE = [
    ("m.safetensors", {}, "m-00001-of-00002.safetensors", b"theirs"),
    ("m.safetensors", {"max_shard_size": 1}, "m-00001-of-00002.safetensors", b"theirs"),
    ("m.safetensors", {}, "m.safetensors.index.json", b"<html>"),
    ("c", {}, "c.data-00000-of-00002", b"theirs"),
    ("c", {"format": "npz"}, "c.data-00000-of-00001", b"theirs"),
    ("c", {}, "c.index.json", b'{"cat": 0}'),
    ("c", {}, "c.index.json", b"[1, 2]"),
    ("model.v2", {}, "model.v2.index.json", index_of(w="model-00001-of-00001.bin")),
]


@on("local", "s3")
@pytest.mark.parametrize(("name", "options", "theirs", "data"), BESIDE)
def test_a_file_beside_the_checkpoint_is_left_alone(store, name, options, theirs, data):
    write(store.url(theirs), data)
    for step in (1, 2):
        tensor_io.save(store.url(name), state_at(step), overwrite=step > 1, **options)
        assert_same(tensor_io.load(store.url(name)), state_at(step))
    assert read(store.url(theirs)) == data


@pytest.mark.parametrize("data", [torch_file(), torch_file()[:40], b"notes", b""])
def test_a_bundle_leaves_a_file_of_its_name(tmp_path, data):
    write(tmp_path / "last.ckpt", data)
    with pytest.raises(errors.AlreadyExistsError):
        tensor_io.save(tmp_path / "last.ckpt", state_at(1), overwrite=False)
    tensor_io.save(tmp_path / "last.ckpt", state_at(1))
    assert read(tmp_path / "last.ckpt") == data


@on("local", "s3")
@pytest.mark.parametrize("overwrite", [True, False])
@pytest.mark.parametrize(
    ("name", "options", "theirs", "data"),
    [
        ("m.safetensors", {"max_shard_size": 1}, "m-00002-of-00003.safetensors", b"theirs"),
        ("c", {}, "c.data-00000-of-00001", b"theirs"),
        ("c", {}, "c.index", b"IxF2, as FAISS writes"),
        ("c", {"format": "npz"}, "c.index", b"IxF2, as FAISS writes"),
        ("c", {"format": "npz"}, "c", torch_file()),
        ("c", {"format": "safetensors", "max_shard_size": 1}, "c", b"notes"),
        ("c", {"format": "safetensors", "max_shard_size": 1}, "c.index.json", b'{"cat": 0}'),
    ],
    ids=range(7),
)
def test_a_file_in_the_way_is_already_exists(store, overwrite, name, options, theirs, data):
    write(store.url(theirs), data)
    with pytest.raises(errors.AlreadyExistsError):
        tensor_io.save(store.url(name), state_at(1), overwrite=overwrite, **options)
    assert contents(store.root) == {theirs: data}


def test_files_that_arrive_during_a_save_are_left_alone(tmp_path):
    theirs = {f"c.data-0000{n}-of-00003": b"theirs" for n in (1, 2)}

    def race(done, total):
        for name, data in theirs.items() if done else ():
            write(tmp_path / name, data)

    with pytest.raises(errors.AlreadyExistsError):
        tensor_io.save(tmp_path / "c", state_at(1), max_shard_size=1, progress=race)
    assert contents(tmp_path) == theirs


@pytest.mark.parametrize("case", ["max_shard_size", "v1_plain"])
def test_tensorflows_checkpoint_is_replaced_whole(tmp_path, case):
    copy_tree(prefix_of(case).parent, str(tmp_path))
    name = prefix_of(case).name
    tensor_io.save(tmp_path / name, state_at(1))
    assert [file for file in names(tmp_path) if name in file] == [f"{name}.data-00000-of-00001", f"{name}.index"]


def test_another_tools_set_is_replaced_but_not_a_shard_of_another_name(tmp_path):
    own, shared = "m.safetensors-00001-of-00002.safetensors", "base-00001-of-00001.safetensors"
    for name in (own, shared):
        write(tmp_path / name, b"theirs")
    write(tmp_path / "m.safetensors.index.json", index_of(a=own, b=shared))
    tensor_io.save(tmp_path / "m.safetensors", state_at(1))
    assert names(tmp_path) == [shared, "m.safetensors"]


@layouts
def test_a_damaged_checkpoint_can_be_replaced(tmp_path, name, options):
    tensor_io.save(tmp_path / name, state_at(1), **options)
    files = names(tmp_path)
    os.truncate(tmp_path / files[-1], 10)
    tensor_io.save(tmp_path / name, state_at(2), **options)
    assert names(tmp_path) == files
    assert_same(tensor_io.load(tmp_path / name), state_at(2))


def test_a_journal_cannot_name_other_files(tmp_path):
    write(tmp_path / "notes", b"theirs")
    journal = {"name": "c", "shards": ["notes", "../notes", "c.index"], "writer": "", "until": 0}
    write(tmp_path / ".c.lock-0123456789abcdef", json.dumps(journal))
    tensor_io.save(tmp_path / "c", state_at(1))
    assert names(tmp_path) == ["c.data-00000-of-00001", "c.index", "notes"]


@pytest.mark.parametrize("data", [torch_file(), b"notes on the best checkpoint"], ids=["torch", "text"])
def test_a_manager_leaves_someone_elses_checkpoint_file(tmp_path, data):
    write(tmp_path / "checkpoint", data)
    for step in (1, 2, 3):
        with pytest.warns(CheckpointWarning, match="not a state file"):
            CheckpointManager(tmp_path, max_to_keep=1).save(step, state_at(step))
    assert (read(tmp_path / "checkpoint"), CheckpointManager(tmp_path).steps()) == (data, [3])


def test_a_manager_mends_its_own_checkpoint_file(tmp_path):
    for step in (1, 2):
        CheckpointManager(tmp_path).save(step, state_at(step))
        assert f'"ckpt-{step}"' in read(tmp_path / "checkpoint").decode()
        write(tmp_path / "checkpoint", b"garbage")


def test_a_copy_does_not_replace_a_graph_unasked(tmp_path):
    tensor_io.save(tmp_path / "a", state_at(1))
    write(tmp_path / "a.meta", b"graph"), write(tmp_path / "b.meta", b"theirs")
    before = contents(tmp_path)
    with tensor_io.open(tmp_path / "a") as ckpt, pytest.raises(errors.AlreadyExistsError, match="b.meta"):
        copying.copy_checkpoint(ckpt._catalog.reader, locate(tmp_path / "b"), False, None)
    assert contents(tmp_path) == before


def test_a_failed_copy_of_a_tree_takes_back_only_its_own(tmp_path):
    (tmp_path / "a").mkdir()
    for name in ("a/1", "a/2.index"):
        write(tmp_path / name, b"mine")
    race = lambda done, total: done and write(tmp_path / "b/2.index", b"theirs")  # noqa: E731
    with pytest.raises(errors.AlreadyExistsError):
        copying.copy_tree(locate(tmp_path / "a"), locate(tmp_path / "b"), False, race)
    assert contents(tmp_path / "b") == {"2.index": b"theirs"}


def test_a_tree_with_a_cycle_is_not_copied(tmp_path):
    (tmp_path / "a/inner").mkdir(parents=True)
    symlink(tmp_path / "a/inner/up", "..")
    with pytest.raises(errors.FailedPreconditionError, match="leads back"):
        copying.copy_tree(locate(tmp_path / "a"), locate(tmp_path / "b"), False, None)
    assert names(tmp_path) == ["a"]


@pytest.mark.parametrize("alias", ["file://{}/parts/a", "{}/link/a", "other://{}/parts/a"])
def test_a_merge_onto_an_alias_of_a_part(tmp_path, alias):
    for name in "ab":
        tensor_io.save(tmp_path / "parts" / name, {name: np.ones(2)})
    symlink(tmp_path / "link", "parts")
    parts = [tmp_path / "parts/a", tmp_path / "parts/b"]
    raw_bundles.merge(parts, alias.format(tmp_path), delete_old_dirs=True, allow_missing=False)
    assert_same(tensor_io.load(tmp_path / "parts"), {"a": np.ones(2), "b": np.ones(2)})


def save_together(path):
    keys = MemoryStore()
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda rank: tensor_io.save(path, state_at(2), group=Group(rank, 2, keys)), (0, 1)))


def save_by_merging(path):
    tensor_io.save(part := path.parent.with_name("part"), state_at(2))
    raw_bundles.merge([part], path, delete_old_dirs=False, allow_missing=False)


@pytest.mark.parametrize(
    "replace",
    [
        lambda path: tensor_io.save(path, state_at(2)),
        lambda path: tensor_io.save(path, state_at(2), max_shard_size=1),
        lambda path: tensor_io.save(path, state_at(2), format="npz"),
        lambda path: tensor_io.convert(path, path, format="safetensors", max_shard_size=1),
        save_together,
        save_by_merging,
    ],
)
@pytest.mark.posix
def test_a_private_checkpoint_stays_private(tmp_path, replace):
    tensor_io.save(tmp_path / "out/c", state_at(1))
    for file in (tmp_path / "out").iterdir():
        file.chmod(0o600)
    replace(tmp_path / "out/c")
    assert {stat.S_IMODE(file.stat().st_mode) for file in (tmp_path / "out").iterdir()} == {0o600}


@pytest.mark.parametrize("index", [b'{"note": "mine"}', b'{"metadata": {"total_si'])
def test_shards_beside_an_index_that_does_not_list_them_stay(tmp_path, index):
    theirs = {f"m-0000{n}-of-00002.safetensors": b"theirs" for n in (1, 2)}
    for name, data in (theirs | {"m.safetensors.index.json": index}).items():
        write(tmp_path / name, data)
    tensor_io.save(tmp_path / "m.safetensors", state_at(1))
    assert contents(tmp_path).items() > theirs.items()


def test_an_archive_that_also_holds_an_array_stays(tmp_path):
    with open(tmp_path / "model", "wb") as file:
        np.savez(file, stats=np.ones(2))
    with zipfile.ZipFile(tmp_path / "model", "a") as archive:
        archive.writestr("policy.pth", b"precious")
    tensor_io.save(tmp_path / "model", state_at(1))
    assert zipfile.ZipFile(tmp_path / "model").read("policy.pth") == b"precious"


def test_a_set_with_a_variants_index_is_the_checkpoint_of_that_name(tmp_path):
    tensor_io.save(path := tmp_path / "m.fp16.safetensors", state_at(1), max_shard_size=1)
    os.rename(f"{path}.index.json", tmp_path / "m.safetensors.index.fp16.json")
    with pytest.raises(errors.AlreadyExistsError):
        tensor_io.save(path, state_at(2), overwrite=False)
    tensor_io.save(path, state_at(2))
    assert names(tmp_path) == [path.name]


@pytest.mark.parametrize("private", range(4))
@pytest.mark.posix
def test_new_files_are_as_private_as_the_most_private_old_one(tmp_path, private):
    tensor_io.save(tmp_path / "c", state_at(1), max_shard_size=1)
    (tmp_path / names(tmp_path)[private]).chmod(0o600)
    tensor_io.save(tmp_path / "c", state_at(2), format="npz")
    assert stat.S_IMODE((tmp_path / "c").stat().st_mode) == 0o600


@pytest.mark.parametrize(("new", "old"), list(itertools.permutations([{}, {"format": "npz"}, SHARDED], 2)))
def test_a_copy_replaces_a_checkpoint_in_another_format_or_refuses(tmp_path, new, old):
    tensor_io.save(tmp_path / "a/c", state_at(2), **new)
    tensor_io.save(tmp_path / "b/c", state_at(1), **old)
    with pytest.raises(errors.AlreadyExistsError):
        copying.copy_tree(locate(tmp_path / "a"), locate(tmp_path / "b"), False, None)
    copying.copy_tree(locate(tmp_path / "a"), locate(tmp_path / "b"), True, None)
    assert contents(tmp_path / "b") == contents(tmp_path / "a")


def test_a_conversion_in_place_does_not_drop_what_it_cannot_carry(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones(2), pickled=np.array([{}]))
    before = contents(tmp_path)
    with pytest.raises(errors.FailedPreconditionError, match="would lose 'pickled'"):
        tensor_io.convert(tmp_path / "a.npz", f"file://{tmp_path}/a.npz")
    assert contents(tmp_path) == before


@on("local", "memory", "generic", "s3", "gcs", "azure", "sftp")
def test_a_merge_removes_its_parts(store):
    for name in "ab":
        tensor_io.save(store.url(f"parts/{name}"), {name: np.ones(2)})
    parts = [store.url("parts/a"), store.url("parts/b")]
    raw_bundles.merge(parts, store.url("c"), delete_old_dirs=True, allow_missing=False)
    assert names(store.root) == ["c.data-00000-of-00002", "c.data-00001-of-00002", "c.index"]
