"""No cast or mean changes what a value means: none overflows, rounds a count, or splits quantized weights."""

import ml_dtypes
import numpy as np
import pytest

import tensor_io
from filesystems import errors
from tests.support.checkpoints import assert_same, skip_without
from tests.support.command import error_line, in_this_process
from tests.support.helpers import names

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def _in_an_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(state):
    tensor_io.save("c", state, durable=False)


@pytest.mark.parametrize(
    ("dtype", "fits", "does_not"),
    [
        ("float16", [65519, -np.inf, np.nan], 65520),
        ("bfloat16", [3e38, np.inf], -3.4e38),
        ("float32", [3e38, np.inf], 1e39),
        ("float8_e5m2", [57344, np.inf], 1e5),
        ("float8_e4m3fn", [448, np.nan], 500),
        ("float8_e4m3fn", [-448], -np.inf),
        ("float4_e2m1fn", [6.5], 8),
        ("float4_e2m1fn", [-6], np.nan),
    ],
)
def test_a_float_that_does_not_fit_is_refused_everywhere(dtype, fits, does_not):
    skip_without(dtype)
    save({"first": np.ones(2), "w": np.array([*fits, does_not], float)})
    new = getattr(ml_dtypes, dtype, dtype)
    targets = {"first": np.zeros(2), "w": np.zeros(len(fits) + 1, new)}
    for call in (
        lambda: tensor_io.load("c", cast=dtype),
        lambda: tensor_io.load("c", into=targets, cast=True),
        lambda: tensor_io.convert("c", "c", dtype=dtype),
    ):
        with pytest.raises(errors.InvalidArgumentError, match=f"'w' has values outside the range of {dtype}"):
            call()
    assert not targets["first"].any() and tensor_io.load("c")["w"].dtype == float
    save({"w": np.array(fits, float)})
    assert_same(tensor_io.load("c", cast=dtype)["w"], np.array(fits, float).astype(new))


@pytest.mark.parametrize("command", ["convert", "export"])
def test_the_commands_commit_no_inf(command):
    tensor_io.save("c", {"w": np.float32([1e6, 1])}, files={"config.json": b"{}"})
    assert "outside the range" in error_line(command, "c", "out", "--dtype", "fp16", run=in_this_process)
    assert not tensor_io.exists("out") and (command == "convert" or names("out") == [])


@pytest.mark.parametrize(("value", "old", "new"), [(2**33, "i8", "i4"), (-1, "i1", "u8"), (2**63, "u8", "i8")])
def test_an_integer_does_not_wrap(value, old, new):
    save({"first": np.ones(2), "n": np.array([1, value], old)})
    targets = {"first": np.zeros(2), "n": np.zeros(2, new)}
    with pytest.raises(errors.InvalidArgumentError, match="'n' has values outside the range"):
        tensor_io.load("c", into=targets, cast=True)
    assert not any(each.any() for each in targets.values())


def test_counts_keep_their_value_and_other_scalars_are_cast():
    counts = {"step": np.array(3, "f4"), "num_updates": np.float32([1001]), "unnamed": np.array(100_001, "f4")}
    others = {"gain": np.array(2, "f4"), "step_size": np.array(0.1, "f4"), "masked_bias": np.array(-1e4, "f4")}
    save(counts | others)
    tensor_io.convert("c", "converted", dtype="bfloat16")
    tensor_io.export("c", "exported", dtype="bfloat16")
    wanted = counts | {name: value.astype(ml_dtypes.bfloat16) for name, value in others.items()}
    for found in (tensor_io.load("c", cast="bfloat16"), tensor_io.load("converted"), tensor_io.load("exported")):
        assert_same(found, wanted)
    with pytest.raises(errors.InvalidArgumentError, match="'num_updates' is a count, which bfloat16 would round"):
        tensor_io.load("c", into=wanted | {"num_updates": np.zeros(1, ml_dtypes.bfloat16)}, cast=True)


SCALE = np.full((2, 1), 0.01, np.float32)


def codes(dtype):
    return np.ones((2, 2), dtype)


