"""Takes a nested state apart into named leaves, and stores the tree that puts it together again.

A tree is the state with each array replaced by a `Ref`, and each container by a plain dict, list or tuple.
Where that loses a type, a `Typed` around the node names it.
"""

from __future__ import annotations

import base64
import copy
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from filesystems.errors import DataLossError, InvalidArgumentError

from . import limits
from .dtypes import Array

Path: TypeAlias = tuple[Any, ...]  # keys, which are plain values or tuples of them
Tree: TypeAlias = Any

PLAIN_TYPES = (type(None), bool, int, float, str, bytes)
ABSENT: Any = object()  # in place of a node that is not there, as None is a value
_BARE_ARRAY_NAME = "value"
_NEVER_OPENED = frozenset({*PLAIN_TYPES, dict, list, tuple, np.ndarray})


class Ref:
    """Stands for a tensor.

    `text` is the NumPy dtype, or "str", that a string tensor was made from. `origin` is its framework, in a state
    that mixes several.
    """

    __slots__ = ("name", "origin", "text")

    def __init__(self, name: str, text: str | None = None, origin: str | None = None) -> None:
        self.name = name
        self.text = text
        self.origin = origin


class Typed:
    """A node that keeps its type.

    `content` is the state of an object of this `kind`. `notes` are plain values that the kind needs besides.
    """

    __slots__ = ("content", "kind", "notes")

    def __init__(self, kind: str, content: Tree, notes: Tree = None) -> None:
        self.kind = kind
        self.content = content
        self.notes = notes

    def holding(self, content: Tree) -> Typed:
        """Gives a node of the same kind and notes, with other content."""
        return Typed(self.kind, content, self.notes)


def bare(node: Tree) -> Tree:
    """Gives a node's content, without any `Typed` around it."""
    while isinstance(node, Typed):
        node = node.content
    return node


def within(node: Tree, content: Tree) -> Tree:
    """Wraps `content` in the same types as `node` is wrapped in."""
    return node.holding(within(node.content, content)) if isinstance(node, Typed) else content


def child(node: Tree, key: Any) -> Tree:
    """Gives a node's child under a key or an index, or `ABSENT`."""
    node = bare(node)
    if isinstance(node, dict):
        return node.get(key, ABSENT)
    return node[key] if isinstance(node, list | tuple) and type(key) is int and 0 <= key < len(node) else ABSENT


def join(path: Path) -> str:
    """Gives the tensor name for a path: its keys with slashes between them, or "value" for the empty path."""
    return "/".join(map(str, path)) if path else _BARE_ARRAY_NAME


def is_plain(value: object) -> bool:
    """Tells whether a value is None, a bool, an int, a float, text or bytes. NumPy's scalars are not plain."""
    return isinstance(value, PLAIN_TYPES) and not isinstance(value, np.generic)


def plain_scalar(value: Any) -> Any:
    """Converts a NumPy number or text to Python's. Anything else, such as a time, stays as it is."""
    return value.item() if isinstance(value, np.generic) and value.dtype.kind in "biufcSU" else value


def has_fields(value: object) -> bool:
    """Tells whether a value is a named tuple or a dataclass, which is stored as the dict of its fields."""
    return hasattr(value, "_fields") if isinstance(value, tuple) else dataclasses.is_dataclass(type(value))


def children(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Gives a container's keys and values; None for a leaf."""
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple):
        return zip(value._fields, value, strict=True) if has_fields(value) else enumerate(value)  # type: ignore[union-attr]
    if has_fields(value):  # flax marks functions and settings as not being state
        fields = [field.name for field in dataclasses.fields(value) if field.metadata.get("pytree_node", True)]
        return [(name, getattr(value, name)) for name in fields]
    return None


