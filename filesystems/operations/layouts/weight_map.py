"""Reads and rewrites a JSON index whose `weight_map` gives each tensor's file: safetensors, torch, Flax and Keras."""

from __future__ import annotations

import collections
import functools
import json
from collections.abc import Mapping

from .extents import Extent, Listed, Stream, crc32c, read_all, require, safetensors_header


def _check_belongs(tensors: list[str], header_crcs: list[int] | None, stream: Stream, _: int) -> None:
    header, crc = safetensors_header(stream, stream.seek(0, 2))
    require(all(tensor in header for tensor in tensors), "it lacks a tensor that the index gives it")
    require(header_crcs is None or crc is None or crc in header_crcs, "it belongs to another save")


def listed(stream: Stream, name: str) -> Listed:
    """Gives the shards that an index lists. A safetensors shard gets a check that it belongs to this index."""
    index = json.loads(read_all(stream))
    metadata, header_crcs = index.get("metadata"), None
    if isinstance(metadata, dict) and "tensorenv.crc32c" in metadata:
        extras = metadata["tensorenv"].encode(errors="replace")
        require(metadata["tensorenv.crc32c"] == f"{crc32c(extras):08x}", "the checksum of its extras does not match")
        header_crcs = json.loads(extras).get("shards")
    held = collections.defaultdict(list)
    for tensor, files in index["weight_map"].items():
        for file in [files] if isinstance(files, str) else files:  # Keras lists several
            held[file.removeprefix("./")].append(tensor)
    return {
        file: [Extent(0, 0, functools.partial(_check_belongs, tensors, header_crcs))]
        if file.endswith(".safetensors")
        else [Extent(0, 0)]
        for file, tensors in held.items()
    }


def renamed(stream: Stream, new_names: Mapping[str, str]) -> bytes:
    """Gives the same index, with new names for its shards."""

    def new_name(file: str) -> str:
        return new_names.get(file.removeprefix("./"), file)

    index = json.loads(read_all(stream))
    index["weight_map"] = {
        tensor: new_name(files) if isinstance(files, str) else list(map(new_name, files))
        for tensor, files in index["weight_map"].items()
    }
    return json.dumps(index).encode()
