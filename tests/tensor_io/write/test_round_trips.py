"""What is saved comes back, in every format and on every store; what cannot is refused first."""

import collections
import dataclasses
import gc
import io
import json
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

import tensor_io
from filesystems import errors
from tests.support.checkpoints import FORMAT_NAMES, assert_same, in_any_generation, layouts, sample, state_at
from tests.support.helpers import environment, names, python, read
from tests.support.internals import dtypes
from tests.support.stores import READ_ONLY, WRITABLE, on

NOT_IN_SAFETENSORS = {"string", "complex128", "float8_e4m3b11fnuz", "int4", "uint4", "int2", "uint2"}


@pytest.mark.parametrize("name", FORMAT_NAMES)
@pytest.mark.parametrize("dtype", [dtype for dtype in dtypes.BY_NAME.values() if dtype.has_values], ids=str)
def test_each_dtype_round_trips_or_is_refused(tmp_path, name, dtype):
    array = sample(dtype.name, (3, 6))
    refused = {
        "ckpt": dtype.name == "float8_e8m0fnu",
        "model.safetensors": dtype.name in NOT_IN_SAFETENSORS,
        "arrays.npz": dtype.from_ml_dtypes or dtype.name == "string",
    }
    if refused[name]:
        with pytest.raises(
            errors.InvalidArgumentError, match=f"'deep/x' has dtype {dtype}.*(bundle|safetensors|npz) can"
        ):
            tensor_io.save(tmp_path / "new" / name, {"fine": np.ones(3), "deep": {"x": array}})
        assert names(tmp_path) == []
    else:
        tensor_io.save(tmp_path / name, {"x": array, "t": array.T})
        assert_same(tensor_io.load(tmp_path / name), {"x": array.view(dtype.numpy), "t": array.view(dtype.numpy).T})


@pytest.mark.parametrize(
    ("array", "holders"),
    [
        (np.array(["é", "abc"]), ("ckpt", "arrays.npz")),
        (np.array([b"a", b"bc"]), ("ckpt", "arrays.npz")),
        (np.array(["é", ""], object), ("ckpt",)),
        *([(np.array(["é", ""], "T"), ("ckpt",))] if hasattr(np.dtypes, "StringDType") else []),  # NumPy 2
        (np.array(["2026-01-02"], "M8[D]"), ("arrays.npz",)),
        (np.array([(1, 2.5)], [("é日", "i2"), ("b", "f8")]), ("arrays.npz",)),
        (np.array([1, None], object), ()),
    ],
)
@pytest.mark.parametrize("name", FORMAT_NAMES)
def test_numpys_other_types(tmp_path, name, array, holders):
    if name in holders:
        tensor_io.save(tmp_path / name, {"x": array})
        assert_same(tensor_io.load(tmp_path / name), {"x": array})
    else:
        with pytest.raises(errors.InvalidArgumentError, match="'x'"):
            tensor_io.save(tmp_path / name, {"x": array})


@layouts
@pytest.mark.sweep(2)
def test_any_memory_layout_keeps_its_values(tmp_path, name, options):
    base = np.arange(3_000_000, dtype=np.float32).reshape(30, 100, 1000)
    state = {
        "large": base,
        "transposed": base.transpose(2, 0, 1),
        "strided": base[::-2, 3, ::7],
        "broadcast": np.broadcast_to(np.arange(5), (4, 5)),
        "big-endian": np.arange(6, dtype=">c8"),
        "0-d": np.array(1.5),
        "scalar": np.int16(7),
        "empty": np.zeros((3, 0, 2)),
        "matrix": np.eye(2).view(np.recarray),
        "tied": base,
    }
    tensor_io.save(tmp_path / name, state, **options)
    wanted = {key: np.array(value, value.dtype.newbyteorder("="), subok=False) for key, value in state.items()}
    assert_same(tensor_io.load(tmp_path / name), wanted)


keys = st.sampled_from(["a", "b", "a/b", "0", "", "a~2", "__metadata__", "é\n"]) | st.integers(-1, 1)
arrays = numpy_strategies.arrays(
    st.sampled_from(["?", "i1", "u2", "i8", "f2", "f4", "f8", "c8"]),
    numpy_strategies.array_shapes(min_dims=0, min_side=0),
)
plain = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()) | st.binary()
states = st.recursive(
    arrays | plain,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
    max_leaves=12,
)


