"""Reads an open checkpoint's side files, and the tensors in those that are a model's weights.

A Trainer's step is a folder with no state beside it, so the folder's weights count as the checkpoint's tensors. A save
takes such a file apart where it can: see `write.side_files`. One that is stored whole is parsed here, in place.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from filesystems.errors import DataLossError, InvalidArgumentError, OpError, UnimplementedError
from filesystems.internal import BackendReader, FileStat, RandomAccessFile, as_bytes, described, parallel

from .. import formats
from ..core import boxes, dtypes
from ..core.dtypes import Array
from ..core.limits import LimitError
from ..formats import safetensors
from ..formats.safetensors.header import read_header
from ..formats.safetensors.reader import layout_of
from ..formats.shared import model_folder
from ..formats.shared.blocks import LARGEST_UNDIVIDED
from ..formats.shared.extras import Extras, why_no_file_names
from ..formats.shared.reader import Extent, Piece, Reader, Spec
from . import assembly, streaming


class WeightFile(NamedTuple):
    """A side file whose tensors are in the reader's tables."""

    keys: dict[str, str]  # of each tensor, in the order of their bytes
    header_size: int | None  # the bytes before them, if the file is just that and they


class _Content(NamedTuple):
    """What was found in a file that is stored whole."""

    tensors: dict[str, tuple[Spec, Piece]]
    header_size: int | None


class SideFiles(Mapping[str, str]):
    """Maps each side file's name to its key, and reads the files.

    The tensor of that key holds all of the file, or only its header if its tensors are stored as its `parts`.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._keys: dict[str, str] = reader.extras.get("files", {})
        self.parts: dict[str, list[str]] = reader.extras.get("parts", {})
        self.weights: dict[str, WeightFile] = {}  # those that have been looked into
        if not self._is_well_formed():
            raise described(DataLossError("its list of side files is malformed"), "open", reader.location)

    def _is_well_formed(self) -> bool:
        reader, files, parts = self._reader, self._keys, self.parts

        def is_bytes(key: Any) -> bool:
            reader.describe([key] if isinstance(key, str) else [])
            spec = reader.specs.get(key) if isinstance(key, str) else None
            return (spec.dtype, len(spec.shape)) == (dtypes.named("uint8"), 1) if spec else str(key) in reader.broken

        def are_stored(keys: Any) -> bool:
            stored = reader.names()
            return isinstance(keys, list) and all(isinstance(key, str) and key in stored for key in keys)

        return (
            isinstance(files, dict)
            and all(map(is_bytes, files.values()))
            and not why_no_file_names(files)
            and isinstance(parts, dict)
            and all(name in files and are_stored(keys) for name, keys in parts.items())
        )

    def __getitem__(self, name: str) -> str:
        return self._keys[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    # Their bytes

    def _keys_of(self, name: str) -> list[str]:
        """The keys of the tensors that make up a file, in order. It raises if one of them is broken."""
        keys = [self._keys[name], *self.parts.get(name, ())]
        self._reader.describe(keys)
        for key in keys:
            if key in self._reader.broken:
                raise self._reader.broken[key]
        return keys

    def size(self, name: str) -> int:
        """A file's length in bytes."""
        return sum(self._reader.specs[key].nbytes for key in self._keys_of(name))

    def read(self, name: str, verify: bool = True) -> bytes:
        """Reads a whole file."""
        keys = self._keys_of(name)
        specs, data = self._reader.specs, np.empty(self.size(name), np.uint8)
        assembly.require_readable(self._reader, [(key, None) for key in keys])
        parts = np.split(data, np.cumsum([specs[key].nbytes for key in keys[:-1]], dtype=int))
        outs = (
            part.view(specs[key].dtype.storage).reshape(specs[key].shape) for key, part in zip(keys, parts, strict=True)
        )
        assembly.fill(self._reader, map(assembly.Request, keys, itertools.repeat(None), outs), verify)
        return data.tobytes()

    def streams(self, names: Iterable[str]) -> dict[str, Iterator[Array]]:
        """The verified bytes of each, in bounded memory. Small files share requests, if they are taken in order."""
        keys = {name: self._keys_of(name) for name in names}
        streams = streaming.Streams(self._reader, itertools.chain.from_iterable(keys.values()))

        def chunks(name: str) -> Iterator[Array]:
            for key in keys[name]:
                yield from (chunk.reshape(-1).view("u1") for chunk in streams.chunks(key) if chunk.size)

        return {name: chunks(name) for name in keys}

    def header(self, name: str) -> Array:
        """Reads the bytes before the tensors, of a file that is among `weights`."""
        return assembly.read_new(self._reader, self[name], (range(self.weights[name].header_size or 0),), verify=True)

    def extras_of_adapter(self) -> Extras:
        """The extras in the file of the folder's adapter. One that was exported has some, and most have none."""
        if not (found := self.weights.get(model_folder.ADAPTER)) or not found.header_size:
            return {}
        header = _StoredFile(self._reader, self[model_folder.ADAPTER], found.header_size, verify=True)
        return read_header(RandomAccessFile(self._reader.record.location, reader=header), 0).extras

    # Their tensors

    def of_tensors(self) -> set[str]:
        """The files that say nothing beyond their tensors: the folder's own `weights`, and their index."""
        records = (model_folder.record_among(self, each) for each in (model_folder.MODELS, model_folder.ADAPTERS))
        own = set(filter(model_folder.is_own_weights, self.weights))
        return own.union(filter(None, records)) if own else own

    def show_weights(self) -> None:
        """If the checkpoint has no state, makes the weights of its folder its tensors, under their own names."""
        for name, keys in self.parts.items():
            self._reader.describe([self[name]])
            header = self._reader.specs.get(self[name])
            self.weights[name] = WeightFile(dict(zip(keys, keys, strict=True)), header.nbytes if header else None)
        if self and "structure" not in self._reader.extras and len(self._reader.names()) == len(set(self.values())):
            self.find_own_weights(under_own_names=True)

    def find_own_weights(self, *, under_own_names: bool = False) -> dict[str, str]:
        """The key of each tensor of the folder's model and adapter. It has none unless all of them can be read."""
        if not self.weights and (names := model_folder.weight_files(self, self.read)):
            found = parallel.mapped(self._parse, names, parallel.for_requests(self._reader.location))
            contents = {name: each for name, each in zip(names, found, strict=True) if isinstance(each, _Content)}
            tensors = [*self._reader.names()] if under_own_names else []
            tensors += [tensor for each in contents.values() for tensor in each.tensors]
            if len(contents) == len(names) and len(set(tensors)) == len(tensors):
                for name, content in contents.items():
                    self._add(name, content, "" if under_own_names else f"{self[name]}/")
        own = (file for name, file in self.weights.items() if model_folder.is_own_weights(name))
        return {tensor: key for file in own for tensor, key in file.keys.items()}

    def find_other_weights(self) -> dict[str, str]:
        """Adds the tensors of every other file that may hold weights. Gives those that it cannot read, and why."""
        unread = {}
        for name in filter(model_folder.may_hold_weights, self.keys() - self.weights.keys()):
            if isinstance(found := self._parse(name), _Content):
                self._add(name, found, f"{self[name]}/")
            else:
                unread[name] = f"the tensors in its side file {name!r} cannot be read: {found.message}"
        return unread

    def _add(self, name: str, content: _Content, prefix: str) -> None:
        for tensor, (spec, piece) in content.tensors.items():
            self._reader.specs[prefix + tensor], self._reader.pieces[prefix + tensor] = spec, [piece]
        self.weights[name] = WeightFile({tensor: prefix + tensor for tensor in content.tensors}, content.header_size)

    def _parse(self, name: str) -> _Content | OpError:
        """Finds the tensors in a file that is stored whole.

        If it is intact but no set of plain tensors, the error is given back. Damage raises.
        """
        reader, [key] = self._reader, self._keys_of(name)
        pieces = reader.pieces_of(key)
        if len(pieces) != 1 or not (run := pieces[0].found.extent):
            return UnimplementedError("the file is compressed")
        # A large one without CRCs for its blocks is read unverified, or listing it would take reading it all. The
        # first read of any of its tensors does that.
        verify = run in reader.block_crcs or run.size <= LARGEST_UNDIVIDED
        file = RandomAccessFile(reader.record.location, reader=_StoredFile(reader, key, run.size, verify))
        try:
            return _content_of(file, run)
        except (DataLossError, InvalidArgumentError, UnimplementedError, LimitError) as error:
            streaming.check(reader, key)
            return error


