"""Files as other tools write them are read, or refused for what they are. DATA_LOSS is for proven damage."""

import io
import json
import zipfile

import numpy as np
import pytest

import tensor_io
from filesystems import errors
from tensor_io import CheckpointWarning, Shard
from tensor_io.distributed import Group, MemoryStore
from tests.support.checkpoints import assert_same, state_at
from tests.support.helpers import flip_bit, names, read, symlink, write
from tests.support.internals import dtypes, limits, raw_bundles, state_file

X = np.arange(100, dtype=np.uint8)
pytestmark = pytest.mark.filterwarnings("error", "ignore:Stored array in format", "ignore:Duplicate name")


def npy(array):
    np.save(content := io.BytesIO(), array)
    return content.getvalue()


def write_zip(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members:
            archive.writestr(name, data)


def write_safetensors(path, tensors, metadata=None, padding=""):
    header = {
        name: {"dtype": dtype, "shape": [100], "data_offsets": [100 * n, 100 * n + 100]}
        for n, (name, dtype) in enumerate(tensors.items())
    }
    text = (padding + json.dumps(header | ({"__metadata__": metadata} if metadata else {})) + padding).encode()
    write(path, len(text).to_bytes(8, "little") + text + X.tobytes() * len(tensors))


def header_of(path):
    data = read(path)
    return json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])


def records(fields):
    return np.ones(2, [(f"{number:032}", "f4") for number in range(fields)])


@pytest.mark.parametrize("other", ["meta.json", "__MACOSX/._x.npy", "data.pkl", "empty"])
def test_an_npz_with_a_member_that_is_no_array(tmp_path, other):
    write_zip(tmp_path / "a.npz", [("x.npy", npy(X)), (other, b"" if other == "empty" else b'{"epoch": 3}')])
    with pytest.warns(CheckpointWarning, match=f"left out '{other.removesuffix('.npy')}'"):
        assert_same(tensor_io.load(tmp_path / "a.npz"), {"x": X})
    assert tensor_io.verify(tmp_path / "a.npz").ok


def test_a_zip_without_arrays_is_no_checkpoint(tmp_path):
    write_zip(tmp_path / "photos.zip", [("cat.jpg", b"JFIF")])
    with pytest.raises(errors.InvalidArgumentError, match="holds no arrays"):
        tensor_io.load(tmp_path / "photos.zip")


def test_of_two_members_of_one_name_the_last_counts_as_in_numpy(tmp_path):
    write_zip(tmp_path / "a.npz", [("x.npy", npy(X[:3])), ("x.npy", npy(X))])
    assert_same(tensor_io.load(tmp_path / "a.npz"), dict(np.load(tmp_path / "a.npz")))


@pytest.mark.parametrize("compression", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_every_compression_that_numpy_reads(tmp_path, compression):
    state = {"zeros": np.zeros(5 << 20, np.uint8), "noise": np.random.default_rng(0).random(9999), "none": X[:0]}
    write_zip(tmp_path / "a.npz", [(f"{name}.npy", npy(array)) for name, array in state.items()], compression)
    assert_same(tensor_io.load(tmp_path / "a.npz"), state)
    flip_bit(tmp_path / "a.npz", 50_000)
    assert list(tensor_io.verify(tmp_path / "a.npz").damaged) == ["noise"]


def with_later_compression(path):
    write_zip(path, [("odd.npy", npy(X)), ("x.npy", npy(X))])
    data = bytearray(read(path))
    data[8] = data[data.index(b"PK\1\2") + 10] = 93  # Zstandard
    write(path, data)


@pytest.mark.parametrize(
    "make",
    [
        with_later_compression,
        lambda path: np.savez(path, odd=records(6000), x=X),
        lambda path: np.savez_compressed(path, odd=records(6000), x=X),
        lambda path: write_zip(path, [("odd.npy", npy(X).replace(b"|u1", b"<f1")), ("x.npy", npy(X))]),
    ],
    ids=["compression", "header", "deflated header", "dtype"],
)
def test_an_array_that_is_beyond_us_spoils_only_itself(tmp_path, make):
    make(tmp_path / "a.npz")
    assert_same(tensor_io.load(tmp_path / "a.npz", names="x"), {"x": X})
    assert tensor_io.verify(tmp_path / "a.npz").unverified == ["odd"]
    for use in (tensor_io.load, lambda path: tensor_io.convert(path, tmp_path / "b.npz")):
        with pytest.raises(errors.UnimplementedError, match="tensor 'odd' cannot be read"):
            use(tmp_path / "a.npz")


@pytest.mark.parametrize("compress", [False, True])
def test_structured_dtypes_of_many_fields_pass_to_and_from_numpy(tmp_path, compress):
    (np.savez_compressed if compress else np.savez)(tmp_path / "a.npz", table=records(2000))
    tensor_io.convert(tmp_path / "a.npz", tmp_path / "b.npz", compress=compress)
    assert_same(np.load(tmp_path / "b.npz", max_header_size=1 << 20)["table"], records(2000))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed, lambda path, **state: tensor_io.save(path, state)])
