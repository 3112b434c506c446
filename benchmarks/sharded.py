"""Saves by many processes: beside torch.distributed.checkpoint, and with many simulated writers."""

import contextlib
import glob
import json
import os
import shutil
import statistics
import subprocess
import sys
import threading
import time
import tracemalloc
from types import SimpleNamespace

import numpy as np
import safetensors

import tensor_io
from tensor_io.core.tensors import split_into_shards
from tensor_io.distributed import Group, MemoryStore
from tensor_io.write import saving, shards
from tensor_io.write.group.coordinator import Coordinator
from tensor_io.write.group.reports import Reporter
from tensor_io.write.options import SaveOptions
from tests.support import servers
from tests.support.ranks import Watched, on_groups

from . import workloads
from .harness import FEW_ROUNDS, ROUNDS, Figure, Row, touch_memory

RANKS = 2
TENSORS_PER_WRITER = 100
SIMULATED_RANKS = 1000
STORE_DELAY = 0.03
FILE_BYTES = 128 << 20


def _dtensors():
    import torch
    import torch.distributed as dist
    from torch.distributed.tensor import Shard, distribute_tensor

    dist.init_process_group("gloo")
    mesh = dist.device_mesh.init_device_mesh("cpu", (RANKS,))
    return {name: distribute_tensor(torch.from_numpy(a), mesh, [Shard(0)]) for name, a in workloads.gpt2().items()}


def _timed_on_all_ranks(run):
    import torch.distributed as dist

    touch_memory()
    dist.barrier()
    started = time.perf_counter()
    run()
    dist.barrier()
    return time.perf_counter() - started


def _clear(directory):
    import torch.distributed as dist

    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(directory)
        os.sync()


def _bundles(directory):
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp

    state = _dtensors()
    target = {name: tensor.clone() for name, tensor in state.items()}
    contenders = {
        "tensorenv": {
            "save": lambda: tensor_io.save(f"{directory}/m", state, group=dist.group.WORLD),
            "load": lambda: tensor_io.load(f"{directory}/m", into=target),
        },
        "torch.distributed.checkpoint": {
            "save": lambda: dcp.save(state, checkpoint_id=directory),
            "load": lambda: dcp.load(target, checkpoint_id=directory),
        },
    }
    times = {work: {name: [] for name in contenders} for work in ("save", "load")}
    for _ in range(1 + ROUNDS):
        for name, works in contenders.items():
            for tensor in target.values():
                tensor.to_local().zero_()
            for work, run in works.items():
                times[work][name].append(_timed_on_all_ranks(run))
            assert all(torch.equal(target[key].to_local(), state[key].to_local()) for key in state)
            _clear(directory)
    return times


def _servable(directory):
    """Whole tensors in the same four files. torch consolidates on rank 0, as its writer does, or on every rank."""
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint._consolidate_hf_safetensors import consolidate_safetensors_files_on_every_rank

    state = _dtensors()
    sizes = [SimpleNamespace(name=name, nbytes=each.numel() * each.element_size()) for name, each in state.items()]
    files = {each.name: n for n, file in enumerate(split_into_shards(sizes, FILE_BYTES), 1) for each in file}

    def with_dcp(on_every_rank):
        place = f"{directory}/sharded" if on_every_rank else directory
        options = {"save_distributed": True, "enable_consolidation": not on_every_rank}
        writer = dcp.HuggingFaceStorageWriter(place, files, thread_count_consolidation=RANKS, **options)
        dcp.save(state, storage_writer=writer)
        if on_every_rank:
            consolidate_safetensors_files_on_every_rank(place, directory, files)

    def ours(durable):
        path = f"{directory}/model.safetensors"
        tensor_io.save(path, state, group=dist.group.WORLD, max_shard_size=FILE_BYTES, durable=durable)

    contenders = {
        "tensorenv": lambda: ours(True),
        "tensorenv, no fsync": lambda: ours(False),
        "DCP with its consolidation": lambda: with_dcp(False),
        "DCP, consolidated on every rank": lambda: with_dcp(True),
    }
    times, last = {name: [] for name in contenders}, list(state)[-1]
    for _ in range(1 + ROUNDS):
        for name, run in contenders.items():
            times[name].append(_timed_on_all_ranks(run))
            [file] = glob.glob(f"{directory}/model-{files[last]:05}-of-*.safetensors")
            assert torch.equal(safetensors.safe_open(file, "pt").get_tensor(last), state[last].full_tensor())
            _clear(directory)
    return {"save as whole safetensors": times}


def _on_ranks(job, scratch):
    address = ["--master-addr", "127.0.0.1", "--master-port", str(servers.free_port())]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}", *address]
    settings = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [*torchrun, "-m", __name__, job.__name__, f"{scratch}/sharded"]
    output = subprocess.run(command, env=settings, stdout=subprocess.PIPE, check=True).stdout
    for work, times in json.loads(output.splitlines()[-1]).items():
        yield f"498 MB of DTensors on {RANKS} ranks: {work}", {n: statistics.median(t[1:]) for n, t in times.items()}


