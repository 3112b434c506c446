"""TensorFlow judges the runtime: its definitions, its kernels, gradients, and functions in both directions."""

import inspect
import itertools
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.framework import function_pb2, graph_pb2
from tensorflow.python.eager import context as tf_context
from tensorflow.python.eager import execute as tf_execute
from tensorflow.python.framework import op_def_registry

import env
import tensor_io
from filesystems import errors
from tests.support import eager
from tests.support.c_calls import Several, ok, values_of
from tests.support.eager import as_handle, checked, type_of
from tests.support.helpers import ROOT, copy_tree, example
from tests.support.internals import DEFINITIONS
from tests.support.stores import on

BUILT_IN = {name: each for name, each in DEFINITIONS.items() if op_def_registry.get(name)}
NUMBERS = ["f2", ml_dtypes.bfloat16, "f4", "f8", "c8", "c16", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]
UNARY = ["Neg", "Exp", "Log", "Log1p", "Sqrt", "Relu", "Identity", "ZerosLike", "OnesLike", "Softmax", "Shape", "Size"]
BINARY = ["Add", "AddV2", "Sub", "Mul", "RealDiv", "DivNoNan"]


def in_tensorflow(name, *inputs, **attrs):
    names = list(inspect.signature(getattr(tf.raw_ops, name)).parameters)[: len(inputs)]
    inputs = [list(map(tf.convert_to_tensor, x)) if isinstance(x, Several) else tf.convert_to_tensor(x) for x in inputs]
    attrs = {key: tf.as_dtype(int(each)) if isinstance(each, env.TF_DataType) else each for key, each in attrs.items()}
    outputs = getattr(tf.raw_ops, name)(**dict(zip(names, inputs, strict=True)), **attrs)
    return list(outputs) if isinstance(outputs, list | tuple) else [outputs]


def ours_on(ctx):
    return lambda name, *inputs, **attrs: eager.run_all(ctx, name, *inputs, **attrs)


def as_array(tensor):
    return np.asarray(tensor.numpy(), object if tensor.dtype == tf.string else None)


def outcome(compute):
    """Arrays, or the code."""
    try:
        return [values_of(each) if isinstance(each, env.TFE_TensorHandle) else as_array(each) for each in compute()]
    except (errors.OpError, tf.errors.OpError) as error:
        return env.TF_Code(error.error_code).name


def assert_agree(found, wanted, case=None, tolerance=None):
    assert type(found) is type(wanted), (case, found, wanted)
    if isinstance(wanted, str):
        assert found == wanted, case
        return
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), case
        if ours.dtype.kind in "biuO":
            assert ours.tolist() == theirs.tolist(), case
        else:
            most = tolerance or 8 * float(ml_dtypes.finfo(ours.dtype).eps)
            np.testing.assert_allclose(ours.astype("c16"), theirs.astype("c16"), most, most, err_msg=str(case))


def judge(name, *inputs, **attrs):
    found = outcome(lambda: eager.run_all(eager.new_context(), name, *inputs, **attrs))
    wanted = outcome(lambda: in_tensorflow(name, *inputs, **attrs))
    assert_agree(found, wanted, (name, inputs, attrs))


def values(random, shape, dtype="f8"):
    """Small, with some zeros, and of either sign where the type has two."""
    numbers = random.integers(0 if np.dtype(dtype).kind in "ub" else -6, 7, shape)
    return np.asarray(numbers / 4 + 1j * (numbers % 3) if np.dtype(dtype).kind == "c" else numbers).astype(dtype)


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_definition_is_tensorflows(name):
    ours, theirs = BUILT_IN[name], op_def_registry.get(name)
    for own, arguments in ((ours.inputs, theirs.input_arg), (ours.outputs, theirs.output_arg)):
        assert [(a.name, a.dtype or 0, a.type_attr or "", a.number_attr or "", a.is_list) for a in own] == [
            (a.name, a.type, a.type_attr or a.type_list_attr, a.number_attr, bool(a.number_attr or a.type_list_attr))
            for a in arguments
        ]
    assert ours.kinds == {attr.name: attr.type for attr in theirs.attr}
    assert ours.is_stateful >= theirs.is_stateful


