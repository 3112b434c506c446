"""Lets the processes of one job agree with each other, through a small key-value store.

Start at `rendezvous`, whose `Meeting` is one collective call. It rests on `membership` (which job a process is in),
`gathering` (how values reach rank 0) and `channel` (the calls to the store). `group` and `key_value` are what a user
gives. Only `collectives` carries tensor data.
"""

from filesystems.internal import publish_classes

from .group import Group
from .key_value import DirectoryStore, KeyValueStore, MemoryStore, TorchStore

__all__ = ["DirectoryStore", "Group", "KeyValueStore", "MemoryStore", "TorchStore"]

publish_classes(__name__)
