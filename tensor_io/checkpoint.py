"""`open`, and the lazy mapping that it returns."""

from __future__ import annotations

import functools
import html
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

from filesystems.errors import DataLossError, InvalidArgumentError, NotFoundError
from filesystems.failures import reporting
from filesystems.location import Location
from filesystems.paths import PathArg

from . import assembly, boxes, frameworks, object_graph, structure
from .finding import open_reader
from .formats.base import Reader
from .progress import Meter, Progress
from .sizes import format_size
from .structure import Ref, Tree

Selector: TypeAlias = str | re.Pattern[str] | Callable[[str], object]
Names: TypeAlias = Selector | Iterable[Selector] | None

_ROWS_IN_NOTEBOOK = 50


class UnknownNameError(NotFoundError, KeyError):
    pass


class TensorInfo(NamedTuple):
    name: str
    dtype: str  # TensorFlow's name, such as "float32"
    shape: tuple[int, ...]
    nbytes: int


class Checkpoint(Mapping[str, Any]):
    """A checkpoint's tensors by name. Each is read when it is asked for, every time."""

    def __init__(
        self,
        reader: Reader,
        framework: str = "numpy",
        verify: bool = True,
        mmap: bool = False,
        plain_names: bool = False,
        optimizer_slots: bool = True,
    ) -> None:
        self._reader = reader
        self._framework = frameworks.named(framework)
        self._verify = verify
        self._maps: dict[int, memoryview | None] | None = {} if mmap else None
        # The stored name for each name that is shown.
        self._stored: dict[str, str] = (
            object_graph.plain_names(reader.specs, optimizer_slots)
            if plain_names
            else dict(zip(reader.specs, reader.specs, strict=True))
        )

    @property
    def path(self) -> str:
        """What the path that was given came to, such as the latest prefix of a run."""
        return str(self._reader.location)

    @property
    def format(self) -> str:
        return self._reader.format

    @property
    def metadata(self) -> dict[Any, Any]:
        with reporting("read", self._reader.location):
            return structure.decode_plain(self._reader.extras.get("metadata", {"dict": []}))

    def __len__(self) -> int:
        return len(self._stored)

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __contains__(self, name: object) -> bool:
        return name in self._stored

    def __getitem__(self, name: str) -> Any:
        return self._load([self._stored_name(name)])[0]

    def _stored_name(self, name: str) -> str:
        if name in self._stored:
            return self._stored[name]
        import difflib

        text = str(name)
        near = [each for each in self._stored if text in each][:3]
        near = near or difflib.get_close_matches(text[:200], [each[:200] for each in self._stored], 3)
        hint = f"; did you mean {' or '.join(map(repr, near))}?" if near else ""
        raise UnknownNameError(f"read {self.path}: no tensor is named {name!r}{hint}")

    def info(self, name: str) -> TensorInfo:
        dtype, shape, nbytes = self._reader.specs[self._stored_name(name)]
        return TensorInfo(name, dtype.name, shape, nbytes)

    def read(self, name: str, index: Any = ..., *, verify: bool = False) -> Any:
        """`self[name][index]`, fetching only the bytes needed. `index` has integers, slices, ... and None.

        A checksum covers a whole stored piece, so one that is read in part is not verified. With `verify`, such
        pieces are streamed whole, and are.
        """
        stored = self._stored_name(name)
        dtype, shape, _ = self._reader.specs[stored]
        with reporting("read", f"{name!r} from {self.path}"):
            selection, finish = boxes.select(index, shape)
        assembly.require_readable(self._reader, [(stored, selection)])
        out = self._framework.empty(boxes.shape_of(selection), dtype)
        assembly.fill(self._reader, [(stored, selection, out)], self._verify or verify, verify_parts=verify)
        out = out[finish]
        return self._framework.wrap(out.copy() if min(out.strides, default=0) < 0 else out, dtype)

    def _load(self, stored_names: Sequence[str], progress: Progress = None) -> list[Any]:
        reader, framework = self._reader, self._framework
        if framework.name == "dask":
            from .distributed.dask import lazy_array

            return [lazy_array(reader, name, self._verify) for name in stored_names]
        assembly.require_readable(reader, list(zip(stored_names, itertools.repeat(None))))
        specs = list(map(reader.specs.__getitem__, stored_names))
        if self._maps is None:
            arrays = [framework.empty(shape, dtype) for dtype, shape, _ in specs]
            requests: list[assembly.Request] = list(zip(stored_names, itertools.repeat(None), arrays))
        else:
            arrays, requests = [], []
            for name, (dtype, shape, _) in zip(stored_names, specs, strict=True):
                array = assembly.mapped(reader, name, self._verify, self._maps, writable=framework.name == "torch")
                if array is None:
                    requests.append((name, None, array := framework.empty(shape, dtype)))
                arrays.append(array)
        with Meter(progress, sum([spec[2] for spec in specs]), f"loading {reader.location.name}") as meter:
            assembly.fill(reader, requests, self._verify, meter)
        return [framework.wrap(array, spec[0]) for array, spec in zip(arrays, specs, strict=True)]

    @functools.cached_property
    def _tree(self) -> Tree | None:
        """The stored structure, in a list, since None is a tree too. None for a flat checkpoint."""
        if "structure" not in self._reader.extras:
            return None
        with reporting("read", self._reader.location):
            tree = structure.decode(self._reader.extras["structure"])
            for _, leaf in structure.leaves(tree):
                if isinstance(leaf, Ref) and leaf.name not in self._reader.specs:
                    raise DataLossError(f"its structure has the tensor {leaf.name!r}, which is not stored")
        return [tree]

    def _plain_values(self) -> dict[str, Any]:
        """The leaves that are not tensors, by the names that they would have."""
        found = structure.leaves(self._tree[0]) if self._tree else ()
        return {structure.join(path): leaf for path, leaf in found if not isinstance(leaf, Ref)}

    def _select(self, names: Names, others: Iterable[str] = ()) -> list[str]:
        """A literal name must be a tensor's, or among `others`."""
        if names is None:
            return list(self._stored)
        selected: dict[str, None] = {}
        for each in names if isinstance(names, Iterable) and not isinstance(names, str | bytes) else [names]:
            if isinstance(each, str):
                if each not in others:
                    self._stored_name(each)
                selected[each] = None
            elif isinstance(each, re.Pattern) or callable(each):
                selected |= dict.fromkeys(filter(each.search if isinstance(each, re.Pattern) else each, self._stored))
            else:
                raise InvalidArgumentError(f"names takes strings, compiled patterns and functions, not {each!r}")
        return list(selected)

    def close(self) -> None:
        self._maps = None
        self._reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _summary(self) -> str:
        specs = [self._reader.specs[name] for name in self._stored.values()]
        values, size = sum(math.prod(spec.shape) for spec in specs), sum(spec.nbytes for spec in specs)
        return f"{self.format}, {len(specs):,} tensors, {values:,} values, {format_size(size)}"

    def __repr__(self) -> str:
        return f"<Checkpoint {self.path!r}: {self._summary()}>"

    def _repr_html_(self) -> str:
        def row(*cells: object) -> str:
            return "<tr>" + "".join(f"<td>{html.escape(ascii(str(cell))[1:-1])}</td>" for cell in cells) + "</tr>"

        infos = map(self.info, itertools.islice(self, _ROWS_IN_NOTEBOOK))
        rows = [row(info.name, info.dtype, list(info.shape), format_size(info.nbytes)) for info in infos]
        rows += [row(f"... and {len(self) - len(rows):,} more")] * (len(self) > len(rows))
        heading = "<tr><th>name</th><th>dtype</th><th>shape</th><th>size</th></tr>"
        return f"<p>{html.escape(repr(self))}</p><table>{heading}{''.join(rows)}</table>"


def open(
    path: PathArg | Location,
    *,
    framework: str = "numpy",
    verify: bool = True,
    mmap: bool = False,
    plain_names: bool = False,
    optimizer_slots: bool = True,
) -> Checkpoint:
    """Opens a checkpoint of any format, reading only its index. The options are those of `load`."""
    return Checkpoint(open_reader(path), framework, verify, mmap, plain_names, optimizer_slots)