@pytest.mark.parametrize(
    "fields",
    [
        [("a", ">i4"), ("b", "<i4")],
        [("a", ">i4", 2), ("b", "<i4")],
        [("a", [("c", ">f8"), ("d", "<i2")]), ("b", ">U2")],
    ],
)
def test_structured_dtypes_of_mixed_byte_order(tmp_path, save, fields):
    table = np.zeros((2, 3), fields, order="F")
    table["a"], table["b"] = 1, np.arange(6).reshape(2, 3)
    save(tmp_path / "a.npz", table=table)
    with tensor_io.open(tmp_path / "a.npz") as ckpt:
        filled = tensor_io.load(tmp_path / "a.npz", into={"table": np.zeros((2, 3), fields)})["table"]
        assert (ckpt["table"] == table).all() and (ckpt.read("table", 1) == table[1]).all() and (filled == table).all()


@pytest.mark.parametrize("padding", [" ", "\n" + " " * 40, "\t\r"])
def test_a_padded_header(tmp_path, padding):
    write_safetensors(tmp_path / "weights", {"x": "U8"}, padding=padding)
    assert_same(tensor_io.load(tmp_path / "weights"), {"x": X})


def test_a_dtype_from_the_future_spoils_only_its_tensor(tmp_path):
    write_safetensors(tmp_path / "m.safetensors", {"future": "F3_E1M1", "x": "U8"})
    assert_same(tensor_io.load(tmp_path / "m.safetensors", names="x"), {"x": X})
    with tensor_io.open(tmp_path / "m.safetensors") as ckpt:
        assert ckpt.info("future") == ("future", "unknown(F3_E1M1)", (100,), 100)
        with pytest.raises(errors.UnimplementedError, match="F3_E1M1"):
            ckpt["future"]


def write_set(directory, index, shard, **more):
    homes = {"a": shard.format(1), "b": shard.format(2), "draft": shard.format(2)}
    write_safetensors(directory / shard.format(1), {"a": "U8"})
    write_safetensors(directory / shard.format(2), {"b": "U8", "draft": "U8"}, {"licence": "MIT"})
    if index:
        write(directory / index, json.dumps({"weight_map": homes} | more))


@pytest.mark.parametrize(
    ("name", "index", "shard"),
    [
        ("model.safetensors", "model.safetensors.index.json", "model-0000{}-of-000002.safetensors"),
        ("model.safetensors", "model.safetensors.index.json", "model.safetensors-0000{}-of-00002.safetensors"),
        ("model.safetensors", "model.safetensors.index.json", "model-{}-of-2.safetensors"),
        ("model.safetensors", "model.safetensors.index.json", "./part{}.safetensors"),
        ("model.fp16.safetensors", "model.safetensors.index.fp16.json", "model.fp16-0000{}-of-00002.safetensors"),
        ("unet.fp16.safetensors", "unet.safetensors.fp16.index.json", "unet-0000{}-of-00002.fp16.safetensors"),
        ("model.fp16.safetensors", "model.fp16.safetensors.index.json", "model.fp16-0000{}-of-00002.safetensors"),
    ],
)
def test_every_spelling_of_hugging_faces_index(tmp_path, name, index, shard):
    write_set(tmp_path, index, shard)
    for path in (tmp_path, tmp_path / index, tmp_path / name):
        assert_same(tensor_io.load(path), {"a": X, "b": X, "draft": X})