@pytest.mark.parametrize("dtype", [*NUMBERS, "?"], ids=lambda each: np.dtype(each).name)
def test_every_kernel_on_a_type(dtype):
    random = np.random.default_rng(0)
    x, y, row = (values(random, shape, dtype) for shape in ((3, 4), (3, 4), (4,)))
    for name in UNARY:
        judge(name, x + (x == -1).astype(dtype) if name == "Log1p" else x + (x == 0).astype(dtype))
    for name in BINARY:
        judge(name, x, row + (row == 0).astype(dtype) if name == "RealDiv" else row)
    for name, axes in itertools.product(["Sum", "Mean"], [[0], [-1], [0, 1], []]):
        judge(name, x, np.int32(axes))
    judge("AddN", Several([x, y, x]))
    judge("MatMul", x, y, transpose_b=True)
    judge("BiasAdd", x, row)
    judge("BiasAddGrad", x)
    judge("ReluGrad", x, y)
    judge("SparseSoftmaxCrossEntropyWithLogits", x, np.int32([0, 3, 1]))
    in_every_range = np.abs(x).astype(dtype) * np.array(1 + 1j if x.dtype.kind == "c" else 1).astype(dtype)
    for other in (*NUMBERS, "?"):
        judge("Cast", in_every_range if np.dtype(other).kind == "u" else x, DstT=type_of(other))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_special_values(dtype):
    x = np.array([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 1 + 2**-9 + 2**-12], dtype)
    for name in ("Neg", "Exp", "Log", "Log1p", "Sqrt", "Relu"):
        judge(name, x)
    for name in BINARY:
        judge(name, x[:, None], x)
    for other in ("f2", "?", ml_dtypes.bfloat16):
        judge("Cast", x, DstT=type_of(other))
    truncating = ("Cast", np.array([1 + 2**-10 - 2**-20], dtype)), {"DstT": env.TF_HALF, "Truncate": True}
    assert values_of(eager.run(eager.new_context(), *truncating[0], **truncating[1])) == 1
    assert in_tensorflow(*truncating[0], **truncating[1])[0] == 1


def test_strings():
    words = np.array([b"a\0", b""], object)
    for name in ("Identity", "ZerosLike", "Shape", "Neg"):
        judge(name, words)
    judge("Add", words, np.array(b"\0", object))
    judge("Add", np.array(b"\0", object), np.array(b"\0", object))
    judge("Cast", words, DstT=env.TF_FLOAT)


@pytest.mark.parametrize("seed", range(4))
def test_random_shapes_and_attributes_fitting_or_not(seed):
    random = np.random.default_rng(seed)

    def shape():
        return random.choice([0, 1, 1, 2, 2, 3], random.choice([0, 1, 2, 2, 2, 3]))

    def either():
        return bool(random.integers(2))

    for _ in range(60):
        x, y = values(random, shape()), values(random, shape(), "f8" if random.random() < 0.9 else "f4")
        indices = random.integers(-3, 4, random.integers(3)).astype(random.choice(["i4", "i8"]))
        judge(random.choice(["AddV2", "Sub", "Mul", "DivNoNan"]), x, y)
        judge("AddN", Several([x, y]))
        judge("IdentityN", Several([x, indices]))
        judge("MatMul", x, y, transpose_a=either(), transpose_b=either())
        judge("BiasAdd", x, values(random, random.integers(1, 4, 1)), data_format=random.choice(["NHWC", "NCHW"]))
        judge(random.choice(["Sum", "Mean"]), x, indices, keep_dims=either())
        judge("Reshape", x, indices)
        judge("Reshape", x, np.int32([-1, *shape()]))
        judge("ExpandDims", x, np.int32(random.integers(-4, 4)))
        judge("BroadcastTo", x, np.int32(shape()))
        judge("BroadcastGradientArgs", np.int32(shape()), np.int32(shape()))
        judge("SparseSoftmaxCrossEntropyWithLogits", x, random.integers(-1, 3, random.integers(1, 3)))


