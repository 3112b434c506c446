import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import env
from filesystems import errors
from tests.support.c_calls import Several, fails, ok, outcome
from tests.support.eager import (
    as_handle,
    call,
    checked,
    gradients,
    listed,
    new_context,
    run,
    run_all,
    shape_of,
    traced,
    variable,
    watching,
)
from tests.support.internals import graph_defs, protobuf, text_field

ANY = (env.TF_DOUBLE, None)


@pytest.fixture
def ctx():
    return new_context()


def cube(name="cube"):
    return traced(name, lambda c, x: [run(c, "Mul", run(c, "Mul", x, x), x)], ANY)


def exported(function):
    return ok(env.TF_FunctionToFunctionDef, function).data


def imported(data):
    return checked(env.TF_FunctionImportFunctionDef, data, len(data))


def executed(ctx):
    return ok(env.TFE_GetExecutedOpNames, ctx).data.decode().split(",")


def test_partial_shapes():
    trace = ok(env.TF_CreateFunction, "f")
    x, unknown = (ok(env.TF_AddFunctionParameter, trace, env.TF_DOUBLE, each) for each in ([-1, 3], None))
    made = [
        run(trace, "MatMul", x, np.ones((3, 5))),
        run(trace, "Sum", x, [0], keep_dims=True),
        run(trace, "Reshape", unknown, run(trace, "Shape", x)),
        run(trace, "AddV2", x, unknown),
        *run_all(trace, "SparseSoftmaxCrossEntropyWithLogits", x, [0, 1]),
    ]
    assert list(map(shape_of, made)) == [[-1, 5], [1, 3], [-1, -1], None, [2], [2, 3]]
    with pytest.raises(errors.InvalidArgumentError, match="do not broadcast"):
        run(trace, "AddV2", x, [1.0, 2.0])
    fails(env.TF_INVALID_ARGUMENT, env.TFE_TensorHandleResolve, x)
    fails(env.TF_INVALID_ARGUMENT, env.TF_AddFunctionParameter, trace, env.TF_DOUBLE, [-2])


def test_each_tensor_stays_with_its_context(ctx):
    assert "eager" in fails(env.TF_INVALID_ARGUMENT, env.TF_AddFunctionParameter, ctx, env.TF_FLOAT, [])
    trace, other = (ok(env.TF_CreateFunction, name) for name in "fg")
    x = ok(env.TF_AddFunctionParameter, trace, *ANY)
    for context, stranger in [(ctx, x), (other, x), (trace, variable(ctx, 1.0))]:
        with pytest.raises(errors.InvalidArgumentError, match="trace"):
            run(context, "Identity", stranger)
    ok(env.TF_FinalizeFunction, trace, [x])
    with pytest.raises(errors.FailedPreconditionError, match="finalized"):
        run(trace, "Neg", x)
    fails(env.TF_INVALID_ARGUMENT, env.TF_CreateFunction, "no spaces")


def test_a_contexts_functions(ctx):
    for function in (cube(), cube(), imported(exported(cube()))):
        assert listed(call(ctx, function, [2.0])) == [[8]]
    for name in ("cube", "Mul"):
        fails(env.TF_INVALID_ARGUMENT, env.TFE_ContextAddFunction, ctx, traced(name, lambda c, x: [x], ANY))
    for inputs in ([], [1]):
        with pytest.raises(errors.InvalidArgumentError, match="cube"):
            run(ctx, "cube", *inputs)
    assert env.TFE_ContextHasFunction(ctx, "cube") and not env.TFE_ContextHasFunction(new_context(), "cube")
    ok(env.TFE_ContextRemoveFunction, ctx, "cube")
    fails(env.TF_NOT_FOUND, env.TFE_NewOp, ctx, "cube")
    fails(env.TF_INVALID_ARGUMENT, env.TFE_ContextRemoveFunction, ctx, "cube")


def test_a_function_within_a_function_under_two_tapes(ctx):
    ninth = traced("ninth", lambda c, x: call(c, cube(), *call(c, cube(), x)), ANY)
    outer, outer_ctx = watching(ctx, x := as_handle(2.0))
    inner, inner_ctx = watching(outer_ctx, x)
    first = gradients(inner, outer_ctx, call(inner_ctx, ninth, x), [x])
    assert listed([*first, *gradients(outer, ctx, first, [x])]) == [9 * 2**8, 72 * 2**7]


def test_a_functions_own_gradient(ctx):
    ok(env.TFE_RegisterGradient, "straight_through", lambda op: lambda ctx, given: given)
    tape, taped = watching(ctx, x := as_handle(2.0))
    assert listed(gradients(tape, ctx, call(taped, cube("straight_through"), x), [x])) == [1]


