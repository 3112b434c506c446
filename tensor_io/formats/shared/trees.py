"""Reads other libraries' formats: a parser gives a tree with `Stored` leaves, and `TreeReader` does the rest.

Start with `TreeFormat`, at the end. Its `parse` makes leaves with `stored_raw`, or `stored_opaque` for what it cannot
read.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from filesystems.errors import DataLossError, InvalidArgumentError, NotFoundError, OpError, UnimplementedError
from filesystems.internal import Location, RandomAccessFile, described

from ...core import boxes, limits, structure
from ...core.boxes import Shape
from ...core.dtypes import DType
from ...core.structure import Path, Ref, Tree, Typed
from . import shard_names
from .base import Format
from .extras import extras_of_tree
from .reader import Extent, Listed, Piece, Reader, Spec, raw_spec

_MOST_KINDS = 50


class Stored(Ref):
    """A tensor in a parser's tree, whose place there gives it its name."""

    __slots__ = ("encoded", "fault", "listed", "pieces", "source", "spec")

    def __init__(
        self, spec: Spec, pieces: Sequence[Piece] = (), listed: Listed | None = None, fault: OpError | None = None
    ) -> None:
        super().__init__("")
        self.spec, self.pieces, self.listed = spec, pieces, listed
        self.fault = fault  # DATA_LOSS or NOT_FOUND if it is damaged; any other if it is sound, but beyond us
        self.encoded: Extent | None = None  # its bytes, if decoding them takes a package that may be missing
        self.source: object = None  # what it was made from, for a parser that must account for each such thing


class KindOfDict(dict[Any, Tree]):
    """A dict that a load gives as one of `core.kinds`. To a parser it is a dict like any other."""

    def __init__(self, items: dict[Any, Tree], kind: str, notes: Tree = None) -> None:
        super().__init__(items)
        self.kind, self.notes = kind, notes


def stored_raw(dtype: DType, shape: Shape, extent: Extent, **layout: Any) -> Stored:
    """Makes the leaf for a tensor that is one run of raw bytes.

    Raises DATA_LOSS if its size does not fit. `layout` has the other fields of `Piece`.
    """
    spec = raw_spec(dtype, shape)
    if spec.nbytes != extent.size:
        raise DataLossError(f"{extent.size} bytes are stored for a tensor of {dtype}{list(shape)}")
    return Stored(spec, [Piece(boxes.whole(shape), extent, **layout)])


def stored_opaque(kind: str, shape: Shape = (), nbytes: int = 0, fault: OpError | None = None) -> Stored:
    """Makes a leaf that is listed with the type `kind`, and has no values.

    A load that wants it fails, with its `fault` if it has one.
    """
    limits.element_count(shape, 1)
    return Stored(Spec(DType(kind, 0, None), shape, nbytes), fault=fault)


def stored_in(tree: Tree) -> list[Stored]:
    """Lists the tensors of a parser's tree."""
    return [each for each in structure.refs(tree) if isinstance(each, Stored)]


def limit_expansion(tensors: Iterable[Stored], file_size: int) -> None:
    """Gives a fault to each tensor that would take the total beyond what a file of this size may expand to.

    It is for a format in which a few bytes can claim to be many values, or many tensors.
    """
    room = most = limits.INFLATED_BYTES + limits.DEFLATE_RATIO * file_size
    for tensor in tensors:
        if tensor.spec.nbytes > room:
            tensor.fault = limits.LimitError(f"with it, the file's {file_size} bytes would expand beyond {most}")
        else:
            room -= tensor.spec.nbytes