def test_variables():
    def story(run):
        shared = {"dtype": env.TF_DOUBLE, "shape": [2], "shared_name": "the judge's"}
        [one], [same] = (run("VarHandleOp", **shared) for _ in range(2))
        for name, inputs, attrs in [
            ("ReadVariableOp", [one], {"dtype": env.TF_DOUBLE}),
            ("AssignAddVariableOp", [one, np.ones(2)], {}),
            ("AssignVariableOp", [one, np.ones(2)], {}),
            ("AssignAddVariableOp", [same, np.ones(2)], {}),
            ("AssignAddVariableOp", [one, np.ones(3)], {}),
            ("AssignVariableOp", [one, np.ones(2, "f4")], {}),
            ("AssignVariableOp", [one, np.ones(3)], {"validate_shape": True}),
            ("ReadVariableOp", [one], {"dtype": env.TF_FLOAT}),
            ("ReadVariableOp", [one], {"dtype": env.TF_DOUBLE}),
            ("ReadVariableOp", [np.ones(2)], {"dtype": env.TF_DOUBLE}),
        ]:
            yield outcome(lambda: [each for each in run(name, *inputs, **attrs) if each is not None])  # noqa: B023

    for number, pair in enumerate(zip(story(ours_on(eager.new_context())), story(in_tensorflow), strict=True)):
        assert_agree(*pair, number)


SHAPES = [(3, 4), (4, 3), (4,)]


def program(seed, run, inputs):
    """A random scalar function of three tensors. It needs no shapes from `run`, and so works on any context."""
    random, made = np.random.default_rng(seed), list(zip(inputs, SHAPES, strict=True))

    def one(name, *inputs, **attrs):
        return run(name, *inputs, **attrs)[0]

    def positive(x):
        return one("AddV2", one("Mul", x, x), np.float64(0.5))

    def pick(fits=lambda shape: True):
        choices = [each for each in made if fits(each[1])]
        return choices[max(random.integers(len(choices), size=2))]

    def broadcasts(shape, other):
        return all(1 in pair or pair[0] == pair[1] for pair in zip(shape[::-1], other[::-1], strict=False))

    for _ in range(14):
        (x, shape), kind = pick(), random.integers(11)
        if kind < 3:
            name, (y, other) = random.choice(BINARY), pick(lambda other: broadcasts(shape, other))  # noqa: B023
            x, shape = one(name, x, positive(y) if "Div" in name else y), np.broadcast_shapes(shape, other)
        elif kind < 5:
            name = random.choice(["Neg", "Exp", "Log", "Log1p", "Sqrt", "Relu", "Identity"])
            x = one(name, one("Neg", positive(x)) if name == "Exp" else positive(x) if name[0] in "LS" else x)
        elif kind == 5 and shape:
            axis, keeps = int(random.integers(-len(shape), len(shape))), bool(random.integers(2))
            x = one(random.choice(["Sum", "Mean"]), x, np.int32([axis]), keep_dims=keeps)
            shape = np.zeros(shape).sum(axis, keepdims=keeps).shape
        elif kind == 6:
            x, shape = one("Reshape", x, np.int32(shape[::-1])), shape[::-1]
        elif kind == 7:
            [x, y] = run("IdentityN", Several([x, pick(shape.__eq__)[0]]))
            x = one("AddN", Several([x, one("Cast", y, DstT=env.TF_DOUBLE), x]))
        elif kind == 8:
            (x, shape), turns = (
                pick(lambda shape: len(shape) == 2 and shape[0] * shape[1] == 12),
                bool(random.integers(2)),
            )
            y, other = pick(lambda other: len(other) == 2 and shape[not turns] in other)  # noqa: B023
            turns_y = other[0] != shape[not turns]
            x, shape = one("MatMul", x, y, transpose_a=turns, transpose_b=turns_y), (shape[turns], other[not turns_y])
        else:
            x, shape = pick(lambda shape: len(shape) == 2 and shape[1] == 4)
            x = one("BiasAdd", x, pick((4,).__eq__)[0])
            if kind == 10:
                x, shape = one("SparseSoftmaxCrossEntropyWithLogits", x, random.integers(4, size=shape[0])), shape[:1]
        made.append((x, shape))
    means = [one("Mean", one("Log1p", positive(x)), np.arange(len(shape), dtype="i4")) for x, shape in made]
    return one("AddN", Several(means))


