"""`convert` with `subtree=`, `transform=` and `cast_names=`."""

import collections
import re

import ml_dtypes
import numpy as np
import pytest

import tensor_io
from filesystems import errors
from tests.support.checkpoints import assert_same, layouts, state_at
from tests.support.command import error_line, tensorenv
from tests.support.helpers import names
from tests.support.stores import ONE_OF_EACH, on

WEIGHT = np.arange(6, dtype=np.float32).reshape(2, 3)
TRAINING = {
    "model": collections.OrderedDict({"a.weight": WEIGHT, "b.weight": WEIGHT + 1}),
    "optimizer": {"state": {0: {"step": np.array(1001, np.float32)}}, "groups": [{"lr": 0.1, "betas": (0.9, 0.99)}]},
}


@pytest.fixture
def source(tmp_path):
    tensor_io.save(tmp_path / "source", TRAINING, files={"config.json": b"{}"}, metadata={"m": 1})
    return tmp_path / "source"


@layouts
@pytest.mark.parametrize("subtree", ["model", "optimizer", "model/a", "optimizer/groups", "model/a.weight"])
def test_a_subtree_loads_as_it_does_from_the_whole(source, tmp_path, name, options, subtree):
    tensor_io.convert(source, tmp_path / name, subtree=subtree, **options)
    assert_same(tensor_io.load(tmp_path / name), tensor_io.load(source, subtree=subtree))
    with tensor_io.open(tmp_path / name) as result:
        assert (result.metadata, list(result.files)) == ({"m": 1}, ["config.json"])


def test_names_are_those_within_the_subtree(source, tmp_path):
    report = tensor_io.convert(source, tmp_path / "c", subtree="model", names="a.weight", rename={"a.weight": "w"})
    assert report.written == ["w"]
    assert_same(tensor_io.load(tmp_path / "c"), {"w": WEIGHT})
    with pytest.raises(errors.NotFoundError, match="only 'model', 'optimizer'"):
        tensor_io.convert(source, tmp_path / "d", subtree="modle")


@on(*ONE_OF_EACH)
@layouts
def test_a_transform_may_change_shape_type_and_values(store, name, options):
    calls = []

    def transform(name, array):
        calls.append(name)
        if name == "w/a":
            array += 1
        return array.T.astype(">f4") if name == "w/b" else array

    tensor_io.save(store.url("source"), state_at(1))
    tensor_io.convert(store.url("source"), store.url(name), transform=transform, **options)
    changed = {"a": state_at(2)["w"]["a"], "b": state_at(1)["w"]["b"].T.astype(np.float32)}
    assert_same(tensor_io.load(store.url(name)), state_at(1) | {"w": changed})
    assert sorted(calls) == ["b", "w/a", "w/b"]


def test_a_transform_sees_the_sources_names_and_types_and_comes_before_the_cast(tmp_path):
    large = np.arange(6_000_000).astype(ml_dtypes.bfloat16)
    tensor_io.save(tmp_path / "a", {"large": large, "text": np.array([b"x"], object), "sum": np.ones(3)})
    functions = {"large": lambda array: array.astype(np.float64)[::-1], "sum": np.sum}
    options = {"rename": str.upper, "dtype": "float32", "cast_names": "large"}
    tensor_io.convert(tmp_path / "a", tmp_path / "b", transform=lambda name, array: functions[name](array), **options)
    wanted = {"LARGE": large[::-1].astype(np.float32), "TEXT": np.array([b"x"], object), "SUM": np.array(3.0)}
    assert_same(tensor_io.load(tmp_path / "b"), wanted)


def test_a_transform_that_fails_writes_nothing(source, tmp_path):
    before = names(tmp_path)
    with pytest.raises(errors.InvalidArgumentError, match=r"'model/a\.weight' is NoneType"):
        tensor_io.convert(source, tmp_path / "c", transform=lambda name, array: None)
    with pytest.raises(ZeroDivisionError):
        tensor_io.convert(source, tmp_path / "c", transform=lambda name, array: 1 // 0)
    with pytest.raises(errors.InvalidArgumentError, match="transform must be a function"):
        tensor_io.convert(source, tmp_path / "c", transform={})
    assert names(tmp_path) == before


def test_a_cast_spares_adams_step_and_what_is_not_named(source, tmp_path):
    tensor_io.convert(source, tmp_path / "all", dtype="bfloat16")
    tensor_io.convert(source, tmp_path / "some", dtype="bfloat16", cast_names=re.compile("^model/"))
    tensorenv("convert", source, tmp_path / "command", "--dtype", "bf16", "--cast-filter", "^model/")
    for name in ("all", "some", "command"):
        result = tensor_io.load(tmp_path / name)
        assert_same(result["optimizer"], TRAINING["optimizer"])
        assert_same(result["model"]["a.weight"], WEIGHT.astype(ml_dtypes.bfloat16))
    with pytest.raises(errors.InvalidArgumentError, match="needs dtype"):
        tensor_io.convert(source, tmp_path / "c", cast_names="model/a.weight")
    flags = ["--subtree", "model", "--dtype", "bf16", "--cast-filter", "^model/"]
    assert "--cast-filter matches no tensor" in error_line("convert", source, tmp_path / "c", *flags)
