"""Short ways to make the C-style calls."""

import numpy as np

import env

from .internals import dtypes


def outcome(call, *arguments):
    """The result, the code and the message. The status starts dirty, so a call that leaves it alone shows."""
    status = env.TF_NewStatus()
    env.TF_SetStatus(status, env.TF_INTERNAL, "not set")
    return call(*arguments, status), env.TF_GetCode(status), env.TF_Message(status)


def ok(call, *arguments):
    result, code, message = outcome(call, *arguments)
    assert (code, message) == (env.TF_OK, "")
    return result


def fails(wanted, call, *arguments):
    result, code, message = outcome(call, *arguments)
    assert (result, code) == (None, wanted), message
    return message


def tensor(values):
    array = np.asarray(values, None if isinstance(values, np.ndarray | np.generic) else object)
    return env.TF_NewTensor(dtypes.of_numpy(array.dtype).number, array.shape, array.ndim, array, array.nbytes)


def handle(values):
    return ok(env.TFE_NewTensorHandle, tensor(values))


def values_of(tensor_handle):
    return env.TF_TensorData(ok(env.TFE_TensorHandleResolve, tensor_handle))


class Several(list):
    """Marks an operation's list input. A plain list is a string tensor."""


def operation(name, *inputs, **attrs):
    op = ok(env.TFE_NewOp, ok(env.TFE_NewContext, None), name)
    for each in inputs:
        if isinstance(each, Several):
            ok(env.TFE_OpAddInputList, op, list(map(handle, each)), len(each))
        else:
            ok(env.TFE_OpAddInput, op, handle(each))
    for attr, value in attrs.items():
        if isinstance(value, list):
            env.TFE_OpSetAttrTypeList(op, attr, value, len(value))
        else:
            env.TFE_OpSetAttrBool(op, attr, value)
    return op


def execute(name, *inputs, **attrs):
    return list(map(values_of, ok(env.TFE_Execute, operation(name, *inputs, **attrs))))
