import weakref

import numpy as np
import pytest

import env
from filesystems import errors
from tests.support.c_calls import Several, fails, ok, values_of
from tests.support.eager import (
    as_handle,
    call,
    checked,
    gradients,
    listed,
    new_context,
    run,
    run_all,
    traced,
    variable,
    watching,
)
from tests.support.internals import tape

BUILT_IN_GRADIENTS = set(tape._factories)  # taken before any test registers its own
RANDOM = np.random.default_rng(0)
MATRIX, OTHER, ROW = (RANDOM.uniform(0.5, 2, shape) for shape in ((2, 3), (2, 3), (3,)))
SIGNED = MATRIX * [[1, -1, 1], [-1, 1, 1]]
CASES = [
    *((name, [MATRIX], {}) for name in ("Identity", "Neg", "Exp", "Log", "Log1p", "Sqrt", "Softmax", "BiasAddGrad")),
    *((name, [MATRIX[:, :1], ROW], {}) for name in ("Add", "AddV2", "Sub", "Mul", "RealDiv", "DivNoNan")),
    *(
        ("MatMul", [MATRIX.T if a else MATRIX, OTHER if b else OTHER.T], {"transpose_a": a, "transpose_b": b})
        for a in (0, 1)
        for b in (0, 1)
    ),
    *((name, [MATRIX, [axis]], {"keep_dims": axis}) for name in ("Sum", "Mean") for axis in (0, -1)),
    ("AddN", [MATRIX, OTHER], {}),
    ("IdentityN", [MATRIX, ROW], {}),
    ("BiasAdd", [MATRIX, ROW], {}),
    ("BiasAdd", [MATRIX[..., None] * [1, 2], ROW], {"data_format": "NCHW"}),
    ("Relu", [SIGNED], {}),
    ("ReluGrad", [OTHER, SIGNED], {}),
    ("Reshape", [MATRIX, [3, -1]], {}),
    ("ExpandDims", [MATRIX, 1], {}),
    ("BroadcastTo", [MATRIX[:, :1], [4, 2, 3]], {}),
    ("Cast", [MATRIX], {"DstT": env.TF_DOUBLE}),
    ("SparseSoftmaxCrossEntropyWithLogits", [MATRIX, [2, 0]], {}),
    ("ReadVariableOp", [MATRIX], {}),
    ("Conj", [MATRIX], {}),
]
WITHOUT_FLOW = {"Shape", "Size", "BroadcastGradientArgs", "ZerosLike", "OnesLike", "StopGradient", "PreventGradient"}


@pytest.fixture
def ctx():
    return new_context()


def through_a_function(model):
    """Of unknown shapes, which take the other way through each gradient."""

    def body(trace, *inputs):
        return model(trace, list(inputs))

    return lambda ctx, inputs: call(new_context(), traced("f", body, *[(env.TF_DOUBLE, None)] * len(inputs)), *inputs)


def test_every_built_in_gradient_has_a_case():
    assert {name for name, _, _ in CASES} | WITHOUT_FLOW == BUILT_IN_GRADIENTS


