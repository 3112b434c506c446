"""gfile beside the standard library, and the time that a new process needs."""

import glob
import os
import subprocess
import sys
from pathlib import Path

from . import workloads
from .harness import FEW_ROUNDS, Trial, race

LINES = 500_000
TARGETS = {
    "100-byte writes, binary": 2,
    "100-byte writes, text": 2,
    "reading lines, binary": 2,
    "reading lines, text": 2,
    "stat of 10,000 files": 1.5,
    "glob of 10,000 files": 1.5,
    "walk of 10,000 files": 1.5,
}


def counting(run, count):
    def check(found):
        assert found == count

    return Trial(run, check=check)


def trials(root, library):
    open_file, stat, match, walk = open, os.stat, glob.glob, os.walk
    if library != "standard library":
        gfile = __import__("tensorflow").io.gfile if library == "TensorFlow" else __import__("filesystems").gfile
        open_file, stat, match, walk = gfile.GFile, gfile.stat, gfile.glob, gfile.walk
    paths = glob.glob(f"{root}/tree/*/*")

    def write(mode, line):
        with open_file(f"{root}/out", mode) as file:
            for _ in range(LINES):
                file.write(line)
        return os.path.getsize(f"{root}/out") // 100

    def read(mode):
        with open_file(f"{root}/lines", mode) as file:
            return sum(1 for _ in file)

    runs = [
        counting(lambda: write("wb", b"x" * 100), LINES)._replace(prepare=lambda: Path(root, "out").unlink(True)),
        counting(lambda: write("w", "x" * 100), LINES)._replace(prepare=lambda: Path(root, "out").unlink(True)),
        counting(lambda: read("rb"), LINES),
        counting(lambda: read("r"), LINES),
        counting(lambda: sum(1 for _ in map(stat, paths)), 10_000),
        counting(lambda: len(match(f"{root}/tree/*/*.txt")), 10_000),
        counting(lambda: sum(len(files) for _, _, files in walk(f"{root}/tree")), 10_000),
    ]
    return dict(zip(TARGETS, runs, strict=True))


def gfile(scratch):
    Path(scratch, "lines").write_text(("x" * 99 + "\n") * LINES)
    for number in range(10_000):
        Path(scratch, f"tree/{number // 100}").mkdir(parents=True, exist_ok=True)
        Path(scratch, f"tree/{number // 100}/{number}.txt").touch()
    return race(TARGETS, {name: (trials, scratch, name) for name in ("tensorenv", "standard library", "TensorFlow")})


STARTUP = "a new process lists a checkpoint"


def startup_trials(*command):
    def run():
        with_bytecode = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # as any installed package has
        return subprocess.run(command, capture_output=True, check=True, env=with_bytecode).stdout.count(b"wte.weight")

    return {STARTUP: counting(run, 1)}


def startup(scratch):
    import tensor_io

    tensor_io.save(path := f"{scratch}/listed", workloads.gpt2())
    commands = {
        "tensorenv": ["-c", f"import tensor_io; print(tensor_io.list_variables({path!r}))"],
        "tensorenv inspect": ["-m", "tensor_io", "inspect", path],
        "TensorFlow": ["-c", f"import tensorflow as tf; print(tf.train.list_variables({path!r}))"],
    }
    contenders = {name: (startup_trials, sys.executable, *rest) for name, rest in commands.items()}
    return race({STARTUP: 0.06}, contenders, FEW_ROUNDS)
