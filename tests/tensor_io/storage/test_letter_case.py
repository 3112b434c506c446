"""Checkpoints on a disk that ignores letter case: the real one on Windows, and elsewhere a fake like macOS's."""

import os
import sys

import pytest

import env
import tensor_io
from filesystems import errors, gfile
from tests.support.c_calls import ok
from tests.support.checkpoints import assert_same, layouts, state_at
from tests.support.helpers import names, read, write
from tests.support.internals import copying, locate, open_reader
from tests.support.stores import on


@pytest.fixture
def folding(request, tmp_path):
    if sys.platform != "win32":
        fake = request.getfixturevalue("fs")
        fake.is_case_sensitive = False
        fake.create_dir(tmp_path)
    return str(tmp_path)


@layouts
def test_a_save_in_another_case_replaces_the_checkpoint(folding, name, options):
    tensor_io.save(f"{folding}/{name.title()}", state_at(1), **options)
    stored = names(folding)
    with pytest.raises(errors.AlreadyExistsError):
        tensor_io.save(f"{folding}/{name}", state_at(2), overwrite=False, **options)
    tensor_io.save(f"{folding}/{name}", state_at(2), **options)
    assert names(folding) == stored
    for spelling in (name, name.title()):
        assert_same(tensor_io.load(f"{folding}/{spelling}"), state_at(2))


def test_a_save_in_another_case_removes_the_old_shards(folding):
    tensor_io.save(f"{folding}/Model", state_at(1), max_shard_size=1)
    tensor_io.save(f"{folding}/model", state_at(2))
    assert names(folding) == ["Model.data-00000-of-00001", "Model.index"]


def test_a_copy_lists_its_shards_as_they_are_stored(folding):
    for name in ("Old", "new"):
        tensor_io.save(f"{folding}/{name}.safetensors", state_at(len(name)), max_shard_size=1)
    with open_reader(f"{folding}/new.safetensors") as reader:
        copying.copy_checkpoint(reader, locate(f"{folding}/old.safetensors"), True, None)
    index = read(f"{folding}/Old.safetensors.index.json")
    assert b'"Old-00001-of' in index and b'"old-' not in index


def test_an_open_writer_is_noticed_in_another_case(folding):
    if sys.platform != "win32":
        pytest.skip("only there does the path alone say that case is ignored")
    writer = ok(env.TF_NewCheckpointWriter, f"{folding}/c")
    with pytest.raises(errors.FailedPreconditionError, match="unfinished writer"):
        tensor_io.save(f"{folding}/C", {})
    ok(env.TF_CheckpointWriterFinish, writer)


@on("memory")
@pytest.mark.parametrize("overwrite", [False, True])
def test_two_files_never_become_one(store, folding, overwrite):
    store.fill({"d/readme": b"one", "D/README": b"other"})
    with pytest.raises(errors.FailedPreconditionError, match="ignores letter case"):
        copying.copy_tree(locate(store.root), locate(f"{folding}/copy"), overwrite, None)
    with pytest.raises(errors.AlreadyExistsError):
        gfile.rename(store.root, f"{folding}/moved")
    assert os.listdir(folding) == [] and read(store.url("D/README")) == b"other"


@on("memory")
def test_where_case_counts_they_are_two_checkpoints(store):
    tensor_io.save(store.url("Model"), state_at(1))
    tensor_io.save(store.url("model"), state_at(2))
    write(store.url("MODEL.index"), b"")
    assert [tensor_io.load(store.url(name))["step"] for name in ("Model", "model")] == [1, 2]


def test_an_abandoned_lock_has_no_say_in_the_spelling(folding):
    tensor_io.save(path := f"{folding}/Model.safetensors", state_at(1))
    write(f"{folding}/.model.safetensors.lock", b"")
    tensor_io.save(path, state_at(2), max_shard_size=1)
    assert_same(tensor_io.load(path), state_at(2))


@on("memory")
def test_a_directory_in_another_case_is_no_sign_that_case_is_ignored(store):
    tensor_io.save(store.url("Model"), state_at(1), format="npz")
    gfile.mkdir(store.url("model"))
    with pytest.raises(errors.IsDirectoryError):
        tensor_io.save(store.url("model"), state_at(2))
    assert_same(tensor_io.load(store.url("Model")), state_at(1))
