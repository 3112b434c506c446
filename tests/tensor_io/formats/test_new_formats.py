"""A read-only format is one module and one line: all the rest comes with it."""

import json
import math

import numpy as np
import pytest
from click.testing import CliRunner

import tensor_io
from filesystems import errors
from tests.support.checkpoints import assert_same
from tests.support.helpers import read
from tests.support.internals import (
    Extent,
    TreeFormat,
    commands,
    dtypes,
    file_below,
    formats,
    layouts,
    read_whole,
    stored_raw,
)
from tests.support.stores import on

STATE = {"a": np.arange(6, dtype=np.float32).reshape(2, 3), "b": np.float32([7, 8])}
MANIFEST = b"TOY " + json.dumps({name: array.shape for name, array in STATE.items()}).encode()
FILES = {"model/manifest.toy": MANIFEST, **{f"model/{name}.raw": array.tobytes() for name, array in STATE.items()}}


class ToyFormat(TreeFormat):
    name, suffix, usual_names = "toy", ".toy", ("manifest.toy",)

    def recognizes(self, start, file):
        return start.startswith(b"TOY ")

    def parse(self, reader, number):
        tree = {}
        for name, shape in json.loads(read_whole(reader.file(number), 1000)[4:]).items():
            file = reader.number_of(file_below(reader.data_files[number].parent, f"{name}.raw"))
            tree[name] = stored_raw(dtypes.named("float32"), tuple(shape), Extent(file, 0, 4 * math.prod(shape)))
        return tree


@pytest.fixture(autouse=True)
def _one_line(monkeypatch):
    monkeypatch.setattr(formats, "FORMATS", [*formats.FORMATS, ToyFormat()])


@on("local", "s3", "http")
@pytest.mark.parametrize("name", ["model", "model/manifest.toy"])
def test_every_way_of_reading_works(store, tmp_path, name):
    store.fill(FILES | {"model/other.pt": b"not part of it"})
    path = store.url(name)
    assert_same(tensor_io.load(path), STATE)
    assert_same(tensor_io.load(path, names="b", mmap=True), {"b": STATE["b"]})
    assert_same(tensor_io.load(path, into={name: np.zeros_like(array) for name, array in STATE.items()}), STATE)
    with tensor_io.open(path) as ckpt:
        assert (ckpt.format, ckpt.read("a", (1, slice(1, 3))).tolist()) == ("toy", [4, 5])
    assert tensor_io.verify(path).unverified == ["a", "b"]
    tensor_io.convert(path, tmp_path / "m.safetensors")
    assert "2 tensors the same" in CliRunner().invoke(commands, ["diff", path, str(tmp_path / "m.safetensors")]).output
    assert "toy, 2 tensors" in CliRunner().invoke(commands, ["inspect", path]).output


@on("local")
def test_nothing_writes_it_or_deletes_it(store):
    store.fill({"plain": MANIFEST})
    for name, options in [("m.toy", {}), ("m", {"format": "toy"})]:
        with pytest.raises(errors.InvalidArgumentError, match="toy"):
            tensor_io.save(store.url(name), STATE, **options)
    with pytest.raises(errors.AlreadyExistsError):
        tensor_io.save(store.url("plain"), STATE, format="npz")
    tensor_io.save(store.url("plain"), STATE)
    assert read(store.url("plain")) == MANIFEST


@pytest.mark.parametrize("name", formats.WRITABLE)
def test_sync_and_pins_know_the_steps_of_each_format_that_is_written(tmp_path, name):
    tensor_io.CheckpointManager(tmp_path, format=name).save(7, STATE)
    files = [file.name for file in tmp_path.glob("ckpt-7*")]
    assert files and {layouts.step_of(file) for file in files} == {("ckpt", 7)}
    assert any(map(layouts.may_be_checkpoint, files))
