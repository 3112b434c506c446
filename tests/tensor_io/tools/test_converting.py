"""`convert` keeps the values, and says what it changed or left out."""

import json

import numpy as np
import pytest

import tensor_io
from filesystems import errors
from tests.support.checkpoints import LAYOUTS, assert_same, layouts, prefix_of, sample, state_at, write_packed
from tests.support.helpers import names, read, write


@layouts
@pytest.mark.parametrize("source", LAYOUTS)
@pytest.mark.sweep(12)
def test_convert_between_any_two(tmp_path, source, name, options):
    state = state_at(3) | {"large": sample("float32", (5, 1 << 19))}
    tensor_io.save(f"memory://convert/{LAYOUTS[source][0]}", state, metadata={"k": 1}, **LAYOUTS[source][1])
    report = tensor_io.convert(f"memory://convert/{LAYOUTS[source][0]}", tmp_path / name, **options)
    assert (sorted(report.written), report.left_out) == (["b", "large", "w/a", "w/b"], {})
    assert_same(tensor_io.load(tmp_path / name), state)
    assert tensor_io.open(tmp_path / name).metadata == {"k": 1}


def test_convert_filters_renames_casts_and_reports(tmp_path):
    tensor_io.save(tmp_path / "c", state_at(3) | {"huge": np.array([6e4, np.inf]), "half": sample("bfloat16") * 0})
    report = tensor_io.convert(
        tmp_path / "c", tmp_path / "d", names=lambda name: name != "w/b", rename={"w/a": "first"}, dtype=np.float16
    )
    assert list(report.left_out) == ["w/b", "step"]
    result = tensor_io.load(tmp_path / "d")
    assert_same(result["first"], state_at(3)["w"]["a"].astype("f2"))
    assert {name: array.dtype.name for name, array in result.items()} == {
        "first": "float16", "b": "int32", "huge": "float16", "half": "float16"
    }  # fmt: skip


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rename": lambda name: "same"}, "'same'.*several"),
        ({"rename": {"typo": "x"}}, "no tensor is named 'typo'"),
        ({"dtype": "int8"}, "float type"),
        ({}, "'model/extras/label.*string.*bundle can"),
    ],
)
def test_convert_refuses_before_it_writes(tmp_path, options, message):
    with pytest.raises(errors.OpError, match=message):
        tensor_io.convert(prefix_of("object_graph"), tmp_path / "m.safetensors", **options)
    assert names(tmp_path) == []


def test_convert_leaves_out_what_only_tensorflow_can_use(tmp_path):
    with pytest.warns(tensor_io.CheckpointWarning):
        report = tensor_io.convert(prefix_of("variant_iterator"), tmp_path / "m.safetensors")
    assert sorted(report.left_out) == ["_CHECKPOINTABLE_OBJECT_GRAPH", "iterator/.ATTRIBUTES/ITERATOR_STATE"]


def test_left_out_has_all_that_lies_outside_the_subtree(tmp_path):
    tensor_io.save(tmp_path / "c", {"model": {"w": np.ones(2)}, "other": {"m": np.ones(2), "rate": 0.1}, "step": 7})
    converted = tensor_io.convert(tmp_path / "c", tmp_path / "d", subtree="model")
    exported = tensor_io.export(tmp_path / "c", tmp_path / "e")
    assert list(converted.left_out) == list(exported.left_out) == ["other/m", "other/rate", "step"]


TOOLS = {
    "convert": tensor_io.convert,
    "average": lambda source, target, **options: tensor_io.average([source, source], target, **options),
    "export": tensor_io.export,
}


@pytest.mark.filterwarnings("ignore::tensor_io.CheckpointWarning")
@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("part", ["one shard", "a shard unlisted", "a tensor unlisted", "no array form"])
def test_no_part_is_committed_unless_it_was_selected(tmp_path, tool, part):
    source = tmp_path / "in/model.safetensors"
    if part == "no array form":
        source.parent.mkdir()
        write_packed(source, b"abc")
    else:
        tensor_io.save(source, {"norm": np.ones(1), "b": np.ones(1), "c": np.ones(2)}, max_shard_size=16)
        homes = json.loads(read(f"{source}.index.json"))["weight_map"]
        if part == "one shard":
            source = source.with_name(homes["norm"])
        else:
            del homes["c" if part == "a shard unlisted" else "b"]
            write(f"{source}.index.json", json.dumps({"metadata": {}, "weight_map": homes}).encode())
    with pytest.raises(errors.OpError):
        TOOLS[tool](source, tmp_path / "out")
    assert names(tmp_path) == ["in"]
    if tool != "export" and "unlisted" not in part:
        report = TOOLS[tool](source, tmp_path / "out", names="norm")
        assert (report.written, len(report.left_out)) == (["norm"], 1)


def test_a_variant_that_is_given_by_name_is_not_left_out(tmp_path):
    with pytest.raises(errors.UnimplementedError, match="no array form"):
        tensor_io.convert(prefix_of("variant_iterator"), tmp_path / "c", names="iterator/.ATTRIBUTES/ITERATOR_STATE")


def test_a_tensor_that_the_index_omits_is_not_destroyed_in_place(tmp_path):
    tensor_io.save(source := tmp_path / "m.safetensors", {name: np.ones(1) for name in "abc"}, max_shard_size=16)
    homes = json.loads(read(f"{source}.index.json"))["weight_map"]
    del homes["b"]
    write(f"{source}.index.json", json.dumps({"metadata": {}, "weight_map": homes}).encode())
    with pytest.raises(errors.FailedPreconditionError, match="would lose 'b'"):
        tensor_io.convert(source, source, names=list(homes))
