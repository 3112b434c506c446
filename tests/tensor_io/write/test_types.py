"""Values that are neither arrays nor plain come back as themselves, and only those ask for a newer reader."""

import argparse
import collections
import dataclasses
import datetime
import enum
import io
import pathlib
import random
import subprocess
import tarfile
import types

import numpy as np
import pytest

import tensor_io
from filesystems import errors
from tensor_io.distributed import MemoryStore
from tests.support.checkpoints import FORMAT_NAMES, assert_same, on_ranks
from tests.support.helpers import ROOT, environment, python, write
from tests.support.internals import encode_index

X = np.arange(6.0)
pytestmark = pytest.mark.filterwarnings("error")

VALUES = {
    "path": pathlib.Path("data") / "train é",
    "pure paths": [pathlib.PurePosixPath("/a\\b"), pathlib.PureWindowsPath("C:\\a")],
    "set": {1, "a", (2, 3), frozenset({4})},
    "deque": collections.deque([1, 2.5], maxlen=7),
    "namespaces": argparse.Namespace(rate=0.1, inner=types.SimpleNamespace(out=pathlib.Path("out"))),
    "date": datetime.date(2026, 2, 3),
    "time": datetime.time(1, 2, 3, 4),
    "datetime": datetime.datetime(2026, 2, 3, 4, 5, 6, 7, datetime.timezone(datetime.timedelta(hours=2))),
    "timedelta": datetime.timedelta(-3, 2, 1),
    "complex": [1.5 - 2j, complex("nan-infj"), complex(-0.0, 0.0)],
    "range": range(2**70, 3, -2),
    "bytearray": bytearray(b"\0\xff"),
    "counter": collections.Counter({2: 1, 4: 3}),
    "keys": {2.5: 1, None: 2, ("layer", 0): collections.Counter({2.0: 1})},
    "ordered": collections.OrderedDict(b=1, a=collections.OrderedDict()),
    "dtypes": [np.dtype(">i4"), np.dtype("M8[s]"), np.dtype([("a", "f4", (2,))]), np.float32, np.bool_],
}


class Colour(enum.Enum):
    RED = "red"
    PAIR = (1, 2)


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Counting:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.fixture
def path(tmp_path):
    return tmp_path / "c"


def version_of(path):
    with tensor_io.open(path) as ckpt:
        return ckpt._catalog.reader.extras.get("version", 1)


@pytest.mark.parametrize("name", FORMAT_NAMES)
def test_built_in_types(tmp_path, name):
    tensor_io.save(tmp_path / name, VALUES)
    tensor_io.convert(tmp_path / name, tmp_path / "converted")
    for options in ({}, {"into": {}}, {"into": VALUES}):
        for loaded in (tensor_io.load(tmp_path / each, **options) for each in (name, "converted")):
            assert loaded.pop("set") == VALUES["set"]
            assert repr(loaded) == repr({key: value for key, value in VALUES.items() if key != "set"})
    assert tensor_io.load(tmp_path / name, names="path") == {"path": VALUES["path"]}


def test_the_stored_length_of_a_collection_counts(path):
    state = {"recent": collections.deque([X, -X], 5), "seen": {1, 2}, "paths": [pathlib.Path("a")]}
    tensor_io.save(path, state | {"milestones": collections.Counter({3: 1})})
    into = {"recent": collections.deque([X + 1]), "seen": set(), "paths": [pathlib.Path("b"), pathlib.Path("c")]}
    loaded = tensor_io.load(path, into=into | {"milestones": collections.Counter({2: 1})})
    assert_same(list(loaded["recent"]), [X, -X])
    assert (loaded["recent"].maxlen, loaded["seen"], loaded["paths"]) == (5, {1, 2}, state["paths"])
    assert_same(loaded["milestones"], collections.Counter({3: 1}))


