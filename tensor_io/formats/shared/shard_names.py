"""Tells what shards' names say of their set, in any format: `model-00002-of-00003.bin`, `model_00002.weights.h5`."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from filesystems import internal as fs
from filesystems.internal import Location, layouts, parallel

# Short numbers count only after "model": `fold-1-of-5` is no shard.
_ONE_OF = re.compile(r"(.*(?:model(?:\.safetensors)?[-_]|[-_](?=\d{3})))(\d{1,9})([-_]of[-_](\d{1,9})(\.[^/]+))", re.S)
_OF_KERAS = re.compile(r"(.+_)(\d{5})(\.weights\.h5)", re.S)  # they count from 0, and do not say how far
# Other names, such as `ckpt_epoch_010_of_100.pt`, are a shard's only beside an index.
_SURELY_A_SHARD = re.compile(r"-\d{5,9}-of-\d{5,9}\.|model(\.safetensors)?[-_]\d+[-_]of[-_]\d+(\.[^.]+)?\.safetensors$")
_NUMBERED = re.compile(r"(.{0,255}?)(\d{1,9})((?:\.[A-Za-z]\w*)+)", re.S)
_OF_A_RANK = re.compile(r"shard-([0-9]{5})-model-([0-9]{5})-of-([0-9]{5})\.safetensors")
_MOST_NAMED = 20


class RankFile(NamedTuple):
    """A file in which one rank of torch.distributed.checkpoint keeps its slices. The numbers count from 1."""

    rank: int
    part: int
    parts: int

    @classmethod
    def named(cls, file: str) -> RankFile | None:
        """Parses a file's name; None if it is not that of a rank's file."""
        match = _OF_A_RANK.fullmatch(file)
        return cls(*map(int, match.groups())) if match else None

    @property
    def name(self) -> str:
        return f"shard-{self.rank:05d}-model-{self.part:05d}-of-{self.parts:05d}.safetensors"


def exists(file: Location) -> bool:
    """Tells whether a file is there. A directory, and a name that may not be looked at, count as absent."""
    with contextlib.suppress(PermissionError):  # as a server that forbids listing says of a missing file
        return (found := fs.find(file)) is not None and not found.is_directory
    return False


def is_surely_a_shard(file: str) -> bool:
    """Tells whether a name alone proves a file to be a shard, even without an index."""
    return _SURELY_A_SHARD.search(file) is not None


def belongs_to(file: Location, whole: str) -> bool:
    """Tells whether a file that is named as a shard of `whole` is one: by its name, or by an index beside it."""
    return is_surely_a_shard(file.name) or exists(file.sibling(f"{whole}.index.json"))


def set_of(file: str) -> tuple[str, int] | None:
    """Gives the set's name and count of shards for a file that is named as one of several, or else None."""
    match = _ONE_OF.fullmatch(file)
    return (match[1][:-1] + match[5], int(match[4])) if match and int(match[4]) > 1 else None


def keras_index_of(file: str) -> str | None:
    """Gives the name of a file's index if it is one of Keras's shards. Its number may as well be an epoch."""
    return next((record for record in layouts.records_of(file) if record.endswith(".weights.json")), None)


def gaps_among(files: Iterable[str]) -> list[str]:
    """Lists the first few shards that the numbers in these names call for, and that are not among them."""
    series: dict[tuple[str, str], dict[int, re.Match[str]]] = {}
    for file in files:
        if match := _ONE_OF.fullmatch(file) or _OF_KERAS.fullmatch(file):
            series.setdefault((match[1], match[3]), {})[int(match[2])] = match
    gaps: list[str] = []
    for (before, after), present in series.items():
        sample = present[min(present)]
        if sample.re is _OF_KERAS:
            expected = range(max(present))
        else:
            expected = range(int(sample[4])) if 0 in present else range(1, int(sample[4]) + 1)
        absent = itertools.islice(itertools.filterfalse(present.__contains__, expected), _MOST_NAMED)
        gaps += [f"{before}{number:0{len(sample[2])}d}{after}" for number in absent]
    return gaps


def neighbours_of(files: Collection[str], index: Location) -> list[Location]:
    """Finds the unlisted files whose number is just before or after that of a listed shard.

    It is for shards whose names do not say how many there are.
    """
    names = set()
    for file in files:
        if not _ONE_OF.fullmatch(file) and (match := _NUMBERED.fullmatch(file)):
            before, digits, after = match.groups()
            width = len(digits) if digits.startswith("0") else 1
            names |= {f"{before}{n:0{width}d}{after}" for n in (int(digits) - 1, int(digits) + 1) if n >= 0}
    nearby = [index.sibling(name) for name in sorted(names.difference(files)) if "/" not in name]
    return list(itertools.compress(nearby, parallel.mapped(exists, nearby, parallel.for_requests(index))))


def are_omitted(held: Collection[str], listed: Collection[str], listed_bytes: int, metadata: object) -> bool:
    """Whether the tensors that a neighbour holds are missing from a set, rather than another model's or left over.

    Those would repeat some of its names. `total_size` is often wrong, so it only counts where it agrees.
    """
    is_complete = isinstance(metadata, dict) and metadata.get("total_size") == listed_bytes
    return bool(held) and not is_complete and not any(name in listed for name in held)