class _StoredFile(BackendReader):
    """The first `size` bytes of a side file, for a parser."""

    def __init__(self, reader: Reader, key: str, size: int, verify: bool) -> None:
        self._read = functools.partial(assembly.read_new, reader, key, verify=verify)
        self.stat = FileStat(size, 0, False)

    def read_into(self, offset: int, buffer: memoryview) -> int:
        if wanted := range(offset, min(offset + len(buffer), self.stat.length)):
            buffer[: len(wanted)] = as_bytes(self._read((wanted,)))
        return len(wanted)


def _content_of(file: RandomAccessFile, run: Extent) -> _Content:
    """Where the tensors of a file lie in the checkpoint. The file's checksum is theirs."""

    def placed(piece: Piece) -> Piece:
        if (extent := piece.extent) is None:
            raise UnimplementedError("its tensors are compressed")
        return piece._replace(extent=Extent(run.file, run.offset + extent.offset, extent.size), within=run)

    if formats.by_content(file) is safetensors.FORMAT:
        size, tensors = layout_of(file)
        pieces = {name: (spec, Piece(boxes.whole(spec.shape), extent)) for name, (spec, extent) in tensors.items()}
        return _Content({name: (spec, placed(piece)) for name, (spec, piece) in pieces.items()}, size)
    with formats.open_record(file, None) as inner:
        is_flat = "structure" not in inner.extras and all(len(inner.pieces_of(name)) == 1 for name in inner.specs)
        if not is_flat or inner.broken or inner.unreadable or len(inner.data_files) > 1:
            raise UnimplementedError("it is no state dict of plain tensors")
        return _Content(
            {name: (inner.specs[name], placed(inner.pieces_of(name)[0].found)) for name in inner.specs}, None
        )
