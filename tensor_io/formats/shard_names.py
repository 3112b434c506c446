"""What the names of shards tell of their set, in any format: `model-00002-of-00003.bin`, `model_00002.weights.h5`."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable

# Short numbers count only after "model": `fold-1-of-5` is no shard.
_ONE_OF = re.compile(r"(.*(?:model(?:\.safetensors)?[-_]|[-_](?=\d{3})))(\d{1,9})([-_]of[-_](\d{1,9})(\.[^/]+))", re.S)
_OF_KERAS = re.compile(r"(.+_)(\d{5})(\.weights\.h5)", re.S)  # they count from 0, and do not say how far
_MOST_NAMED = 20


def set_of(file: str) -> tuple[str, int] | None:
    """The name of the set and its count of shards, for a file that is named as one of several."""
    match = _ONE_OF.fullmatch(file)
    return (match[1][:-1] + match[5], int(match[4])) if match and int(match[4]) > 1 else None


def keras_index_of(file: str) -> str | None:
    """The index that a file has if it is one of Keras's shards. Its number may as well be an epoch."""
    match = _OF_KERAS.fullmatch(file)
    return match and f"{match[1][:-1]}.weights.json"


def gaps_among(files: Iterable[str]) -> list[str]:
    """The first few shards that the numbers in these names call for, and that are not among them."""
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
