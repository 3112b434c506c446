"""A real process, killed while it saves."""

import random
import subprocess
import sys
import time
import warnings

import numpy as np
import pytest

import tensor_io
from filesystems import gfile
from tests.support.checkpoints import assert_same
from tests.support.helpers import environment
from tests.support.stores import on

TRAINER = """
import itertools, sys, numpy, tensor_io
manager = tensor_io.CheckpointManager(sys.argv[1], max_to_keep=2)
for step in itertools.count((manager.latest_step() or 0) + 1):
    state = {"step": step, "w": [numpy.full(100_000, step)] * 3}
    manager.save(step, state, blocking=step % 2)
    tensor_io.save(sys.argv[1] + "/latest", state)
    manager.wait()
    print(step, flush=True)
"""


@on("local", "s3", "minio")
@pytest.mark.sweep(1)
@pytest.mark.slow
def test_real_kills_at_random_moments(store):
    seeded = random.Random(5)
    manager = tensor_io.CheckpointManager(store.root, max_to_keep=2)
    for _ in range(12 if store.kind == "local" else 5):
        command = [sys.executable, "-c", store.setup_code + TRAINER, store.root]
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment()) as trainer:
            first = trainer.stdout.readline()
            time.sleep(seeded.uniform(0, 0.05 if store.kind == "local" else 0.6))
            trainer.kill()
            committed = int((first + trainer.stdout.read()).split()[-1])
        with warnings.catch_warnings(action="error"):
            for state in (manager.restore()[1], tensor_io.load(store.url("latest"))):
                assert state["step"] in (committed, committed + 1)
                assert_same(state["w"], [np.full(100_000, state["step"])] * 3)
    manager.save(committed + 2, {})
    tensor_io.save(store.url("latest"), {})
    assert len(gfile.listdir(store.root)) == 7
