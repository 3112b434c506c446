"""A tensor that was asked for comes, or is an error. `verify` passes nothing that it did not read."""

import json
import re
import zipfile

import numpy as np
import pytest

import tensor_io
from filesystems import errors
from tests.support.checkpoints import assert_same, prefix_of
from tests.support.command import in_this_process
from tests.support.foreign import VALUES, call, tensor, torch_zip
from tests.support.helpers import flip_bit, read, write
from tests.support.internals import dtypes, encode_index, open_reader
from tests.support.stores import on

pytestmark = pytest.mark.filterwarnings("error")
X = VALUES.reshape(2, 3)


def with_float6(directory):
    header = {
        "x": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]},
        "odd": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [24, 27]},
    }
    text = json.dumps(header).encode()
    write(directory / "m.safetensors", len(text).to_bytes(8, "little") + text + X.tobytes() + bytes(3))


def with_objects(directory):
    np.savez(directory / "m.npz", x=X, odd=np.array([X, None], object))


def with_a_meta_tensor(directory):
    meta = call("torch._utils._rebuild_meta_tensor_no_storage", None, (4,), (1,), False)
    write(directory / "m.pt", torch_zip({"x": tensor(), "odd": meta}))


def with_a_later_type(directory):
    tensor_io.save(directory / "c", {"x": X, "odd": np.zeros(4, np.uint8)})
    with open_reader(directory / "c") as reader:
        [[x, odd]] = reader.entries()
    write(directory / "c.index", encode_index([[x, odd._replace(dtype=dtypes.numbered(99))]], 1, {}))


@pytest.mark.parametrize("make", [with_float6, with_objects, with_a_meta_tensor, with_a_later_type])
def test_a_tensor_without_an_array_form_fails_whoever_wants_it(tmp_path, make):
    make(tmp_path)
    for reading in (
        lambda: tensor_io.load(tmp_path),
        lambda: tensor_io.load(tmp_path, names="odd"),
        lambda: tensor_io.load(tmp_path, names=re.compile("d")),
        lambda: dict(tensor_io.open(tmp_path)),
        lambda: tensor_io.load_variable(tmp_path, "odd"),
        lambda: tensor_io.load(tmp_path, into={}),
        lambda: tensor_io.convert(tmp_path, tmp_path / "out/c"),
    ):
        with pytest.raises(errors.UnimplementedError, match="'odd'.*no array form; `names=`"):
            reading()
    for into in ({"x": np.zeros_like(X)}, {"x": np.zeros_like(X), "odd": np.zeros(4)}):
        with pytest.raises(errors.InvalidArgumentError, match="'odd'"):
            tensor_io.load(tmp_path, into=into)
    assert_same(tensor_io.load(tmp_path, names="x"), {"x": X})
    assert_same(tensor_io.load(tmp_path, names="x", into={"x": np.zeros_like(X)}), {"x": X})


def test_a_variant_that_is_named_is_an_error():
    with pytest.raises(errors.UnimplementedError, match="variant"):
        tensor_io.load(prefix_of("variant_iterator"), names="iterator/.ATTRIBUTES/ITERATOR_STATE")


@pytest.mark.parametrize(
    ("make", "is_read"),
    [(with_float6, True), (with_objects, True), (with_a_meta_tensor, False), (with_a_later_type, False)],
)
def test_verify_passes_only_what_it_has_read(tmp_path, make, is_read):
    make(tmp_path)
    report = tensor_io.verify(tmp_path)
    assert (report.ok, list(report.unread)) == (is_read, [] if is_read else ["odd"])
    in_this_process("verify", tmp_path, code=0 if is_read else 1)
    assert "1 not read" in str(tensor_io.verify(tmp_path, finite=True))


def test_verify_checks_the_members_of_an_npz_that_it_cannot_load(tmp_path):
    with_objects(tmp_path)
    with zipfile.ZipFile(path := tmp_path / "m.npz", "a") as archive:
        archive.writestr("notes.txt", "a long enough line of text")
    for text in (b"_reconstruct", b"line of text"):
        flip_bit(path, read(path).index(text))
    assert list(tensor_io.verify(path).damaged) == ["odd", "notes.txt"]


def make_set(directory, kind, omit=()):
    """Of the shards (a), (b, c) and (d)."""
    shards = {"a": 1, "b": 2, "c": 2, "d": 3}
    suffix = "bin" if kind == "torch" else "safetensors"
    index = directory / f"model.{suffix}.index.json"
    if kind == "ours":
        state = {name: X if number == 2 else np.tile(X, 2) for name, number in shards.items()}
        tensor_io.save(directory / "model.safetensors", state, max_shard_size=2 * X.nbytes)
        content = json.loads(read(index))
    else:
        content = {"weight_map": {name: f"model-0000{n}-of-00003.{suffix}" for name, n in shards.items()}}
        for file in set(content["weight_map"].values()):
            held = [name for name, home in content["weight_map"].items() if home == file]
            if kind == "torch":
                write(directory / file, torch_zip(dict.fromkeys(held, tensor())))
            else:
                tensor_io.save(directory / file, dict.fromkeys(held, X))
    content["weight_map"] = {name: file for name, file in content["weight_map"].items() if name not in omit}
    write(index, json.dumps(content))
    return index


@pytest.mark.parametrize("kind", ["ours", "theirs", "torch"])
@pytest.mark.parametrize(("omit", "number"), [("a", 1), ("d", 3)])
def test_an_index_that_omits_a_shard(tmp_path, kind, omit, number):
    index = make_set(tmp_path, kind, omit)
    for reading in (
        lambda: tensor_io.load(index),
        lambda: tensor_io.load(index, names=re.compile("[ad]$")),
        lambda: tensor_io.load(index, subtree="b"),
        lambda: dict(tensor_io.open(index)),
        lambda: tensor_io.convert(index, tmp_path / "out/c"),
    ):
        with pytest.raises(errors.DataLossError, match=f"omits the shard model-0000{number}-of-00003"):
            reading()
    assert_same(tensor_io.load(index, names=["b", "c"]), {"b": X, "c": X})
    assert "omits the shard" in in_this_process("verify", index, code=1).stdout