@layouts
@given(states, st.dictionaries(keys, plain))
@pytest.mark.sweep(2)
def test_random_states(name, options, state, metadata):
    path = f"memory://random-states/{name}"
    tensor_io.save(path, state, metadata=metadata, **options)
    assert_same(tensor_io.load(path), state)
    assert_same(tensor_io.open(path).metadata, metadata)


def test_only_names_that_collide_are_escaped(tmp_path):
    x = np.ones(1)
    tensor_io.save(tmp_path / "c", {"a": {"b": x}, "a/b": x, "l": [x, {"k.1": x}], 0: x, "0": x, "step": 3})
    assert list(tensor_io.open(tmp_path / "c")) == ["a/b", "a/b~2", "l/0", "l/1/k.1", "0", "0~2"]


@layouts
def test_a_flat_dict_stays_flat_and_in_order(tmp_path, name, options):
    state = collections.OrderedDict(
        (key, np.ones(size, dtype)) for key, size, dtype in [("z/y", 9, "i1"), ("a", 9, "f8")]
    )
    tensor_io.save(tmp_path / name, state, **options)
    assert list(tensor_io.load(tmp_path / name)) == ["z/y", "a"]


def test_a_numpy_generator_resumes(tmp_path):
    for kind in (np.random.PCG64, np.random.MT19937, np.random.Philox):
        original, resumed = np.random.Generator(kind(1)), np.random.Generator(kind(2))
        tensor_io.save(tmp_path / "c", original.bit_generator.state)
        resumed.bit_generator.state = tensor_io.load(tmp_path / "c")
        assert resumed.random() == original.random()


looped = []
looped.append(looped)


@pytest.mark.parametrize(
    ("state", "options", "message"),
    [
        ({"a": [1, {"b": object()}]}, {}, "'a/1/b' is a object.*register_type"),
        ({"a": {range(2): 3}}, {}, r"key range\(0, 2\) in 'a'"),
        ({"m": np.ma.array([1], mask=[True])}, {}, "'m' is a MaskedArray"),
        ({"d": np.sum}, {}, "'d' is a"),
        ({"\ud800": np.ones(1)}, {}, "not valid Unicode"),
        (looped, {}, "contains itself"),
        ({}, {"metadata": {"k": np.ones(2)}}, "metadata 'k'"),
        ({}, {"format": "hdf5"}, "format must be"),
        ({}, {"max_shard_size": "big"}, "not a size"),
        ({}, {"compress": True}, "npz"),
        ({}, {"progress": "yes"}, "progress"),
    ],
)
def test_bad_input_is_refused_and_the_old_checkpoint_stays(tmp_path, state, options, message):
    tensor_io.save(tmp_path / "c", state_at(1))
    with pytest.raises(errors.InvalidArgumentError, match=message):
        tensor_io.save(tmp_path / "c", state, **options)
    assert_same(tensor_io.load(tmp_path / "c"), state_at(1))


@pytest.mark.parametrize("suffix", [".pt", ".PTH", ".h5", ".keras", ".pkl"])
def test_another_formats_suffix_is_refused(tmp_path, suffix):
    with pytest.raises(errors.InvalidArgumentError, match="safetensors"):
        tensor_io.save(tmp_path / f"model{suffix}", {})


@on(*WRITABLE)
@layouts
def test_on_every_store(store, name, options):
    path = store.url(f"new/parents [1]/{name}")
    tensor_io.save(path, state_at(1), **options)
    first_files = names(store.url("new/parents [1]"))
    tensor_io.save(path, state_at(2), **options)
    assert in_any_generation(names(store.url("new/parents [1]"))) == in_any_generation(first_files)
    with pytest.raises(errors.AlreadyExistsError):
        tensor_io.save(path, state_at(3), overwrite=False, **options)
    assert_same(tensor_io.load(store.url("new/parents [1]")), state_at(2))


