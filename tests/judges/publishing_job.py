"""One rank of a job that trains in two tiers, and publishes. Usage: publishing_job.py FIRST_TIER DIRECTORY LAST_STEP"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

import tensor_io

first_tier, directory, last_step = sys.argv[1:]
dist.init_process_group("gloo")


def sharded_model(seed, axis):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(*(torch.nn.Linear(48, 48, bias=False) for _ in range(2))).bfloat16()
    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)), shard_placement_fn=lambda _: Shard(axis))


model, served = sharded_model(0, axis=0), sharded_model(1, axis=1)
state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 1e-5, foreach=False)}
follower = tensor_io.Follower(f"{directory}/weights", into=served)
with (
    tensor_io.CheckpointManager(first_tier, max_to_keep=1, mirror=f"{directory}/run", group=dist.group.WORLD) as run,
    tensor_io.Publisher(f"{directory}/weights", group=dist.group.WORLD) as publisher,
):
    done, _ = run.restore(into=state) or (0, state)
    for step in range(done + 1, int(last_step) + 1):
        torch.manual_seed(step)
        model(torch.randn(4, 48).bfloat16()).square().sum().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        run.save(step, state, blocking=False)
        publisher.publish(step, model)
        publisher.wait()
        assert follower.poll() == step
        for ours, theirs in zip(served.parameters(), model.parameters(), strict=True):
            assert ours.full_tensor().equal(theirs.full_tensor())
dist.destroy_process_group()
