"""Memory on top of the state, and growth with size."""

import gc
import statistics
import time
from pathlib import Path

import numpy as np

import filesystems
import tensor_io
from filesystems import gfile
from tests.support import servers

from . import workloads
from .harness import FEW_ROUNDS, Figure, in_new_process, peak_mib, resident_mib, touch_memory

NAMES = {"bundle": "m", "safetensors": "m.safetensors"}


def _extra_for_4_gib(root, name, options):
    """Each peak is measured against the start, so memory that an earlier operation kept counts against it too."""
    if options:
        filesystems.configure("s3", **options)
    gfile.makedirs(root)
    state = {"x": np.arange(1 << 30, dtype=np.int32).reshape(1 << 15, -1)}
    path, other = f"{root}/{name}", f"{root}/{'other' if '.' in name else 'other.safetensors'}"
    operations = {
        "save": lambda: tensor_io.save(path, state),
        "save, transposed": lambda: tensor_io.save(path, {"x": state["x"].T}),
        "verify": lambda: tensor_io.verify(path).verified.remove("x"),
        "convert": lambda: tensor_io.convert(path, other),
        "load(into=)": lambda: tensor_io.load(other, into=state),
        "load(into=), transposed": lambda: tensor_io.load(path, into={"x": state["x"].T}),
        "load, beyond its result": lambda: (state.clear(), state.update(tensor_io.load(path))),
    }
    start = resident_mib()
    extra = {work: peak_mib(operation) - start for work, operation in operations.items()}
    assert state["x"][1, :2].tolist() == [1, 1 + (1 << 15)]
    gfile.rmtree(root)
    return extra


def _kept_with_one_tensor(path):
    start = resident_mib()
    kept = tensor_io.load(path)["ln_f.bias"]
    gc.collect()
    return resident_mib() - start - kept.nbytes / 2**20


def memory(scratch):
    with servers.minio() as port:
        stores = [("local", f"{scratch}/big", {}, 128), ("MinIO", "s3://bkt/big", servers.s3_options(port), 256)]
        for store, root, options, most in stores:
            found = [in_new_process(_extra_for_4_gib, root, name, options) for name in NAMES.values()]
            for work in found[0]:
                yield Figure(f"4 GiB tensor, {store}: {work}", max(each[work] for each in found), "MiB", most)
    tensor_io.save(f"{scratch}/kept", workloads.gpt2())
    yield Figure(
        "still held with one tensor of 498 MB", in_new_process(_kept_with_one_tensor, f"{scratch}/kept"), "MiB", 128
    )


def _cost(directory, name, count):
    """Seconds, and peak memory with the result, for a save and then a load of 25 kB tensors."""
    state, start = workloads.many(count, 25_000), resident_mib()

    def round_trip():
        tensor_io.save(f"{directory}/{name}", state, durable=False)
        return tensor_io.load(f"{directory}/{name}")

    peak, times = peak_mib(round_trip) - start, []
    for _ in range(FEW_ROUNDS):
        for file in Path(directory).iterdir():
            file.unlink()
        touch_memory()
        started = time.perf_counter()
        loaded = round_trip()
        times.append(time.perf_counter() - started)
        del loaded
    return statistics.median(times), peak


def growth(scratch):
    for format, name in NAMES.items():
        small, large = (in_new_process(_cost, f"{scratch}/growth", name, count) for count in (8_000, 80_000))
        for what, before, after in zip(("time", "memory"), small, large, strict=True):
            yield Figure(f"ten times the tensors and bytes, {format}: {what}", after / before, "x", 10)