def rebuilt(container: Any, items: dict[Any, Any]) -> Any:
    """Makes a container of the same type, with these children."""
    if isinstance(container, tuple | list):
        return type(container)(*items.values()) if has_fields(container) else type(container)(items.values())
    if dataclasses.is_dataclass(container):
        result = copy.copy(container)
        for name, value in items.items():
            object.__setattr__(result, name, value)  # which a frozen one allows too
        return result
    if not isinstance(container, dict):
        return type(container)(items)
    mapping = copy.copy(container)  # with its attributes, such as a defaultdict's factory
    attributes = getattr(container, "__dict__", {})
    if attributes is container:  # its items are its attributes
        object.__setattr__(mapping, "__dict__", mapping)
    for key, value in items.items():
        # The attribute may be another name for the item. Two plain values can also be one object by chance.
        is_meant = not is_plain(value) or type(container).__setattr__ is not dict.__setattr__
        if attributes.get(key, ABSENT) is dict.get(container, key) and is_meant:
            vars(mapping)[key] = value
        mapping[key] = value
    return mapping


def take_apart(
    value: Any,
    leaf: Callable[[Path, Any], Any],
    open_up: Callable[[Path, Any], Any] = lambda path, value: value,
    path: Path = (),
    depth: int = 0,
) -> Tree:
    """Turns a state into a tree.

    `leaf(path, value)` gives the tree's node for whatever is neither a container nor a plain value.

    Before that, `open_up(path, value)` may give an object's state in its place, within a `Typed` or not.
    """
    if len(path) > limits.NESTING or depth > 2 * limits.NESTING:
        raise InvalidArgumentError(f"{join(path[:5])!r}... is nested over {limits.NESTING} deep, or contains itself")
    if type(value) not in _NEVER_OPENED and (state := open_up(path, value)) is not value:
        return within(state, take_apart(bare(state), leaf, open_up, path, depth + 1))
    if is_plain(value):
        return value
    if type(value) is np.ndarray or (items := children(value)) is None:
        return leaf(path, value)
    if isinstance(value, list | tuple) and not has_fields(value):
        nodes = [take_apart(item, leaf, open_up, (*path, key), depth + 1) for key, item in items]
        return nodes if isinstance(value, list) else tuple(nodes)
    tree = {}
    for key, item in items:
        key = key.item() if isinstance(key, np.generic) else key
        if not (is_plain(key) or (type(key) is tuple and all(map(is_plain, key)))):
            raise InvalidArgumentError(f"the key {key!r} in {join(path) if path else 'the state'!r} is not plain")
        tree[key] = take_apart(item, leaf, open_up, (*path, key), depth + 1)
    return tree


