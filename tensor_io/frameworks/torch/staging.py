"""Copies a tensor from CUDA for a background save: in one copy, on the caller's stream, into pinned memory."""

from __future__ import annotations

import mmap
import os
import threading
import weakref
from typing import Any

import numpy as np
import torch

from filesystems.internal import format_size

from ...core import boxes
from ...core.dtypes import Array
from ...core.notices import warn
from ...core.tensors import BLOCK_BYTES

_PORTABLE = 1  # cudaHostRegisterPortable: the memory counts as pinned for every GPU


def _register(device: Any, address: int, size: int) -> bool:
    with torch.cuda.device(device):  # or a new thread would open a context on GPU 0
        return int(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE)) == 0


def _unregister(device: Any, address: int) -> None:
    with torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(address)


def _synchronize(device: Any) -> None:
    torch.cuda.current_stream(device).synchronize()


def _unpin(device: Any, address: int, pid: int, mapping: mmap.mmap) -> None:
    """It holds `mapping`, which must stay until CUDA has let go of it. A forked child cannot call CUDA."""
    if pid == os.getpid():
        _unregister(device, address)


def _pinned_buffer(device: Any, size: int) -> Array:
    """Bytes that stay pinned until their last view goes. If they cannot be pinned it warns, and they are pageable.

    torch's own pinned allocator would round the size up to a power of two, and keep the memory after it is freed.
    """
    # The mapping is shared, so a fork cannot leave this process with other pages than those that the GPU writes to.
    mapping = mmap.mmap(-1, size)
    buffer = np.frombuffer(mapping, np.uint8)
    pinned = threading.Event()

    def pin() -> None:
        if _register(device, buffer.ctypes.data, size):
            finalizer = weakref.finalize(buffer, _unpin, device, buffer.ctypes.data, os.getpid(), mapping)
            finalizer.atexit = False  # by then CUDA may be gone
            pinned.set()

    # CUDA keeps a failure as its thread's last error, which torch would raise at that thread's next kernel.
    thread = threading.Thread(target=pin, name="tensorenv-pin")
    try:
        thread.start()
    except RuntimeError:  # no new threads at exit
        return buffer
    thread.join()
    if not pinned.is_set():
        warn(f"CUDA could not pin {format_size(size)} of memory, so background saves pause for longer")
    return buffer


class CudaSource:
    """A `DeviceSource` for a plain tensor."""

    def __init__(self, local: Any) -> None:
        self._local = local
        self.device = local.device

    def new_buffer(self, size: int) -> Array:
        return _pinned_buffer(self.device, size)

    def start_copy(self, out: Array) -> None:
        local = self._local
        home = torch.from_numpy(out.reshape(-1).view(np.uint8)).view(local.dtype).view(local.shape)
        if local.is_contiguous() and not (local.is_conj() or local.is_neg()):
            home.copy_(local, non_blocking=True)
            return
        # These are first laid out on the GPU, which may have no room for a second whole one.
        for block in boxes.blocks(tuple(local.shape), local.element_size(), BLOCK_BYTES):
            index = boxes.as_index(block)
            home[index].copy_(local[index].resolve_conj().resolve_neg().contiguous(), non_blocking=True)

    def wait(self) -> None:
        _synchronize(self.device)