QUANTIZED = {
    "int8": {"fc.weight": codes("i1"), "fc.weight_scale": SCALE},
    "fp8": {"fc.weight": codes(ml_dtypes.float8_e4m3fn), "fc.weight_scale_inv": SCALE},
    "gptq": {"fc.qweight": codes("i4"), "fc.qzeros": codes("i4"), "fc.scales": SCALE},
    "bitsandbytes 8": {"fc.weight": codes("i1"), "fc.SCB": SCALE},
    "bitsandbytes 4": {
        "fc.weight": codes(ml_dtypes.bfloat16),
        "fc.weight.absmax": SCALE,
        "fc.weight.quant_state.bitsandbytes__nf4": np.ones(9, "u1"),
    },
    "mlx": {"fc.weight": codes("u4"), "fc.scales": SCALE, "fc.biases": SCALE},
    "mxfp4": {"mlp.down_proj_blocks": codes("u1"), "mlp.down_proj_scales": codes("u1")},
    "compressed-tensors": {"fc.weight_packed": codes("i4"), "fc.weight_scale": SCALE},
    "onnx": {"conv1_quantized": codes("u1"), "conv1_scale": SCALE},
    "torch": {"fc": {"values": codes("i1"), "scale": 0.1, "zero_point": 0}},
    "keras": {"dense/vars/0": codes("i1"), "dense/vars/1": SCALE[:, 0], "dense/vars/2": SCALE[:, 0]},
    "keras, unsigned": {"dense/vars/0": codes("u1"), "dense/vars/1": SCALE},
    "aqt": {"kernel": {"qvalue": codes("i1"), "scale": [SCALE]}},
    "nnx": {"kernel": {"qvalue": {"value": codes(ml_dtypes.float8_e4m3fn)}, "scale": {"value": SCALE}}},
    "type in the name": {"fc.weight_int8": codes("i1"), "fc.scale": SCALE},
    "flat": {"fc.weight_packed": np.ones(64, "u1"), "fc.weight_scale": SCALE},
    "flat, signed": {"fc.qdata": np.ones(64, "i1"), "fc.scale": SCALE},
    "marlin": {"fc.B": codes("i4"), "fc.s": SCALE},
    "fp8 in a tuple": {"fc": (codes(ml_dtypes.float8_e4m3fn), SCALE)},
    "any names": {"fc.a": codes("i1"), "fc.b": SCALE},
    "scales apart": {"params": {"kernel": codes("i1")}, "steps": {"kernel": SCALE}},
}


@pytest.mark.parametrize("state", QUANTIZED.values(), ids=QUANTIZED)
def test_quantized_weights_are_neither_averaged_nor_cast(state):
    save(state | {"norm.weight": np.ones(2)})
    for call in (
        lambda: tensor_io.average(["c", "c"], "out"),
        lambda: tensor_io.convert("c", "out", dtype="bfloat16"),
        lambda: tensor_io.load("c", cast="bfloat16"),
    ):
        with pytest.raises(errors.InvalidArgumentError, match="quantized weights"):
            call()
    assert not tensor_io.exists("out")
    tensor_io.convert("c", "out", dtype="float16", cast_names="norm.weight", durable=False)
    assert_same(tensor_io.load("out"), state | {"norm.weight": np.ones(2, "f2")})
    assert tensor_io.average(["c", "c"], "out", names="norm.weight", durable=False).written == ["norm.weight"]


def test_codes_are_not_cast_into_a_model_that_has_no_scales():
    save(QUANTIZED["fp8"])
    with pytest.raises(errors.InvalidArgumentError, match=r"no place for 'fc\.weight_scale_inv'"):
        tensor_io.load("c", into={"fc.weight": codes("f4")}, cast=True, strict=False)


@pytest.mark.parametrize(
    ("name", "narrow", "wide"),
    [("fc.weight_scale", "f2", "f8"), ("fc.weight", ml_dtypes.float8_e5m2, ml_dtypes.bfloat16)],
)
def test_a_target_does_not_round_codes_or_scales(name, narrow, wide):
    state = {"fc.weight": codes(ml_dtypes.float8_e4m3fn), "fc.weight_scale": np.float32([1e-8])}
    save(state)
    targets = {each: np.zeros_like(value) for each, value in state.items()}
    with pytest.raises(errors.InvalidArgumentError, match=f"'{name}' are part of quantized weights"):
        tensor_io.load("c", into=targets | {name: targets[name].astype(narrow)}, cast=True)
    assert not any(each.any() for each in targets.values())
    loaded = tensor_io.load("c", into=targets | {name: targets[name].astype(wide)}, cast=True)
    assert_same(loaded, state | {name: state[name].astype(wide)})


