"""The eager runtime against TensorFlow's, on the network of examples/c_style_training.py."""

import contextlib

import numpy as np

from .harness import Trial, race

OPERATION = "10,000 small eager operations"
STEP = "200 steps of a small network"
PARALLEL_STEP = "200 steps of it on a two-way parallel device"


def _repeat(count, work):
    def run():
        for _ in range(count):
            result = work()
        return result

    return run


def _require_trained(losses):
    assert np.all(np.array(losses) < 0.1), losses


def our_trials():
    import env
    from examples import c_style_training as example

    status, x = example.status, example.constant([1, 2, 3, 4], "float32")
    ctx = env.TFE_NewContext(None, status)
    env.TFE_RegisterParallelDevice(ctx, example.DEVICE, ["CPU:0", "CPU:1"], status)
    plain = env.TFE_NewContext(None, status)

    def add():
        op = env.TFE_NewOp(plain, "AddV2", status)
        env.TFE_OpAddInput(op, x, status)
        env.TFE_OpAddInput(op, x, status)
        return env.TFE_Execute(op, status)

    def stepping(ctx, device, inputs, combine):
        pairs = zip(example.first_weights(), example.SHAPES.values(), strict=True)
        variables = [example.new_variable(ctx, *each, device) for each in pairs]
        return _repeat(200, lambda: example.train(ctx, variables, *inputs, combine))

    halves = zip(example.batch(0, 0), example.batch(0, 1), strict=True)
    packed = [env.TFE_ParallelDevicePack(ctx, example.DEVICE, each, status) for each in halves]
    return {
        OPERATION: Trial(
            _repeat(10_000, add), check=lambda found: np.testing.assert_equal(example.values_of(*found)[3], 8)
        ),
        STEP: Trial(
            stepping(plain, "", example.batch(0, 0), lambda ctx, gradient: gradient),
            check=lambda loss: _require_trained(example.values_of(loss)),
        ),
        PARALLEL_STEP: Trial(
            stepping(ctx, example.DEVICE, packed, example.mean_of_components),
            check=lambda loss: _require_trained([*map(example.values_of, env.TFE_ParallelDeviceUnpack(loss, status))]),
        ),
    }


def tensorflow_trials():
    """Through the generated wrappers, which go straight to its C++, and so are quicker than `tf.add` and the like."""
    import tensorflow as tf
    from tensorflow.python.distribute.parallel_device.parallel_device import ParallelDevice
    from tensorflow.python.ops import gen_collective_ops, gen_math_ops, gen_nn_ops, gen_resource_variable_ops

    from examples import c_style_training as example

    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )

    def theirs(handles):
        return [tf.constant(example.values_of(each)) for each in handles]

    def stepping(scope, spread, inputs, combine):
        weights, (axis, downhill) = (
            map(spread, theirs(each)) for each in (example.first_weights(), (example.FIRST_AXIS, example.DOWNHILL))
        )
        weights = list(weights)
        with scope:
            variables = [tf.Variable(each) for each in weights]

        def step():
            with scope:
                with tf.GradientTape() as tape:
                    kernel, bias, last_kernel, last_bias = (each.value() for each in variables)
                    hidden = gen_nn_ops.relu(gen_nn_ops.bias_add(gen_math_ops.mat_mul(inputs[0], kernel), bias))
                    logits = gen_nn_ops.bias_add(gen_math_ops.mat_mul(hidden, last_kernel), last_bias)
                    loss = gen_math_ops.mean(
                        gen_nn_ops.sparse_softmax_cross_entropy_with_logits(logits, inputs[1])[0], axis
                    )
                for key, (variable, gradient) in enumerate(zip(variables, tape.gradient(loss, variables), strict=True)):
                    change = gen_math_ops.mul(combine(gradient, key), downhill)
                    gen_resource_variable_ops.assign_add_variable_op(variable.handle, change)
            return loss

        return _repeat(200, step)

    def mean_of_components(x, key):
        return gen_collective_ops.collective_reduce(x, 2, 1, key, "Add", "Div", [0])

    x, device = tf.constant([1.0, 2, 3, 4]), ParallelDevice(["CPU:0", "CPU:1"])
    packed = [device.pack(each) for each in zip(theirs(example.batch(0, 0)), theirs(example.batch(0, 1)), strict=True)]
    return {
        OPERATION: Trial(_repeat(10_000, lambda: gen_math_ops.add_v2(x, x))),
        STEP: Trial(
            stepping(contextlib.nullcontext(), lambda x: x, theirs(example.batch(0, 0)), lambda x, key: x),
            check=_require_trained,
        ),
        PARALLEL_STEP: Trial(
            stepping(device, lambda x: device.pack([x, x]), packed, mean_of_components),
            check=lambda loss: _require_trained(device.unpack(loss)),
        ),
    }


def eager(scratch):
    contenders = {"tensorenv": (our_trials,), "TensorFlow": (tensorflow_trials,)}
    yield from race(dict.fromkeys((OPERATION, STEP, PARALLEL_STEP), 1.0), contenders)