def leaves(tree: Tree, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yields each ref and plain value of a tree, with its path."""
    if isinstance(tree, dict | list | tuple):
        for key, node in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves(node, (*path, key))
    elif isinstance(tree, Typed):
        yield from leaves(tree.content, path)
    else:
        yield path, tree


def refs(tree: Tree) -> list[Ref]:
    """Lists the refs of a tree, in its order."""
    return [leaf for _, leaf in leaves(tree) if isinstance(leaf, Ref)]


def put_together(
    tree: Tree, value_of: Callable[[Any], Any], revive: Callable[[Typed, Any], Any] = Typed.holding
) -> Any:
    """Copies a tree, with `value_of(leaf)` for each leaf that is not plain.

    Each `Typed` node becomes `revive(node, its content)`.
    """
    if isinstance(tree, dict):
        return {key: put_together(node, value_of, revive) for key, node in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(put_together(node, value_of, revive) for node in tree)
    if isinstance(tree, Typed):
        return revive(tree, put_together(tree.content, value_of, revive))
    return tree if is_plain(tree) else value_of(tree)


def make_distinct(refs: list[Ref], reserved: Iterable[str]) -> None:
    """Renames refs in place, so that all their names differ.

    A name that is reserved, or that an earlier leaf has, gets `~2`, `~3` and so on. No other name changes.
    """
    used = set(reserved)
    natural = {ref.name for ref in refs}
    for ref in refs:
        if ref.name in used:
            number = 2
            while (name := f"{ref.name}~{number}") in used or name in natural:
                number += 1
            ref.name = name
        used.add(ref.name)


def merge(first: Tree, second: Tree) -> Tree:
    """Gives the union of two writers' trees. Where both have a value, the first's stays. It may change `first`."""
    if isinstance(first, Typed):
        if isinstance(second, Typed) and first.kind == second.kind:
            return Typed(first.kind, merge(first.content, second.content), merge(first.notes, second.notes))
        return first.holding(merge(first.content, second))
    if isinstance(second, Typed) and first is not None:
        return merge(first, second.content)
    if isinstance(first, dict) and isinstance(second, dict):
        for key, node in second.items():
            first[key] = merge(first[key], node) if key in first else node
    elif isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return type(first)([*map(merge, first, second), *first[len(second) :], *second[len(first) :]])
    return second if first is None else first


def encode(tree: Tree) -> Any:
    """Converts a tree to JSON values, without its types."""
    if type(tree) is str:
        return tree
    if isinstance(tree, Ref):
        fields = {"tensor": tree.name, "text": tree.text, "from": tree.origin}
        return {key: value for key, value in fields.items() if value is not None}
    if isinstance(tree, dict):
        return {"dict": [[encode(key), encode(node)] for key, node in tree.items()]}
    if isinstance(tree, list | tuple):
        return list(map(encode, tree)) if isinstance(tree, list) else {"tuple": list(map(encode, tree))}
    if isinstance(tree, Typed):
        return encode(tree.content)
    if isinstance(tree, bytes):
        return {"bytes": base64.b64encode(tree).decode()}
    if isinstance(tree, float) and not math.isfinite(tree):
        return {"float": repr(float(tree))}
    if isinstance(tree, int) and tree.bit_length() > 63:
        return {"int": hex(tree)}
    return tree


def _decode(node: Any, depth: int) -> Tree:
    if depth > limits.NESTING:
        raise ValueError(f"it is nested over {limits.NESTING} deep")
    if isinstance(node, list):
        return [_decode(item, depth + 1) for item in node]
    if not isinstance(node, dict):
        return node
    if isinstance(node.get("tensor"), str):
        if node.get("text", "str") != "str" and np.dtype(node["text"]).kind not in "SUT":
            raise ValueError(f"{node['text']!r} is not a text type")
        return Ref(node["tensor"], node.get("text"), node.get("from"))
    [(kind, content)] = node.items()
    if kind == "dict":
        return {_decode(key, depth): _decode(item, depth + 1) for key, item in content}
    if kind == "tuple":
        return tuple(_decode(item, depth + 1) for item in content)
    scalars: dict[str, Callable[[Any], Any]] = {
        "bytes": base64.b64decode,
        "float": float,
        "int": lambda text: int(text, 16),
    }
    return scalars[kind](content)


def decode(node: Any) -> Tree:
    """Converts the JSON values that `encode` gave back to a tree. Raises DATA_LOSS if they are malformed."""
    try:
        return _decode(node, 0)
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise DataLossError(f"the stored structure is malformed: {error}") from error


def encode_plain(mapping: Mapping[Any, Any]) -> Any:
    """Encodes a dict of metadata. Raises INVALID_ARGUMENT if it holds an array, or anything else that is not plain."""

    def scalar(path: Path, value: Any) -> Any:
        if isinstance(value, np.generic) and is_plain(value.item()):
            return value.item()
        raise InvalidArgumentError(f"metadata {join(path)!r} is a {type(value).__name__}, not a plain value")

    if not isinstance(mapping, Mapping):
        raise InvalidArgumentError(f"metadata must be a dict, not {type(mapping).__name__}")
    return encode(take_apart(mapping, scalar))


def decode_plain(node: Any) -> dict[Any, Any]:
    """Decodes a dict of metadata. Raises DATA_LOSS if it is no dict, or refers to a tensor."""
    mapping = decode(node)
    if not isinstance(mapping, dict) or refs(mapping):
        raise DataLossError("the stored metadata is malformed")
    return mapping


def restore_text(strings: Array, text: str | None) -> Array:
    """Converts a loaded string tensor back to the type that it was saved from, which `Ref.text` names."""
    if text is None or strings.dtype != object:
        return strings
    items = strings.ravel().tolist()
    if "S" not in text:
        items = [item.decode("utf-8", "surrogatepass") for item in items]
    return np.array(items, object if text == "str" else text).reshape(strings.shape)
