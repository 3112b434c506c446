"""A training loop that can be killed at any moment, and still ends with the same weights.

resume_training.py DIRECTORY [MIRROR]    trains, resuming from DIRECTORY or its mirror if either has a checkpoint
resume_training.py                       kills a run, once with its disk, and compares it with one that was left alone
"""

import shutil
import subprocess
import sys
import tempfile

import numpy as np

import tensor_io

STEPS = 3000


def fresh_state():
    random = np.random.default_rng(0)
    weights = {"hidden": random.normal(0, 0.5, (2, 64)), "output": random.normal(0, 0.1, (64, 1))}
    momentum = {name: np.zeros_like(array) for name, array in weights.items()}
    return {"weights": weights, "momentum": momentum, "random": random.bit_generator.state}


def train_step(state, random):
    """A two-layer network learns sin(x * y)."""
    weights, inputs = state["weights"], random.uniform(-1.5, 1.5, (512, 2))
    hidden = np.maximum(inputs @ weights["hidden"], 0)
    error = hidden @ weights["output"] - np.sin(inputs.prod(axis=1, keepdims=True))
    gradients = {"output": hidden.T @ error, "hidden": inputs.T @ (error @ weights["output"].T * (hidden > 0))}
    for name, gradient in gradients.items():
        state["momentum"][name] = 0.9 * state["momentum"][name] + gradient / len(inputs)
        weights[name] -= 0.01 * state["momentum"][name]
    return np.mean(error**2)


def train(directory, mirror=None):
    with (
        tensor_io.CheckpointManager(directory, max_to_keep=3, mirror=mirror) as manager,
        tensor_io.StopSignal() as stop,
    ):
        done, state = manager.restore() or (0, fresh_state())
        random = np.random.default_rng()
        random.bit_generator.state = state["random"]
        print(f"starting after step {done}", flush=True)
        for step in range(done + 1, STEPS + 1):
            loss = train_step(state, random)
            stopping = stop.should_stop()
            if step % 50 == 0 or stopping:
                state["random"] = random.bit_generator.state
                manager.save(step, state, metrics={"loss": loss}, blocking=False)
                print(f"step {step}: loss {loss:.4f}", flush=True)
            if stopping:
                break


def demonstrate(scratch):
    subprocess.run([sys.executable, __file__, f"{scratch}/calm"], stdout=subprocess.DEVNULL, check=True)
    endings = [("kill", "keeps"), ("terminate", "loses"), ("kill", "loses"), ("wait", "keeps")]
    for ending, fate in endings:
        command = [sys.executable, __file__, f"{scratch}/rough", f"{scratch}/mirror"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as trainer:
            lines = [trainer.stdout.readline().strip() for _ in range(12)]
            getattr(trainer, ending)()
            trainer.stdout.read()
        if fate == "loses":
            shutil.rmtree(f"{scratch}/rough")
        print(f"{lines[0]}; {lines[-1]}; then {ending}, and it {fate} its disk")
    calm, rough = (tensor_io.load(f"{scratch}/{run}")["weights"] for run in ("calm", "mirror"))
    identical = all(calm[name].tobytes() == rough[name].tobytes() for name in calm)
    print(f"bit-identical to the uninterrupted run: {identical}")
    return identical


if __name__ == "__main__":
    if sys.argv[1:]:
        train(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            sys.exit(not demonstrate(scratch))
