"""Runs that keep many steps, and steps that share most of their bytes."""

import os
import statistics
import time
from pathlib import Path

import numpy as np

import tensor_io

from . import workloads
from .harness import Figure


def _seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _fill(directory, count):
    """Each step is saved in a run of its own, since saving them in one would take many minutes."""
    directory.mkdir()
    for step in range(count):
        apart = directory.with_name("apart")
        tensor_io.CheckpointManager(apart, max_to_keep=None).save(step, workloads.many(10), durable=False)
        for file in apart.glob("ckpt-*"):
            file.rename(directory / file.name)
        (apart / "checkpoint").unlink()
    tensor_io.CheckpointManager(directory).save(count, workloads.many(10), durable=False)


def _long_run(directory, count):
    _fill(directory, count)
    state, steps = workloads.many(10), range(count + 1, count + 6)
    saves = [_seconds(lambda n=n: tensor_io.CheckpointManager(directory).save(n, state, durable=False)) for n in steps]
    restores = [_seconds(tensor_io.CheckpointManager(directory).restore) for _ in steps]
    assert tensor_io.CheckpointManager(directory).steps() == list(range(steps.stop))
    for work, times in (("saves", saves), ("restores", restores)):
        yield Figure(f"{count:,} kept steps: a new manager {work}", statistics.median(times), "s", None)


def long_run(scratch):
    for count in (500, 5000):
        yield from _long_run(Path(scratch, str(count)), count)


def dedupe(scratch):
    state = workloads.gpt2()
    state["adapter"] = np.zeros(sum(array.size for array in state.values()) // 99, np.float32)
    manager, times = tensor_io.CheckpointManager(scratch, max_to_keep=None, dedupe=True), []
    for step in range(10):
        state["adapter"] += 1
        times.append(_seconds(lambda step=step: manager.save(step, state)))
    workloads.require_loaded(manager.restore()[1], state)
    on_disk = sum({found.st_ino: found.st_size for found in map(os.stat, Path(scratch).iterdir())}.values())
    label = "503 MB, 1% trainable, with dedupe"
    yield Figure(f"{label}: ten steps on disk, against one", on_disk / sum(a.nbytes for a in state.values()), "x", 2.2)
    yield Figure(f"{label}: a durable save, from the third on", statistics.median(times[2:]), "s", None)