@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.parametrize(("name", "inputs", "attrs"), CASES, ids=[case[0] for case in CASES])
def test_a_gradient_and_its_own_pass_the_numerical_check(ctx, name, inputs, attrs, as_function):
    floats = [as_handle(each) for each in inputs if isinstance(each, np.ndarray)]

    def forward(ctx, given, watch=lambda held: held):
        """Through a square, so that neither a constant sum nor a linear operation hides a fault."""
        if name == "ReadVariableOp":
            y = run(ctx, name, watch(variable(ctx, given[0], shape=[2, 3])), dtype=env.TF_DOUBLE)
        elif name == "Conj":
            y = run(ctx, "Mul", run(ctx, "Cast", given[0], DstT=env.TF_COMPLEX128), 1 + 2j)
            y = run(ctx, "Cast", run(ctx, "Mul", run(ctx, name, y), 3 + 1j), DstT=env.TF_DOUBLE)
        else:
            y = run(ctx, name, *given, *inputs[len(given) :], **attrs)
        return [run(ctx, "Mul", y, run(ctx, "Exp", run(ctx, "Mul", y, 0.25)))]

    def derivative(of):
        def model(ctx, given):
            tape, taped = watching(ctx, *given)
            if name != "ReadVariableOp":
                return [each or as_handle(0.0) for each in gradients(tape, ctx, of(taped, given)[:1], given)]
            held = []
            y = of(taped, given, lambda each: held.append(each) or ok(env.TFE_TapeWatch, tape, each) or each)
            return gradients(tape, ctx, y, held)

        return model

    for model in (forward, derivative(forward))[: 1 if name == "ReadVariableOp" else 2]:
        exact = (through_a_function(derivative(model)) if as_function else derivative(model))(ctx, floats)
        for index, found in enumerate(exact):
            wanted = values_of(checked(env.TFE_NumericalGradient, ctx, model, floats, index, as_function))
            np.testing.assert_allclose(values_of(found), wanted, 1e-6, 1e-6)


def test_the_checker_tells_a_wrong_gradient_and_refuses_what_it_cannot_move(ctx):
    def square(ctx, given):
        return [run(ctx, "Mul", given[0], given[0])]

    found = ok(env.TFE_NumericalGradient, ctx, square, [as_handle(np.float32([0, 3, 1000]))], 0, False)
    np.testing.assert_allclose(values_of(found), [0, 6, 2000], 1e-2, 1e-2)
    for inputs, index in [([as_handle(1)], 0), ([as_handle(1.0)], 1)]:
        fails(env.TF_INVALID_ARGUMENT, env.TFE_NumericalGradient, ctx, square, inputs, index, False)


def test_targets_seeds_and_the_unconnected(ctx):
    x, y, unwatched, count = map(as_handle, (3.0, 5.0, 7.0, 2))
    tape, taped = watching(ctx, x, y, count, persistent=True)
    square = run(taped, "Mul", x, x)
    scaled, stopped = run(taped, "Mul", square, unwatched), run(taped, "StopGradient", y)
    sources = [x, square, y, unwatched, count, x]
    assert listed(gradients(tape, ctx, [scaled, square, stopped], sources)) == [48, 8, None, None, None, 48]
    assert listed(gradients(tape, ctx, [scaled, x, x], [x], [as_handle(0.5), None, as_handle(2.0)])) == [24]
    for seeds in ([as_handle([1.0, 2.0])], [as_handle(np.float32(1))], [x, x]):
        fails(env.TF_INVALID_ARGUMENT, env.TFE_TapeComputeGradient, tape, ctx, [square], [x], seeds)


def test_a_tape_that_is_not_persistent_is_used_once(ctx):
    tape, taped = watching(ctx, x := as_handle(3.0))
    assert listed(gradients(tape, ctx, y := [run(taped, "Neg", x)], [x])) == [-1]
    assert "persistent" in fails(env.TF_FAILED_PRECONDITION, env.TFE_TapeComputeGradient, tape, ctx, y, [x], None)


def test_only_the_needed_part_is_walked(ctx):
    x, y = as_handle(2.0), as_handle(3.0)
    tape, taped = watching(ctx, x, y)
    run(taped, "Sqrt", x)
    target = run(taped, "Mul", run(taped, "Exp", y), x)
    ok(env.TFE_GetExecutedOpNames, ctx)
    gradients(tape, ctx, [target], [x])
    assert ok(env.TFE_GetExecutedOpNames, ctx).data == b"OnesLike,Mul"