def test_a_namespace_is_matched_as_a_dict_is(path):
    tensor_io.save(path, argparse.Namespace(rate=0.1, old=1))
    assert tensor_io.load(path, into=argparse.Namespace(rate=0)) == argparse.Namespace(rate=0.1, old=1)
    with pytest.raises(errors.InvalidArgumentError, match="missing from the checkpoint: 'new'"):
        tensor_io.load(path, into=argparse.Namespace(rate=0, new=2))


@pytest.mark.parametrize("wrap", [lambda each: each, lambda each: {"model": each}], ids=["flat", "nested"])
def test_a_state_dicts_versions_are_the_stored_ones(path, wrap):
    def state_dict(versions):
        made = collections.OrderedDict({"norm.weight": X.copy()})
        made._metadata = collections.OrderedDict(versions)
        return made

    tensor_io.save(path, wrap(state_dict({"norm": {"version": 1}})))
    for into in (None, {}, wrap(state_dict({"norm": {"version": 2}}))):
        loaded = tensor_io.load(path, into=into)
        assert loaded.get("model", loaded)._metadata == {"norm": {"version": 1}}


def test_enums_come_back_through_a_template_or_a_registration(path):
    class Mode(enum.Enum):
        FAST = 1

    tensor_io.save(path, {"colours": [Colour.RED, Colour.PAIR], "level": Level.HIGH, "mode": Mode.FAST})
    with pytest.warns(tensor_io.CheckpointWarning, match="register_type, or load with into="):
        assert_same(tensor_io.load(path), {"colours": ["red", (1, 2)], "level": 2, "mode": 1})
    tensor_io.register_type(Mode, "tests.Mode")
    loaded = tensor_io.load(path, into={"colours": [Colour.PAIR, Colour.RED], "level": Level.LOW})
    assert_same(loaded, {"colours": [Colour.RED, Colour.PAIR], "level": Level.HIGH, "mode": Mode.FAST})
    with pytest.warns(tensor_io.CheckpointWarning, match="Colour has no member for the stored 2"):
        assert tensor_io.load(path, subtree="level", into=Colour.RED) == 2


def test_a_registered_class(path):
    class Vocabulary:
        def __init__(self, words, counts):
            self.words, self.counts = words, counts

    with pytest.raises(errors.InvalidArgumentError, match="'v' is a Vocabulary.*register_type"):
        tensor_io.save(path, state := {"v": Vocabulary({"a"}, X)})
    tensor_io.register_type(Vocabulary, "tests.Vocabulary", vars, lambda fields: Vocabulary(**fields))
    tensor_io.save(path, state)
    for into in (None, {"v": Vocabulary(set(), np.zeros(2))}):
        loaded = tensor_io.load(path, into=into)["v"]
        assert type(loaded) is Vocabulary
        assert_same(vars(loaded), vars(state["v"]))
    done = python("import sys, tensor_io; print(tensor_io.load(sys.argv[1])['v']['words'])", path, env=environment())
    assert (
        done.stdout == "{'a'}\n" and "'tests.Vocabulary' was loaded as its plain state: call register_" in done.stderr
    )


@pytest.mark.parametrize(
    ("arguments", "kind", "cause"),
    [
        ((dict, "d", dict, dict), errors.InvalidArgumentError, "not already plain"),
        ((Counting, "c"), errors.InvalidArgumentError, "must both be functions"),
        ((Counting(), "c", vars, vars), errors.InvalidArgumentError, "a class"),
        ((Counting, "tests.taken", vars, vars), errors.AlreadyExistsError, "the name of Taken"),
    ],
)
def test_a_bad_registration(arguments, kind, cause):
    tensor_io.register_type(type("Taken", (), {}), "tests.taken", vars, vars)
    with pytest.raises(kind, match=cause):
        tensor_io.register_type(*arguments)


