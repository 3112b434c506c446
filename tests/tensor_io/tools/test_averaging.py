import os
import zipfile
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import tensor_io
from filesystems import errors
from tests.support.checkpoints import FORMAT_NAMES, assert_same, layouts, state_at
from tests.support.command import in_this_process
from tests.support.helpers import flip_bit, killed, names
from tests.support.stores import ONE_OF_EACH, on


def saved(directory, *states):
    for number, state in enumerate(states):
        tensor_io.save(directory / str(number), state)
    return [directory / str(number) for number in range(len(states))]


@on(*ONE_OF_EACH)
@layouts
def test_floats_are_averaged_and_the_rest_is_the_last_sources(store, name, options):
    sources = [store.url(f"from-{each}") for each in FORMAT_NAMES]
    for source, step in zip(sources, (1, 2, 9), strict=True):
        tensor_io.save(source, state_at(step), metadata={"at": step}, files={"step": b"%d" % step})
    report = tensor_io.average(sources, store.url(name), **options)
    assert sorted(report.written) == ["b", "w/a", "w/b"]
    assert_same(tensor_io.load(store.url(name)), state_at(9) | {"w": state_at(4)["w"]})
    tensor_io.average(iter(sources), store.url(name), np.array([3, 0, 1]), **options)
    assert_same(tensor_io.load(store.url(name)), state_at(9) | {"w": state_at(3)["w"]})
    with tensor_io.open(store.url(name)) as result:
        assert (result.metadata, result.files["step"]) == ({"at": 9}, b"9")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.float32, np.float64])