@on("s3", "minio", "gcs", "azure", "sftp")
@pytest.mark.parametrize("name", FORMAT_NAMES)
def test_larger_than_one_request(store, name):
    state = {"large": sample("float32", (9, 1 << 20)), "small": np.arange(3)}
    tensor_io.save(store.url(name), state)
    assert_same(tensor_io.load(store.url(name)), state)


@on(*READ_ONLY)
@layouts
def test_from_read_only_stores(store, name, options, tmp_path):
    tensor_io.save(tmp_path / name, state_at(1), **options)
    store.fill({f"d/{file}": read(tmp_path / file) for file in names(tmp_path)})
    for path in (f"d/{name}", "d"):
        assert_same(tensor_io.load(store.url(path)), state_at(1))
    with pytest.raises(errors.UnimplementedError):
        tensor_io.save(store.url(name), {})


def test_replacing_across_formats_and_shard_counts_leaves_nothing_stale(tmp_path):
    (tmp_path / "c.data-notes").write_text("somebody's")
    for step, (options, files) in enumerate(
        [
            ({"max_shard_size": 96}, 4),
            ({}, 2),
            ({"format": "safetensors", "max_shard_size": 96}, 4),
            ({"format": "npz"}, 1),
            ({"format": "safetensors", "max_shard_size": 110}, 3),
            ({"format": "safetensors"}, 1),
            ({}, 2),
        ]
    ):
        tensor_io.save(tmp_path / "c", state_at(step), **options)
        assert_same(tensor_io.load(tmp_path / "c"), state_at(step))
        assert len(names(tmp_path)) == files + 1


def test_a_model_directory(tmp_path):
    tensor_io.save(f"{tmp_path}/m/", state_at(1), format="safetensors", max_shard_size="110B")
    shards = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    assert names(tmp_path / "m") == [*shards, "model.safetensors.index.json"]
    index = json.loads(read(tmp_path / "m/model.safetensors.index.json"))
    assert (index["metadata"]["total_size"], sorted(set(index["weight_map"].values()))) == (204, shards)
    for path in ("m", "m/model.safetensors", "m/model.safetensors.index.json"):
        assert_same(tensor_io.load(tmp_path / path), state_at(1))
    with pytest.raises(errors.FailedPreconditionError, match="is a directory"):
        tensor_io.save(tmp_path / "m", state_at(1))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_numpy_judges_npz(tmp_path, save):
    state = {"f": np.asfortranarray(sample("int32", (4, 5, 6))), "b": np.arange(4, dtype=">i4"), "s": np.array("é")}
    save(tmp_path / "theirs.npz", pickled=np.array([{}]), **state)
    wanted = state | {"b": np.arange(4, dtype="i4")}
    with pytest.raises(errors.UnimplementedError, match="'pickled'"):
        tensor_io.load(tmp_path / "theirs.npz")
    assert_same(tensor_io.load(tmp_path / "theirs.npz", names=list(state)), wanted)
    compress = save is np.savez_compressed
    tensor_io.convert(tmp_path / "theirs.npz", tmp_path / "ours.npz", names=list(state), compress=compress)
    assert_same(dict(np.load(tmp_path / "ours.npz")), wanted)


@pytest.mark.full
def test_npz_over_4_gib(tmp_path):
    huge = np.broadcast_to(np.arange(1 << 20, dtype=np.float32), (1025, 1 << 20))
    tensor_io.save(tmp_path / "a.npz", {"huge": huge, "after": np.arange(3)}, durable=False)
    assert np.load(tmp_path / "a.npz")["after"].tolist() == [0, 1, 2]
    assert tensor_io.open(tmp_path / "a.npz").read("huge", np.s_[-1, -2:]).tolist() == [(1 << 20) - 2, (1 << 20) - 1]
    assert tensor_io.verify(tmp_path / "a.npz").verified == ["huge", "after"]
    (tmp_path / "a.npz").unlink()


@layouts
def test_a_loaded_tensor_keeps_no_other_alive(tmp_path, name, options):
    tensor_io.save(tmp_path / name, {"a": np.ones(3), "b": np.ones(1 << 20)}, **options)
    gc.disable()
    try:
        loaded = tensor_io.load(tmp_path / name)
        other = weakref.ref(loaded.pop("b"))
        assert loaded["a"].base is None and other() is None
    finally:
        gc.enable()