def two_orders(seed, ctx, inputs):
    """The value, its gradients, and those of their weighted sum."""
    outer, outer_ctx = eager.watching(ctx, *inputs)
    inner, inner_ctx = eager.watching(outer_ctx, *inputs)
    first = eager.gradients(inner, outer_ctx, [y := program(seed, ours_on(inner_ctx), inputs)], inputs)
    return [y, *first, *eager.gradients(outer, ctx, first, inputs, list(map(as_handle, arguments(seed + 1))))]


def two_orders_in_tensorflow(seed, inputs):
    inputs = list(map(tf.constant, inputs))
    with tf.GradientTape() as outer:
        outer.watch(inputs)
        with tf.GradientTape() as inner:
            inner.watch(inputs)
            y = program(seed, in_tensorflow, inputs)
        first = inner.gradient(y, inputs)
    return [y, *first, *outer.gradient(first, inputs, list(map(tf.constant, arguments(seed + 1))))]


def arguments(seed):
    return [np.random.default_rng([seed, number]).normal(size=shape) for number, shape in enumerate(SHAPES)]


def run_in_tensorflow(function, count, inputs):
    definition = function_pb2.FunctionDef.FromString(ok(env.TF_FunctionToFunctionDef, function).data)
    tf_context.ensure_initialized()
    tf_context.context().add_function_def(definition)
    return tf_execute.execute(definition.signature.name, count, inputs, None, tf_context.context())


def imported(concrete):
    data = concrete.function_def.SerializeToString()
    return checked(env.TF_FunctionImportFunctionDef, data, len(data))


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.turns("seed", *zip(range(20), range(20, 40), strict=True))
def test_a_random_program_its_two_gradients_and_its_functions(seed):
    ctx, inputs = eager.new_context(), arguments(seed)
    handles, wanted = list(map(as_handle, inputs)), outcome(lambda: two_orders_in_tensorflow(seed, inputs))
    shapes = [[None, [-1] * len(shape), shape][seed % 3] for shape in SHAPES]
    parameters = [(env.TF_DOUBLE, shape) for shape in shapes]
    function = eager.traced(f"program_{seed}", lambda trace, *xs: two_orders(seed, trace, list(xs)), *parameters)
    theirs = tf.function(lambda *xs: program(seed, in_tensorflow, xs), autograph=False).get_concrete_function(*inputs)

    def through_their_function():
        tape, taped = eager.watching(ctx, *handles)
        return [*(y := eager.call(taped, imported(theirs), *handles)), *eager.gradients(tape, ctx, y, handles)]

    assert len(wanted) == 7
    assert_agree(outcome(lambda: two_orders(seed, ctx, handles)), wanted, "eager", 1e-9)
    assert_agree(outcome(lambda: eager.call(ctx, function, *handles)), wanted, "traced", 1e-9)
    assert_agree(outcome(lambda: run_in_tensorflow(function, 7, list(map(tf.constant, inputs)))), wanted, "there", 1e-9)
    assert_agree(outcome(through_their_function), wanted[:4], "theirs here", 1e-9)


