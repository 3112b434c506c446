"""Trains a small network on a two-way parallel device, through TF_* and TFE_* calls alone.

Stop it at any moment and start it again: it goes on from its last checkpoint, to the same bits.

Usage: python examples/c_style_training.py [DIRECTORY_OR_URL]
"""

import sys

import numpy as np

from env import *  # noqa: F403

# ruff: noqa: F405
DEVICE = "/job:localhost/replica:0/task:0/device:CUSTOM:0"
SHAPES = {"hidden/kernel": (8, 32), "hidden/bias": (32,), "output/kernel": (32, 4), "output/bias": (4,)}
TYPES = {"float32": TF_FLOAT, "int32": TF_INT32, "object": TF_STRING}
STEPS, SAVE_EVERY = 60, 10
status = TF_NewStatus()


def checked(result):
    if TF_GetCode(status) != TF_OK:
        sys.exit(TF_Message(status))
    return result


def constant(values, dtype):
    array = np.array(values, dtype)
    tensor = TF_NewTensor(TYPES[array.dtype.name], array.shape, array.ndim, array, array.nbytes)
    return checked(TFE_NewTensorHandle(tensor, status))


def values_of(handle):
    return TF_TensorData(checked(TFE_TensorHandleResolve(handle, status)))


def new_op(ctx, name, *inputs):
    op = checked(TFE_NewOp(ctx, name, status))
    for each in inputs:
        checked(TFE_OpAddInput(op, each, status))
    return op


def execute(op):
    return checked(TFE_Execute(op, status))


def run(ctx, name, *inputs):
    return execute(new_op(ctx, name, *inputs))[0]


def new_variable(ctx, value, shape, device):
    op = new_op(ctx, "VarHandleOp")
    TFE_OpSetAttrType(op, "dtype", TF_FLOAT)
    checked(TFE_OpSetAttrShape(op, "shape", shape, len(shape), status))
    checked(TFE_OpSetDevice(op, device, status))
    [variable] = execute(op)
    execute(new_op(ctx, "AssignVariableOp", variable, value))
    return variable


def read(ctx, variable):
    op = new_op(ctx, "ReadVariableOp", variable)
    TFE_OpSetAttrType(op, "dtype", TF_FLOAT)
    return execute(op)[0]


def mean_of_components(ctx, x):
    op = new_op(ctx, "CollectiveReduce", x)
    for name, number in {"group_size": 2, "group_key": 1, "instance_key": 1}.items():
        TFE_OpSetAttrInt(op, name, number)
    TFE_OpSetAttrString(op, "merge_op", b"Add", 3)
    TFE_OpSetAttrString(op, "final_op", b"Div", 3)
    return execute(op)[0]


FIRST_AXIS, DOWNHILL = constant([0], "int32"), constant(-0.5, "float32")


def train(ctx, variables, features, labels, combine):
    """One step. `combine(ctx, x)` makes the components agree on a gradient."""
    tape = TFE_NewTape(False)
    taped = checked(TFE_NewTapeContext(ctx, tape, status))
    for each in variables:
        checked(TFE_TapeWatch(tape, each, status))
    kernel, bias, last_kernel, last_bias = (read(taped, each) for each in variables)
    hidden = run(taped, "Relu", run(taped, "BiasAdd", run(taped, "MatMul", features, kernel), bias))
    logits = run(taped, "BiasAdd", run(taped, "MatMul", hidden, last_kernel), last_bias)
    loss = run(taped, "Mean", run(taped, "SparseSoftmaxCrossEntropyWithLogits", logits, labels), FIRST_AXIS)
    gradients = checked(TFE_TapeComputeGradient(tape, ctx, [loss], variables, None, status))
    for variable, gradient in zip(variables, gradients, strict=True):
        execute(new_op(ctx, "AssignAddVariableOp", variable, run(ctx, "Mul", combine(ctx, gradient), DOWNHILL)))
    return loss


def batch(step, component):
    """The class is which of the first four features is the greatest."""
    features = np.random.default_rng([step, component]).normal(size=(32, 8))
    return constant(features, "float32"), constant(features[:, :4].argmax(axis=1), "int32")


def first_weights():
    random = np.random.default_rng(0)
    return [constant(random.normal(size=shape) / 4, "float32") for shape in SHAPES.values()]


def main(prefix):
    ctx = checked(TFE_NewContext(TFE_NewContextOptions(), status))
    checked(TFE_RegisterParallelDevice(ctx, DEVICE, ["CPU:0", "CPU:1"], status))
    where = [constant(each, "object") for each in (prefix, ["step", *SHAPES], [""] * (1 + len(SHAPES)))]

    restoring = new_op(ctx, "RestoreV2", *where)
    TFE_OpSetAttrTypeList(restoring, "dtypes", [TF_INT32, *[TF_FLOAT] * len(SHAPES)], 1 + len(SHAPES))
    restored = TFE_Execute(restoring, status)
    done, *weights = (
        [constant(0, "int32"), *first_weights()] if TF_GetCode(status) == TF_NOT_FOUND else checked(restored)
    )
    variables = [new_variable(ctx, *each, DEVICE) for each in zip(weights, SHAPES.values(), strict=True)]

    for step in range(int(values_of(done)) + 1, STEPS + 1):
        halves = zip(batch(step, 0), batch(step, 1), strict=True)
        features, labels = (checked(TFE_ParallelDevicePack(ctx, DEVICE, each, status)) for each in halves)
        loss = mean_of_components(ctx, train(ctx, variables, features, labels, mean_of_components))
        if step % SAVE_EVERY == 0:  # the components are equal, so one's copy will do
            copies = [checked(TFE_ParallelDeviceUnpack(read(ctx, each), status))[0] for each in variables]
            execute(new_op(ctx, "SaveV2", *where, constant(step, "int32"), *copies))
        print(f"step {step}: loss {values_of(checked(TFE_ParallelDeviceUnpack(loss, status))[0])}", flush=True)
    TFE_DeleteContext(ctx)


if __name__ == "__main__":
    main(f"{sys.argv[1] if sys.argv[1:] else 'memory://example'}/network")