def test_no_framework_is_imported_unless_used(tmp_path):
    tensor_io.save(tmp_path / "bf16", {"x": sample("bfloat16")})
    code = """
        import sys, numpy, tensor_io
        tensor_io.save("c", {"a": [numpy.ones(2)]}), tensor_io.load("c"), tensor_io.convert("bf16", "m.safetensors")
        tensor_io.verify("bf16"), repr(tensor_io.open("bf16"))
        print({"torch", "jax", "dask", "tensorflow", "ml_dtypes", "rich", "click", "fsspec", "env"} & set(sys.modules))
    """
    assert python(code, cwd=tmp_path, env=environment()).stdout == "set()\n"


@layouts
def test_progress(tmp_path, name, options, capsys):
    calls = []
    state = {"a": np.ones(3 << 20), "b": np.ones(5)}
    for action in (
        lambda progress: tensor_io.save(tmp_path / name, state, progress=progress, **options),
        lambda progress: tensor_io.load(tmp_path / name, progress=progress),
        lambda progress: tensor_io.load(tmp_path / name, into=state, progress=progress),
        lambda progress: tensor_io.verify(tmp_path / name, progress=progress),
    ):
        calls.clear()
        action(lambda *counts: calls.append(counts))
        total = (24 << 20) + 40
        assert calls == sorted(calls) and len(calls) > 2 and (calls[0], calls[-1]) == ((0, total), (total, total))
    tensor_io.load(tmp_path / name, progress=True)
    assert "100% of 25.2 MB" in capsys.readouterr().err


@pytest.mark.posix
def test_a_bar_shows_a_name_as_text_on_one_line(tmp_path, capsys):
    tensor_io.save(tmp_path / "[red]\x1b[2J\n", {"x": np.ones(1000)}, progress=True)
    *_, last = capsys.readouterr().err.split("\r")
    assert last.startswith(r"saving [red]\x1b[2J\n ") and "100% of 8.0 kB" in last and last.count("\n") == 1


def test_a_bar_needs_only_ascii_and_no_width(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "0")
    monkeypatch.setattr("sys.stderr", stderr := io.TextIOWrapper(io.BytesIO(), "ascii"))
    tensor_io.save(tmp_path / ("long" * 20), {"x": np.ones(1000)}, progress=True)
    assert b"... [####################] 100% of 8.0 kB" in stderr.buffer.getvalue()


def test_repr(tmp_path):
    tensor_io.save(tmp_path / "c", {"<b>\x1b": np.ones((2, 3), "f4")})
    with tensor_io.open(tmp_path / "c") as ckpt:
        assert repr(ckpt) == f"<Checkpoint {str(tmp_path / 'c')!r}: bundle, 1 tensors, 6 values, 24 B>"
        assert r"<td>&lt;b&gt;\x1b</td><td>float32</td><td>[2, 3]</td>" in ckpt._repr_html_()
    with pytest.raises(errors.FailedPreconditionError, match="closed"):
        ckpt["<b>\x1b"]


@dataclasses.dataclass(frozen=True)
class Model:
    weight: np.ndarray
    rate: float


Pair = collections.namedtuple("Pair", "first second")


@layouts
def test_objects_with_fields_come_back_as_dicts_or_through_into(tmp_path, name, options):
    tensor_io.save(tmp_path / name, Pair(Model(np.ones(2), 0.5), [Pair(1, 2)]), **options)
    wanted = {"first": {"weight": np.ones(2), "rate": 0.5}, "second": [{"first": 1, "second": 2}]}
    assert_same(tensor_io.load(tmp_path / name), wanted)
    result = tensor_io.load(tmp_path / name, into=Pair(Model(weight := np.zeros(2), 0.0), [Pair(0, 0)]))
    assert (type(result), type(result.first), type(result.second[0])) == (Pair, Model, Pair)
    assert result.first.weight is weight and (weight.tolist(), result.first.rate, result.second) == (
        [1, 1],
        0.5,
        [(1, 2)],
    )
