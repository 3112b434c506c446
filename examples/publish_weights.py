"""A trainer publishes its weights to two servers, and all three are killed at random.

Usage: python examples/publish_weights.py [URL]

Whenever a server looks, its weights must be exactly those of the step that its follower names.
"""

import multiprocessing
import random
import sys
import tempfile
import time

import ml_dtypes
import numpy as np

import tensor_io

LAST_STEP = 60


def train_one_step(weights, step):
    """Stands in for an optimizer: it moves about 1% of the values, and depends only on the step."""
    generator = np.random.default_rng(step)
    for layer in weights.values():
        moved = generator.integers(layer.size, size=layer.size // 100)
        layer[moved] += generator.normal(0, 0.01, len(moved)).astype(layer.dtype)


def new_model():
    return {f"layer{number}": np.zeros(200_000, ml_dtypes.bfloat16) for number in range(4)}


def trainer(url, is_working):
    weights = new_model()
    done = tensor_io.Follower(url, into=weights).poll() or 0  # a real trainer resumes from its own checkpoint
    with tensor_io.Publisher(url, full_every=8) as publisher:
        is_working.value = True
        for step in range(done + 1, LAST_STEP + 1):
            train_one_step(weights, step)
            publisher.publish(step, weights)
            time.sleep(0.02)


def server(url, is_working):
    served, expected, expected_step = new_model(), new_model(), 0
    follower = tensor_io.Follower(url, into=served)
    is_working.value = True
    while follower.step != LAST_STEP:
        if follower.poll() is None:
            time.sleep(0.01)
            continue
        for step in range(expected_step + 1, follower.step + 1):
            train_one_step(expected, step)
        expected_step = follower.step
        assert all(served[name].tobytes() == expected[name].tobytes() for name in served), follower.step


def main(url):
    context, roles = multiprocessing.get_context("spawn"), {"trainer": trainer, "server 1": server, "server 2": server}

    def start(name):
        is_working = context.RawValue("b")
        (process := context.Process(target=roles[name], args=(url, is_working), daemon=True)).start()
        return process, is_working

    running = {name: start(name) for name in roles}
    for name in random.sample([*roles] * 2, 6):
        process, is_working = running[name]
        while process.is_alive() and not is_working.value:
            time.sleep(0.01)
        time.sleep(random.uniform(0.02, 0.2))
        assert process.exitcode in (None, 0), f"{name} has failed"
        process.kill()
        process.join()
        print(f"killed {name} at step {tensor_io.CheckpointManager(url).latest_step()}")
        running[name] = start(name)
    for name, (process, _) in running.items():
        process.join()
        assert process.exitcode == 0, f"{name} has failed"
    print(f"both servers reached step {LAST_STEP}, and only ever served published weights, bit for bit")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(sys.argv[1] if sys.argv[1:] else directory)
