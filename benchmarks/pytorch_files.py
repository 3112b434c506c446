"""Reading what PyTorch wrote."""

import importlib
import os
import sys

from . import workloads
from .files import STARTUP, startup_trials
from .harness import FEW_ROUNDS, Figure, Trial, in_new_process, peak_mib, race, resident_mib

LOAD = "498 MB .pt: load"


def _save_gpt2(path):
    import torch

    torch.save({name: torch.from_numpy(array) for name, array in workloads.gpt2().items()}, path)
    os.sync()


def load_trials(path, library):
    state, load = workloads.gpt2(), importlib.import_module(library).load
    return {LOAD: Trial(lambda: load(path), check=lambda found: workloads.require_loaded(found, state))}


def _save_4_gib(path):
    import torch
    import torch.distributed.checkpoint as dcp

    state = {"x": torch.arange(1 << 30, dtype=torch.int32).reshape(1 << 15, -1)}
    if path.endswith(".pt"):
        torch.save(state, path)
    else:
        dcp.save(state, checkpoint_id=path, no_dist=True)


def _extra_to_convert(source, target):
    import tensor_io

    start = resident_mib()
    extra = peak_mib(lambda: tensor_io.convert(source, target, durable=False)) - start
    with tensor_io.open(target) as ckpt:
        assert ckpt.read("x", (-1, -1)) == (1 << 30) - 1
    return extra


def pytorch(scratch):
    in_new_process(_save_gpt2, path := f"{scratch}/m.pt")
    yield from race(
        {LOAD: 0.7}, {"tensorenv": (load_trials, path, "tensor_io"), "torch.load": (load_trials, path, "torch")}
    )
    commands = {
        "tensorenv": ["-c", f"import tensor_io; print(list(tensor_io.open({path!r})))"],
        "tensorenv inspect": ["-m", "tensor_io", "inspect", path],
        "torch.load": ["-c", f"import torch; print(list(torch.load({path!r})))"],
        "torch.load, mapped": ["-c", f"import torch; print(list(torch.load({path!r}, mmap=True)))"],
    }
    contenders = {name: (startup_trials, sys.executable, *rest) for name, rest in commands.items()}
    for row in race({STARTUP: 0.2}, contenders, FEW_ROUNDS):
        yield row._replace(work="498 MB .pt: a new process lists it")
    for kind, name in {".pt": "big.pt", "DCP": "big"}.items():
        in_new_process(_save_4_gib, source := f"{scratch}/{name}")
        extra = in_new_process(_extra_to_convert, source, f"{scratch}/converted.safetensors")
        yield Figure(f"4 GiB tensor, local: convert from {kind}", extra, "MiB", 128)