def test_a_functions_own_gradient_is_never_passed_over(ctx):
    def slope(context, x, function):
        tape, taped = watching(context, x)
        return gradients(tape, context, call(taped, function, x), [x])

    ok(env.TFE_RegisterGradient, "flip", lambda op: lambda ctx, given: [run(ctx, "Neg", *given)])
    flip = traced("flip", lambda c, x: [x], ANY)
    in_a_trace = traced("slope", lambda c, x: slope(c, x, flip), ANY)
    assert listed([*slope(ctx, as_handle(3.0), flip), *call(ctx, in_a_trace, 3.0)]) == [-1, -1]
    with pytest.raises(errors.NotFoundError, match="the function flip, within another, has no gradient"):
        slope(ctx, as_handle(3.0), traced("outer", lambda c, x: call(c, flip, x), ANY))


def test_a_users_operation_in_a_function(ctx):
    def kernel(xs, N, T):
        return [np.stack(xs) if N > 1 else xs[0].astype("f4")]

    declared = [env.TFE_InputDef("xs", is_list=True, type_attr="T", number_attr="N")]
    attrs = [env.TFE_AttrDef("N", "int"), env.TFE_AttrDef("T", "type", allowed=[env.TF_DOUBLE])]
    outputs = [env.TFE_OutputDef("stacked", type_attr="T")]
    checked(
        env.TFE_RegisterOp, "Stack", declared, attrs, kernel, outputs=outputs, shapes=lambda xs, N, T: [[N, *xs[0]]]
    )

    def body(trace, x):
        y = run(trace, "Stack", x, x)
        assert shape_of(y) == [2, -1]
        return [y]

    assert listed(call(ctx, imported(exported(traced("f", body, (env.TF_DOUBLE, [-1])))), [1.0])) == [[[1], [1]]]
    for inputs, cause in [([1.0], "its kernel gave"), ([1, 1], "cannot be int32"), ([1.0, 1], "gives int32")]:
        with pytest.raises(errors.InvalidArgumentError, match=cause):
            run(ctx, "Stack", Several(inputs))
    ok(env.TFE_RegisterOp, "Undeclared", [], [], lambda: [1.0])
    with pytest.raises(errors.InvalidArgumentError, match="registered without outputs"):
        traced("f", lambda c: run_all(c, "Undeclared"))


def test_constants_are_folded_and_dead_nodes_dropped_but_nothing_stateful(ctx, tmp_path):
    def body(c, held, x):
        run(c, "Exp", x)
        run_all(c, "AssignVariableOp", held, run(c, "Sqrt", run(c, "Mul", 4.0, 4.0)))
        run(c, "ReadVariableOp", held, dtype=env.TF_DOUBLE)
        run_all(c, "WriteFile", *(np.array(each, object) for each in (bytes(tmp_path / "a"), b"text")))
        run_all(c, "AssignAddVariableOp", held, x)
        return [run(c, "Sub", x, run(c, "ReadVariableOp", held, dtype=env.TF_DOUBLE))]

    held, function = variable(ctx, 0.0), traced("f", body, (env.TF_RESOURCE, []), ANY)
    for _ in range(2):
        executed(ctx)
        assert listed(call(ctx, function, held, 1.0)) == [-4]
        (tmp_path / "a").unlink()
    stateful = ["AssignVariableOp", "ReadVariableOp", "WriteFile", "AssignAddVariableOp", "ReadVariableOp"]
    assert [name for name in executed(ctx) if name != "Const"] == ["f", *stateful, "Sub", "Identity"]


def register(ctx, optimize, log=None, **configs):
    functions = env.TP_Optimizer(lambda: log.append("create") or log, optimize, lambda log: log.append("destroy"))
    params = env.TP_OptimizerRegistrationParams("CPU", functions, env.TP_OptimizerConfigs(**configs))
    ok(env.TF_RegisterGraphOptimizer, ctx, params)


def test_a_plugin_is_called_once_before_the_first_run_and_may_turn_folding_off(ctx):
    def optimize(log, graph, item, status):
        log.append((env.TF_GetFetchNodesList(item, status), env.TF_GetNodesToPreserveList(item, status)))
        return graph

    register(ctx, optimize, log := [], constant_folding=env.TF_TriState_Off)
    ok(env.TFE_ContextAddFunction, ctx, traced("f", lambda c, x: [run(c, "Neg", 1.0)], ANY))
    assert log == []
    assert listed([run(ctx, "f", 0.0), run(ctx, "f", 0.0)]) == [-1, -1] and executed(ctx).count("Neg") == 2
    assert log == ["create", (["output_0"], ["input_0", "output_0"]), "destroy"]
    env.TFE_ContextClearCaches(ctx)
    run(ctx, "f", 0.0)
    assert len(log) == 6


def with_nodes(change):
    def optimize(log, graph, item, status):
        parameters, nodes = graph_defs.decode_graph(graph.data)
        return env.TF_Buffer(data := graph_defs.encode_graph(graph_defs.Graph(parameters, change(nodes))), len(data))

    return optimize


