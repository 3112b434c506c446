"""Reads and writes the header of one safetensors file, with our checksums and extras in its metadata."""

from __future__ import annotations

import collections
import contextlib
import itertools
import json
import re
from collections.abc import Sequence
from json.encoder import encode_basestring
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np

from filesystems.errors import DataLossError
from filesystems.internal import RandomAccessFile

from ...core import dtypes, limits, structure
from ...core.boxes import Shape
from ...core.checksum import crc32c
from ...core.columns import rows_of
from ...core.dtypes import Array, DType
from ...core.tensors import Tensor
from ..shared.blocks import CRC_BYTES, LARGEST_UNDIVIDED, Checksums, block_count
from ..shared.extras import Extras, decode_extras, encode_extras, parse_json
from ..shared.reader import Extent, Spec, raw_spec

METADATA = "__metadata__"
EXTRAS_KEY = "tensorenv"
SIGN_BYTES = 16
_SLICES_KEY = "DCP_SHARDING_INFO"
_HEADER_CRC_KEY = "tensorenv.header_crc32c"
_DATA_CRC_KEY = "tensorenv.crc32c"
_BLOCK_CRC_KEY = "tensorenv.block_crc32c"
_OUR_KEYS = (EXTRAS_KEY, _HEADER_CRC_KEY, _DATA_CRC_KEY, _BLOCK_CRC_KEY)
_OUR_ENTRY = re.compile(
    r',"([^"\\\x00-\x1f]*+)":\{"dtype":"(\w++","shape":\[[0-9,]*+\]),"data_offsets":\[([0-9]{1,18},[0-9]{1,18})\]\}'
)
_HALF_A_CHARACTER = re.compile(r"[\ud800-\udfff]")  # for which the safetensors library refuses the whole header
# No other writer leaves these spaces. So a file that another tool saved with a copy of our metadata, whose checksums
# are stale, can be told from one of ours that is damaged.
_SIGNATURE = b'{   "%b"   :   {   "%b"   :   "' % (METADATA.encode(), _HEADER_CRC_KEY.encode())
_SIGNATURE_DAMAGE = 8  # bytes

CODES = {
    "bool": "BOOL", "uint8": "U8", "int8": "I8", "uint16": "U16", "int16": "I16", "uint32": "U32", "int32": "I32",
    "uint64": "U64", "int64": "I64", "float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64",
    "complex64": "C64", "float8_e5m2": "F8_E5M2", "float8_e4m3fn": "F8_E4M3", "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ", "float8_e8m0fnu": "F8_E8M0", "float4_e2m1fn": "F4",
}  # fmt: skip
_DTYPES = {code: dtypes.named(name) for name, code in CODES.items()}
_PACKED = {"F4": dtypes.PACKED_F4, **{code: DType(f"packed {code}", 0, None) for code in ("F6_E2M3", "F6_E3M2")}}
_SIZE_UNKNOWN = -1  # for a dtype that is newer than this code; its offsets tell


class Header(NamedTuple):
    """What one file's header says."""

    specs: dict[str, Spec]
    extents: dict[str, Extent]
    extras: Extras
    crc: int | None  # of the header itself, if we wrote it
    file_size: int
    block_crcs: dict[Extent, bytes]


class HeaderWriter:
    """Lays out a file, and encodes its header. The header's size is known before the checksums are."""

    def __init__(self, tensors: Sequence[Tensor], extras: Extras) -> None:
        # Wider types go first, which keeps every tensor aligned without padding.
        self.in_data_order = sorted(tensors, key=lambda tensor: -tensor.dtype.itemsize)
        starts = np.cumsum([0, *(tensor.nbytes for tensor in self.in_data_order)]).tolist()
        at = dict(zip((tensor.name for tensor in self.in_data_order), starts, strict=False))
        middles = {
            (dtype, shape): f':{{"dtype":"{CODES[dtype.plain.name]}","shape":[{",".join(map(str, shape))}],'
            for dtype, shape in set(map(attrgetter("dtype", "shape"), tensors))
        }
        entries = [
            f',{encode_basestring(name)}{middles[dtype, shape]}"data_offsets":[{at[name]},{at[name] + nbytes}]}}'
            for name, dtype, shape, nbytes, _, _ in tensors
        ]
        # transformers wants a "format".
        metadata = {"format": "pt", **text_metadata(extras), EXTRAS_KEY: encode_extras(extras)}
        self._tail = f'",{json.dumps(metadata, separators=(",", ":"))[1:]}{"".join(entries)}}}'.encode()
        self._middle = f'","{_DATA_CRC_KEY}":"'.encode()
        blocks = sum(block_count(tensor.nbytes) for tensor in tensors if tensor.nbytes > LARGEST_UNDIVIDED)
        self._before_blocks = f'","{_BLOCK_CRC_KEY}":"'.encode() if blocks else b""
        text_size = len(_SIGNATURE) + len(self._middle) + len(self._before_blocks) + len(self._tail)
        padding = -text_size % 8
        self._tail += b" " * padding
        self.size = 8 + text_size + padding + 8 * (1 + len(tensors) + blocks)  # each CRC has 8 digits
        self.file_size = self.size + starts[-1]

    def encode(self, checksums: Checksums) -> tuple[bytes, int]:
        """Gives the header and its own CRC, given the tensors' CRCs in data order."""
        of_tensors, of_blocks = np.array(checksums.crcs, ">u4").tobytes(), b"".join(checksums.block_crcs)
        covered = self._middle + of_tensors.hex().encode() + self._before_blocks + of_blocks.hex().encode() + self._tail
        crc = crc32c(covered)
        return (self.size - 8).to_bytes(8, "little") + _SIGNATURE + b"%08x" % crc + covered, crc


