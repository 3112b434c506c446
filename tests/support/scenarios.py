"""Ways to commit a checkpoint on a simulated store, beside files that are not ours, and what must hold afterwards."""

import concurrent.futures
import contextlib
import io
import pickle
import uuid
import warnings
import zipfile

import numpy as np
import pytest

import tensor_io
from filesystems import errors, gfile
from tensor_io.distributed import Group, MemoryStore

from .checkpoints import LAYOUTS, assert_same, state_at
from .helpers import names, read, write
from .internals import copying, locate, open_reader, raw_bundles, state_file
from .simulated_bucket import Client

RUN = "sim://disk/new/run"
TORCHS_STATE = {"step": 0}  # what the torch file beside a bundle gives, until the bundle exists


def torch_file():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("archive/data.pkl"), pickle.dumps(TORCHS_STATE, 2))
    return content.getvalue()


def shards_of_others(name):
    stem = name.removesuffix(".safetensors") if name.endswith(".safetensors") else name + ".shard"
    return dict.fromkeys([f"{name}.data-00003-of-00009", f"{stem}-00001-of-00009.safetensors"], b"another tool's")


class Scenario:
    is_one_file = False

    def plant(self):
        gfile.makedirs(RUN)
        for name, data in self.foreign.items():
            write(f"{RUN}/{name}", data)

    def prepare(self, step):
        """Whatever the save needs that is not itself under test."""

    def commit(self, step):
        self.prepare(step)
        self.save(step)

    def own_names(self):
        return [name for name in names(RUN) if name not in self.foreign]

    def assert_one_of(self, steps):
        """Old or new, and every file that is not ours is untouched."""
        found = self.restore()
        step = 0 if found is None else found["step"]
        assert step in steps, (step, steps, self.own_names())
        if step:
            assert_same(found, state_at(step))
        assert {name: read(f"{RUN}/{name}") for name in self.foreign} == self.foreign
        return step

    def assert_finished(self, step):
        pass


class Replace(Scenario):
    """Saves over the same path. `first` gives the first save other options than the later ones."""

    def __init__(self, name, options, first=None):
        self.path, self.options, self.first = f"{RUN}/{name}", options, options if first is None else first
        self.is_one_file = "." in name and "max_shard_size" not in options
        self.foreign = shards_of_others(name)
        if name == "ckpt":
            self.foreign |= {"ckpt": torch_file(), "ckpt.index.json": b'{"cat": 0}'}

    def save(self, step):
        tensor_io.save(self.path, state_at(step), **(self.first if step == 1 else self.options))

    def load(self):
        return tensor_io.load(self.path)

    def restore(self):
        try:
            return self.load()
        except errors.NotFoundError as error:
            if "shard is missing" in error.message:
                raise

    def assert_tidy(self, step):
        with open_reader(self.path) as reader:
            assert self.own_names() == sorted(file.name for file in reader.files()), self.own_names()


class Together(Replace):
    def save(self, step):
        keys = MemoryStore()
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            ranks = [
                pool.submit(tensor_io.save, self.path, state_at(step), group=Group(rank, 2, keys, timeout=30))
                for rank in (0, 1)
            ]
        for rank in ranks:
            rank.result()


class Copy(Replace):
    def prepare(self, step):
        tensor_io.save(self.source(step), state_at(step), **self.options)

    def source(self, step):
        return f"memory://scenarios/{step}/{locate(self.path).name}"

    def save(self, step):
        with open_reader(self.source(step)) as reader:
            copying.copy_checkpoint(reader, locate(self.path), True, None)


class Merge(Replace):
    def prepare(self, step):
        state, (first, second) = state_at(step), Merge.parts(self, step)
        tensor_io.save(first, {"step": np.array(step), "b": state["b"]})
        tensor_io.save(second, {f"w/{name}": array for name, array in state["w"].items()})

    def parts(self, step):
        return [f"sim://disk/parts/{step}-{number}" for number in (0, 1)]

    def save(self, step, parts=None):
        raw_bundles.merge(parts or self.parts(step), self.path, delete_old_dirs=False, allow_missing=False)

    def load(self):
        flat = super().load()
        if flat == TORCHS_STATE:
            return flat
        return {"step": int(flat["step"]), "b": flat["b"], "w": {"a": flat["w/a"], "b": flat["w/b"]}}


