"""Writes the object graph, by which `tf.train.Checkpoint` matches tensors to variables, and translates its keys."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from filesystems.errors import InvalidArgumentError
from filesystems.internal import protobuf

from .messages import encode_name

GRAPH_NAME = "_CHECKPOINTABLE_OBJECT_GRAPH"
_ATTRIBUTES = "/.ATTRIBUTES/"
_VALUE = "VARIABLE_VALUE"
_SLOT = "/.OPTIMIZER_SLOT/"


def key_for(path: Sequence[str]) -> str:
    """Gives the key under which `tf.train.Checkpoint` stores the variable at this path of attributes."""
    return "/".join(part.replace(".", "..").replace("/", ".S") for part in path) + _ATTRIBUTES + _VALUE


def encode_graph(paths: Iterable[Sequence[str]]) -> bytes:
    """Encodes an object graph that has a variable at each of these paths."""
    nodes: list[dict[str, int]] = [{}]
    keys: dict[int, str] = {}
    for path in paths:
        at = 0
        for part in path:
            if part not in nodes[at]:
                nodes[at][part] = len(nodes)
                nodes.append({})
            at = nodes[at][part]
        if at in keys:
            raise InvalidArgumentError(f"two tensors would be the same variable, {'/'.join(path)!r}")
        keys[at] = key_for(path)

    def encode_node(number: int) -> bytes:
        children = (
            protobuf.number_field(1, to) + protobuf.bytes_field(2, encode_name(name))
            for name, to in nodes[number].items()
        )
        encoded = b"".join(protobuf.bytes_field(1, child) for child in children)
        if number in keys:
            encoded += protobuf.bytes_field(
                2, protobuf.bytes_field(1, _VALUE.encode()) + protobuf.bytes_field(3, encode_name(keys[number]))
            )
        return encoded

    return b"".join(protobuf.bytes_field(1, encode_node(number)) for number in range(len(nodes)))


def _plain(key: str) -> str:
    path, marker, attribute = key.rpartition(_ATTRIBUTES)
    if not marker:
        return key
    variable, _, slot = path.partition(_SLOT)
    name = re.sub(
        r"\.([.S])", lambda escape: "/" if escape[1] == "S" else ".", f"{slot}/{variable}" if slot else variable
    )
    return name if attribute == _VALUE else f"{name}/{attribute}"


def plain_names(keys: Iterable[str], optimizer_slots: bool) -> dict[str, str]:
    """Maps a plain name, without TensorFlow's suffix and escapes, to each stored key.

    A key whose plain name is taken keeps its own. The graph is left out, and so are an optimizer's slots unless
    `optimizer_slots` is set.
    """
    kept = [key for key in keys if key != GRAPH_NAME and (optimizer_slots or _SLOT not in key)]
    stored = set(kept)
    names: dict[str, str] = {}
    for key in kept:
        name = _plain(key)
        names[key if name in names or name in stored else name] = key
    return names