def extra(module: str, name: str) -> Any:
    """Imports an optional package. If it is missing, raises UNIMPLEMENTED with advice to install the extra `name`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnimplementedError(f"it needs {module}: install tensorenv with its [{name}] extra") from error


@contextlib.contextmanager
def malformed_as_damage(what: str) -> Iterator[None]:
    """Turns a KeyError, a TypeError and the like into DATA_LOSS, which says that `what` is malformed.

    A parser within it can take a file's description of itself to have the usual form.
    """
    try:
        yield
    except OpError:
        raise
    except (AttributeError, ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise DataLossError(f"{what} is malformed: {type(error).__name__} {str(error)[:200]}") from error


class _Branch(dict[Any, Any]):
    def finished(self) -> Tree:
        nodes = {key: node.finished() if isinstance(node, _Branch) else node for key, node in self.items()}
        is_list = bool(nodes) and nodes.keys() == set(range(len(nodes)))
        return [nodes[n] for n in range(len(nodes))] if is_list else nodes


def nested(leaves: Iterable[tuple[Sequence[Any], Tree]]) -> Tree:
    """Builds a tree from paths and the values at their ends. Keys of 0, 1, 2 and so on make a list."""
    root = _Branch()
    for path, leaf in leaves:
        if not 0 < len(path) <= limits.NESTING:
            raise DataLossError(f"a value is nested {len(path)} deep")
        branch = root
        for key in path[:-1]:
            branch = branch.setdefault(key, _Branch())
            if not isinstance(branch, _Branch):
                break
        if not isinstance(branch, _Branch) or path[-1] in branch:
            raise DataLossError(f"two values have the place {structure.join(tuple(path))[:200]!r}")
        branch[path[-1]] = leaf
    return root.finished()


def file_below(directory: Location, path: str) -> Location:
    """Resolves a relative path that a checkpoint gives. Raises DATA_LOSS if it would leave `directory`."""
    parts = [part for part in path.split("/") if part not in ("", ".")]
    leaves = path.startswith("/") or any(
        part.rstrip(" ") == ".." or directory.syntax.module.splitdrive(part)[0] for part in parts
    )
    if leaves or not parts or any(sign in path for sign in ("\\", "\0", "::")):
        raise DataLossError(f"it names {path[:200]!r}, which is not a file within its own directory")
    return functools.reduce(Location.child, parts, directory)


def _as_loaded(tree: Tree) -> Tree:
    """Copies a parser's tree, with a `Typed` in place of each `KindOfDict`."""
    if isinstance(tree, Typed):
        return tree.holding(_as_loaded(tree.content))
    if isinstance(tree, dict):
        items = {key: _as_loaded(node) for key, node in tree.items()}
        return Typed(tree.kind, items, tree.notes) if isinstance(tree, KindOfDict) else items
    return type(tree)(map(_as_loaded, tree)) if isinstance(tree, list | tuple) else tree