class MergeOntoItself(Merge):
    """The only part is the result, under another spelling. So the new values are there from the start."""

    def prepare(self, step):
        super().prepare(step)
        self.save(step, super().parts(step))

    def parts(self, step):
        return [self.path.replace("sim:", "alias:")]


class Prune(Scenario):
    """Saves a new step, which removes the one before."""

    def __init__(self, name, options):
        self.format, self.options = name.partition(".")[2] or None, options
        suffix = f".{self.format}" if self.format else ""
        self.foreign = shards_of_others(f"ckpt-1{suffix}") | shards_of_others(f"ckpt-2{suffix}")

    def manager(self):
        return tensor_io.CheckpointManager(RUN, max_to_keep=1, format=self.format)

    def save(self, step):
        self.manager().save(step, state_at(step), **self.options)

    def restore(self):
        with warnings.catch_warnings(action="error"):  # a fallback would mean that a damaged step was visible
            warnings.filterwarnings("ignore", ".*the index of ckpt-[12].* is missing")  # as the planted shards suggest
            manager = self.manager()
            for step in manager.steps():
                manager.restore(step)
            if not manager.steps() and self.foreign:  # the planted shards look like those of lost steps
                with pytest.raises(errors.DataLossError, match="the index of ckpt-[12].* is missing"):
                    manager.restore()
                return None
            return (manager.restore() or [None])[-1]

    def assert_tidy(self, step):
        assert [name for name in self.own_names() if not name.startswith(f"ckpt-{step}")] == ["checkpoint"]

    def assert_finished(self, step):
        assert state_file.parse(read(f"{RUN}/checkpoint")).latest.startswith(f"ckpt-{step}")


class Dedupe(Prune):
    """Each step also has a tensor that never changes, in a shard that it takes from the step that it prunes."""

    FROZEN = np.arange(1000.0)

    def __init__(self, name):
        super().__init__(name, {})

    def save(self, step):
        manager = tensor_io.CheckpointManager(RUN, max_to_keep=1, format=self.format, dedupe=True)
        if step == 1:  # so that the first step has such a shard already
            manager.save(0, state_at(0) | {"frozen": self.FROZEN})
        manager.save(step, state_at(step) | {"frozen": self.FROZEN})

    def restore(self):
        if (state := super().restore()) is not None:
            assert_same(state.pop("frozen"), self.FROZEN)
        return state if state and state["step"] else None


class Mirrored(Prune):
    """The simulated store is the mirror. Each save is a new machine's, whose first tier starts empty."""

    def __init__(self, name, options, dedupe=False):
        super().__init__(name, options)
        self.frozen = {"frozen": Dedupe.FROZEN} if dedupe else {}

    def save(self, step):
        first_tier, dedupe = f"memory://first-tiers/{uuid.uuid4().hex}", bool(self.frozen)
        alone = tensor_io.CheckpointManager(first_tier, format=self.format, dedupe=dedupe, max_to_keep=1)
        for number in [0, step][not dedupe :]:  # only a second step has the frozen tensor in a shard of its own
            alone.save(number, state_at(step) | self.frozen, **self.options)
        try:
            with tensor_io.CheckpointManager(
                first_tier, dedupe=dedupe, format=self.format, mirror=self.manager()
            ) as run:
                run.restore(step)  # so that `close` uploads it, in this thread, where a fault ends it
        finally:
            gfile.rmtree(first_tier)

    def restore(self):
        if (state := super().restore()) is not None and self.frozen:
            assert_same(state.pop("frozen"), Dedupe.FROZEN)
        return state


