"""A file that names others follows no link out of its folder."""

import json
import shutil

import pytest

import tensor_io
from filesystems import errors
from tests.support.checkpoints import assert_same
from tests.support.foreign import VALUES, tensor, torch_zip
from tests.support.helpers import names, symlink, write
from tests.support.internals import raw_bundles

STATE = {name: VALUES.reshape(2, 3).copy() for name in "ab"}
kinds = pytest.mark.parametrize("name", ["c", "model.safetensors", "pytorch_model.bin"])


def make(folder, name):
    """Gives its last shard."""
    if name.endswith(".bin"):
        folder.mkdir(parents=True)
        homes = {key: f"pytorch_model-0000{number}-of-00002.bin" for number, key in enumerate(STATE, 1)}
        for key, file in homes.items():
            write(folder / file, torch_zip({key: tensor()}))
        write(folder / f"{name}.index.json", json.dumps({"weight_map": homes}))
    else:
        tensor_io.save(folder / name, STATE, max_shard_size=1, durable=False)
    return max(folder.glob("*-of-*"))


def move_behind_a_link(file, place):
    place.parent.mkdir(parents=True, exist_ok=True)
    file.rename(place)
    symlink(file, place)


@kinds
@pytest.mark.parametrize("place", ["private/file", "model-2/file", "blobs/file"])
def test_a_shard_that_leads_out_is_refused(tmp_path, name, place):
    move_behind_a_link(make(tmp_path / "model", name), tmp_path / place)
    path, out = tmp_path / "model" / name, tmp_path / "out"
    out.mkdir()
    for use in (
        tensor_io.load,
        lambda path: tensor_io.convert(path, out / "c"),
        lambda path: tensor_io.copy(path, out / name),
    ):
        with pytest.raises(errors.InvalidArgumentError, match=f"leads out of its folder, to .*{place[-4:]}.*cp -rL"):
            use(path)
    assert names(out) == []
    assert_same(tensor_io.load(shutil.copytree(path.parent, tmp_path / "resolved")), STATE)


def test_a_merge_takes_in_no_such_shard(tmp_path):
    move_behind_a_link(make(tmp_path / "model", "c"), tmp_path / "private")
    with pytest.raises(errors.InvalidArgumentError, match="leads out of its folder"):
        raw_bundles.merge([tmp_path / "model/c"], tmp_path / "merged", delete_old_dirs=False, allow_missing=False)


@pytest.mark.parametrize("format", ["bundle", "safetensors"])
def test_such_a_step_is_refused_rather_than_passed_over(tmp_path, format):
    manager = tensor_io.CheckpointManager(tmp_path / "run", format=format, dedupe=True)
    for step in (1, 2):
        manager.save(step, STATE, max_shard_size=1)
    move_behind_a_link(max((tmp_path / "run").glob("ckpt-2*-of-*")), tmp_path / "private")
    with pytest.raises(errors.InvalidArgumentError, match="leads out of its folder"):
        tensor_io.CheckpointManager(tmp_path / "run").restore()
    manager.save(3, STATE)
    assert_same(manager.restore()[1], STATE)


@kinds
def test_links_that_stay_with_their_checkpoint_are_followed(tmp_path, name):
    move_behind_a_link(make(folder := tmp_path / "model", name), folder / "inner/file")
    symlink(tmp_path / "latest", folder)
    (tmp_path / "each").mkdir()
    for file in filter(lambda path: path.is_file(), folder.iterdir()):
        symlink(tmp_path / "each" / file.name, file)
    for path in (folder, tmp_path / "latest", tmp_path / "each"):
        assert_same(tensor_io.load(path), STATE)


@kinds
@pytest.mark.parametrize("blobs", ["models--a--b/blobs", "blobs/5e"])
def test_the_hubs_cache_is_read(tmp_path, name, blobs):
    folder = tmp_path / "models--a--b/snapshots/0123abc/unet"
    move_behind_a_link(make(folder, name), tmp_path / blobs / "5e1f")
    assert_same(tensor_io.load(folder), STATE)