def test_the_sum_is_kept_in_higher_precision(tmp_path, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    arrays = [np.array([*np.random.default_rng(n).uniform(1, 2, 50), largest], dtype) for n in range(16)]
    tensor_io.average(saved(tmp_path, *({"w": array} for array in arrays)), tmp_path / "mean")
    exact = np.array([float(sum(Fraction(float(array[n])) for array in arrays) / 16) for n in range(51)])
    has_no_wider = dtype is np.float64 and np.finfo(np.longdouble).eps == np.finfo(dtype).eps
    mean = tensor_io.load(tmp_path / "mean")["w"]
    assert mean.dtype == dtype
    np.testing.assert_allclose(mean.astype(float), exact.astype(dtype).astype(float), 1e-15 * has_no_wider)


def test_every_shape_and_odd_value(tmp_path):
    def state(n):
        large = np.arange(3_000_000, dtype=np.float32).reshape(1000, -1) + n
        odd = {"mask": np.float32([-np.inf, n]), "complex": np.complex64([complex(np.inf, n)])}
        return {"large": large, "scalar": np.array(float(n)), "empty": np.ones((0, 2)), **odd}

    tensor_io.save(tmp_path / "a.npz", state(0) | {"large": np.asfortranarray(state(0)["large"])})
    sources = [tmp_path / "a.npz", *saved(tmp_path, state(np.nan), state(4))]
    tensor_io.average(sources, tmp_path / "mean.safetensors", [1, 0, 1])
    assert_same(tensor_io.load(tmp_path / "mean.safetensors"), state(2))


def test_all_mismatches_are_reported_before_anything_is_written(tmp_path):
    one, other = np.ones(2, np.float32), {"extra": np.ones(1)}
    states = {"a": one[:1], "b": one, "c": one, **other}, {"a": one, "b": np.ones(2)}, {"a": one, "b": one, "c": one}
    sources = saved(tmp_path, *states)
    with pytest.raises(errors.InvalidArgumentError) as caught:
        tensor_io.average(sources, tmp_path / "new/mean")
    assert [line.strip() for line in str(caught.value).splitlines()[1:]] == [
        f"{sources[0]} has 'a' as float32 [1], not float32 [2]",
        f"{sources[0]} also has 'extra'",
        f"{sources[1]} has 'b' as float64 [2], not float32 [2]",
        f"{sources[1]} lacks 'c'",
    ]
    assert not (tmp_path / "new").exists()
    assert tensor_io.average(sources[::2], tmp_path / "mean", names=["b", "c"]).written == ["b", "c"]


def test_a_subtree_and_a_target_among_the_sources(tmp_path):
    sources = saved(tmp_path, state_at(1) | {"optimizer": np.ones(1)}, state_at(3))
    tensor_io.average(sources, sources[0], subtree="w")
    assert_same(tensor_io.load(sources[0]), state_at(2)["w"])


@pytest.mark.parametrize("weights", [[1], [0, 0], [1, -2], [1, np.nan], [1, None], 2, "12", {0: 1, 1: 1}])
def test_bad_weights(tmp_path, weights):
    with pytest.raises(errors.InvalidArgumentError, match="weights"):
        tensor_io.average(saved(tmp_path, state_at(1), state_at(2)), tmp_path / "mean", weights)


@pytest.mark.parametrize("sources", [[], "run", None])
def test_bad_sources(tmp_path, sources):
    with pytest.raises(errors.InvalidArgumentError, match="sources"):
        tensor_io.average(sources, tmp_path / "mean")


@pytest.mark.parametrize("size", [10, 2_000_000])
@pytest.mark.parametrize("damaged", [0, 1])
def test_damage_in_any_source_leaves_no_result(tmp_path, damaged, size):
    sources = saved(tmp_path, *[{"w": np.ones(size)}] * 2)
    flip_bit(f"{sources[damaged]}.data-00000-of-00001", 5)
    before = names(tmp_path)
    with pytest.raises(errors.DataLossError, match=f"{damaged}.data"):
        tensor_io.average(sources, tmp_path / "mean")
    assert names(tmp_path) == before


@on("local", "s3", "minio", "sftp")
@pytest.mark.slow
def test_killed_and_run_again(store, tmp_path):
    sources = saved(tmp_path, *({name: np.full(300_000, n, float) for name in "abcd"} for n in (1, 3)))
    tensor_io.save(store.url("mean"), state_at(1))
    code = "import tensor_io; tensor_io.average(sys.argv[2:], sys.argv[1], max_shard_size='3MB', progress=progress)"
    killed(store.setup_code + code, 0.6, store.url("mean"), *sources)
    assert_same(tensor_io.load(store.url("mean")), state_at(1))
    tensor_io.average(sources, store.url("mean"))
    assert_same(tensor_io.load(store.url("mean")), {name: np.full(300_000, 2.0) for name in "abcd"})
    assert len(names(store.root)) == 2


def test_extrapolating_past_the_types_range_is_refused(tmp_path):
    sources = saved(tmp_path, {"w": np.float16([60000])}, {"w": np.float16([0])})
    with pytest.raises(errors.InvalidArgumentError, match="'w' has values outside the range of float16"):
        tensor_io.average(sources, tmp_path / "mean", [2, -1])
    assert not tensor_io.exists(tmp_path / "mean")


def test_extrapolating_keeps_a_mask(tmp_path):
    sources = saved(tmp_path, {"w": np.float16([-np.inf, 1])}, {"w": np.float16([-np.inf, 2])})
    tensor_io.average(sources, tmp_path / "mean", [-1, 2])
    assert_same(tensor_io.load(tmp_path / "mean"), {"w": np.float16([-np.inf, 3])})


def test_a_count_comes_from_the_last_source(tmp_path):
    states = [{"adam": {"step": np.array(n, "f4")}, "gain": np.array(n, "f4")} for n in (100, 201)]
    tensor_io.average(saved(tmp_path, *states), tmp_path / "mean")
    assert_same(tensor_io.load(tmp_path / "mean"), states[1] | {"gain": np.array(150.5, "f4")})


@pytest.mark.parametrize(
    ("name", "numbers", "wanted"),
    [
        ("act.t", [0.25, 1], 0.625),
        ("n", [1, 2.5, 1], 1.5),
        *[(name, [1, 2], 2) for name in ("it", "nsteps", "step/value", "step/0")],
        ("unnamed", [1001, 2000], 2000),
        ("unnamed", [1001.5, 2000], 1500.75),
    ],
)
def test_a_count_is_whole_in_every_source(tmp_path, name, numbers, wanted):
    tensor_io.average(saved(tmp_path, *({name: np.float32([n])} for n in numbers)), tmp_path / "mean")
    assert_same(tensor_io.load(tmp_path / "mean"), {name: np.float32([wanted])})


@pytest.mark.parametrize("dtype", ["i1", "u1"])
def test_a_matrix_of_bytes_that_differs_is_refused_whatever_its_name(tmp_path, dtype):
    states = [{"a/x": np.full((2, 2), n, dtype), "b/y": np.float32([n, n]), "rng": np.full(4, n, "u1")} for n in (1, 3)]
    sources = saved(tmp_path, *states)
    with pytest.raises(errors.InvalidArgumentError, match="'a/x' differs between .* may be quantized"):
        tensor_io.average(sources, tmp_path / "mean")
    assert not tensor_io.exists(tmp_path / "mean")
    tensor_io.average(sources, tmp_path / "mean", names=["b/y", "rng"])
    assert_same(tensor_io.load(tmp_path / "mean"), {"b/y": np.float32([2, 2]), "rng": states[1]["rng"]})


@pytest.mark.posix
@pytest.mark.parametrize(("count", "shards", "suffix"), [(150, 1, ".npz"), (5, 40, ""), (5, 40, ".safetensors")])
def test_few_files_are_open_at_once(tmp_path, count, shards, suffix):
    import resource

    def state(n):
        return {f"w{k}": np.float32([n, k]) for k in range(shards - 1)} | {
            "z": np.complex64([n * 1j]),
            "d": np.float64([n]),
        }

    sources = [tmp_path / f"{n}{suffix}" for n in range(count)]
    for n, source in enumerate(sources):
        tensor_io.save(source, state(n), durable=False, **{"max_shard_size": 1} if shards > 1 else {})
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 110, hard))
    try:
        tensor_io.average(sources, tmp_path / "mean", durable=False)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert_same(tensor_io.load(tmp_path / "mean"), state((count - 1) / 2))


