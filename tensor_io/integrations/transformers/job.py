"""Finds the processes that run one Trainer together, and exchanges values among them."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple, Self

import torch.distributed as dist

from filesystems.errors import FailedPreconditionError

from ...core import ranks
from ...distributed import Group


def _process_count(args: Any) -> int | None:
    """How many processes the launcher has started for this training. None until accelerate has looked."""
    accelerate = sys.modules.get("accelerate.state")
    launch = accelerate.PartialState._shared_state if accelerate else {}  # to make a PartialState would start the job
    counts = [launch.get("num_processes") if args is None else args.world_size]
    # Those two count only the replicas of the model, each of which may span several processes.
    if launch.get("backend") == "xla" and (xla := sys.modules.get("torch_xla.runtime")):
        counts.append(xla.process_count())
    if sagemaker := getattr(sys.modules.get("transformers.training_args"), "smp", None):
        counts.append(sagemaker.size())
    return max(filter(None, counts), default=None)


class Job(NamedTuple):
    """This process's place in a training: either alone, or in torch.distributed's world."""

    rank: int
    size: int

    @classmethod
    def of(cls, args: Any = None) -> Self:
        """Gives the job of these `TrainingArguments`, or else of the last that were made.

        It gives FAILED_PRECONDITION if the processes cannot reach one another. Each would take itself for the only
        one, and replace a step with the files that it happens to see.
        """
        world = ranks.in_torchs_world()
        count = _process_count(args) or world.size
        if count == 1:
            return cls(0, 1)
        if count != world.size:
            has = f"torch.distributed has {world.size}" if ranks.torch_job() else "no torch.distributed process group"
            raise FailedPreconditionError(
                f"CheckpointCallback cannot collect a checkpoint from this job, which has {count} processes and {has}: "
                f"call torch.distributed.init_process_group('gloo', init_method=..., rank=..., world_size={count}) "
                "in each, before fetch_latest and train"
            )
        return cls(world.rank, world.size)

    def gather(self, mine: Any) -> list[Any]:
        """Gives every rank's value, in the order of the ranks. It is a barrier too."""
        if self.size == 1:
            return [mine]
        values = [None] * self.size
        dist.all_gather_object(values, mine)
        return values

    def group(self, timeout: float) -> Group | None:
        """Gives the group for a collective save or restore, or None for a process that is alone."""
        return Group.from_torch(timeout=timeout) if self.size > 1 else None
