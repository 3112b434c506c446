"""Tells from one file alone, without a record, whether it is a checkpoint, and which check it can be given."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable

from .bundle import TABLE_END
from .extents import GGUF_START, HDF5_START, OUR_SAFETENSORS, ZIP_START, Stream, check_safetensors, check_zip, require
from .lengths import check_gguf, check_hdf5, check_msgpack

Check = Callable[[Stream, int], object]

START_BYTES = 4096
_BY_ENDING: dict[str, Check] = {
    ".safetensors": check_safetensors,
    ".npz": check_zip,
    ".keras": check_zip,
    ".h5": check_hdf5,
    ".hdf5": check_hdf5,
    ".gguf": check_gguf,
}
_BY_START: dict[bytes, Check] = {ZIP_START: check_zip, GGUF_START: check_gguf, HDF5_START: check_hdf5}
# Any other name may be a checkpoint's, such as `llama-3.1` or `best.th`. These are spared the requests.
_NO_CHECKPOINT = re.compile(
    r".*\.(data-\d+-of-\d+|distcp|meta|index|pb|jsonl?|ya?ml|toml|txt|md|log|out|err|[ct]sv|html|py|png|jpe?g|svg|gif|pdf"
    r"|wav|flac|mp[34]|parquet|arrow|tfrecords?|tfevents\..*)",
    re.S | re.I,
)
_TORCH_PADDING = b"FB"  # the extra field by which torch aligns each member
_OLD_TORCH_START = bytes.fromhex("80028a0a6cfc9c46f9206aa85019")  # its magic number, pickled
_PICKLE_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
# A map with text keys that comes to an array of NumPy's: msgpack's extension 1, which holds a shape, a type and bytes.
_FLAX_START = re.compile(rb"([\x81-\x8f]|\xde..)[\xa0-\xbf\xd9].*?(\xc7.|\xc8..|\xc9....)\x01\x93", re.S)


def has_telling_ending(name: str) -> bool:
    """Whether its name alone tells its format."""
    return name.endswith(tuple(_BY_ENDING))


def starts_as_checkpoint(start: bytes) -> bool:
    """Whether a file's first `START_BYTES` are those of an npz, a file of torch's or Flax's, or our safetensors."""
    if start.startswith(ZIP_START):
        name_end = 30 + int.from_bytes(start[26:28], "little")  # of its first member
        return start[:name_end].endswith((b".npy", b".pkl")) or start[name_end:].startswith(_TORCH_PADDING)
    is_ours = start[8:].startswith(OUR_SAFETENSORS[:8])
    return is_ours or start.startswith(_OLD_TORCH_START) or _FLAX_START.match(start) is not None


def _check_by_content(stream: Stream, size: int) -> None:
    start = stream.read(START_BYTES)
    stream.seek(0)
    if start[4:9] == b"\0\0\0\0{":
        check_safetensors(stream, size)
    elif check := next((check for magic, check in _BY_START.items() if start.startswith(magic)), None):
        check(stream, size)
    elif _FLAX_START.match(start):
        check_msgpack(stream, size)
    elif not start.startswith(_PICKLE_STARTS):  # TensorFlow's V1 is a table, and so known by its end
        stream.seek(max(0, size - len(TABLE_END)))
        require(stream.read() == TABLE_END, "it neither begins nor ends as any checkpoint does")


def own_check(base_name: str) -> Check | None:
    """The check of a whole file that may be a checkpoint or a shard. None where its name shows that it is neither."""
    ending = posixpath.splitext(base_name)[1]
    if ending == ".msgpack":
        return check_msgpack
    return _BY_ENDING.get(ending) or (None if _NO_CHECKPOINT.fullmatch(base_name) else _check_by_content)
