"""Parses and encodes the index of a sharded set: JSON whose `weight_map` gives the file of each tensor."""

from __future__ import annotations

import json
import re
from typing import Any, NamedTuple

from filesystems.errors import DataLossError, InvalidArgumentError

from ...core import limits
from ..shared import file_types
from ..shared.extras import parse_any_json
from .names import checkpoint_of_index

EXTRAS_CRC_KEY = "tensorenv.crc32c"  # in its metadata


def parse_index(name: str, text: bytes) -> dict[str, Any]:
    """Parses and checks an index, whose `weight_map` leads from each tensor to a file beside it."""
    index = parse_any_json(text, "the index")
    # Many files are named `*.index.json`, and one that is sound JSON is not damaged.
    if not isinstance(index, dict) or not (
        "weight_map" in index or (checkpoint_of_index(name) and "metadata" in index)
    ):
        raise InvalidArgumentError("it is JSON, but has no weight_map, and so is no checkpoint's index")
    homes = index.get("weight_map")
    if isinstance(homes, dict) and homes and all(map(_is_in_other_format, homes.values())):
        raise file_types.OtherShardsError("it lists shards that are not safetensors")
    if not isinstance(homes, dict) or not all(isinstance(home, str) for home in homes.values()):
        raise DataLossError("it has no weight_map of file names")
    homes = index["weight_map"] = {tensor: file.removeprefix("./") for tensor, file in homes.items()}
    files = set(homes.values())
    for file in files:
        if not _is_shard_name(file):
            raise DataLossError(f"the shard name {file!r} is not a file in the index's own directory")
    return index


def _is_in_other_format(home: Any) -> bool:
    first = home[0] if isinstance(home, list) and home else home  # Keras lists several
    return isinstance(first, str) and first.endswith((*file_types.WEIGHTS, ".ckpt"))


def _is_shard_name(name: str) -> bool:
    return name not in ("", ".", "..") and not re.search(r"[/\\\0]|::", name)


class WrittenShard(NamedTuple):
    """What the index needs to know of a shard."""

    names: list[str]
    nbytes: int
    header_crc: int


def encode_index(metadata: Any, homes: dict[str, str]) -> bytes:
    """Encodes an index, in which `homes` gives each tensor's file. It refuses one that `parse_index` would."""
    if refused := [file for file in set(homes.values()) if not _is_shard_name(file)]:
        raise InvalidArgumentError(f"an index cannot list the shard {min(refused)!r}: choose a name without \\ or ::")
    text = json.dumps({"metadata": metadata, "weight_map": homes}, indent=2).encode() + b"\n"
    limits.require_writable("the index", len(text), limits.HEADER_BYTES, "store large plain values as arrays")
    return text