@pytest.mark.parametrize(
    "others",
    [
        {"class_weights": np.arange(3, dtype="i4")},
        {"key_data": np.ones(2, "u4")},
        {"key_data": codes("u4"), "data": codes("i4")},
        {"masks": {"fc.weight": codes("u1"), "other.weight": np.ones((3, 3), "i1")}},
        {"pruned": {"fc.weight": codes("u1")}},
        {"replay": {"frames": codes("u1"), "rewards": np.ones(2, "f2")}},
    ],
)
def test_an_ordinary_state_is_not_taken_for_quantized(others):
    save({"model": {"fc.weight": codes("f4")}, "loss_scale": 1024.0} | others)
    tensor_io.average(["c", "c"], "mean", durable=False)
    tensor_io.convert("mean", "half", dtype="float16", durable=False)
    assert_same(tensor_io.load("half"), {"model": {"fc.weight": codes("f2")}, "loss_scale": 1024.0} | others)


def test_a_count_of_shape_one_keeps_its_value_and_a_bias_is_cast():
    counts = {"it": np.float32([3]), "nsteps": np.float32([3]), "unnamed": np.float32([1001])}
    others = {"head.bias": np.float32([1001]), "gain": np.float32([2]), "peak": np.float16([1501])}
    save(counts | others)
    wanted = counts | {name: value.astype(ml_dtypes.bfloat16) for name, value in others.items()}
    assert_same(tensor_io.load("c", cast="bfloat16"), wanted)


def test_weights_that_a_transform_has_dequantized_can_be_cast():
    save(QUANTIZED["int8"])
    tensor_io.convert("c", "out", names="fc.weight", transform=lambda name, array: array * SCALE, dtype="float16")
    assert_same(tensor_io.load("out"), {"fc.weight": np.full((2, 2), 0.01, "f2")})


def test_integer_buffers_beside_a_scale_are_no_quantized_weights():
    buffers = {
        "num_batches_tracked": np.array(3),
        "position_ids": codes("i4"),
        "weight_mask": codes("u1"),
        "bias": codes("u1"),  # GPT-2's causal mask
        "rng_state": np.ones(16, "u1"),
        "key": np.ones(2, "u4"),
        "data_order": np.ones(4, "i4"),
    }
    save({"norm": buffers | {"scale": SCALE}, **buffers, "loss_scale": SCALE})
    tensor_io.average(["c", "c"], "mean")
    tensor_io.convert("mean", "half", dtype="float16")
    half = SCALE.astype("f2")
    assert_same(tensor_io.load("half"), {"norm": buffers | {"scale": half}, **buffers, "loss_scale": half})


@pytest.mark.parametrize("name", ["velocity_head.1.running_var", "optimized_block.scale"])
def test_a_layers_name_does_not_make_a_second_moment(name):
    save({name: np.float32([0.5, 1e-12])})
    assert tensor_io.load("c", cast="float16")[name].tolist() == [0.5, 0]


@pytest.mark.parametrize(
    "name",
    [
        "state/0/exp_avg_sq",
        "0/nu/fc/kernel",
        "fc/.OPTIMIZER_SLOT/adam/v",
        "optimizer/vars/3",
        "fc/Adam_1",
        "0/sum",
        "optimG/1",
    ],
)
def test_no_cast_zeroes_a_second_moment(name):
    save({name: np.float32([1e-3, 1e-10, 1e-44, 0])})
    with pytest.raises(errors.InvalidArgumentError, match=r"second moment.*bfloat16.*cast_names"):
        tensor_io.convert("c", "half", dtype="float16")
    for options in ({"cast": "float16"}, {"cast": True, "into": {name: np.zeros(4, "f2")}}):
        with pytest.raises(errors.InvalidArgumentError, match="second moment"):
            tensor_io.load("c", **options)
    assert tensor_io.load("c", cast="bfloat16")[name][1] > 0


def test_tiny_weights_and_first_moments_become_zero():
    tiny = dict.fromkeys(["fc.weight", "attention.v.weight", "optimizer/state/0/exp_avg"], np.float32([1, 1e-10]))
    save(tiny | {"v": np.float32([-1, 1e-10])})
    tensor_io.convert("c", "half", dtype="float16")
    assert [array[1] for array in tensor_io.load("half").values()] == [0] * 4