def test_a_file_chooses_no_import_and_no_allocation(tmp_path):
    kinds = ["this.s", "user:this", "torch.dtype", "jax.Device", "keras.x", "bytearray", "numpy.dtype", "Newer"]
    types = [[[place], kind, None] for place, kind in enumerate(kinds)]
    write(tmp_path / "c.index", encode_index([[]], 1, {"structure": [1 << 50] * len(kinds), "types": types}))
    code = """
        import sys, tensor_io
        print(set(tensor_io.load("c")), {"this", "torch", "jax", "keras"} & set(sys.modules))
    """
    done = python(code, cwd=tmp_path, env=environment())
    assert done.stdout == f"{{{1 << 50}}} set()\n" and done.stderr.count("loaded as its plain state") == len(kinds)


def test_an_object_is_loaded_in_place_with_whatever_it_stored(path):
    Pair = collections.namedtuple("Pair", "a b")
    tensor_io.save(path, {"it": Counting(buffer=X, log=[1, 2], level=Level.HIGH, pair=Pair(1, 2), new={"x": X})})
    assert_same(tensor_io.load(path)["it"]["buffer"], X)
    for buffer in (np.zeros(6), np.zeros(2), None):
        fresh = Counting(buffer=buffer, log=[], level=Level.LOW, pair=Pair(0, 0), gone=X)
        assert tensor_io.load(path, into={"it": fresh})["it"] is fresh
        assert_same(fresh.state, {"buffer": X, "log": [1, 2], "level": Level.HIGH, "pair": Pair(1, 2), "new": {"x": X}})
        assert not np.any(buffer)  # which the object may share with anything


def test_no_object_changes_unless_everything_fits(path):
    tensor_io.save(path, {"it": Counting(count=7), "w": X, "model": {"plain": 1}})
    fresh = Counting(count=0)
    for into, cause in [({"it": fresh, "w": np.zeros(2)}, "mismatched"), (fresh, "give subtree='it'\n")]:
        with pytest.raises(errors.InvalidArgumentError, match=cause):
            tensor_io.load(path, into=into)
    tensor_io.load(path, into={"it": fresh, "w": np.zeros(6)}, names="w")
    assert fresh.state == {"count": 0}


def test_an_object_that_refuses_its_state_is_named(path):
    class Picky(Counting):
        def load_state_dict(self, state):
            raise KeyError("epoch")

    tensor_io.save(path, {"it": Counting(count=7)})
    with pytest.raises(errors.InvalidArgumentError, match="'it' in into, a Picky, refused its state: KeyError"):
        tensor_io.load(path, into={"it": Picky()})


def test_a_state_that_contains_its_object_is_refused(path):
    looped = Counting()
    looped.state = looped_again = Counting()
    looped_again.state = looped
    with pytest.raises(errors.InvalidArgumentError, match="contains itself"):
        tensor_io.save(path, looped)


def test_a_dataclass_with_the_methods_goes_by_its_fields_if_they_are_all_of_it(path):
    @dataclasses.dataclass
    class Progress:
        step: int
        hidden = None

        def state_dict(self):
            return {"text": str(self.step), "hidden": self.hidden}

        def load_state_dict(self, state):
            self.step, self.hidden = int(state["text"]), state["hidden"]

    (with_more := Progress(7)).hidden = "more"
    tensor_io.save(path, [with_more, Progress(8)])
    assert tensor_io.load(path) == [{"text": "7", "hidden": "more"}, {"step": 8}]
    tensor_io.load(path, into=(into := [Progress(0), Progress(0)]))
    assert list(map(vars, into)) == [{"step": 7, "hidden": "more"}, {"step": 8}]


def test_what_was_saved_before_its_class_was_registered(path):
    Late = dataclasses.make_dataclass("Late", ["step"])
    tensor_io.save(path, Late(7))
    tensor_io.register_type(Late, "tests.Late", lambda each: each.step, Late)
    assert tensor_io.load(path, into=Late(0)) == Late(7)


