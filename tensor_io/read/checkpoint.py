"""Implements `open`, and the lazy mapping that it returns."""

from __future__ import annotations

import html
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from filesystems.internal import Closing, PathArg, described, format_size, reporting

from ..core import boxes
from ..core.notices import some
from ..frameworks.adapters import FrameworkName
from . import assembly
from .catalog import Catalog, TensorInfo, UnknownNameError

_ROWS_IN_NOTEBOOK = 50


class _SideFiles(Mapping[str, bytes]):
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def __len__(self) -> int:
        return len(self._catalog.files)

    def __iter__(self) -> Iterator[str]:
        return iter(self._catalog.files)

    def __contains__(self, name: object) -> bool:
        return name in self._catalog.files

    def __getitem__(self, name: str) -> bytes:
        catalog = self._catalog
        if name not in catalog.files:
            cause = f"no side file is named {name!r}; it has {some(list(self)) or 'none'}"
            raise described(UnknownNameError(cause), "read", catalog.path)
        return catalog.files.read(name, catalog.verify)

    def __repr__(self) -> str:
        return f"<side files {list(self)}>"


class Checkpoint(Mapping[str, Any], Closing):
    """A checkpoint's tensors by name, from `tensor_io.open`. Each is read when it is asked for, every time."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._has_listed = False  # so the caller may take its names for all that there are

    @property
    def path(self) -> str:
        """What the path that was given came to, such as the latest prefix of a run."""
        shown, url = self._catalog.path, self._catalog.reader.location.url
        return url if url == shown else shown  # the URL carries a worker's options, but may have a password

    @property
    def format(self) -> str:
        """The name of its format, such as "bundle" or "safetensors"."""
        return self._catalog.reader.format

    @property
    def metadata(self) -> dict[Any, Any]:
        """What was saved with `metadata=`."""
        return self._catalog.metadata()

    @property
    def files(self) -> Mapping[str, bytes]:
        """What was saved with `files=`, by name. Each is read when it is asked for."""
        return _SideFiles(self._catalog)

    def __len__(self) -> int:
        return len(self._catalog.keys)

    def __iter__(self) -> Iterator[str]:
        self._has_listed = True
        return iter(self._catalog.keys)

    def __contains__(self, name: object) -> bool:
        return name in self._catalog.keys

    def __getitem__(self, name: str) -> Any:
        key = self._catalog.key(name)
        if self._has_listed:
            self._catalog.require_listed()
        return self._catalog.load([key])[0]

    def get(self, name: str, default: Any = None) -> Any:
        """Reads the tensor of this name, or gives `default` if there is none."""
        return self[name] if name in self._catalog.keys else default  # a miss would work out a hint

    def info(self, name: str) -> TensorInfo:
        """Gives a tensor's type, shape and size without reading its values."""
        return self._catalog.info(name)

    def read(self, name: str, index: Any = ..., *, verify: bool | None = None) -> Any:
        """`self[name][index]`, fetching only the bytes needed. `index` has integers, slices, ... and None.

        Verifying takes the whole of each MiB that they touch. A stored piece without checksums for its blocks is
        streamed whole, the first time. `verify` overrides what `open` was given.
        """
        catalog = self._catalog
        key, (dtype, shape, _) = catalog.key(name), catalog.spec(name)
        with reporting(f"read {name!r} from", self.path):
            selection, finish = boxes.select(index, shape)
        catalog.require_types([key], [dtype])
        assembly.require_readable(catalog.reader, [(key, selection)])
        out = catalog.framework.empty(boxes.shape_of(selection), dtype)
        verify = catalog.verify if verify is None else verify
        assembly.fill(catalog.reader, [assembly.Request(key, selection, out)], verify)
        out = out[finish]
        return catalog.framework.wrap(out.copy() if min(out.strides, default=0) < 0 else out, dtype)

    def close(self) -> None:
        """Closes the checkpoint's files."""
        self._catalog.close()

    def __repr__(self) -> str:
        specs = list(map(self.info, self))
        values, size = sum(math.prod(spec.shape) for spec in specs), format_size(sum(spec.nbytes for spec in specs))
        return f"<Checkpoint {self.path!r}: {self.format}, {len(specs):,} tensors, {values:,} values, {size}>"

    def _repr_html_(self) -> str:
        def row(*cells: object) -> str:
            return "<tr>" + "".join(f"<td>{html.escape(repr(str(cell))[1:-1])}</td>" for cell in cells) + "</tr>"

        infos = map(self.info, itertools.islice(self, _ROWS_IN_NOTEBOOK))
        rows = [row(info.name, info.dtype, list(info.shape), format_size(info.nbytes)) for info in infos]
        if len(self) > len(rows):
            rows.append(row(f"... and {len(self) - len(rows):,} more"))
        heading = "<tr><th>name</th><th>dtype</th><th>shape</th><th>size</th></tr>"
        return f"<p>{html.escape(repr(self))}</p><table>{heading}{''.join(rows)}</table>"


def open(
    path: PathArg,
    *,
    framework: FrameworkName = "numpy",
    verify: bool = True,
    mmap: bool = False,
    plain_names: bool = False,
    optimizer_slots: bool = True,
) -> Checkpoint:
    """Opens a checkpoint of any format, reading only its index. The options are those of `load`."""
    naming = {"plain_names": plain_names, "optimizer_slots": optimizer_slots}
    return Checkpoint(Catalog(path, framework=framework, verify=verify, mmap=mmap, lazy=True, **naming))
