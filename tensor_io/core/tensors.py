"""Defines `Tensor`, a tensor on its way to storage, and writes its bytes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter, call, is_
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from filesystems.internal import Meter, StagedFile, available_cores, parallel

from . import boxes
from .boxes import Cut, Shape
from .checksum import crc32c
from .columns import columns
from .dtypes import Array, DType, is_native

BLOCK_BYTES = 8 << 20
_BATCH_BYTES = 16 << 20
_BATCH_BUFFERS = 1024
_MOST_MEMORY_THREADS = 8
_WORTH_A_THREAD = 1 << 18  # bytes

# An array, or a function that yields arrays holding the elements in C order. The function may be called again.
Data: TypeAlias = Array | Callable[[], Iterator[Array]]


class Tensor(NamedTuple):
    """A tensor, or a slice of one, to be written.

    With a `cut`, `data` and `nbytes` are that slice's, and `shape` is still the whole tensor's.
    """

    name: str
    dtype: DType
    shape: Shape
    nbytes: int
    data: Data
    cut: Cut | None = None

    @property
    def stored_shape(self) -> Shape:
        """The shape of `data`: that of the slice, if it is one."""
        if self.cut is None:
            return self.shape
        return tuple(size if length == -1 else length for (_, length), size in zip(self.cut, self.shape, strict=True))


class Sized(Protocol):
    """A tensor, or what stands for one while it is given its shard."""

    @property
    def name(self) -> str: ...

    @property
    def nbytes(self) -> int: ...


S = TypeVar("S", bound=Sized)


class _Batch(NamedTuple):
    """Buffers to write in one call."""

    owners: Sequence[int]  # the number of the tensor that each belongs to
    buffers: list[Array]
    size: int
    is_lasting: bool  # they are the tensors' own memory, and so cost nothing to hold on to


def memory_threads() -> int:
    """How many threads pay for going through arrays in memory, as in copying, comparing or hashing them."""
    return min(available_cores(), _MOST_MEMORY_THREADS)


def are_worth_threads(sizes: Sequence[int]) -> bool:
    """Whether arrays of these sizes in bytes are large enough, on average, for `memory_threads`."""
    return sum(sizes) > len(sizes) * _WORTH_A_THREAD


def in_blocks(source: Any, shape: Shape, dtype: DType) -> Iterator[Array]:
    """Yields the elements of anything that slices into arrays, in bounded memory."""
    for block in boxes.blocks(shape, dtype.itemsize, BLOCK_BYTES):
        yield source[boxes.as_index(block)]


def _contiguous(array: Array) -> Array:
    return np.asarray(array, dtype=None if is_native(array.dtype) else array.dtype.newbyteorder("="), order="C")


def lies_as_stored(data: Data) -> bool:
    """Whether it is an array whose memory is the very bytes to write."""
    return not callable(data) and data.flags.c_contiguous and is_native(data.dtype)


def chunks(tensor: Tensor) -> Iterator[Array]:
    """Yields contiguous, native-endian runs of elements: views of the tensor's own memory where it is laid out so."""
    data = tensor.data
    if callable(data):
        return map(_contiguous, data())
    return map(_contiguous, [data] if 0 < data.nbytes <= BLOCK_BYTES else in_blocks(data, data.shape, tensor.dtype))


def copies_into(out: Array, tensor: Tensor) -> Iterator[tuple[Array, Array]]:
    """Pairs each chunk of a tensor with the part of the contiguous `out` where it belongs, as (part, chunk)."""
    flat, at = out.reshape(-1), 0
    for chunk in chunks(tensor):
        yield flat[at : at + chunk.size], chunk.reshape(-1).view(out.dtype)
        at += chunk.size


def materialize(tensor: Tensor) -> Array:
    """Copies the tensor's values into an array of their own."""
    out = np.empty(tensor.stored_shape, tensor.dtype.storage)
    for part, chunk in copies_into(out, tensor):
        part[...] = chunk
    return out


def _batches(tensors: Sequence[Tensor]) -> Iterator[_Batch]:
    for start in range(0, len(tensors), _BATCH_BUFFERS):
        sizes, data = columns(tensors[start : start + _BATCH_BUFFERS], 3, 4)
        are_small_arrays = sum(sizes) <= _BATCH_BYTES and {*map(type, data)} == {np.ndarray}
        if are_small_arrays and all(map(is_native, {*map(attrgetter("dtype"), data)})):
            # Any Python for each of these would cost more than the writing.
            buffers = list(map(np.ascontiguousarray, data))
            yield _Batch(range(start, start + len(data)), buffers, sum(sizes), all(map(is_, buffers, data)))
            continue
        owners: list[int] = []
        buffers, size, is_lasting = [], 0, True
        for number in range(start, start + len(data)):
            is_own = lies_as_stored(tensors[number].data)
            for chunk in chunks(tensors[number]):
                owners.append(number)
                buffers.append(chunk)
                size, is_lasting = size + chunk.nbytes, is_lasting and is_own
                if size >= _BATCH_BYTES or len(buffers) == _BATCH_BUFFERS:
                    yield _Batch(owners, buffers, size, is_lasting)
                    owners, buffers, size, is_lasting = [], [], 0, True
        yield _Batch(owners, buffers, size, is_lasting)


def write_raw(file: StagedFile | None, tensors: Sequence[Tensor], meter: Meter) -> list[int]:
    """Appends the tensors' bytes, and returns the CRC-32C of each. Without a file it only computes those."""
    crcs = [0] * len(tensors)

    def checksum() -> None:
        for owner, buffer in zip(batch.owners, batch.buffers, strict=True):
            crcs[owner] = crc32c(buffer, crcs[owner])

    def write() -> None:
        if file is not None and batch.size:
            append = file.append_lent if batch.is_lasting else file.append_gathered
            append(batch.buffers, batch.size)
            meter.add(batch.size)

    def fetch_next() -> None:
        coming.extend(itertools.islice(batches, 1))

    batches, coming = _batches(tensors), list[_Batch]()
    fetch_next()
    while coming:
        batch = coming.pop()
        # Fetching may be a copy from a device, which belongs in the caller's thread and on its stream.
        is_fetched = bool(batch.owners) and callable(tensors[batch.owners[-1]].data)
        steps = [fetch_next, write, checksum] if is_fetched else [write, checksum]
        parallel.for_each(call, steps, min(len(steps), available_cores()) if batch.size >= 1 << 22 else 1)
        if not is_fetched:
            fetch_next()
    return crcs


def split_into_shards(tensors: Sequence[S], most_bytes: int | None) -> list[Sequence[S]]:
    """Divides tensors, in their order, into shards of at most `most_bytes`.

    It never cuts a tensor: one larger than the limit gets a shard to itself.
    """
    if most_bytes is None:
        return [tensors]
    shards: list[list[S]] = [[]]
    size = 0
    for tensor in tensors:
        if shards[-1] and size + tensor.nbytes > most_bytes:
            shards.append([])
            size = 0
        shards[-1].append(tensor)
        size += tensor.nbytes
    return list(shards)