def test_further_items_get_the_classes_of_the_templates_last(path):
    Step = collections.namedtuple("Step", "seen action")
    tensor_io.save(path, Counting(replay=collections.deque([Step(X, Colour.RED), Step(-X, Colour.PAIR)])))
    tensor_io.load(path, into=(fresh := Counting(replay=collections.deque([Step(np.zeros(6), Colour.RED)]))))
    assert_same(list(fresh.state["replay"]), [Step(X, Colour.RED), Step(-X, Colour.PAIR)])


def test_empty_collections_are_filled_in_place(path):
    state = {"recent": collections.deque([1]), "seen": {2}, "counts": collections.Counter("a")}
    tensor_io.save(path, state)
    into = {name: type(each)() for name, each in state.items()}
    tensor_io.load(path, into=into | {"not stored": collections.Counter()})
    assert into == state


def test_random_generators_resume(path):
    def make():
        own = {"python": random.Random(), "numpy": np.random.default_rng(), "legacy": np.random.RandomState()}
        return own | {"global": tensor_io.RandomState()}

    def draw(state):
        numpy = [each.normal() for each in (np.random, state["numpy"], state["legacy"])]
        return [random.gauss(), state["python"].gauss(), *numpy]

    draw(first := make())  # which leaves each with half a pair in hand
    tensor_io.save(path, first)
    wanted = draw(first)
    tensor_io.load(path, into=(second := make()))
    assert draw(second) == wanted


def test_a_group_keeps_each_ranks_random_state_and_types(path):
    def save(group):
        own = {f"path {group.rank}": pathlib.Path("p")} if group.rank else {}
        tensor_io.save(path, {"rng": tensor_io.RandomState(group.rank), **own}, group=group)

    assert on_ranks(save, 2, MemoryStore()) == [None, None]
    loaded = tensor_io.load(path)
    assert (list(loaded["rng"]), loaded["path 1"], version_of(path)) == ([0, 1], pathlib.Path("p"), 2)
    with pytest.warns(tensor_io.CheckpointWarning, match="no random state is stored for rank 2"):
        tensor_io.load(path, subtree="rng", into=tensor_io.RandomState(2))


OLD = {
    "flat": collections.OrderedDict(w=X),
    "nested": {"model": collections.OrderedDict(w=X), "milestones": collections.Counter({2.5: 1}), "level": Level.HIGH},
    "objects": {"it": Counting(w=X), "rng": tensor_io.RandomState()},
}


def test_only_what_is_new_has_the_new_version(path):
    new = {name: value for name, value in VALUES.items() if name not in ("counter", "keys", "ordered")}
    for state, options, version in [
        *((state, {}, 1) for state in OLD.values()),
        *(({"value": value}, {}, 2) for value in (*new.values(), Colour.RED)),
        ({"w": X}, {"files": {"a": b""}}, 2),
    ]:
        tensor_io.save(path, state, durable=False, **options)
        assert version_of(path) == version, state


@pytest.mark.full
@pytest.mark.parametrize("name", FORMAT_NAMES)
def test_a_reader_of_version_1_reads_what_is_not_new_and_refuses_the_rest(tmp_path, name):
    archive = subprocess.run(["git", "archive", "851e013", "filesystems", "tensor_io"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout lacks the history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as sources:
        sources.extractall(tmp_path, filter="data")
    for kind, state in (OLD | {"new": {"path": VALUES["path"]}}).items():
        tensor_io.save(tmp_path / kind / name, state)
    code = """
        import os, tensor_io
        from filesystems.errors import UnimplementedError
        assert tensor_io.__file__.startswith(os.getcwd())
        flat, nested, objects = map(tensor_io.load, ["flat", "nested", "objects"])
        print(*(each["w"].sum() for each in (flat, nested["model"], objects["it"])))
        print(nested["milestones"], nested["level"])
        try:
            tensor_io.load("new")
        except UnimplementedError as error:
            print("upgrade" in str(error))
    """
    assert python(code, cwd=tmp_path).stdout == "15.0 15.0 15.0\n{2.5: 1} 2\nTrue\n"
