"""Encodes and decodes the extras: the JSON that we add to every format, with the tree. See docs/formats.md."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator
from typing import Any, TypeAlias

from filesystems.errors import DataLossError, UnimplementedError

from ...core import kinds, limits, structure
from ...core.structure import Path, Tree, Typed

FORMAT_VERSION = 2  # extras have this as their "version" only if they need it; the rest are written as version 1
_WITH_PARTS = 3  # a reader of version 2 would take the header of a side file in "parts" for all of it

Extras: TypeAlias = dict[str, Any]


def encode_extras(extras: Extras) -> str:
    """Gives the extras as JSON text, with the version that a reader needs for them."""
    version = _WITH_PARTS if "parts" in extras else extras.get("version", 1)
    others = {key: value for key, value in extras.items() if key != "version"}
    return json.dumps({"version": version, **others}, separators=(",", ":"), allow_nan=False)


def parse_any_json(text: str | bytes | bytearray, what: str, **options: Any) -> Any:
    """Parses JSON. Raises DATA_LOSS, which names `what`, if it is not valid."""
    try:
        return json.loads(text, **options)
    except (ValueError, TypeError, RecursionError) as error:
        raise DataLossError(f"{what} is not valid JSON: {error}") from error


def parse_json(text: str | bytes | bytearray, what: str, **options: Any) -> dict[str, Any]:
    """Parses JSON that must be an object. Raises DATA_LOSS, which names `what`, for anything else."""
    parsed = parse_any_json(text, what, **options)
    if not isinstance(parsed, dict):
        raise DataLossError(f"{what} is not a JSON object")
    return parsed


def decode_extras(text: str | bytes) -> Extras:
    """Parses stored extras. Raises UNIMPLEMENTED if they are of a later version than this code knows."""
    extras = parse_json(text, "the text of its tensorenv extras")
    version = extras.pop("version", None)
    if type(version) is not int:
        raise DataLossError("its tensorenv extras have no version")
    if version > _WITH_PARTS:
        raise UnimplementedError(f"it has format version {version}, from a later tensorenv: upgrade to read it")
    return extras | {"version": FORMAT_VERSION} if version > 1 else extras  # which a copy without "parts" has


def types_in(node: Tree, path: Path = ()) -> Iterator[tuple[Path, Typed]]:
    """Yields each typed node of a tree, with its path; an outer one first."""
    if isinstance(node, Typed):
        yield path, node
        yield from types_in(node.content, path)
    elif isinstance(node, dict | list | tuple):
        for key, item in structure.children(node) or ():
            yield from types_in(item, (*path, key))


def extras_of_tree(tree: Tree, *, is_flat: bool = False) -> Extras:
    """Gives the extras that describe a tree: its structure, unless it is flat, and its types.

    The types stand apart from the structure, which a reader of version 1 would refuse with them in it.
    """
    extras: Extras = {} if is_flat else {"structure": structure.encode(tree)}
    if found := list(types_in(tree)):
        extras["types"] = [structure.encode([list(path), node.kind, node.notes]) for path, node in found]
    if any(node.kind not in kinds.HARMLESS_TO_IGNORE for _, node in found):
        extras["version"] = FORMAT_VERSION
    return extras


def with_types(tree: Tree, extras: Extras) -> Tree:
    """Gives the tree with a `Typed` around each node for which the extras have a type."""
    if "types" not in extras:
        return tree
    types: dict[Path, list[Typed]] = {}

    def typed(node: Tree, path: Path, depth: int) -> Tree:
        layers = types.get(path, [])
        if (depth := depth + len(layers)) > 2 * limits.NESTING:
            raise ValueError("they are nested too deep")
        if isinstance(node, dict):
            node = {key: typed(item, (*path, key), depth + 1) for key, item in node.items()}
        elif isinstance(node, list | tuple):
            node = type(node)(typed(item, (*path, key), depth + 1) for key, item in enumerate(node))
        for layer in reversed(layers):
            node = layer.holding(node)
        return node

    try:
        for entry in extras["types"]:
            path, kind, notes = structure.decode(entry)
            if not isinstance(kind, str) or structure.refs(notes):
                raise ValueError("one has no name, or a tensor in its notes")
            types.setdefault(tuple(path), []).append(Typed(kind, None, notes))
        return typed(tree, (), 0)
    except (TypeError, ValueError) as error:
        raise DataLossError(f"the stored types are malformed: {error}") from error


def why_no_file_names(names: Collection[Any]) -> str | None:
    """Says why these cannot be the names of side files, or gives None if they can.

    Side files are written out under their names, which must therefore stay within a directory, on any system.
    """
    for name in names:
        parts = name.split("/") if isinstance(name, str) else [""]
        if any(part.rstrip(" ") in ("", ".", "..") or re.search(r"[\\\0]|::|^[A-Za-z]:", part) for part in parts):
            return f"{name!r:.200} is not a relative name such as 'config.json' or 'tokenizer/vocab.txt'"
        if any("/".join(parts[:count]) in names for count in range(1, len(parts))):
            return f"{name!r:.200} lies below another file"
    return None