@pytest.mark.parametrize("name", ["Mul", "RealDiv", "DivNoNan", "MatMul", "Exp", "Log", "Log1p", "Sqrt", "Conj"])
def test_complex_gradients(name):
    inputs = [np.array([[1 + 2j, 3 - 1j], [0.5j, 2]]) * (n + 1j) for n in range(len(BUILT_IN[name].inputs))]
    ctx, handles, tensors = eager.new_context(), list(map(as_handle, inputs)), list(map(tf.constant, inputs))
    tape, taped = eager.watching(ctx, *handles)
    found = eager.gradients(tape, ctx, eager.run_all(taped, name, *handles), handles, handles[:1])
    with tf.GradientTape() as theirs:
        theirs.watch(tensors)
        y = in_tensorflow(name, *tensors)
    assert_agree(outcome(lambda: found), outcome(lambda: theirs.gradient(y, tensors, tensors[:1])))


def test_stateful_functions_both_ways():
    def body(ctx, counter, x):
        for name in ("AssignVariableOp", "AssignAddVariableOp"):
            eager.run_all(ctx, name, counter, x)
        doubled = eager.run(ctx, "ReadVariableOp", counter, dtype=env.TF_DOUBLE)
        eager.run_all(ctx, "AssignAddVariableOp", counter, doubled)
        return [doubled, x]

    ours, counter = (
        eager.traced("counting", body, (env.TF_RESOURCE, []), (env.TF_DOUBLE, [])),
        tf.Variable(np.float64(9)),
    )
    assert [
        each.numpy() for each in (*run_in_tensorflow(ours, 2, [counter.handle, tf.constant(1.5, "float64")]), counter)
    ] == [3, 1.5, 6]

    inner = tf.function(lambda x: tf.nn.relu(x * counter + 1))

    @tf.function(input_signature=[tf.TensorSpec([None], "float64")])
    def outer(x):
        counter.assign_add(tf.reduce_sum(x))
        return tf.reduce_mean(inner(x) / 2)

    ctx, concrete = eager.new_context(), outer.get_concrete_function()
    for each in concrete.graph.as_graph_def().library.function:
        ok(env.TFE_ContextAddFunctionDef, ctx, data := each.SerializeToString(), len(data))
    mine = eager.variable(ctx, 6.0)
    for x in ([1.0, -2.0], [3.0]):
        assert eager.listed(eager.call(ctx, imported(concrete), x, mine)) == [outer(x).numpy()]
    with pytest.raises(errors.InvalidArgumentError, match=r"'x' has the shape \[-1\], not \[\]"):
        eager.call(ctx, imported(concrete), 1.0, mine)
    with pytest.raises(errors.NotFoundError, match="no operation 'Tanh'"):
        imported(tf.function(tf.tanh).get_concrete_function(tf.ones(1)))


def test_anonymous_variables_stay_apart_in_tensorflow():
    def body(ctx):
        held = [eager.variable(ctx, value) for value in (1.0, 2.0)]
        return [eager.run(ctx, "ReadVariableOp", each, dtype=env.TF_DOUBLE) for each in held]

    assert [each.numpy() for each in run_in_tensorflow(eager.traced("anonymous", body), 2, [])] == [1, 2]


def test_a_custom_gradient_of_tensorflows_is_not_taken_for_the_ordinary_one():
    flip = tf.function(tf.custom_gradient(lambda x: (x * 2, tf.negative)), autograph=False)
    tape, taped = eager.watching(ctx := eager.new_context(), x := as_handle(3.0))
    y = eager.call(taped, imported(flip.get_concrete_function(tf.constant(0, "float64"))), x)
    assert eager.listed(y) == [6]
    with pytest.raises(errors.NotFoundError, match="custom gradient"):
        eager.gradients(tape, ctx, y, [x])