@pytest.mark.parametrize(
    ("index", "content"),
    [
        ("pytorch_model.bin.index.json", {"weight_map": {"a": "model-00001-of-00001.pkl"}}),
        ("words.index.json", {"cat": 0}),
    ],
)
def test_an_index_of_something_else_is_not_damaged(tmp_path, index, content):
    write(tmp_path / index, json.dumps(content))
    with pytest.raises(errors.InvalidArgumentError, match=index):
        tensor_io.load(tmp_path / index)


SHARD = "model-0000{}-of-00002.safetensors"


@pytest.mark.parametrize("shard", [SHARD, "model-{}-of-2.safetensors", "model_0000{}_of_00002.safetensors"])
def test_a_shard_does_not_pass_for_the_model(tmp_path, shard):
    write_set(tmp_path, None, shard)
    (tmp_path / shard.format(2)).unlink()
    with pytest.warns(CheckpointWarning, match="one of 2 shards"):
        assert list(tensor_io.load(tmp_path / shard.format(1))) == ["a"]
    with pytest.raises(errors.NotFoundError, match="model.safetensors.index.json is missing"):
        tensor_io.load(tmp_path)


def test_a_link_into_a_cache_that_was_emptied_is_called_that(tmp_path):
    write_set(tmp_path, "model.safetensors.index.json", SHARD)
    for name in (SHARD.format(2), "model.safetensors.index.json"):
        (tmp_path / name).unlink()
        symlink(tmp_path / name, "../blobs/5e1f")
        with pytest.raises(errors.NotFoundError, match=f"{name}.* is a link to .*blobs/5e1f"):
            tensor_io.load(tmp_path)


@pytest.mark.parametrize("max_shard_size", [None, 100])
def test_a_conversion_shows_text_metadata_to_other_readers(tmp_path, max_shard_size):
    text = {"template": "a\tb\r\n\xa0\x1b", "tensorenv_note": "kept"}
    write_set(tmp_path, "model.safetensors.index.json", SHARD, metadata={"total_size": 300, **text})
    report = tensor_io.convert(tmp_path, tmp_path / "out/m.safetensors", max_shard_size=max_shard_size)
    for file in report.files:
        found = json.loads(read(file))["metadata"] if file.endswith(".json") else header_of(file)["__metadata__"]
        assert found.items() >= (text | {"licence": "MIT"}).items()


@pytest.mark.parametrize("record", [b"[]," * 5_000_000, b" " * 140_000_000], ids=["values", "bytes"])
def test_extras_that_inflate_hugely_are_refused(tmp_path, record):
    write_zip(tmp_path / "a.npz", [("__tensorenv__.json", b'{"version":1,"x":[%b[]]}' % record)], zipfile.ZIP_DEFLATED)
    with pytest.raises(errors.ResourceExhaustedError, match="extras inflate to .*limit"):
        tensor_io.open(tmp_path / "a.npz")


def test_headers_that_inflate_hugely_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "INFLATED_HEADER_BYTES", 100_000)
    np.savez_compressed(tmp_path / "a.npz", **{f"t{n}": records(1000 + n)[:0] for n in range(9)})
    with pytest.raises(errors.ResourceExhaustedError, match="headers inflate"):
        tensor_io.open(tmp_path / "a.npz")
    state = {f"t{n}": records(1000 + n) for n in range(9)}
    tensor_io.save(tmp_path / "a.npz", state, compress=True)
    assert_same(tensor_io.load(tmp_path / "a.npz"), state)


