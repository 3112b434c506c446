"""How each library saves a state into a directory and loads it. Converting its input is not timed."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np


def tensorenv(state, directory, name):
    import tensor_io

    path = f"{directory}/{name}"
    return lambda durable=False: tensor_io.save(path, state, durable=durable), lambda: tensor_io.load(path)


def safetensors(state, directory):
    from safetensors.numpy import load_file, save_file

    return lambda: save_file(state, f"{directory}/m"), lambda: load_file(f"{directory}/m")


def torch_save(state, directory):
    import torch

    tensors = {name: torch.from_numpy(array) for name, array in state.items()}
    return lambda: torch.save(tensors, f"{directory}/m"), lambda: torch.load(f"{directory}/m")


def npz(state, directory):
    return lambda: np.savez(f"{directory}/m.npz", **state), lambda: dict(np.load(f"{directory}/m.npz"))


def tensorflow_ops(state, directory):
    import tensorflow as tf

    tensors = list(map(tf.constant, state.values()))
    where = {"prefix": f"{directory}/m", "tensor_names": list(state), "shape_and_slices": [""] * len(state)}

    def load():
        # `_numpy` shares the tensor's memory, where `numpy` would charge TensorFlow for a copy.
        found = tf.raw_ops.RestoreV2(**where, dtypes=[tf.float32] * len(state))
        return {name: tensor._numpy() for name, tensor in zip(state, found, strict=True)}

    return lambda: tf.raw_ops.SaveV2(**where, tensors=tensors), load


def tensorflow_reader(state, directory):
    import tensorflow as tf

    def load():
        reader = tf.train.load_checkpoint(f"{directory}/m")
        return {name: reader.get_tensor(name) for name in state}

    return tensorflow_ops(state, directory)[0], load


def orbax(state, directory):
    import orbax.checkpoint as ocp

    checkpointer = ocp.PyTreeCheckpointer()
    return lambda: checkpointer.save(f"{directory}/m", state), lambda: checkpointer.restore(f"{directory}/m")


def limit(state, directory):
    """A bare preallocated write, and a bare threaded read that computes CRCs. There is no index."""
    from fastcrc import crc32

    path, piece = f"{directory}/m", 1 << 20
    offsets = [0, *itertools.accumulate(array.nbytes for array in state.values())]

    def save():
        with open(path, "wb", buffering=0) as file:
            os.posix_fallocate(file.fileno(), 0, offsets[-1])
            arrays = list(state.values())
            for start in range(0, len(arrays), 1024):
                os.writev(file.fileno(), arrays[start : start + 1024])

    def load():
        whole = np.empty(offsets[-1] + 4096, np.uint8)
        whole = whole[-whole.ctypes.data % 4096 :][: offsets[-1]]

        def read(starts):
            for start in starts:
                os.preadv(file.fileno(), [whole[start : start + piece]], start)
                crc32.iscsi(whole[start : start + piece])

        threads = len(os.sched_getaffinity(0))
        with open(path, "rb") as file, ThreadPoolExecutor(threads) as pool:
            list(pool.map(read, np.array_split(np.arange(0, len(whole), piece), threads)))
        spans = zip(state.items(), offsets, strict=False)
        return {name: np.ndarray(array.shape, array.dtype, whole, offset) for (name, array), offset in spans}

    return save, load