def torch_ranks(scratch):
    yield from (Row(work, seconds, 1.0) for work, seconds in _on_ranks(_bundles, scratch))


def one_pass(scratch):
    yield from (Row(work, seconds, 0.6) for work, seconds in _on_ranks(_servable, scratch))


def coordination(scratch):
    """Threads stand for the ranks. Their store has only `insert`, `peek` and `delete`, so every wait is a poll."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1)  # or a thousand threads that ask for the GIL every 5 ms would take all the processor
    try:
        yield from _coordination(scratch)
    finally:
        sys.setswitchinterval(usual)


def _coordination(scratch):
    shared, size = MemoryStore(), SIMULATED_RANKS
    groups = [Group(rank, size, Watched(shared, STORE_DELAY)) for rank in range(size)]
    stops, all_reduce = [tensor_io.StopSignal(group=group) for group in groups], threading.Barrier(size)

    def cost(work):
        started = time.perf_counter()
        for group in groups:
            group.store.calls = group.store.in_a_row = 0
        assert not any(outcomes := on_groups(lambda group: (all_reduce.wait(), work(group))[1], groups)), outcomes
        calls = sum(group.store.calls for group in groups)
        return max(group.store.in_a_row for group in groups), calls / size, time.perf_counter() - started

    def save(group):
        mine = tensor_io.Shard(np.full(2, group.rank), (2 * size,), (2 * group.rank,))
        tensor_io.save(f"{scratch}/m", {"table": mine, "step": 1}, group=group, durable=False)

    for which in ("a job's first save", "a later save"):
        in_a_row, for_each, seconds = cost(save)
        assert tensor_io.load(f"{scratch}/m")["table"][::2].tolist() == list(range(size))
        yield Figure(f"1,000 ranks, {which}: calls in a row on any rank", in_a_row, "", 60)
        yield Figure(f"1,000 ranks, {which}: calls for each rank", for_each, "", 25)
        yield Figure(f"1,000 ranks, {which}: time", seconds, "s", None)
    for which, limit in (("the first should_stop", None), ("a later should_stop", 2)):
        for_each = cost(lambda group: stops[group.rank].should_stop())[1]
        yield Figure(f"1,000 ranks, {which}: calls for each rank", for_each, "", limit)


def _commit(path, writers, measure):
    """All that rank 0 does for the others. `measure` runs its two stretches, and not the writers' own work."""
    plans = []
    for rank in range(writers):
        part = tensor_io.Shard(np.full((1, 4), rank), (writers, 4), (rank, 0))
        state = {f"layer{n}": part for n in range(TENSORS_PER_WRITER)}
        plans.append(saving.prepare(path, state, Group(rank, writers, MemoryStore()), SaveOptions()))
    reporters = [Reporter(plan, [], {}) for plan in plans]
    sent = [json.dumps(reporter.message()) for reporter in reporters]
    with contextlib.ExitStack() as stack:
        coordinator = Coordinator(plans[0], plans[0].new_commit(60), stack)
        _, orders = measure(lambda: coordinator.hand_out(reporters[0].read_all(list(map(json.loads, sent)))))
        results = []
        writer = shards.ShardWriter(plans[0].format, durable=True, like=None)
        for plan, [file] in zip(plans, (own["files"] for own in orders), strict=True):
            entries = writer.write(plan.location.sibling(file["name"]), [plan.tensors[n] for n in file["positions"]])
            results.append(json.dumps([[(entry.offset, entry.size, entry.crc, "") for entry in entries]]))
        measure(lambda: coordinator.commit_set(list(map(json.loads, results))))
    assert tensor_io.load(path, names="layer7")["layer7"][:, 0].tolist() == list(range(writers))
    shutil.rmtree(os.path.dirname(path))


def _commit_cost(path, writers):
    seconds, peaks = [], []

    def timed(run):
        started = time.perf_counter()
        result = run()
        seconds[-1] += time.perf_counter() - started
        return result

    def traced(run):
        if not tracemalloc.is_tracing():
            tracemalloc.start()
        result = run()
        peaks.append(tracemalloc.get_traced_memory()[1])
        return result

    for _ in range(FEW_ROUNDS):
        seconds.append(0)
        _commit(path, writers, timed)
    _commit(path, writers, traced)
    tracemalloc.stop()
    return statistics.median(seconds), max(peaks) / 2**20


def writers(scratch):
    few, many = (_commit_cost(f"{scratch}/writers/m", count) for count in (100, 1000))
    for what, unit, before, after in zip(("time", "memory"), ("s", "MiB"), few, many, strict=True):
        yield Figure(f"commit of 100 writers: {what}", before, unit, None)
        yield Figure(f"commit of 1,000 writers: {what}", after, unit, None)
        yield Figure(f"commit of 1,000 writers against 100: {what}", after / before, "x", 10)


if __name__ == "__main__":
    import torch.distributed

    found = globals()[sys.argv[1]](sys.argv[2])
    if torch.distributed.get_rank() == 0:
        print(json.dumps(found))
    torch.distributed.destroy_process_group()