@pytest.mark.parametrize("dtype", ["u1", "i2", "i4", ml_dtypes.float8_e4m3fn])
def test_codes_that_differ_beside_a_float_are_refused_whatever_their_names(tmp_path, dtype):
    sources = saved(tmp_path, *({"fc.x": np.full(8, n, dtype), "fc.y": np.float32([n, n])} for n in (1, 3)))
    with pytest.raises(errors.InvalidArgumentError, match=r"'fc\.x' differs between .* may be quantized"):
        tensor_io.average(sources, tmp_path / "mean")
    assert not tensor_io.exists(tmp_path / "mean")


def test_generators_counters_and_plain_float8_may_differ_beside_a_float(tmp_path):
    def state(n):
        progress = {"rng_state": np.full(16, n, "u1"), "key": np.full(2, n, "u4"), "counts": np.full(4, n, "i4")}
        layer = {"weight": np.full((2, 2), n, ml_dtypes.float8_e4m3fn), "bias": np.float32([n, n])}
        return {"trainer": progress | {"loss": np.float32([0.5])}, "fc": layer}

    tensor_io.average(saved(tmp_path, state(1), state(3)), tmp_path / "mean")
    assert_same(tensor_io.load(tmp_path / "mean"), state(3) | {"fc": state(2)["fc"]})


@pytest.mark.parametrize("name", ["rng", "cuda_rng_states", "random_state"])
def test_stacked_generator_states_are_the_last_sources(tmp_path, name):
    states = [{"w": np.float32([n, n]), name: np.full((2, 16), n, "u1")} for n in (1, 3)]
    tensor_io.average(saved(tmp_path, *states), tmp_path / "mean")
    assert_same(tensor_io.load(tmp_path / "mean"), states[1] | {"w": np.float32([2, 2])})


@pytest.mark.parametrize("keys", [np.int64([5, 9]), np.array([b"good", b"bad"], object)], ids=["int", "string"])
def test_a_hash_tables_keys_must_agree(tmp_path, keys):
    def table(keys, value):
        return {"t/.ATTRIBUTES/table-keys": keys, "t/.ATTRIBUTES/table-values": np.float32([value, 0])}

    first, alike, reordered = saved(tmp_path, table(keys, 1), table(keys, 3), table(keys[::-1], 3))
    with pytest.raises(errors.InvalidArgumentError, match="table-keys' differs"):
        tensor_io.average([first, reordered], tmp_path / "mean")
    tensor_io.average([first, alike], tmp_path / "mean")
    assert_same(tensor_io.load(tmp_path / "mean"), table(keys, 2))


@pytest.mark.filterwarnings("ignore")
def test_the_other_files_in_an_npz_must_agree(tmp_path):
    a, b = tmp_path / "a.npz", tmp_path / "b.npz"
    for path in (a, b):
        np.savez(path, w=np.ones(2))
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr("vocabulary.txt", path.name)
    in_this_process("diff", a, a)
    assert "vocabulary.txt" in in_this_process("diff", a, b, code=1).stdout
    with pytest.raises(errors.InvalidArgumentError, match="differs"):
        tensor_io.average([a, b], tmp_path / "mean")


def test_an_attention_layers_key_is_no_generators(tmp_path):
    states = [{"attn/key_kernel": np.full((4, 4), n, "i1"), "b": np.float32([n, n])} for n in (1, 3)]
    with pytest.raises(errors.InvalidArgumentError, match="key_kernel"):
        tensor_io.average(saved(tmp_path, *states), tmp_path / "mean")