@pytest.mark.parametrize("dtype", [*NUMBERS, "?", ml_dtypes.float8_e5m2, object], ids=lambda each: np.dtype(each).name)
def test_constants_both_ways(dtype):
    """TensorFlow stores a scalar, a repeated value and a whole array in three ways."""
    whole = np.array([b"a", b"\0"], object) if dtype is object else values(np.random.default_rng(1), 2, dtype)
    constants = [whole, whole[:1].reshape(()), np.full((2, 3), whole[0], dtype), whole[:0]]

    def body():
        repeated = tf.constant(whole[0], tf.as_dtype(whole.dtype), (2, 3))
        return [*map(tf.constant, constants[:2]), repeated, tf.constant(constants[3], repeated.dtype)]

    theirs = imported(tf.function(body, autograph=False).get_concrete_function())
    assert_agree(outcome(lambda: eager.call(eager.new_context(), theirs)), constants)
    ours = eager.traced(f"constants_{whole.dtype.name}", lambda ctx: list(map(as_handle, constants)))
    found = [np.asarray(each.numpy(), dtype) for each in run_in_tensorflow(ours, 4, [])]
    assert_agree(found, constants)


def test_an_optimizer_written_with_tensorflows_own_messages():
    seen = []

    def optimize(state, graph, item, status):
        seen.append(parsed := graph_pb2.GraphDef.FromString(graph.data))
        with tf.Graph().as_default():
            tf.import_graph_def(parsed)
        for node in parsed.node:
            node.op = node.op.replace("Mul", "Sub")
        return env.TF_NewBufferFromString(data := parsed.SerializeToString(), len(data))

    ctx = eager.new_context()
    ok(env.TF_RegisterGraphOptimizer, ctx, env.TP_OptimizerRegistrationParams("CPU", env.TP_Optimizer(None, optimize)))
    function = eager.traced("f", lambda c, x: [eager.run(c, "Mul", x, eager.run(c, "Neg", 3.0))], (env.TF_DOUBLE, None))
    assert eager.listed(eager.call(ctx, function, 5.0)) == [8]
    assert [node.op for node in seen[0].node] == ["Placeholder", "Const", "Sub", "Identity"]


def test_inferred_shapes():
    ctx = ok(env.TF_CreateFunction, "shapes")
    cases = [("AddV2", {}), ("MatMul", {"transpose_a": True}), ("BiasAdd", {}), ("ReluGrad", {})]
    shapes = [None, [], [-1], [3], [-1, 3], [1, -1], [3, 2], [2, 1, -1]]
    for (name, attrs), pair in itertools.product(cases, itertools.product(shapes, shapes)):
        specs = [tf.TensorSpec(each and [None if size < 0 else size for size in each]) for each in pair]
        try:
            ours = eager.run(ctx, name, *(ok(env.TF_AddFunctionParameter, ctx, 1, each) for each in pair), **attrs)
            found = eager.shape_of(ours)
        except errors.InvalidArgumentError:
            found = "refused"
        try:
            with tf.Graph().as_default():
                [theirs] = in_tensorflow(name, *(tf.compat.v1.placeholder("float32", s.shape) for s in specs), **attrs)
            wanted = None if theirs.shape.rank is None else [size or -1 for size in theirs.shape]
        except ValueError:
            wanted = "refused"
        assert found == wanted, (name, pair)


@on("s3")
def test_the_example_is_killed_and_resumes_bit_for_bit(store, tmp_path):
    whole = example("c_style_training.py", store.url("whole"), store=store).splitlines()
    assert float(whole[-1].split()[-1]) < float(whole[0].split()[-1]) / 4
    command = [sys.executable, ROOT / "examples/c_style_training.py", store.url("killed")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=store.environment) as process:
        next(line for line in process.stdout if line.startswith(b"step 23:"))
        process.kill()
    resumed = example("c_style_training.py", store.url("killed"), store=store).splitlines()
    assert 0 < len(resumed) <= 40 and resumed == whole[-len(resumed) :]
    copy_tree(store.url("killed"), str(tmp_path))
    for name, array in tensor_io.load(store.url("whole")).items():
        assert tf.train.load_variable(str(tmp_path / "network"), name).tobytes() == array.tobytes()
