"""Two processes each save half of a matrix; one merges the halves and restores it. Only TF_* and TFE_* calls.

Usage: c_style_slices.py [DIRECTORY or URL]
"""

import multiprocessing
import sys
import tempfile

import numpy as np

import env

MATRIX = np.arange(24, dtype=np.float32).reshape(4, 6)
status = env.TF_NewStatus()


def checked(call, *arguments):
    result = call(*arguments, status)
    if env.TF_GetCode(status) != env.TF_OK:
        sys.exit(f"{env.TF_GetCode(status).name}: {env.TF_Message(status)}")
    return result


def handle(dtype, values):
    array = np.asarray(values, object if dtype == env.TF_STRING else None)
    tensor = env.TF_NewTensor(dtype, array.shape, array.ndim, array, array.nbytes, None, None)
    result = checked(env.TFE_NewTensorHandle, tensor)
    env.TF_DeleteTensor(tensor)
    return result


def text(values):
    return handle(env.TF_STRING, values)


def execute(context, name, *inputs, dtypes=()):
    op = checked(env.TFE_NewOp, context, name)
    for each in inputs:
        checked(env.TFE_OpAddInput, op, each)
    if dtypes:
        env.TFE_OpSetAttrTypeList(op, "dtypes", dtypes, len(dtypes))
    outputs = checked(env.TFE_Execute, op)
    env.TFE_DeleteOp(op)
    return [env.TF_TensorData(checked(env.TFE_TensorHandleResolve, output)) for output in outputs]


def worker(root, rank):
    options = env.TFE_NewContextOptions()
    env.TFE_ContextOptionsSetKeyValueStore(options, f"{root}/keys")
    context = checked(env.TFE_NewContext, options)

    numbers = [handle(env.TF_INT32, np.int32(number)) for number in (rank, 2)]
    [part] = execute(context, "ShardedFilename", text(f"{root}/parts/part"), *numbers)
    rows, spec = MATRIX[2 * rank : 2 * rank + 2], f"4 6 {2 * rank},2:-"
    execute(context, "SaveV2", text(part), text(["matrix"]), text([spec]), handle(env.TF_FLOAT, rows))
    checked(env.TFE_InsertConfigKeyValue, context, f"saved/{rank}", part.item())

    if rank == 0:
        parts = [checked(env.TFE_GetConfigKeyValue, context, f"saved/{other}", 60_000).data for other in range(2)]
        execute(context, "MergeV2Checkpoints", text(parts), text(f"{root}/merged"))
        for other in range(2):
            checked(env.TFE_DeleteConfigKeyValue, context, f"saved/{other}")
        inputs = text(f"{root}/merged"), text(["matrix"]), text([""])
        [whole] = execute(context, "RestoreV2", *inputs, dtypes=[env.TF_FLOAT])
        print(f"{whole}\nequal: {np.array_equal(whole, MATRIX)}")
    env.TFE_DeleteContext(context)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        root = sys.argv[1] if sys.argv[1:] else scratch
        workers = [multiprocessing.get_context("spawn").Process(target=worker, args=(root, rank)) for rank in range(2)]
        for process in workers:
            process.start()
        for process in workers:
            process.join()
        sys.exit(any(process.exitcode for process in workers))
