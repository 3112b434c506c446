"""An ONNX model's initializers read as onnx reads them."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import tensor_io
from filesystems import errors
from tests.support.checkpoints import assert_same, sample
from tests.support.command import in_this_process, report
from tests.support.foreign import assert_reads, fuzz, upload
from tests.support.internals import ONNX_TYPES
from tests.support.stores import on


def graph(arrays=None, nodes=(), initializers=(), **options):
    initializers = [*initializers, *(numpy_helper.from_array(array, name) for name, array in (arrays or {}).items())]
    return helper.make_graph(nodes, "graph", [], [], initializers, **options)


def saved(path, graph, **options):
    model = helper.make_model(graph, producer_name="tests")
    helper.set_model_props(model, {"licence": "MIT"})
    onnx.save(model, path, **options)
    return path


def test_every_dtype_as_bytes(tmp_path):
    state = {name: sample(name) for name in ONNX_TYPES.values() if name != "string"}
    state |= {"scalar": np.array(1.5), "empty": np.zeros((0, 2), np.int64)}
    assert not assert_reads(path := saved(tmp_path / "m.onnx", graph(state)), state, tmp_path).verified
    assert tensor_io.open(path).metadata == {"producer_name": "tests", "licence": "MIT"}
    assert tensor_io.open(path).info("int4") == ("int4", "int4", (3, 5), 8)


def test_every_dtype_as_a_list_of_values(tmp_path):
    values = {name: [b"a", b"", b"\xc3\xa9"] if name == "string" else [1, 0, 1] for name in ONNX_TYPES.values()}
    values |= {"int64": [-1, 1 << 62, 0], "int8": [-128, 127, 0], "uint64": [(1 << 64) - 1, 0, 1], "int4": [-8, 7, -1]}
    values |= {"float8_e8m0fnu": [1, 2, 4], "complex64": [1j, 2, 3], "float16": [-0.5, 65504, 0]}
    tensors = [helper.make_tensor(name, number, [3], values[name]) for number, name in ONNX_TYPES.items()]
    assert not any(tensor.raw_data for tensor in tensors)
    wanted = {tensor.name: numpy_helper.to_array(tensor) for tensor in tensors}
    wanted["string"] = np.array(values["string"], object)
    assert_reads(saved(tmp_path / "m.onnx", graph(initializers=tensors)), wanted, tmp_path)


def test_branches_sparse_tensors_and_constants(tmp_path):
    one, two, places = np.ones(2), np.full(2, 2.0), np.array([0, 3])
    branches = helper.make_node("If", [], [], then_branch=graph({"w": one}), else_branch=graph({"w": two}))
    sparse = helper.make_sparse_tensor(numpy_helper.from_array(two, "s"), numpy_helper.from_array(places), [5])
    found = tensor_io.load(saved(tmp_path / "m.onnx", graph(nodes=[branches], sparse_initializer=[sparse])))
    assert_same(found, {"w": two, "w~2": one, "s": {"values": two, "indices": places, "size": (5,)}})
    constant = helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(large := np.ones(10_000)))
    assert_same(tensor_io.load(saved(tmp_path / "m.onnx", graph(nodes=[constant]))), {"c": large})
    shape = helper.make_node("Constant", [], ["shape"], value=numpy_helper.from_array(places))
    found = tensor_io.load(saved(tmp_path / "m.onnx", graph({"w": one}, [constant, shape])))
    assert_same(found, {"w": one, "c": large})


@pytest.mark.posix
@pytest.mark.parametrize("link", ["data", "data/weights"])
def test_external_data_behind_a_link_that_leads_out(tmp_path, link):
    (tmp_path / "model/data").mkdir(parents=True)
    options = {"save_as_external_data": True, "location": "data/weights", "size_threshold": 0}
    path = saved(tmp_path / "model/m.onnx", graph({"w": np.ones(9)}), **options)
    (tmp_path / "model" / link).rename(tmp_path / "private")
    (tmp_path / "model" / link).symlink_to(tmp_path / "private")
    with pytest.raises(errors.InvalidArgumentError, match="leads out of its folder"):
        tensor_io.load(path)


@pytest.mark.parametrize("is_one_file", [True, False])
def test_external_data(tmp_path, is_one_file):
    state = {"a": sample("float32", (40, 40)), "b": sample("int4", (4001,)), "small": np.ones(1)}
    (folder := tmp_path / "model").mkdir()
    options = {"save_as_external_data": True, "all_tensors_to_one_file": is_one_file, "location": "a"}
    assert_reads(saved(folder / "m.onnx", graph(state), **options).parent, state, tmp_path)
    (folder / "a").write_bytes(b"short")
    assert "a: it is truncated to 5 bytes" in tensor_io.verify(folder).damaged["a"]
    (folder / "a").unlink()
    with pytest.raises(errors.NotFoundError, match="'a' is lost: its data is in a, which is missing"):
        tensor_io.load(folder)


@pytest.mark.parametrize("place", ["../secret", "{}/secret", "a/../../secret"])
def test_external_data_cannot_lie_outside(tmp_path, place):
    (tmp_path / "secret").write_bytes(bytes(8))
    tensor = onnx.TensorProto(name="x", dims=[8], data_type=onnx.TensorProto.UINT8, data_location="EXTERNAL")
    tensor.external_data.add(key="location", value=place.format(tmp_path))
    (path := tmp_path / "model/m.onnx").parent.mkdir()
    path.write_bytes(helper.make_model(graph(initializers=[tensor])).SerializeToString())
    with pytest.raises(errors.DataLossError, match="not a file within its own directory"):
        tensor_io.load(path)


@on("s3")
def test_one_tensor_fetches_little_else(store, tmp_path):
    upload(store, saved(tmp_path / "m.onnx", graph(state := {f"layer{n}": np.full(100_000, n) for n in range(40)})))
    proxy = store.proxy()
    assert_same(tensor_io.load(store.url("m.onnx"), names="layer7"), {"layer7": state["layer7"]})
    assert len(proxy.requests) < 60 and sum(each.answered_bytes for each in proxy.requests) < 1_300_000


def test_seeded_damage_gives_a_status(tmp_path):
    listed = [
        helper.make_tensor(name, number, [2], [1, 0]) for number, name in ONNX_TYPES.items() if number in (1, 7, 22)
    ]
    numbers = helper.make_node("Constant", [], ["c"], value_ints=range(100, 140))
    branch = helper.make_node("Loop", [], [], body=graph({"inner": sample("int4")}))
    path = saved(tmp_path / "m.onnx", graph({"x": sample("int16")}, [branch, numbers], listed))
    assert fuzz(path, path, 2000) > 500


def test_diff_compares_small_constants(tmp_path):
    a, same, b, converted = (tmp_path / name for name in ("a.onnx", "same.onnx", "b.onnx", "a.safetensors"))
    for path, size in {a: 4, same: 4, b: -1}.items():
        node = helper.make_node("Constant", [], ["shape"], value=numpy_helper.from_array(np.array([size])))
        weights = [numpy_helper.from_array(np.ones((2, 2), "f4"), "w")]
        onnx.save(helper.make_model(helper.make_graph([node], "g", [], [], weights)), path)
    tensor_io.convert(a, converted)
    for other in (same, converted):
        in_this_process("diff", a, other, code=0)
    assert [each["name"] for each in report("diff", a, b, run=in_this_process, code=1)["values"]] == ["shape"]


def constant(name, **value):
    return helper.make_node("Constant", [], [name], **value)


def test_the_main_graph_keeps_its_names(tmp_path):
    arrays = [np.full(10_000, n) for n in range(5)]
    inner = graph({"w": arrays[0], "c": arrays[1], "small": arrays[1]})
    nodes = [helper.make_node("Loop", [], [], body=inner), constant("c", value=numpy_helper.from_array(arrays[2]))]
    path = saved(
        tmp_path / "m.onnx", graph({"w": arrays[3], "w~2": arrays[4]}, [*nodes, constant("small", value_int=1)])
    )
    found = {name: array[0] for name, array in tensor_io.load(path).items()}
    assert found == {"w~3": 0, "c~2": 1, "small~2": 1, "c": 2, "w": 3, "w~2": 4}


def test_constants_in_every_form(tmp_path):
    forms = {
        "value_float": 1.5, "value_floats": [n / 7 for n in range(5000)], "value_int": -3,
        "value_ints": [(-3) ** (n % 39) for n in range(5000)], "value_string": "a", "value_strings": ["b", ""],
    }  # fmt: skip
    nodes = [constant(form, **{form: value}) for form, value in forms.items()]
    wanted = {node.output[0]: ReferenceEvaluator(node).run(None, {})[0] for node in nodes}
    wanted |= {"value_string": np.array(b"a", object), "value_strings": np.array([b"b", b""], object)}
    parts = {"values": np.ones(2), "indices": np.array([0, 3])}
    nodes.append(
        constant("s", sparse_value=helper.make_sparse_tensor(*map(numpy_helper.from_array, parts.values()), [5]))
    )
    assert_reads(saved(tmp_path / "m.onnx", graph(nodes=nodes)), wanted | {"s": parts | {"size": (5,)}}, tmp_path)


def test_constants_of_functions_and_weights_in_attributes(tmp_path):
    body = [constant("own", value=numpy_helper.from_array(np.ones(2))), constant("given"), constant("usual")]
    for node, name in zip(body[1:], ("scale", "shift"), strict=True):
        node.attribute.add(name="value_float", type=onnx.AttributeProto.FLOAT, ref_attr_name=name)
    function = helper.make_function(
        "local", "Layer", [], [], body, [], ["scale"], [helper.make_attribute("shift", 3.0)]
    )
    nodes = [
        helper.make_node("Layer", [], ["y"], domain="local", scale=2.0, axis=1),
        helper.make_node("LinearRegressor", [], ["z"], domain="ai.onnx.ml", coefficients=[4.0, 5.0], targets=1),
        helper.make_node("Transpose", [], ["t"], perm=[1, 0]),
    ]
    onnx.save(helper.make_model(graph(nodes=nodes), functions=[function]), path := tmp_path / "m.onnx")
    found = {name: array.tolist() for name, array in tensor_io.load(path).items()}
    assert found == {"own": [1, 1], "y.scale": 2, "Layer.shift": 3, "z.coefficients": [4, 5]}


def test_a_copy_passes_over_a_field_of_another_wire_type(tmp_path):
    (tmp_path / "from").mkdir()
    arrays = {"w": np.arange(1000, dtype="f4")}
    path = saved(tmp_path / "from/m.onnx", graph(arrays), save_as_external_data=True, location="m.data")
    path.write_bytes(path.read_bytes() + b"\x3d\xff\xff\xff\xff")  # the graph's number, on a fixed32
    assert [each.name for each in onnx.load(path).graph.initializer] == ["w"]
    (tmp_path / "to").mkdir()
    in_this_process("cp", path, tmp_path / "to")
    assert sorted(file.name for file in (tmp_path / "to").iterdir()) == ["m.data", "m.onnx"]
