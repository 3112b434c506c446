"""Trains with FSDP2, and resumes on any number of ranks.

torchrun --nproc-per-node 4 examples/torchrun_fsdp.py /tmp/run
torchrun --nproc-per-node 3 examples/torchrun_fsdp.py /tmp/run
"""

import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import tensor_io

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(10, 50), torch.nn.ReLU(), torch.nn.Linear(50, 1))
fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
state = {"model": model, "optimizer": optimizer}

with tensor_io.CheckpointManager(sys.argv[1], max_to_keep=2, group=dist.group.WORLD) as manager:
    done, _ = manager.restore(into=state) or (0, state)
    for step in range(done + 1, done + 21):
        inputs = torch.randn(64, 10, generator=torch.Generator().manual_seed(step * 1000 + dist.get_rank()))
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            manager.save(step, state, metrics={"loss": loss}, blocking=False)
            if dist.get_rank() == 0:
                print(f"step {step} on {dist.get_world_size()} ranks: loss {loss.item():.3f}")

dist.destroy_process_group()
