"""Reads NumPy's arrays and scalars, as they lie inside a pickle."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from filesystems.errors import DataLossError

from ....core import boxes, dtypes, limits
from ....core.dtypes import DType
from ...shared.decoding import whole_piece
from ...shared.reader import Extent, Piece, Spec, raw_spec
from ...shared.region import Region
from ...shared.trees import Stored
from ..pickles import StandIn, name_of
from .views import counts

_MAKER = re.compile(r"numpy\._?core\.(?:multiarray|numeric)\.(_reconstruct|scalar|_frombuffer)")
_SIMPLE_TYPE = re.compile(r"b1|[iu][1248]|f[248]|c8|c16|[SU][1-9]\d{0,6}")


def bytes_in(value: Any) -> bytes | Region | None:
    """Gives the bytes that a pickled value stands for, or the region that has them. None if it is something else.

    Protocol 2 has no bytes: Python 3 writes a call that encodes text, and Python 2 wrote them as its text.
    """
    if name_of(value) in ("builtins.bytes", "builtins.bytearray") and value.args is not None:
        if not value.args:
            return b""
        value = value.args[0] if len(value.args) == 1 else StandIn("_codecs.encode", value.args)
    if name_of(value) == "_codecs.encode" and value.args and type(value.args[0]) is str:
        return value.args[0].encode("latin-1")
    if type(value) is str:
        return value.encode(errors="surrogateescape")
    return value if isinstance(value, bytes | Region) else None


def raw_bytes(value: Any) -> bytes | None:
    """Does as `bytes_in`, but reads the bytes if they are still in the file."""
    found = bytes_in(value)
    return bytes(found.file.read(found.start, found.size)) if isinstance(found, Region) else found


def objects_in(value: StandIn) -> tuple[tuple[int, ...], list[Any]] | None:
    """Gives the shape of an array of Python objects, and its items in C order. None if it is something else."""
    if not _MAKER.fullmatch(value.name) or type(value.state) is not tuple or len(value.state) not in (4, 5):
        return None
    size, described, _, items = value.state[-4:]
    if type(items) is not list or name_of(described) != "numpy.dtype" or described.args[0] not in ("O4", "O8"):
        return None
    shape = counts(size)
    if limits.element_count(shape, 1) != len(items):
        raise DataLossError(f"a NumPy array of shape {list(shape)} has {len(items)} objects")
    return shape, items


def is_array(value: Any) -> bool:
    """Whether it is an array with bytes of its own, of whatever type. A scalar is none."""
    name = name_of(value)
    if not name.startswith("numpy."):
        return False
    has_bytes = type(value.state) is tuple and bool(value.state) and type(value.state[-1]) is not list
    return name.endswith("._frombuffer") or (name.endswith("reconstruct") and has_bytes)


def _dtype(described: Any) -> tuple[DType, Any] | None:
    """The type and its byte order. None for one of objects or fields."""
    if name_of(described) != "numpy.dtype":
        return None
    code, state = described.args[0], described.state
    order = ">" if state[1] == ">" else "<"
    if name_of(code).startswith("ml_dtypes."):
        known = dtypes.BY_NAME.get(code.name.removeprefix("ml_dtypes."))
        return (known, order) if known and known.from_ml_dtypes else None
    if code in ("M8", "m8"):
        unit, multiple = state[8][1][:2]
        return dtypes.of_numpy(np.dtype(f"{code}[{multiple:d}{(raw_bytes(unit) or b'').decode()}]")), order
    return (dtypes.of_numpy(np.dtype(code)), order) if type(code) is str and _SIMPLE_TYPE.fullmatch(code) else None


def _in_place(
    spec: Spec, extent: Extent, in_file: np.dtype[Any], is_fortran: bool, axes: tuple[int, ...] | None
) -> Stored:
    """The array is that of `spec`, transposed by `axes`."""
    natural = tuple(range(len(spec.shape)))
    axes = axes or natural
    if sorted(axes) != list(natural):
        raise DataLossError("a NumPy array's order of axes is malformed")
    shape = tuple(spec.shape[axis] for axis in axes)
    order = tuple(map(axes.index, reversed(natural) if is_fortran else natural))
    stored_as = None if dtypes.is_native(in_file) else in_file
    piece = Piece(boxes.whole(shape), extent, stored_as=stored_as, order=None if order == natural else order)
    return Stored(spec._replace(shape=shape), [piece])


def array_in(value: StandIn, file: int, has_checksum: bool) -> Stored | None:
    """Describes a pickled array, or a scalar as an array of no axes. None if it is something else."""
    if not (maker := _MAKER.fullmatch(value.name)) or not value.args:
        return None
    axes: tuple[int, ...] | None = None
    if maker[1] == "scalar":
        (described, content), size, is_fortran = value.args, (), False
    elif maker[1] == "_frombuffer":
        content, described, size, layout, *rest = value.args
        is_fortran, axes = layout == "F", counts(rest[0]) if rest and rest[0] is not None else None
    elif type(value.state) is tuple and len(value.state) in (4, 5):  # a subclass may have a state of its own
        size, described, is_fortran, content = value.state[-4:]
    else:
        return None
    if (kind := _dtype(described)) is None or (data := bytes_in(content)) is None:
        return None
    dtype, order = kind
    spec, nbytes = raw_spec(dtype, counts(size)), data.size if isinstance(data, Region) else len(data)
    if spec.nbytes != nbytes:
        raise DataLossError(f"a NumPy array of {dtype}{list(spec.shape)} has {nbytes} bytes")
    if isinstance(data, Region):
        in_file = dtype.storage.newbyteorder(order)
        return _in_place(spec, Extent(file, data.start, nbytes), in_file, bool(is_fortran), axes)
    array = np.frombuffer(data, dtype.storage.newbyteorder(order)).reshape(spec.shape, order="F" if is_fortran else "C")
    array = array.transpose(axes) if axes else array
    piece = whole_piece(array.shape, file, lambda: array.astype(dtype.storage, copy=False), has_checksum=has_checksum)
    return Stored(spec._replace(shape=array.shape), [piece])


def scalar_in(value: StandIn) -> Any:
    """Gives a pickled NumPy scalar as Python's own number or text. None if it is something else."""
    if not value.name.endswith(".scalar") or not (array := array_in(value, 0, False)):
        return None
    if array.pieces[0].decoder is None:  # text so long that it was not read
        return None
    [values] = array.pieces[0].decoder.runs(False)
    return None if values.dtype.kind in "Mm" else values.item()  # a time's would be a bare count