class TreeReader(Reader):
    """The reader of a `TreeFormat`. A parser adds files and metadata to it, and `adopt` then fills its tables."""

    data_files: list[Location]

    def __init__(self, record: RandomAccessFile, format: TreeFormat) -> None:
        super().__init__(record)
        self.format, self.crc = format.name, format.crc
        self.metadata: dict[Any, Any] = {}  # plain values
        self.unbuilt: dict[str, None] = {}  # the kinds of object that are not in the tree
        self.omitted: dict[str, None] = {}  # and what else is not; neither holds a tensor
        self.incomplete: dict[str, dict[str | None, None]] = {}  # where the unbuilt were, by their two outermost keys
        self._framework = format.framework
        self._numbers = {record.location.path: 0}
        self._numbering = threading.Lock()

    def require_unchanged(self) -> None:
        """Checks nothing. Other libraries follow no rule that would let one file vouch for the others."""

    def name_for_copy(self, file: Location, name: str) -> str:
        if name != self.location.name or file.parent.path != self.record.location.parent.path:
            cause = "its index has its files' names: copy it into a directory, or its own with -r, or convert it"
            raise described(InvalidArgumentError(cause), "copy", self.location)
        return file.name

    def number_of(self, file: Location) -> int:
        """Gives a file's place in `data_files`, and adds it if it is new."""
        with self._numbering:
            if file.path not in self._numbers:
                self._numbers[file.path] = len(self.data_files)
                self.data_files.append(file)
            return self._numbers[file.path]

    def leave_out(self, name: str, why: str) -> None:
        """Notes, with a warning, that a part of the file is not in the tree.

        That is only for what holds no tensor. Whatever may hold one belongs in the tree, as `stored_opaque`.
        """
        self.left_out[name] = why
        self.notes.append(f"left out {name}: {why}")

    def adopt(self, tree: Tree) -> None:
        """Names each tensor of a parser's tree after its path, and fills the tables, the extras and the warnings."""
        found = list(self._tensors_in(tree))
        for path, tensor in found:
            tensor.name = structure.join(path)
        structure.make_distinct([tensor for _, tensor in found], {""})
        for _, tensor in found:
            self._add(tensor.name, tensor, has_others=len(found) > 1)
        is_flat = isinstance(tree, dict) and [*tree.items()] == [(tensor.name, tensor) for _, tensor in found]
        self.extras |= extras_of_tree(_as_loaded(tree), is_flat=is_flat)
        if self._framework and not is_flat:
            self.extras["framework"] = self._framework
        if self.incomplete:
            self.extras["incomplete"] = {outer: list(inner) for outer, inner in self.incomplete.items()}
        if self.metadata:
            self.extras["metadata"] = structure.encode(self.metadata)
        self.left_out |= dict.fromkeys(self.unbuilt, "no code from a file is run, so only its tensors are kept")
        self.left_out |= dict.fromkeys(self.omitted, "it holds no tensor")
        kinds = ", ".join(each[:200] for each in itertools.islice(self.unbuilt, _MOST_KINDS))
        more = f" and {len(self.unbuilt) - _MOST_KINDS} more" if len(self.unbuilt) > _MOST_KINDS else ""
        notes = [f"no code from a file is run, so all but the tensors is left out of {kinds}{more}"] if kinds else []
        notes += [f"left out {each}" for each in self.omitted]
        if notes:
            self.notes.append("; ".join(notes))

    def _tensors_in(self, tree: Tree) -> Iterable[tuple[Path, Stored]]:
        # A long key is stored once, and repeated in the name of every leaf below it.
        room = limits.INDEX_BYTES // 4
        for path, leaf in structure.leaves(tree):
            if (room := room - sum(map(len, map(str, path)))) < 0 or len(path) > limits.NESTING:
                raise limits.LimitError(f"its names are nested over {limits.NESTING} deep, or too long in all")
            if isinstance(leaf, Stored):
                yield path, leaf

    def _add(self, name: str, tensor: Stored, has_others: bool) -> None:
        self.specs[name] = tensor.spec
        if tensor.listed:
            self.listed[name] = tensor.listed
        if tensor.encoded:
            self.encoded[name] = tensor.encoded
        pieces = list(tensor.pieces)
        if len(pieces) == 1 and pieces[0].extent and pieces[0].is_plain:
            self.extents[name] = pieces[0].extent
        else:
            self.pieces[name] = pieces
        fault = tensor.fault
        if isinstance(fault, DataLossError | NotFoundError):
            self.broken[name] = described(type(fault)(f"tensor {name!r} is lost: {fault}"), "read", self.location)
        elif fault:
            advice = "; `names=` can select the others" if has_others else ""
            cause = type(fault)(f"tensor {name!r} cannot be read: {fault}{advice}")
            self.unreadable[name] = described(cause, "read", self.location)


class TreeFormat(Format):
    """A read-only format that needs `name`, `recognizes` and `parse`."""

    crc = Reader.crc
    framework: str | None = None  # whose tensors `into=` should make, where the template has none

    def parse(self, reader: TreeReader, number: int) -> Tree:
        """Gives what `reader.file(number)` holds, as dicts, lists and plain values, with a `Stored` per tensor.

        It may add to the reader's `metadata`, and call its `leave_out` and `number_of`.
        """
        raise NotImplementedError

    def open_file(self, file: RandomAccessFile) -> Reader:
        reader = TreeReader(file, self)
        reader.adopt(self.parse(reader, 0))
        whole = shard_names.set_of(file.location.name)
        if len(reader.data_files) == 1 and whole and shard_names.belongs_to(file.location, whole[0]):
            reader.note_one_shard(*whole)
        return reader