def test_a_copy_does_not_make_such_a_set_look_whole(tmp_path):
    make_set(tmp_path, "theirs", "d")
    with pytest.raises(errors.DataLossError, match="omits the shard"):
        tensor_io.copy(tmp_path / "model.safetensors", tmp_path / "new.safetensors")
    assert not list(tmp_path.glob("new*"))


@pytest.mark.parametrize("kind", ["ours", "theirs", "torch"])
def test_an_index_that_omits_a_tensor(tmp_path, kind):
    index = make_set(tmp_path, kind, "c")
    assert list(tensor_io.verify(index).damaged) == ["c"]
    assert_same(tensor_io.load(index, names=re.compile("b")), {"b": X})
    if kind == "torch":
        assert_same(tensor_io.load(index), dict.fromkeys("abcd", X))
        return
    for names in (None, "c", re.compile("[bc]")):
        with pytest.raises(errors.DataLossError, match="omits tensor 'c', which model-00002-of-00003"):
            tensor_io.load(index, names=names)


@on("http")
def test_an_omitted_tensor_is_noticed_when_its_shard_is_opened_late(store, tmp_path):
    (local := tmp_path / "local").mkdir()
    index = make_set(local, "ours", "c")
    store.fill({file.name: file.read_bytes() for file in local.iterdir()})
    url = store.url(index.name)
    assert_same(tensor_io.load(url, names="b"), {"b": X})
    for reading in (lambda: dict(tensor_io.open(url)), lambda: tensor_io.load(url, names=re.compile("[bc]"))):
        with pytest.raises(errors.DataLossError, match="omits tensor 'c'"):
            reading()


@pytest.mark.parametrize(("kind", "suffix"), [("theirs", "safetensors"), ("torch", "bin")])
def test_one_shard_gives_its_own_tensors_and_says_of_what(tmp_path, kind, suffix):
    with open_reader(make_set(tmp_path, kind)) as reader:
        assert reader.part_of is None
    with pytest.warns(tensor_io.CheckpointWarning, match="one of 3 shards"):
        reader = open_reader(tmp_path / f"model-00002-of-00003.{suffix}")
    with reader:
        assert (reader.part_of, list(reader.specs)) == (f"model.{suffix}", ["b", "c"])


def write_tensors(path, names):
    if path.suffix == ".safetensors":
        tensor_io.save(path, dict.fromkeys(names, X), durable=False)
    else:
        write(path, torch_zip(dict.fromkeys(names, tensor())))


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
@pytest.mark.parametrize(("listed", "other"), [("0", "1"), ("1", "0"), ("09", "10")])
def test_an_omitted_shard_whose_name_has_no_count(tmp_path, suffix, listed, other):
    def verified(held, **metadata):
        write_tensors(tmp_path / f"model-{other}.{suffix}", held)
        write(index, json.dumps({"metadata": metadata, "weight_map": {"a": f"model-{listed}.{suffix}"}}))
        return tensor_io.verify(index)

    index = tmp_path / f"model.{suffix}.index.json"
    write_tensors(tmp_path / f"model-{listed}.{suffix}", "a")
    assert verified("ab", total_size=999)  # another model, or left over from an earlier save
    assert verified("b", total_size=X.nbytes)
    assert not verified("b") and not verified("b", total_size=2 * X.nbytes)
    with pytest.raises(errors.DataLossError, match=f"omits the shard model-{other}"):
        tensor_io.load(index)


@pytest.mark.parametrize("suffix", ["safetensors", "pt"])
@pytest.mark.parametrize("stem", ["ckpt_epoch_010_of_100", "ckpt_01000_of_50000", "ckpt-001-of-003"])
def test_other_numbers_make_a_shard_only_beside_an_index(tmp_path, stem, suffix):
    write_tensors(path := tmp_path / f"{stem}.{suffix}", "a")
    assert tensor_io.convert(path, tmp_path / "out/whole").written == ["a"]
    write(tmp_path / f"{re.split(r'[-_]0', stem)[0]}.{suffix}.index.json", json.dumps({"weight_map": {"a": path.name}}))
    with pytest.warns(tensor_io.CheckpointWarning), pytest.raises(errors.FailedPreconditionError, match="one shard"):
        tensor_io.convert(path, tmp_path / "out/part")


def test_an_array_of_an_npy_with_damaged_magic_is_lost(tmp_path):
    with (path := tmp_path / "a.npy").open("wb") as file:
        np.save(file, X), np.save(file, X + 1)
    flip_bit(path, read(path).rindex(b"NUMPY"))
    with pytest.raises(errors.DataLossError, match="magic bytes are damaged"):
        tensor_io.load(path)
    assert list(tensor_io.verify(path).damaged) == ["1"]


def test_every_array_of_an_npy_comes(tmp_path):
    with (path := tmp_path / "a.npy").open("wb") as file:
        np.save(file, X), np.save(file, X + 1)
    assert_same(tensor_io.load(path), [X, X + 1])
    write(path, read(path) + b"pad")
    with pytest.warns(tensor_io.CheckpointWarning, match="the 3 bytes after its last array"):
        assert_same(tensor_io.load(path), [X, X + 1])
    with pytest.warns(tensor_io.CheckpointWarning):
        report = tensor_io.verify(path)
    assert not report and list(report.unread) == ["the 3 bytes after its last array"]
