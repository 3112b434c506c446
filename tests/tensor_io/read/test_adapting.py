"""`subtree=`, `rename=`, `cast=`, tied weights, and the advice for a checkpoint that does not fit."""

import collections
import re
import warnings

import ml_dtypes
import numpy as np
import pytest

import tensor_io
from filesystems import errors
from tests.support.checkpoints import assert_same

X = np.arange(6.0)
MODEL = {"encoder.weight": X, "encoder.bias": -X, "head.weight": 2 * X}
OPTIMIZER = {"state": {0: {"moment": X}}, "groups": [{"rate": 0.1, "names": []}]}
TRAINING = {"model": MODEL, "optimizer": OPTIMIZER, "step": 7}
pytestmark = pytest.mark.filterwarnings("error")


def zeros(state, dtype=float):
    return {name: np.zeros(6, dtype) for name in state}


def prefixed(prefix, state):
    return {prefix + name: value for name, value in state.items()}


@pytest.fixture
def load(tmp_path):
    def save_and_load(state, **options):
        tensor_io.save(tmp_path / "c", state, durable=False)
        return tensor_io.load(tmp_path / "c", **options)

    return save_and_load


@pytest.mark.parametrize(
    ("state", "subtree", "wanted"),
    [
        (TRAINING, "model", MODEL),
        (TRAINING, "model/encoder", {"weight": X, "bias": -X}),
        (TRAINING, "optimizer/state/0/", {"moment": X}),
        (TRAINING, "optimizer/groups", OPTIMIZER["groups"]),
        (TRAINING, "model/head.weight", 2 * X),
        (TRAINING, "step", 7),
        (MODEL, "encoder", {"weight": X, "bias": -X}),
        (MODEL, "head.weight", 2 * X),
        (prefixed("a/b/", MODEL), "a/b", MODEL),
    ],
)
def test_a_subtree(load, state, subtree, wanted):
    assert_same(load(state, subtree=subtree), wanted)


def test_a_subtree_is_strict_about_itself_alone(load):
    assert_same(load(TRAINING, subtree="model", into=zeros(MODEL)), MODEL)
    assert_same(load(TRAINING, subtree="model", names=re.compile("^head")), {"head.weight": 2 * X})
    with pytest.raises(errors.InvalidArgumentError, match="extra in the checkpoint: 'encoder.bias', 'head.weight'"):
        load(TRAINING, subtree="model", into=zeros(["encoder.weight"]))
    with pytest.raises(errors.InvalidArgumentError, match="missing from the checkpoint: 'model/head.weight'"):
        load(TRAINING, subtree="model", into=zeros([*MODEL, "model/head.weight"]))


def test_a_mistyped_subtree_is_no_damage_to_a_run(tmp_path):
    tensor_io.CheckpointManager(tmp_path).save(1, TRAINING)
    with pytest.raises(errors.NotFoundError, match="no subtree 'mode', only 'model', 'optimizer', 'step'"):
        tensor_io.CheckpointManager(tmp_path).restore(subtree="mode")


@pytest.mark.parametrize(
    ("rename", "wanted"),
    [
        (lambda name: name.replace("optimizer", "opt"), {"model": MODEL, "opt": OPTIMIZER, "step": 7}),
        (lambda name: name.replace("model/", "model/m."), TRAINING | {"model": prefixed("m.", MODEL)}),
        (
            lambda name: name.removeprefix("model/") if "weight" in name else None,
            {"encoder.weight": X, "head.weight": 2 * X},
        ),
        (lambda name: f"all/{name}", {"all": TRAINING}),
        ({"step": "progress/step"}, {"model": MODEL, "optimizer": OPTIMIZER, "progress": {"step": 7}}),
        (
            {"model/encoder.weight": "model/encoder.bias", "model/encoder.bias": "model/encoder.weight"},
            TRAINING | {"model": MODEL | {"encoder.weight": -X, "encoder.bias": X}},
        ),
    ],
)
def test_renaming(load, rename, wanted):
    assert_same(load(TRAINING, rename=rename), wanted)


def test_names_select_before_renaming(load):
    assert_same(load(MODEL, names="head.weight", rename=str.upper), {"HEAD.WEIGHT": 2 * X})


def test_versions_follow_their_modules(load):
    stored = collections.OrderedDict(prefixed("module.", MODEL))
    stored._metadata = {"": {"version": 1}, "module": {"version": 2}, "module.head": {"version": 3}}
    for options in ({"subtree": "module"}, {"rename": lambda name: name.removeprefix("module.")}):
        versions = load(stored, **options)._metadata
        assert (versions[""], versions["head"]) == ({"version": 2}, {"version": 3})


@pytest.mark.parametrize(
    ("options", "kind", "cause"),
    [
        ({"rename": lambda name: "same"}, errors.InvalidArgumentError, "the name 'same', whose place is taken"),
        ({"rename": {"head.weight": "encoder.bias"}}, errors.InvalidArgumentError, "whose place is taken"),
        ({"rename": {"haed.weight": "x"}}, errors.NotFoundError, "did you mean 'head.weight'"),
        ({"rename": len}, errors.InvalidArgumentError, "neither a name nor None"),
        ({"rename": "a"}, errors.InvalidArgumentError, "a dict or a function"),
        ({"subtree": 0}, errors.InvalidArgumentError, "a name such as"),
        ({"cast": True}, errors.InvalidArgumentError, "True with into"),
        ({"cast": "int8"}, errors.InvalidArgumentError, "a float type"),
        ({"cast": "float16", "into": {}}, errors.InvalidArgumentError, "True with into"),
        ({"device": "cuda"}, errors.InvalidArgumentError, "give framework="),
    ],
)
def test_bad_options(load, options, kind, cause):
    with pytest.raises(kind, match=cause):
        load(MODEL, **options)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ">f4"])
