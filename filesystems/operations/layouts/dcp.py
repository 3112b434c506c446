"""Reads and rewrites the `.metadata` of torch.distributed.checkpoint.

It is a pickle, of which only the strings and numbers are read.
"""

from __future__ import annotations

import collections
import os
from collections.abc import Iterator, Mapping
from typing import Any

from .extents import Extent, Listed, Stream, check_zip_if_any, read_all, require

_STORES = ("MEMOIZE", "PUT", "BINPUT", "LONG_BINPUT")
_FETCHES = ("GET", "BINGET", "LONG_BINGET")


def _instructions(pickle: bytes) -> Iterator[tuple[Any, Any, int | None]]:
    """Yields the opcode, argument and position of each instruction of a pickle, and runs none of them."""
    import pickletools  # which is slow to import, and seldom needed

    return pickletools.genops(pickle)


def _atoms(pickle: bytes) -> Iterator[object]:
    """What each instruction puts on the stack, where that is a string or a number; otherwise None."""
    memo: dict[object, object] = {}
    atom = None
    for opcode, argument, _ in _instructions(pickle):
        if opcode.name in _STORES:
            memo[len(memo) if argument is None else argument] = atom
        elif opcode.name != "FRAME":
            atom = memo[argument] if opcode.name in _FETCHES else argument
            yield atom


def listed(stream: Stream, name: str) -> Listed:
    """Gives the shards that the metadata lists, with the extent of each item in them.

    Each item is a `torch.save` within a shard, and the pickle has its fields in a row, each after its name.
    """
    pickle = read_all(stream)
    require(b"torch.distributed.checkpoint" in pickle[:64], "it is not torch's")
    shards: Listed = collections.defaultdict(list)
    latest: collections.deque[object] = collections.deque(maxlen=6)
    for atom in _atoms(pickle):
        latest.append(atom)
        match list(latest):
            case ["relative_path", str(file), "offset", int(offset), "length", int(size)]:
                shards[file].append(Extent(offset, size, check_zip_if_any))
    require(shards, "it lists no shard")
    return shards


def renamed(stream: Stream, new_names: Mapping[str, str]) -> bytes:
    """Gives the same metadata, with new names for its shards.

    Each new name is as long as the old one, so nothing else in the pickle moves.
    """
    pickle = read_all(stream)
    changed = bytearray(pickle)
    for _, argument, position in _instructions(pickle):
        if isinstance(argument, str) and argument in new_names:
            old = os.fsencode(argument)
            start = pickle.index(old, (position or 0) + 2)  # after the opcode, and at least a byte of length
            changed[start : start + len(old)] = os.fsencode(new_names[argument])
    return bytes(changed)
