"""Partial reads, `into=` and `verify`."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

import tensor_io
from filesystems import errors
from tensor_io import Shard
from tests.support.checkpoints import FORMAT_NAMES, LAYOUTS, assert_same, layouts, prefix_of, sample, state_at
from tests.support.helpers import flip_bit, names, read
from tests.support.stores import on


@pytest.fixture(scope="module")
def readable(tmp_path_factory):
    """(checkpoint, name, values) for tensors that are stored in every way that there is."""
    directory = tmp_path_factory.mktemp("readable")
    state = {"wide": sample("int32", (7, 3, 3000)), "long": sample("int16", (700_000,)), "scalar": np.array(3)}
    np.savez(directory / "theirs.npz", fortran=np.asfortranarray(state["wide"]), swapped=state["wide"].astype(">i4"))
    paths = [
        directory / "theirs.npz",
        *map(prefix_of, ("slices", "max_shard_size", "slices_other_dtypes", "v1_sharded")),
    ]
    for layout, (name, options) in LAYOUTS.items():
        tensor_io.save(directory / layout / name, state, **options)
        paths.append(directory / layout / name)
    return [(ckpt, name, ckpt[name]) for ckpt in map(tensor_io.open, paths) for name in ckpt]


@given(st.data(), st.booleans())
def test_read_is_numpys_indexing(readable, data, verify):
    for ckpt, name, values in data.draw(st.lists(st.sampled_from(readable), min_size=8, max_size=8)):
        index = data.draw(numpy_strategies.basic_indices(values.shape, allow_newaxis=True))
        assert_same(ckpt.read(name, index, verify=verify), np.asarray(values[index], values.dtype))


@pytest.mark.parametrize(
    ("index", "kind"),
    [(9, IndexError), ((0, 0, 0), IndexError), ([1], ValueError), (np.s_[::0], ValueError), (1.5, ValueError)],
)
def test_a_bad_index(tmp_path, index, kind):
    tensor_io.save(tmp_path / "c", state_at(0))
    with pytest.raises(kind, match="'w/a' from"):
        tensor_io.open(tmp_path / "c").read("w/a", index)


@on("s3")
@pytest.mark.parametrize("name", FORMAT_NAMES)
def test_only_the_bytes_needed_are_fetched(store, name):
    table = sample("int32", (2000, 1000))
    tensor_io.save(store.url(name), {"table": table, **{f"small{n}": np.full(10, n) for n in range(300)}})
    proxy = store.proxy()
    with tensor_io.open(store.url(name)) as ckpt:
        most_requests = 16 if name.endswith(".npz") else 8  # npz has a header before each array
        assert (
            len(proxy.requests) <= most_requests and sum(request.answered_bytes for request in proxy.requests) < 400_000
        )
        for index in (np.s_[100:102], np.s_[100::1000]):  # past what comes with the opening
            proxy.requests.clear()
            assert np.array_equal(ckpt.read("table", index, verify=False), table[index])
            assert sum(request.answered_bytes for request in proxy.requests) == 8000
    proxy.requests.clear()
    assert len(tensor_io.load(store.url(name), names=re.compile("small"))) == 300
    assert len(proxy.requests) <= most_requests + 3


def test_a_partial_read_is_verified_unless_the_caller_declines(tmp_path):
    tensor_io.save(tmp_path / "c", {"x": np.zeros(100, np.uint8)})
    flip_bit(tmp_path / "c.data-00000-of-00001", 99)
    ckpt = tensor_io.open(tmp_path / "c")
    trusting = tensor_io.open(tmp_path / "c", verify=False)
    assert ckpt.read("x", np.s_[:5], verify=False).tolist() == trusting.read("x", np.s_[:5]).tolist() == [0] * 5
    for opened, index, verify in [(ckpt, np.s_[:5], None), (ckpt, np.s_[:], None), (trusting, np.s_[:5], True)]:
        with pytest.raises(errors.DataLossError):
            opened.read("x", index, verify=verify)
    assert tensor_io.load(tmp_path / "c", verify=False)["x"][99] == 1


def test_names(tmp_path):
    tensor_io.save(tmp_path / "c", state_at(4) | {"w.*": np.ones(1)})
    for selector, wanted in [
        ("w.*", ["w.*"]),
        (re.compile("^w/"), ["w/a", "w/b"]),
        (lambda name: name.endswith("b"), ["w/b", "b"]),
        (["step", "b", re.compile("/a")], ["step", "b", "w/a"]),
        ([], []),
    ]:
        assert list(tensor_io.load(tmp_path / "c", names=selector)) == wanted
    with pytest.raises(errors.NotFoundError, match="named 'w/aa'; did you mean 'w/a'"):
        tensor_io.load(tmp_path / "c", names="w/aa")
    assert tensor_io.open(tmp_path / "c").get("absent") is None


@pytest.mark.parametrize("name", FORMAT_NAMES)
def test_mmap(tmp_path, name):
    state = {"odd": np.int8([1]), "x": np.arange(1000.0), "empty": np.ones(0)}
    tensor_io.save(tmp_path / name, state)
    mapped = tensor_io.load(tmp_path / name, mmap=True)
    assert_same(mapped, state)
    assert not mapped["x"].flags.writeable and not mapped["x"].flags.owndata
    tensor_io.save(tmp_path / name, {"x": np.zeros(1000)})
    assert_same(mapped, state)
    flip_bit(max(tmp_path.iterdir(), key=lambda path: path.stat().st_size), 4000)
    with pytest.raises(errors.DataLossError):
        tensor_io.load(tmp_path / name, mmap=True)


@layouts
def test_into_fills_in_place(tmp_path, name, options):
    x = np.arange(12.0).reshape(3, 4)
    saved = {**dict.fromkeys(["plain", "transposed", "swapped", "frozen"], x), "history": [1, 2], "step": 7, "new": "k"}
    tensor_io.save(tmp_path / name, saved | {"optimizer": {0: {"m": x}}, "part": x}, **options)
    frozen = np.zeros((3, 4))
    frozen.flags.writeable = False
    targets = {"plain": np.zeros((3, 4)), "transposed": np.zeros((4, 3)).T, "swapped": np.zeros((3, 4), ">f8")}
    part = Shard(np.zeros((2, 2)), (3, 4), (1, 2))
    template = targets | {"frozen": frozen, "history": [0], "step": 0, "optimizer": {}, "part": part}
    result = tensor_io.load(tmp_path / name, into=template)
    assert all(result[key] is target and np.array_equal(target, x) for key, target in targets.items())
    assert np.array_equal(result["frozen"], x) and not frozen.any()
    assert np.array_equal(result["part"].array, x[1:, 2:]) and result["part"].array is part.array
    assert (result["history"], result["step"], result["new"]) == ([1, 2], 7, "k")
    assert_same(result["optimizer"], {0: {"m": x}})


def test_into_matches_flat_and_nested_by_name(tmp_path):
    tensor_io.save(tmp_path / "flat", {"a/b": np.ones(2)})
    tensor_io.save(tmp_path / "nested", {"a": {"b": np.ones(2)}})
    assert_same(tensor_io.load(tmp_path / "flat", into={"a": {"b": np.zeros(2)}}), {"a": {"b": np.ones(2)}})
    assert_same(tensor_io.load(tmp_path / "flat", into={"a": {}}), {"a": {"b": np.ones(2)}})
    assert_same(tensor_io.load(tmp_path / "nested", into={"a/b": np.zeros(2)}), {"a/b": np.ones(2)})


def test_into_reports_everything_at_once_and_changes_nothing(tmp_path):
    tensor_io.save(tmp_path / "c", dict.fromkeys(["fits", "shape", "dtype", "extra"], np.ones(2)))
    template = {"fits": np.zeros(2), "shape": np.zeros(3), "dtype": np.zeros(2, "f4"), "missing": np.zeros(2)}
    every_problem = (
        r"(?s)missing from.*'missing'.*extra in.*'extra'.*'shape' is stored as float64\[2\], not float64\[3\].*'dtype'"
    )
    with pytest.raises(errors.InvalidArgumentError, match=every_problem):
        tensor_io.load(tmp_path / "c", into=template)
    assert not any(array.any() for array in template.values())
    with pytest.warns(tensor_io.CheckpointWarning, match=every_problem):
        result = tensor_io.load(tmp_path / "c", into=template, strict=False)
    assert [key for key, array in result.items() if array.any()] == ["fits"]
    template["fits"][:] = 0
    assert tensor_io.load(tmp_path / "c", into=template, names="fits")["fits"].all()


@pytest.mark.parametrize("name", FORMAT_NAMES)
def test_verify_reports_every_damaged_tensor_and_convert_stops(tmp_path, name):
    sizes = {"a": 100, "b": 100, "c": 9 << 20, "d": 100}
    tensor_io.save(tmp_path / name, {key: np.full(size, ord(key), np.uint8) for key, size in sizes.items()})
    file = max(tmp_path.iterdir(), key=lambda path: path.stat().st_size)
    flip_bit(file, read(file).index(b"b" * 100))
    flip_bit(file, 5 << 20)
    report = tensor_io.verify(tmp_path / name)
    assert (bool(report), report.verified, sorted(report.damaged)) == (False, ["a", "d"], ["b", "c"])
    for damaged in "bc":
        with pytest.raises(errors.DataLossError, match=f"'{damaged}'"):
            tensor_io.convert(tmp_path / name, tmp_path / "out/copy", names=damaged)
    assert names(tmp_path / "out") == []


def test_verify_goes_on_past_a_lost_shard(tmp_path):
    for name, shard in [("c", "c.data-00001-of-00003"), ("m.safetensors", "m-00002-of-00003.safetensors")]:
        tensor_io.save(tmp_path / name, state_at(1), max_shard_size=1)
        (tmp_path / shard).unlink()
        report = tensor_io.verify(tmp_path / name)
        assert (report.verified, list(report.damaged)) == (["w/a", "b"], ["w/b"])


@on("local", "memory", "s3")
@layouts
def test_an_open_checkpoint_never_mixes_in_its_replacement(store, name, options):
    tensor_io.save(store.url(name), state_at(1), **options)
    with tensor_io.open(store.url(name), verify=False) as ckpt:
        tensor_io.save(store.url(name), state_at(2), **options)
        try:
            assert_same(ckpt["b"], state_at(1)["b"])
        except errors.AbortedError as error:
            assert "replaced" in error.message


@pytest.mark.posix
def test_more_shards_than_open_files(tmp_path):
    import resource

    state = {f"t{n}": np.full(3, n) for n in range(300)}
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    tensor_io.save(tmp_path / "c", state, max_shard_size=1, durable=False)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(names("/dev/fd")) + 150, limits[1]))
    try:
        assert_same(tensor_io.load(tmp_path / "c"), state)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@on("s3")
def test_credentials_that_cover_only_the_directory(store):
    tensor_io.save(store.url("model/c"), state_at(1))
    proxy = store.proxy()
    proxy.fault = lambda method, url: None if "model/" in url or "model%2F" in url else 403
    assert_same(tensor_io.load(store.url("model")), state_at(1))
    with pytest.raises(errors.PermissionDeniedError):
        tensor_io.load(store.url("other"))


def test_mapping_needs_no_vectored_calls(tmp_path, monkeypatch):
    tensor_io.save(tmp_path / "c", {"w": np.arange(5)})
    monkeypatch.delattr("os.preadv", raising=False)
    mapped = tensor_io.load(tmp_path / "c", mmap=True)["w"]
    assert mapped.tolist() == [0, 1, 2, 3, 4] and not mapped.flags.writeable