def test_a_cast_fills_in_place(load, dtype):
    into = {"w": np.zeros(12, dtype)[::2], "n": np.zeros((), np.int32)}
    load({"w": X / 3, "n": np.int64(7)}, into=into, cast=True)
    assert_same(into, {"w": (X / 3).astype(dtype), "n": np.array(7, np.int32)})


def test_a_cast_without_a_template_changes_floats_alone(load):
    assert_same(
        load({"w": X, "n": np.arange(2), "rate": 0.1}, cast="fp16"),
        {"w": X.astype("f2"), "n": np.arange(2), "rate": 0.1},
    )


def test_a_cast_loses_nothing_silently(load):
    with pytest.raises(errors.InvalidArgumentError, match=r"'w' is stored as float64\[6\], not int32"):
        load({"w": X}, into=zeros("w", np.int32), cast=True)
    with pytest.raises(errors.InvalidArgumentError, match="'w' has values outside the range of float16"):
        load({"w": X * 1e9, "n": np.int64([300] * 6)}, into=zeros("w", "f2") | zeros("n", "i1"), cast=True)


@pytest.mark.parametrize("dtype", ["f8", "f4"])
@pytest.mark.parametrize("stored", [["embedding"], ["head"], ["embedding", "head"]])
def test_tied_weights_need_storing_only_once(load, stored, dtype):
    memory = np.zeros(6, dtype)
    loaded = load(dict.fromkeys(stored, X), into={"embedding": memory, "head": memory[:]}, cast=True)
    assert_same(loaded, dict.fromkeys(["embedding", "head"], X.astype(dtype)))


def test_a_part_of_a_stored_weight_is_no_tie(load):
    memory = np.zeros(6)
    with pytest.raises(errors.InvalidArgumentError, match="missing from the checkpoint: 'part'"):
        load({"whole": X}, into={"whole": memory, "part": memory[:3]})


@pytest.mark.parametrize(
    ("stored", "into", "advice"),
    [
        (TRAINING, zeros(MODEL), "subtree='model'"),
        (TRAINING, zeros(MODEL, "f4"), "subtree='model', cast=True"),
        (MODEL, zeros(MODEL, "f4"), "cast=True"),
        (prefixed("module.", MODEL), zeros(MODEL), "subtree='module'"),
        ({"state_dict": prefixed("net.", MODEL)}, zeros(MODEL), "subtree='state_dict/net'"),
        (MODEL, zeros(prefixed("body.", MODEL)), "rename=lambda name: 'body.' + name"),
        (TRAINING, zeros(prefixed("body.", MODEL)), "subtree='model', rename=lambda name: 'body.' + name"),
        (MODEL | {"mask": X}, zeros(prefixed("body.", MODEL)), "rename=lambda name: 'body.' + name, strict=False"),
        (MODEL, zeros([*MODEL, "new"]), "strict=False"),
        (
            {"model": prefixed("_orig_mod.", MODEL), "step": 7},
            {"model": zeros(MODEL), "step": 0},
            "rename=lambda name: 'model/' + name.removeprefix('model/_orig_mod.') "
            "if name.startswith('model/_orig_mod.') else name",
        ),
    ],
)
def test_the_advice_solves_the_problem(load, stored, into, advice):
    with pytest.raises(errors.InvalidArgumentError) as caught:
        load(stored, into=into)
    assert re.search("; give (.*?)(, which|\n)", str(caught.value))[1] == advice
    with warnings.catch_warnings():
        warnings.simplefilter("ignore" if "strict" in advice else "error")
        load(stored, into=into, **eval(f"dict({advice})"))
    assert [each.tolist() for each in into.get("model", into).values()][:3] == [
        each.tolist() for each in MODEL.values()
    ]


def test_nothing_is_advised_that_would_load_nothing(load):
    with pytest.raises(errors.InvalidArgumentError, match="no tensor of it has .* it holds 'encoder.weight'") as caught:
        load(MODEL, into=zeros(["other"]))
    assert "strict" not in str(caught.value)
    with pytest.warns(tensor_io.CheckpointWarning, match="only in part; give subtree='model'"):
        load({"model": MODEL}, into=zeros(MODEL), strict=False)


def test_the_advice_for_branches_that_fit_alike_and_for_a_renamed_object(load):
    with pytest.raises(errors.InvalidArgumentError, match="give subtree='model'; subtree='ema' would fit as well"):
        load({"ema": MODEL, "model": MODEL}, into=zeros(MODEL))
    with pytest.raises(errors.InvalidArgumentError, match="give rename=lambda name: 'random/' .*'rng/'"):
        load({"rng": tensor_io.RandomState()}, into={"random": tensor_io.RandomState()})