def test_values_go_as_soon_as_no_gradient_needs_them(ctx):
    def array_of(handle):
        return weakref.ref(ok(env.TFE_TensorHandleDevicePointer, handle))

    def look(ctx, given):
        seen.append(later() is None)
        return given

    tape, taped = watching(ctx, x := as_handle([1.0]))
    ok(env.TFE_TapeRecordOperation, tape, [x], [y := run(ctx, "Identity", x)], look)
    unneeded, seen = array_of(y := run(taped, "AddV2", y, y)), []
    later = array_of(y := run(taped, "Exp", y))
    y = run(taped, "Neg", y)
    assert unneeded() is None and later() is not None
    gradients(tape, ctx, [y], [x])
    assert seen == [True]


@pytest.mark.slow
def test_a_chain_of_100000_operations(ctx):
    tape, taped = watching(ctx, y := (x := as_handle(1.0)))
    op = ok(env.TFE_NewOp, taped, "Neg")
    for _ in range(100_001):
        env.TFE_OpAddInput(op, y, status := env.TF_NewStatus())
        [y] = env.TFE_Execute(op, status)
    assert listed(gradients(tape, ctx, [y], [x])) == [-1]


def test_higher_orders_on_one_persistent_tape(ctx):
    tape, taped = watching(ctx, x := as_handle(2.0), persistent=True)
    orders = [run(taped, "Mul", run(taped, "Mul", x, x), x)]
    for _ in range(4):
        orders += gradients(tape, taped, orders[-1:], [x])
    assert listed(orders) == [8, 12, 12, 6, None]


def test_a_custom_gradient_replaces_what_was_recorded(ctx):
    tape, taped = watching(ctx, x := as_handle(np.float32(100)), persistent=True)
    y = run(taped, "Log1p", run(taped, "Exp", x))
    assert np.isnan(listed(gradients(tape, ctx, [y], [x])))
    ok(env.TFE_TapeRecordOperation, tape, [x], [y], lambda ctx, given: given)
    assert listed(gradients(tape, ctx, [run(taped, "Neg", y)], [x])) == [-1]
    fails(env.TF_INVALID_ARGUMENT, env.TFE_TapeRecordOperation, tape, [x], [x], lambda ctx, given: given)
    for wrong in ([], [as_handle(np.float32([1, 2]))], [as_handle(1.0)], [1.0], None):
        ok(env.TFE_TapeRecordOperation, tape, [x], [y], lambda ctx, given, wrong=wrong: wrong)
        fails(env.TF_INVALID_ARGUMENT, env.TFE_TapeComputeGradient, tape, ctx, [y], [x], None)


def test_a_users_operation_and_its_gradient(ctx):
    def factory(op):
        assert (op.op_name, op.attrs["by"], len(op.outputs)) == ("SplitScale", 3, 2)
        return lambda ctx, given: [run(ctx, "Mul", given[1], op.attrs["by"]) if given[0] is None else given[0]]

    declared = [env.TFE_InputDef("x", env.TF_DOUBLE)], [env.TFE_AttrDef("by", "float")]
    ok(env.TFE_RegisterOp, "SplitScale", *declared, lambda x, by: [x, x * by])
    tape, taped = watching(ctx, x := as_handle(2.0), persistent=True)
    y, direct = run_all(taped, "SplitScale", x, by=3)[1], run(taped, "Neg", x)
    assert listed(gradients(tape, ctx, [direct], [x])) == [-1]
    with pytest.raises(errors.NotFoundError, match="SplitScale has no gradient"):
        gradients(tape, ctx, [y], [x])
    ok(env.TFE_RegisterGradient, "SplitScale", factory)
    fails(env.TF_ALREADY_EXISTS, env.TFE_RegisterGradient, "SplitScale", factory)
    assert listed(gradients(tape, ctx, run_all(taped, "SplitScale", x, by=3)[1:], [x])) == [3]


def test_gradients_flow_through_a_copy_and_a_list(ctx):
    tape, taped = watching(ctx, x := as_handle(2.0))
    copy = ok(env.TFE_TensorHandleCopyToDevice, x, taped, "CPU:1")
    y = run(taped, "AddN", Several([copy, ok(env.TFE_TensorHandleCopySharingTensor, x), x]))
    assert listed(gradients(tape, ctx, [y], [x])) == [3]