def text_metadata(extras: Extras) -> dict[str, str]:
    """Gives the part of the user's metadata that other readers can show."""
    metadata = structure.decode_plain(extras["metadata"]) if "metadata" in extras else {}
    texts = {key: value for key, value in metadata.items() if type(key) is type(value) is str and key not in _OUR_KEYS}
    return {key: value for key, value in texts.items() if not _HALF_A_CHARACTER.search(key + value)}


def _own_crc(text: bytes) -> int | None:
    """Verifies a header of ours, and gives its CRC. None for a header that we did not write."""
    differing = sum(ours != found for ours, found in zip(_SIGNATURE, text.ljust(len(_SIGNATURE)), strict=False))
    if differing > _SIGNATURE_DAMAGE:
        return None
    crc = crc32c(memoryview(text)[len(_SIGNATURE) + 8 :])
    if not text.startswith(_SIGNATURE + b"%08x" % crc):
        raise DataLossError("the header's checksum does not match")
    return crc


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise DataLossError(f"{collections.Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is given twice")
    return result


def _spec(code: str, shape: tuple[int, ...]) -> Spec:
    if code in _PACKED:
        size, spare_bits = divmod(limits.element_count(shape, 1) * int(code[1]), 8)
        if spare_bits:
            raise DataLossError("its values do not fill a whole number of bytes")
        return Spec(_PACKED[code], shape, size)
    if code not in _DTYPES:
        if not isinstance(code, str):
            raise DataLossError(f"its dtype {code!r} is no name")
        limits.element_count(shape, 1)
        return Spec(DType(f"unknown({code[:32]})", 0, None), shape, _SIZE_UNKNOWN)
    return raw_spec(_DTYPES[code], shape)


def _parse_entries(entries: list[Any]) -> tuple[list[Spec], Array, Array]:
    """The specs, offsets and sizes."""
    try:
        kinds = [(entry["dtype"], *entry["shape"]) for entry in entries]
        specs = list(map({kind: _spec(kind[0], kind[1:]) for kind in set(kinds)}.__getitem__, kinds))
        spans = list(map(itemgetter("data_offsets"), entries))
        edges = list(itertools.chain.from_iterable(spans))
        if {*map(len, spans)} - {2} or {*map(type, edges)} - {int}:
            raise ValueError
        starts, stops = np.array(edges, np.int64).reshape(-1, 2).T
    except DataLossError:
        raise
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise DataLossError("its entry is malformed") from error
    sizes = np.fromiter(map(attrgetter("nbytes"), specs), np.int64, len(specs))
    for row in np.flatnonzero(sizes == _SIZE_UNKNOWN).tolist():
        sizes[row] = max(0, stops[row] - starts[row])
        specs[row] = specs[row]._replace(nbytes=int(sizes[row]))
    if ((starts | stops) >> 62).any() or (stops - starts != sizes).any():
        raise DataLossError("its offsets do not fit its shape")
    return specs, starts, sizes


class _Parsed(NamedTuple):
    metadata: Any
    names: list[str]
    specs: list[Spec]
    offsets: Array
    sizes: Array


def _parse_any(text: bytes, may_repeat: bool) -> _Parsed:
    entries = parse_json(text, "its header", object_pairs_hook=_refuse_repeats if may_repeat else None)
    metadata = entries.pop(METADATA, None) or {}
    try:
        return _Parsed(metadata, list(entries), *_parse_entries(list(entries.values())))
    except DataLossError:
        for name, entry in entries.items():  # again, one by one, to name the culprit
            try:
                _parse_entries([entry])
            except DataLossError as error:
                raise DataLossError(f"tensor {name!r}: {error}") from error
        raise


def _parse_ours(text: bytes) -> _Parsed | None:
    """Parses a header as `HeaderWriter` spells it, at a third of the cost of parsing its JSON. None if in doubt."""
    with contextlib.suppress(ValueError, DataLossError):
        start, *parts = _OUR_ENTRY.split(text.decode())
        names, kinds, spans, between = (parts[field::4] for field in range(4))
        head = parse_json(start + "".join(between[-1:]), "its header")
        if any(between[:-1]) or list(head) != [METADATA] or len({METADATA, *names}) <= len(names):
            return None
        known = {kind: _spec(kind.partition('"')[0], tuple(json.loads(kind.rpartition(":")[2]))) for kind in set(kinds)}
        specs = list(map(known.__getitem__, kinds))
        offsets, ends = np.fromstring(",".join(spans), np.int64, sep=",").reshape(-1, 2).T
        sizes = np.fromiter(map(attrgetter("nbytes"), specs), np.int64, len(specs))
        if (ends - offsets == sizes).all() and (sizes >= 0).all():
            return _Parsed(head[METADATA], names, specs, offsets, sizes)
    return None


