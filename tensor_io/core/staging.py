"""Makes the copy of a state that a background save writes, and keeps the buffers that hold it."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from operator import call
from typing import Any, NamedTuple, Protocol

import numpy as np

from filesystems.internal import after_fork, parallel

from .dtypes import Array, is_native
from .tensors import BLOCK_BYTES, Tensor, are_worth_threads, copies_into, memory_threads

_WORTH_A_PLACE = 1 << 12  # bytes. A smaller array is copied sooner than it is given a place in a buffer
_ALIGNMENT = 64
_HEADROOM = 32  # a new buffer is larger by one part in so many, for a state that grows a little, as a log does


class DeviceSource(Protocol):
    """A tensor that its device can copy straight into host memory."""

    @property
    def device(self) -> Any: ...

    def new_buffer(self, size: int) -> Array:
        """Allocates bytes on the host to which such devices copy fastest."""

    def start_copy(self, out: Array) -> None:
        """Queues a copy into the contiguous `out`, behind the work that the calling thread has given the device."""

    def wait(self) -> None:
        """Returns once all copies that this thread has started on the device are complete."""


@dataclasses.dataclass(frozen=True)
class DeviceData:
    """A `Tensor`'s data that can be fetched in chunks, as any other, or be staged in one copy."""

    chunks: Callable[[], Iterator[Array]]
    source: DeviceSource

    def __call__(self) -> Iterator[Array]:
        return self.chunks()


class Snapshot(NamedTuple):
    """Copies that later changes to the originals cannot reach."""

    tensors: list[Tensor]
    # Lets the next snapshot overwrite them. Only for a save that has succeeded: one that failed may have left a
    # request behind which still reads them. Without this call the memory goes with its last reader.
    recycle: Callable[[], None]


class Staging:
    """Keeps buffers from one background save to the next, since the first touch of new memory costs more than a copy.

    There are at most two: one for tensors from a device that has a `DeviceSource`, and one for the rest. A snapshot
    takes them away until it is recycled, so no two snapshots ever share one.
    """

    def __init__(self) -> None:
        self._spare: dict[str, Array] = {}
        _stagings.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of its owner starts with no buffers."""
        return Staging, ()

    def free(self) -> None:
        """Lets go of the buffers, also of those that a save in flight will recycle."""
        self._spare = {}

    def snapshot(self, tensors: Sequence[Tensor]) -> Snapshot:
        """Copies the tensors into C-contiguous, native arrays. All copies are complete when it returns.

        Only the caller's thread fetches from a device: its CUDA stream is the one that has the pending updates, and MPS
        may abort if two threads use it at once.
        """
        old, self._spare = self._spare, {}
        copies = list(tensors)
        on_host: list[int] = []
        on_device: list[int] = []
        sources: list[DeviceSource] = []
        for number, (name, dtype, shape, nbytes, data, cut) in enumerate(tensors):
            if isinstance(data, DeviceData):
                on_device.append(number)
                sources.append(data.source)
            elif callable(data) or (nbytes >= _WORTH_A_PLACE and dtype.is_raw):
                on_host.append(number)
            else:
                copies[number] = Tensor(name, dtype, shape, nbytes, np.array(data, _native(data.dtype), order="C"), cut)

        taken: dict[str, Array] = {}

        def place(kind: str, numbers: list[int], new_buffer: Callable[[int], Array]) -> list[Array]:
            """Gives each of those tensors an array in the buffer of that kind."""
            *offsets, size = itertools.accumulate((_aligned(tensors[each].nbytes) for each in numbers), initial=0)
            if kind in old and not size <= len(old[kind]) <= 2 * size:
                del old[kind]  # first, so that the two are never held at once
            taken[kind] = old.pop(kind) if kind in old else new_buffer(size + size // _HEADROOM)
            homes = [_home(tensors[each], taken[kind], offset) for each, offset in zip(numbers, offsets, strict=True)]
            for number, home in zip(numbers, homes, strict=True):
                copies[number] = Tensor(*tensors[number][:4], home, tensors[number].cut)
            return homes

        if not on_device:
            old.pop("device", None)
        host_homes = place("host", on_host, _new_host_buffer)
        device_homes = place("device", on_device, sources[0].new_buffer) if sources else []
        try:
            for source, home in zip(sources, device_homes, strict=True):
                source.start_copy(home)
            _copy_on_host([tensors[each] for each in on_host], host_homes)  # while the devices copy
        finally:  # also on Ctrl-C: memory must not be freed while a device writes to it
            for source in {each.device: each for each in sources}.values():
                source.wait()
        return Snapshot(copies, functools.partial(self._spare.update, taken))


def _native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if is_native(dtype) else dtype.newbyteorder("=")


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _new_host_buffer(size: int) -> Array:
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size]


def _home(tensor: Tensor, buffer: Array, offset: int) -> Array:
    """Gives the array that a tensor is copied to, at `offset` in the buffer."""
    dtype = tensor.dtype.storage if callable(tensor.data) else _native(tensor.data.dtype)
    if dtype.hasobject:  # references cannot lie in raw bytes
        return np.empty(tensor.stored_shape, dtype)
    return np.ndarray(tensor.stored_shape, dtype, buffer, offset)


def _copy_on_host(tensors: list[Tensor], homes: list[Array]) -> None:
    """Copies arrays on several threads. What must be fetched, this thread fetches, while others copy what it has."""
    threads = memory_threads()
    pairs = list(zip(homes, tensors, strict=True))
    arrays = [(home, tensor.data) for home, tensor in pairs if not callable(tensor.data)]
    are_large = are_worth_threads([home.nbytes for home, _ in arrays])
    parallel.for_each(lambda pair: np.copyto(*pair), arrays, threads if are_large else 1)

    def fetch_more() -> None:
        size = 0
        for part, chunk in to_fetch:
            fetched.append(functools.partial(np.copyto, part, chunk))
            size += chunk.nbytes
            if size >= threads * BLOCK_BYTES:
                return

    to_fetch = itertools.chain.from_iterable(copies_into(home, each) for home, each in pairs if callable(each.data))
    fetched: list[Callable[[], None]] = []
    fetch_more()
    while fetched:
        steps, fetched = [fetch_more, *fetched], []
        parallel.for_each(call, steps, threads)  # which takes the first in this thread


def _free_all() -> None:
    """A forked child must not write to its parent's pinned buffer. If it kept the other, the parent's next snapshot
    would copy every page of it, and a data loader's workers would hold the old ones."""
    for staging in list(_stagings):
        staging.free()


_stagings: weakref.WeakSet[Staging] = weakref.WeakSet()
after_fork(_free_all)