class Publish(Scenario):
    """A new process publishes each step as a whole version and then a patch, and prunes the two before."""

    foreign, path = {}, RUN

    @staticmethod
    def state(step):
        weights = np.arange(200.0)
        weights[step] = -1
        return state_at(step) | {"weights": weights}

    def save(self, step):
        with tensor_io.Publisher(RUN, full_every=2, keep=1) as publisher:
            publisher.publish(2 * step, self.state(step - 1))
            publisher.publish(2 * step + 1, self.state(step))

    def restore(self):
        """Every version that shows can be read, and a follower gets what a load does.

        Only a patch whose record lands late can have lost its chain. It is never the newest, and is refused.
        """
        manager, versions = tensor_io.CheckpointManager(RUN), []
        has_late_requests = isinstance(locate(RUN).backend, Client)
        for number in (steps := manager.steps()):
            with contextlib.suppress(errors.DataLossError if has_late_requests and number != steps[-1] else ()):
                versions.append(manager.restore(number)[1])
        follower = tensor_io.Follower(RUN, into=(served := self.state(0)))
        assert follower.poll() == manager.latest_step()
        for state in [*versions, served]:
            assert_same(state, self.state(state["step"]))
        assert not versions or served["step"] == versions[-1]["step"] == tensor_io.load(RUN)["step"]
        return state_at(served["step"])

    def assert_tidy(self, step):
        own = (f"ckpt-{2 * step}.", f"ckpt-{2 * step + 1}.")
        assert [name for name in self.own_names() if not name.startswith(own)] == ["checkpoint"]


SHARDED = {"format": "safetensors", "max_shard_size": 100}
SCENARIOS = {
    **{f"replace-{layout}": Replace(*LAYOUTS[layout]) for layout in LAYOUTS},
    **{f"prune-{layout}": Prune(*LAYOUTS[layout]) for layout in LAYOUTS},
    **{f"copy-{layout}": Copy(*LAYOUTS[layout]) for layout in ("bundle", "safetensors-shards")},
    "bundle-to-npz": Replace("c", {"format": "npz"}, first={}),
    "file-to-shards": Replace("c", SHARDED, first={"format": "safetensors"}),
    "shards-to-bundle": Replace("c", {}, first=SHARDED),
    "dedupe-bundle": Dedupe("ckpt"),
    "dedupe-safetensors": Dedupe("model.safetensors"),
    "mirror-bundle": Mirrored(*LAYOUTS["bundle-shards"]),
    "mirror-file": Mirrored(*LAYOUTS["safetensors"]),
    "mirror-dedupe": Mirrored("ckpt", {}, dedupe=True),
    "publish": Publish(),
    "group": Together("ckpt", {}),
    "merge": Merge("ckpt", {}),
    "merge-onto-itself": MergeOntoItself("ckpt", {}),
}
_MAJOR = ("replace-bundle", "prune-bundle")
_QUICK = (*_MAJOR, "replace-safetensors", "dedupe-bundle", "shards-to-bundle")
every_scenario = pytest.mark.parametrize(
    "scenario",
    [pytest.param(each, id=name, marks=[pytest.mark.full] * (name not in _QUICK)) for name, each in SCENARIOS.items()],
)
# Each pair commits in the same way, and differs only in the bytes of its files.
_ALIKE = [
    *((f"{verb}-npz", f"{verb}-npz-compressed") for verb in ("replace", "prune")),
    *((f"{verb}-bundle-shards", f"{verb}-safetensors-shards") for verb in ("replace", "prune")),
    ("dedupe-bundle", "dedupe-safetensors"),
]


def minor_ones_take_turns(parameter):
    """In CI a major scenario runs with every value of that parameter, and a minor one, or a like pair, with one."""
    values = pytest.mark.turns(parameter, unless=lambda scenario, **_: scenario in map(SCENARIOS.get, _MAJOR))
    pairs = pytest.mark.turns("scenario", *(tuple(map(SCENARIOS.get, pair)) for pair in _ALIKE), along_with=parameter)
    return lambda test: pairs(values(test))
