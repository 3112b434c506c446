"""The states in `data/released/59220d1` that need no framework, and the calls that stored them."""

import argparse
import collections
import dataclasses
import datetime
import enum
import json
import pathlib
import random
import types

import numpy as np

import tensor_io
from tensor_io.distributed import MemoryStore

from .checkpoints import LAYOUTS, on_ranks, state_at
from .helpers import DATA

STORED = DATA / "released" / "59220d1"
SIDE_FILES = {"config.json": b'{"width": 4}', "tokenizer/v\xe9.txt": b"a\r\nb\0\xff", "empty": b""}
SIDE_FILE_LAYOUTS = ("bundle", "bundle-shards", "safetensors", "safetensors-shards", "npz-compressed")
FROZEN = np.arange(200.0)
RANKS = 2


class StoredColour(enum.Enum):
    RED = "red"


class StoredLevel(enum.IntEnum):
    HIGH = 2


@dataclasses.dataclass
class StoredVocabulary:
    words: list


@dataclasses.dataclass
class Tally:
    """It has the two methods, and is stored by its fields."""

    count: int

    def state_dict(self):
        return {"n": self.count}

    def load_state_dict(self, state):
        self.count = state["n"]


tensor_io.register_type(StoredColour, "stored.Colour")
tensor_io.register_type(StoredLevel, "stored.Level")
tensor_io.register_type(StoredVocabulary, "stored.Vocabulary", lambda each: each.words, StoredVocabulary)

TYPED = {
    "paths": [pathlib.Path("data") / "é", pathlib.PurePosixPath("/a\\b"), pathlib.PureWindowsPath("C:\\a")],
    "sets": [{1, 2}, frozenset({(3, "a")})],
    "deque": collections.deque([1, 2.5], maxlen=7),
    "ordered": collections.OrderedDict(b=1, a=collections.Counter({2.5: 1})),
    "namespaces": argparse.Namespace(rate=0.1, inner=types.SimpleNamespace(on=True)),
    "date": datetime.date(2026, 2, 3),
    "time": datetime.time(1, 2, 3, 4),
    "datetime": datetime.datetime(2026, 2, 3, 4, 5, 6, 7, datetime.timezone(datetime.timedelta(hours=2))),
    "timedelta": datetime.timedelta(-3, 2, 1),
    "numbers": [1.5 - 2j, range(2**70, 3, -2), bytearray(b"\0\xff")],
    "keys": {None: 1, ("layer", 0): 2},
    "dtypes": [np.dtype(">i4"), np.float32],
    "enums": [StoredColour.RED, StoredLevel.HIGH],
    "registered": StoredVocabulary(["a", "b"]),
    "array": np.arange(3.0),
}


def generators(seed):
    return {"python": random.Random(seed), "numpy": np.random.default_rng(seed), "legacy": np.random.RandomState(seed)}


def dedupe_state(step):
    return state_at(step) | {"frozen": FROZEN, "tied": FROZEN}


def rows_of(rank):
    return tensor_io.Shard(np.full((2, 3), rank + 1.0), shape=(2 * RANKS, 3), start=(2 * rank, 0))


def as_json(value):
    """A nest of any framework's arrays in plain JSON, by no code of tensorenv's, so that it can judge a load."""
    if hasattr(value, "dtype"):
        return {"dtype": str(value.dtype).removeprefix("torch."), "values": value.tolist()}
    if isinstance(value, dict):
        return {key if isinstance(key, str) else f"<{key!r}>": as_json(item) for key, item in value.items()}
    return list(map(as_json, value)) if isinstance(value, list | tuple) else value


def recorded(name):
    return json.loads((STORED / name / "expected.json").read_bytes())


class SeededRandomState(tensor_io.RandomState):
    """The ranks are threads and share the global generators, so each takes its state before they start."""

    def __init__(self, rank):
        random.seed(rank)
        np.random.seed(rank)
        self.taken = tensor_io.RandomState(rank).state_dict()

    def state_dict(self):
        return self.taken


def write(directory):
    for layout in SIDE_FILE_LAYOUTS:
        name, options = LAYOUTS[layout]
        tensor_io.save(directory / f"side-files-{layout}" / name, state_at(1), files=SIDE_FILES, **options)
    for layout in ("bundle", "safetensors", "npz"):
        tensor_io.save(directory / f"typed-{layout}" / LAYOUTS[layout][0], TYPED)
    tensor_io.save(directory / "objects/ckpt", generators(5) | {"tally": Tally(3)})

    for format in ("bundle", "safetensors"):
        policy = {"max_to_keep": 2, "keep_best": 1, "best_metric": "score", "best_mode": "max", "keep_every": 100}
        run = tensor_io.CheckpointManager(directory / f"dedupe-{format}", format=format, dedupe=True, **policy)
        for step in (1, 2, 100, 3, 4, 5):
            run.save(step, dedupe_state(step), metrics={"loss": 1 / step})
            if step == 1:
                run.pin(step)
            if step in (2, 4):
                run.add_metrics(step, {"score": 10 - step})

    states = [{"rows": rows_of(rank), "rng": SeededRandomState(rank), "epoch": 3} for rank in range(RANKS)]

    def save_as_a_rank(group):
        tensor_io.CheckpointManager(directory / "group", group=group).save(7, states[group.rank])

    assert on_ranks(save_as_a_rank, RANKS, MemoryStore()) == [None] * RANKS
