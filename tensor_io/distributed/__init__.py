"""Saves by many processes: each writes its own shard, and one commit makes them a checkpoint."""

from .group import Group
from .key_value import DirectoryStore, KeyValueStore, MemoryStore, TorchStore

__all__ = ["DirectoryStore", "Group", "KeyValueStore", "MemoryStore", "TorchStore"]