def test_the_checkpoint_file_has_a_limit_that_its_writer_keeps(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "STATE_FILE_BYTES", 120)
    assert state_file.parse(state_file.encode(["a", "b", "c", "d"])) == ("d", ["c", "d"])
    write(tmp_path / "checkpoint", b'model_checkpoint_path: "a"\n' * 9)
    with pytest.raises(errors.ResourceExhaustedError, match="above the limit of 120"):
        tensor_io.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "options", "limit"),
    [
        ("c", {}, "INDEX_BYTES"),
        ("a.npz", {}, "INDEX_BYTES"),
        ("m.safetensors", {}, "HEADER_BYTES"),
        ("m.safetensors", {"max_shard_size": 1}, "HEADER_BYTES"),
    ],
)
def test_extras_past_the_readers_limit_are_not_committed(tmp_path, monkeypatch, name, options, limit):
    monkeypatch.setattr(limits, limit, 5000)
    tensor_io.save(tmp_path / name, state_at(1), **options)
    files = names(tmp_path)
    with pytest.raises(errors.InvalidArgumentError, match=f"{name}.*above the limit of 5000"):
        tensor_io.save(tmp_path / name, state_at(2) | {"replay": bytes(5000)}, **options)
    assert names(tmp_path) == files
    assert_same(tensor_io.load(tmp_path / name), state_at(1))


def test_extras_that_would_inflate_too_far_are_written_plain(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "INFLATED_VALUES", 1000)
    tensor_io.save(tmp_path / "a.npz", {"history": [0] * 99_999}, compress=True)
    assert tensor_io.load(tmp_path / "a.npz") == {"history": [0] * 99_999}


def add_huge_slice(path):
    writer = raw_bundles.BundleWriter(path)
    writer.add("x", dtypes.named("uint8"), X.reshape(1, -1), f"{1 << 62} 100 0,1:-")
    writer.finish()


@pytest.mark.parametrize(
    "save",
    [
        lambda at: tensor_io.save(at / "a.npz", {"x": records(6000)}),
        lambda at: tensor_io.save(at / "a.npz", {"x": np.zeros(2, [("a", dtypes.named("bfloat16").numpy)])}),
        lambda at: tensor_io.save(
            at / "a.npz", {"x": np.zeros(2, {"names": ["a", "b"], "formats": ["i4", "i2"], "offsets": [0, 0]})}
        ),
        lambda at: tensor_io.save(at / "a::b.safetensors", state_at(1), max_shard_size=1),
        lambda at: tensor_io.save(at / "c", {"x": [Shard(X[:0], (9,), (0,))]}, group=Group(0, 1, MemoryStore())),
        lambda at: add_huge_slice(at / "c"),
    ],
    ids=["header", "ml_dtypes field", "overlapping fields", "shard name", "no part", "shape"],
)
def test_what_could_not_be_read_back_is_refused(tmp_path, save):
    with pytest.raises(errors.InvalidArgumentError):
        save(tmp_path)
    assert names(tmp_path) == []


@pytest.mark.parametrize("name", ["c.meta", "c.data-00000-of-00007"])
def test_a_bundle_named_like_a_part_of_another_is_itself(tmp_path, name):
    tensor_io.save(tmp_path / "c", state_at(1))
    tensor_io.save(tmp_path / name, state_at(2))
    assert_same(tensor_io.load(tmp_path / name), state_at(2))


def test_an_array_with_padding_after_it(tmp_path):
    write_zip(tmp_path / "a.npz", [("x.npy", npy(X) + bytes(28))])
    assert_same(tensor_io.load(tmp_path / "a.npz"), dict(np.load(tmp_path / "a.npz")))


def test_a_fold_is_no_shard(tmp_path):
    write_safetensors(tmp_path / "fold-1-of-5.safetensors", {"x": "U8"})
    assert_same(tensor_io.load(tmp_path), {"x": X})
