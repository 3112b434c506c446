"""Opens shards in other libraries' formats, listed by a `weight_map`: as on the Hub, or as Keras writes them."""

from __future__ import annotations

import contextlib
import functools

from filesystems.errors import DataLossError, InvalidArgumentError, NotFoundError, OpError, UnimplementedError
from filesystems.internal import RandomAccessFile, described, parallel

from ...core import limits, structure
from ...core.structure import Tree
from ..shared import file_types, shard_names
from ..shared.base import START_BYTES
from ..shared.extras import parse_json
from ..shared.reader import Reader, read_whole
from ..shared.trees import Stored, TreeFormat, TreeReader, file_below, malformed_as_damage, stored_opaque
from . import flax, keras, pytorch

_BY_SUFFIX: dict[str, TreeFormat] = {
    suffix: format for format in (pytorch.FORMAT, flax.FORMAT, keras.FORMAT) for suffix in format.usual_suffixes
}


def format_of(shard: str) -> TreeFormat | None:
    """Gives a shard's format, going by its suffix; None unless that is one of torch's, Flax's or Keras's."""
    return next((format for suffix, format in _BY_SUFFIX.items() if shard.endswith(suffix)), None)


def _parse_shard(reader: TreeReader, format: TreeFormat, number: int) -> Tree:
    """Gives a shard's tree, or an error in its place if the shard is missing or damaged."""
    try:
        file = reader.file(number)
        if not format.recognizes(bytes(file.read(0, START_BYTES)), file):
            raise DataLossError(file_types.placeholder_in(file) or f"it is no {format.name} file")
        tree = format.parse(reader, number)
        if not isinstance(tree, dict):
            raise DataLossError("it holds no names")
        return tree
    except NotFoundError:
        return NotFoundError(f"{reader.data_files[number].name}: {reader.missing_shard(number)}")
    except DataLossError as error:
        return DataLossError(f"{reader.data_files[number].name}: {error}")
    except OpError as error:
        raise described(error, "open", reader.data_files[number])  # noqa: B904


def _at_home(tree: Tree, file: str, homes: dict[str, list[str]], path: structure.Path = ()) -> Tree:
    """Gives a shard's tree without what the index says is in another shard."""
    return {
        key: _at_home(node, file, homes, (*path, key)) if isinstance(node, dict) else node
        for key, node in tree.items()
        if isinstance(node, dict) or file in homes.get(structure.join((*path, key)), [file])
    }


def _unlisted_in(shard: Tree, homes: dict[str, list[str]]) -> list[str]:
    paths = [path for path, leaf in structure.leaves(shard) if isinstance(leaf, Stored)]
    return [structure.join(path) for path in paths if structure.join(path) not in homes and path[0] not in homes]


def _sizes_in(tree: Tree) -> dict[str, int]:
    return {structure.join(path): leaf.spec.nbytes for path, leaf in structure.leaves(tree) if isinstance(leaf, Stored)}


def _omitted_neighbours(
    reader: TreeReader, format: TreeFormat, files: list[str], tree: Tree, metadata: object
) -> list[str]:
    omitted, listed = [], _sizes_in(tree)
    for neighbour in shard_names.neighbours_of(files, reader.record.location):
        # One that cannot be read is not known to be of this set.
        with contextlib.suppress(DataLossError, InvalidArgumentError, UnimplementedError):
            reader.folder.require_inside(neighbour)
            with TreeReader(RandomAccessFile(neighbour), format) as apart:
                held = _sizes_in(_parse_shard(apart, format, 0))
            if shard_names.are_omitted(held, listed, sum(listed.values()), metadata):
                omitted.append(neighbour.name)
    return omitted


def open_set(record: RandomAccessFile) -> Reader:
    """Opens a set by its index, and joins its shards' trees. A lost shard fails only the reads that need it."""
    with malformed_as_damage("its weight_map"):
        index = parse_json(read_whole(record, limits.HEADER_BYTES), "the index")
        listed = index["weight_map"]
        homes = {name: [files] if isinstance(files, str) else list(files) for name, files in listed.items()}
        files = sorted({file for each in homes.values() for file in each})
        [format, *others] = set(map(format_of, files))
    if format is None or others:
        raise InvalidArgumentError(f"it lists shards such as {files[0]}, in no one format that tensorenv reads")
    reader = TreeReader(record, format)
    reader.location = record.location.sibling(record.location.name.removesuffix(".index.json"))
    numbers = [reader.number_of(file_below(record.location.parent, file)) for file in files]
    parse = functools.partial(_parse_shard, reader, format)
    shards = dict(zip(files, parallel.mapped(parse, numbers, parallel.for_requests(record.location)), strict=True))
    trees = (_at_home(shard, file, homes) for file, shard in shards.items() if isinstance(shard, dict))
    tree: dict[str, Tree] = functools.reduce(structure.merge, trees, {})
    present = {structure.join(path) for path, _ in structure.leaves(tree)} | tree.keys()
    for name, each in homes.items():
        fault = next((shards[file] for file in each if isinstance(shards[file], OpError)), None)
        if not fault and name not in present and format is not keras.FORMAT:  # whose index names no tensors
            fault = DataLossError(f"{', '.join(each)} does not hold it")
        if fault:
            tree[name] = stored_opaque("lost", fault=fault)
    omitted_shards = shard_names.gaps_among(files) or _omitted_neighbours(
        reader, format, files, tree, index.get("metadata")
    )
    reader.adopt(tree | {file: stored_opaque("unlisted") for file in omitted_shards} if omitted_shards else tree)
    for file in omitted_shards:
        reader.add_unlisted_shard(file)
    if format is not keras.FORMAT:
        for file, shard in shards.items():
            for name in _unlisted_in(shard, homes):  # they load, as in the library that wrote them, but `verify` tells
                reader.note_unlisted(name, file)
    return reader