@pytest.mark.parametrize(
    ("optimize", "cause"),
    [
        (lambda log, graph, item, status: env.TF_SetStatus(status, env.TF_INTERNAL, "no luck"), "no luck"),
        (lambda *_: env.TF_Buffer(b"\xff", 1), "malformed"),
        (with_nodes(lambda nodes: nodes[:1]), "dropped 'AssignAddVariableOp_1'"),
        (with_nodes(lambda nodes: [each._replace(after=()) for each in reversed(nodes)]), "reordered"),
    ],
)
def test_a_plugin_that_fails_or_breaks_the_rules(ctx, optimize, cause):
    def body(c, held, x):
        return [*run_all(c, "AssignVariableOp", held, x), *run_all(c, "AssignAddVariableOp", held, x)]

    register(ctx, optimize, log := [])
    with pytest.raises(errors.OpError, match=cause):
        call(ctx, traced("f", body, (env.TF_RESOURCE, []), ANY), variable(ctx, 0.0), 1.0)
    assert log == ["create", "destroy"]


def test_a_plugin_may_list_the_nodes_in_any_order(ctx, tmp_path):
    def constant(name, text):
        tensor = protobuf.number_field(1, env.TF_STRING) + text_field(8, text)
        return node(name, "Const", value=protobuf.bytes_field(8, tensor), dtype=protobuf.number_field(6, env.TF_STRING))

    writes = [
        each for text in "ab" for each in (constant(text, text), node(f"write_{text}", "WriteFile", "path", text))
    ]
    register(ctx, with_nodes(lambda nodes: nodes[::-1]), [])
    call(ctx, imported(function_def(constant("path", str(tmp_path / "f")), *writes)))
    assert (tmp_path / "f").read_text() == "b"


def function_def(*nodes):
    return protobuf.bytes_field(1, text_field(1, "f")) + b"".join(protobuf.bytes_field(3, each) for each in nodes)


def node(name, op, *inputs, **attrs):
    entries = [
        protobuf.bytes_field(5, text_field(1, key) + protobuf.bytes_field(2, value)) for key, value in attrs.items()
    ]
    return b"".join([text_field(1, name), text_field(2, op), *(text_field(3, each) for each in inputs), *entries])


def nested(depth):
    inner = protobuf.bytes_field(2, text_field(1, "f") + protobuf.bytes_field(2, nested(depth - 1))) if depth else b""
    return protobuf.bytes_field(10, text_field(1, "f") + inner)


HUGE = protobuf.bytes_field(
    8, protobuf.number_field(1, 1) + protobuf.bytes_field(2, protobuf.bytes_field(2, protobuf.number_field(1, 1 << 40)))
)


@pytest.mark.parametrize(
    ("data", "kind", "cause"),
    [
        (b"", errors.InvalidArgumentError, "no name"),
        (function_def(node("a", "Conv2D")), errors.NotFoundError, "no operation 'Conv2D'"),
        (function_def(node("a", "NoOp", "^b"), node("b", "NoOp", "^a")), errors.InvalidArgumentError, "cycle"),
        (function_def(node("a", "NoOp"), node("a", "NoOp")), errors.InvalidArgumentError, "one name"),
        (function_def(node("a", "Neg", "b:y:0")), errors.InvalidArgumentError, "nothing in it gives 'b:y:0'"),
        (function_def(node("a", "Const", value=HUGE)), errors.ResourceExhaustedError, "constants take more"),
        (function_def(node("a", "NoOp", f=nested(40))), errors.ResourceExhaustedError, "nested over 32"),
        (np.zeros(graph_defs.MOST_BYTES + 1, "u1"), errors.ResourceExhaustedError, "above the limit"),
    ],
    ids=range(8),
)
def test_a_bad_function_def(data, kind, cause):
    with pytest.raises(kind, match=cause):
        imported(data)


def test_a_function_that_calls_itself(ctx):
    no_types = protobuf.bytes_field(1, b"")
    looped = imported(function_def(node("a", "StatefulPartitionedCall", f=nested(0), Tin=no_types, Tout=no_types)))
    with pytest.raises(errors.ResourceExhaustedError, match="calls itself"):
        call(ctx, looped)


@given(st.lists(st.tuples(st.integers(0, 10_000), st.integers(0, 255)), min_size=1, max_size=3))
def test_any_damage_is_a_clear_status(changes):
    data = bytearray(exported(traced("f", lambda c, x: [run(c, "Sum", run(c, "Mul", x, [1.0, 2.0]), [0])], ANY)))
    for place, byte in changes:
        data[place % len(data)] = byte
    _, code, message = outcome(env.TF_FunctionImportFunctionDef, data, len(data))
    assert code.name in ("OK", "INVALID_ARGUMENT", "NOT_FOUND", "RESOURCE_EXHAUSTED"), message
