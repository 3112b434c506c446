"""Passes tensor data between the ranks of a torch process group, by two collectives."""

from __future__ import annotations

import datetime
import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from filesystems.errors import UnavailableError

from ..core.dtypes import Array


class Collectives:
    """Runs collectives on NumPy arrays. They pass through a device only if the group has no backend for the host."""

    def __init__(self, process_group: Any, timeout: float) -> None:
        self._torch = importlib.import_module("torch")
        self._group, self._timeout = process_group, datetime.timedelta(seconds=timeout)
        backends: str = self._torch.distributed.get_backend_config(process_group)  # such as "cpu:gloo,cuda:nccl"
        devices = [each.partition(":")[0] for each in backends.split(",")]
        self._device = "cpu" if "cpu" in devices else devices[0]

    def sum(self, mine: Array) -> Array:
        """The sum of all ranks' arrays."""
        total = self._torch.tensor(mine, device=self._device)
        return self._run("all_reduce", total)

    def all_to_all(self, sent: Array, sent_sizes: Sequence[int], received_sizes: Sequence[int]) -> Array:
        """Sends each rank its run of the bytes `sent`. Gives the runs that they have sent here, one after another."""
        received = self._torch.from_numpy(np.empty(sum(received_sizes), np.uint8)).to(self._device)
        on_device = self._torch.from_numpy(sent).to(self._device)
        return self._run("all_to_all_single", received, on_device, list(received_sizes), list(sent_sizes))

    def _run(self, collective: str, result: Any, *others: Any) -> Array:
        try:
            work = getattr(self._torch.distributed, collective)(result, *others, group=self._group, async_op=True)
            work.wait(self._timeout)
            on_host: Array = result.cpu().numpy()
        except RuntimeError as error:
            cause = str(error).splitlines()[0]
            raise UnavailableError(f"the process group failed, as when a rank has died or stalled: {cause}") from error
        return on_host
