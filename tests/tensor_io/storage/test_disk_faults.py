"""What is hard to stage on a real disk."""

import mmap
import os

import numpy as np
import pyfakefs.helpers
import pytest

import env
import tensor_io
from filesystems import errors, gfile
from tests.support.checkpoints import assert_same, layouts, state_at
from tests.support.internals import platforms


@layouts
def test_a_full_disk(fs, name, options):
    tensor_io.save(f"/run/{name}", state_at(1), **options)
    files = sorted(os.listdir("/run"))
    fs.set_disk_usage(fs.get_disk_usage().used + 50_000)
    with pytest.raises(errors.ResourceExhaustedError, match=r"[/\\]run[/\\].*No space"):
        tensor_io.save(f"/run/{name}", {"fits": np.ones(99), "not": np.random.default_rng(0).random(99_999)}, **options)
    assert sorted(os.listdir("/run")) == files
    assert_same(tensor_io.load(f"/run/{name}"), state_at(1))


def test_a_full_disk_is_a_status(fs):
    fs.set_disk_usage(10)
    status = env.TF_NewStatus()
    handle = env.TF_NewWritableFile("/log", status)
    env.TF_AppendWritableFile(handle, bytes(11), 11, status)
    assert env.TF_GetCode(status) == env.TF_RESOURCE_EXHAUSTED
    env.TF_CloseWritableFile(handle, status)


@layouts
def test_a_fake_files_descriptor_never_reaches_the_kernel(fs, monkeypatch, name, options):
    for module, call in [(platforms, "preallocate"), (platforms, "start_write_back"), (mmap, "mmap")]:
        monkeypatch.setattr(module, call, None)
    state = {"small": np.arange(3), "large": np.arange(600_000.0)}
    tensor_io.save(f"/run/{name}", state, **options)
    assert_same(tensor_io.load(f"/run/{name}", mmap=True), state)


@pytest.fixture
def locked(fs):
    """A checkpoint and a file in a directory that we may read and not change, and one that we may not enter."""
    pyfakefs.helpers.set_uid(1000)
    os.chmod("/", 0o777)
    fs.create_file("/locked/file", contents="kept")
    fs.create_file("/closed/file")
    fs.create_file("/mine")
    tensor_io.save("/locked/ckpt", state_at(1))
    os.chmod("/locked/file", 0o444)
    os.chmod("/locked", 0o555)
    os.chmod("/closed", 0o000)
    yield
    pyfakefs.helpers.reset_ids()


@pytest.mark.parametrize(
    "action",
    [
        lambda: tensor_io.save("/locked/ckpt", state_at(2)),
        lambda: tensor_io.CheckpointManager("/closed").restore(),
        lambda: tensor_io.load("/closed/ckpt"),
        lambda: gfile.GFile("/locked/file", "w"),
        lambda: gfile.remove("/locked/file"),
        lambda: gfile.mkdir("/locked/new"),
        lambda: gfile.copy("/mine", "/locked/new"),
        lambda: gfile.exists("/closed/file"),
        lambda: gfile.rename("/mine", "/closed/file", overwrite=True),
    ],
)
@pytest.mark.posix
def test_denied_permissions(locked, action):
    with pytest.raises(errors.PermissionDeniedError):
        action()
    assert gfile.GFile("/locked/file").read() == "kept" and gfile.exists("/mine")
    assert_same(tensor_io.load("/locked/ckpt"), state_at(1))


@pytest.mark.posix
def test_recursive_deletion_counts_what_it_could_not_delete(locked):
    status = env.TF_NewStatus()
    assert env.TF_DeleteRecursively("/locked", status) == (3, 1)
    assert env.TF_GetCode(status) == env.TF_PERMISSION_DENIED