def is_header(start: bytes) -> bool:
    """Tells by its first `SIGN_BYTES` whether a file begins with a safetensors header."""
    text = start[8:SIGN_BYTES]  # JSON may begin with white space
    return bool(text) and text.lstrip(b" \t\r\n")[:1] in b"{" and start[5:8] == bytes(3)


def is_ours(start: bytes) -> bool:
    """Whether tensorenv wrote the file that begins so."""
    return start.startswith(_SIGNATURE, 8)


def read_header(file: RandomAccessFile, number: int, start: int = 0) -> Header:
    """Reads the header at `start`. `number` is the file's place among the shards.

    The caller compares `file_size` with the real size.
    """
    size = int.from_bytes(file.read(start, 8), "little")
    if size > file.size - start - 8:
        raise DataLossError(f"its header claims {size} bytes, and the file has {file.size}")
    if size > limits.HEADER_BYTES:
        raise limits.LimitError(f"its header of {size} bytes is above the limit of {limits.HEADER_BYTES}")
    text = bytes(file.read(start + 8, size))
    data_start = start + 8 + size
    crc = _own_crc(text)
    parsed = None if crc is None else _parse_ours(text)
    metadata, names, specs, offsets, lengths = parsed or _parse_any(text, may_repeat=crc is None)
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise DataLossError("its metadata is not all text")
    sizes = lengths.tolist()
    order = np.lexsort((lengths, offsets))
    if (misplaced := offsets[order] != np.cumsum(lengths[order]) - lengths[order]).any():
        raise DataLossError(f"tensor {names[order[misplaced.argmax()]]!r} overlaps another, or follows a gap")
    crcs: list[Any] = [None] * len(specs)
    if crc is None:
        theirs = {key: value for key, value in metadata.items() if key not in _OUR_KEYS}
        extras = {"metadata": structure.encode_plain(theirs)} if theirs else {}
    else:
        extras = decode_extras(metadata.get(EXTRAS_KEY, ""))
        crcs = _data_crcs(metadata.get(_DATA_CRC_KEY, ""), specs)
    extents = rows_of(Extent, zip([number] * len(specs), (offsets + data_start).tolist(), sizes, crcs, strict=True))
    by_name = dict(zip(names, specs, strict=True))
    block_crcs = {} if crc is None else _block_crcs(metadata.get(_BLOCK_CRC_KEY, ""), extents)
    return Header(by_name, dict(zip(names, extents, strict=True)), extras, crc, data_start + sum(sizes), block_crcs)


def slice_starts(header: Header) -> dict[str, Shape]:
    """Gives where each tensor starts within a larger one, if torch.distributed.checkpoint wrote the file."""
    is_theirs = header.crc is None  # in a file of ours, the note would be a copy from the source of a conversion
    if not is_theirs or (text := text_metadata(header.extras).get(_SLICES_KEY)) is None:
        return {}
    try:
        starts = {name: tuple(entry["saved_offsets"]) for name, entry in parse_json(text.encode(), _SLICES_KEY).items()}
    except (KeyError, TypeError) as error:
        raise DataLossError(f"its {_SLICES_KEY} is malformed") from error
    if not all(type(at) is int and 0 <= at < 1 << 62 for start in starts.values() for at in start):
        raise DataLossError(f"its {_SLICES_KEY} is malformed")
    return starts


def _block_crcs(digits: str, extents: list[Extent]) -> dict[Extent, bytes]:
    """Gives each extent's block CRCs. They are stored in data order, for the large tensors only."""
    try:
        packed = bytes.fromhex(digits)
    except ValueError as error:
        raise DataLossError("its list of checksums is malformed") from error
    found, start = {}, 0
    for extent in sorted(each for each in extents if each.size > LARGEST_UNDIVIDED) if packed else ():
        stop = start + CRC_BYTES * block_count(extent.size)
        found[extent], start = packed[start:stop], stop
    return found


def _data_crcs(digits: str, specs: list[Spec]) -> list[int]:
    """Gives the tensors' CRCs. They are stored in data order, and returned in the header's."""
    crcs = np.empty(len(specs), np.int64)
    try:
        if len(digits) != 8 * len(specs):
            raise ValueError
        order = np.argsort(-np.fromiter(map(attrgetter("dtype.itemsize"), specs), np.int64), kind="stable")
        crcs[order] = np.frombuffer(bytes.fromhex(digits), ">u4")
    except ValueError as error:
        raise DataLossError("its list of checksums is malformed") from error
    result: list[int] = crcs.tolist()
    return result
