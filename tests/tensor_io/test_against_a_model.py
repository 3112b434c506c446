"""Random chains of calls, with damage in between, against plain dicts that say what each place must hold.

Most faults lie where two features meet, so a new operation on checkpoints or runs gets a rule here. `TENSORENV_CHAINS`
asks for a longer search.
"""

import contextlib
import copy
import dataclasses
import itertools
import os
import shutil
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import filesystems
import tensor_io
from filesystems import errors
from tests.support.checkpoints import FORMAT_NAMES, assert_same

SCORES = st.integers(0, 3)
PICKS = st.integers(0, 99)  # which of the steps there are
SAVES = st.lists(st.tuples(st.integers(0, 9), st.none() | SCORES), min_size=1, max_size=3)  # steps and their scores
RETENTION = st.fixed_dictionaries(
    {},
    optional={
        "max_to_keep": st.sampled_from([1, 2, 3, None]),
        "keep_best": st.integers(0, 2),
        "best_metric": st.just("score"),
        "best_mode": st.sampled_from(["min", "max"]),
        "keep_every": st.sampled_from([3, None]),
    },
)
LAYOUT = st.fixed_dictionaries({"format": st.sampled_from(["bundle", "safetensors", "npz"]), "dedupe": st.booleans()})


@dataclasses.dataclass
class Saved:
    """What one checkpoint must hold. No two saves have the same `serial`."""

    serial: int
    has_optimizer: bool = True
    is_damaged: bool = False
    metrics: dict = dataclasses.field(default_factory=dict)
    options: dict | None = None  # the retention options so far
    is_managed: bool = True

    def model(self):
        return {"weight": np.full(8, self.serial + 0.5), "frozen": np.arange(64.0)}

    def state(self):
        optimizer = {"optimizer": {"moment": np.full(8, -self.serial - 0.25)}} if self.has_optimizer else {}
        return {"serial": self.serial, "model": self.model()} | optimizer

    def files(self):
        return {"note.txt": b"save %d" % self.serial}

    def check(self, path):
        if self.is_damaged:
            assert not tensor_io.verify(path)
            with pytest.raises(errors.DataLossError):
                tensor_io.load(path)
            with tensor_io.open(path) as checkpoint, pytest.raises(errors.DataLossError):
                checkpoint.read("model/weight", np.s_[:2])
        else:
            assert_same(tensor_io.load(path), self.state())
            with tensor_io.open(path) as checkpoint:
                assert dict(checkpoint.files) == self.files()


@dataclasses.dataclass
class Run:
    """What a run must hold."""

    steps: dict = dataclasses.field(default_factory=dict)  # by number, in the order of commits
    pinned: set = dataclasses.field(default_factory=set)
    rolled_back_to: int | None = None
    has_lost_its_latest: bool = False

    def pick(self, pick):
        return list(self.steps)[pick % len(self.steps)]

    def remembered(self):
        options = next((each.options for each in reversed(self.steps.values()) if each.options is not None), {})
        return {
            name: each for name, each in options.items() if not (self.has_lost_its_latest and name == "max_to_keep")
        }

    def resumable(self):
        numbers = list(self.steps)
        return numbers if self.rolled_back_to is None else numbers[: numbers.index(self.rolled_back_to) + 1]

    def commit(self, number, saved):
        self.steps.pop(number, None)
        self.steps[number] = saved
        self.rolled_back_to, self.has_lost_its_latest = None, False

    def prune(self, max_to_keep=None, keep_best=None, best_metric=None, best_mode="min", keep_every=None):
        managed = [number for number, saved in self.steps.items() if saved.is_managed]
        scores = {n: self.steps[n].metrics["score"] for n in managed if best_metric and self.steps[n].metrics}
        keep_best = (1 if best_metric else 0) if keep_best is None else keep_best
        if max_to_keep is None or (keep_best and not any(saved.metrics for saved in self.steps.values())):
            return
        best = sorted(scores, key=lambda number: scores[number] * (1 if best_mode == "min" else -1))[:keep_best]
        for number in managed[:-max_to_keep]:
            if not (number in best or number in self.pinned or (keep_every and number % keep_every == 0)):
                del self.steps[number]

    def check(self, directory):
        manager = tensor_io.CheckpointManager(directory)
        assert list(manager.metrics().items()) == [(number, saved.metrics) for number, saved in self.steps.items()]
        assert set(manager.pinned_steps()) == self.pinned
        for number, saved in self.steps.items():
            saved.check(manager.path(number))
        if self.has_lost_its_latest:
            with pytest.raises(errors.DataLossError):
                tensor_io.latest_checkpoint(directory)
        elif self.steps:
            self.steps[self.resumable()[-1]].check(directory)


def has_steps(machine):
    return bool(machine.run.steps)


def is_in_order(machine):
    """It has steps, nobody has edited its `checkpoint` file, and none is lost."""
    return has_steps(machine) and machine.run.rolled_back_to is None and not machine.run.has_lost_its_latest


def expecting_damage(is_damaged):
    return pytest.raises(errors.DataLossError) if is_damaged else contextlib.nullcontext()


class Checkpoints(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.top = Path(tempfile.mkdtemp())
        self.directory = self.top / "run"
        self.run, self.mirror, self.elsewhere = Run(), Run(), {}
        self.serials = itertools.count(1)
        self.changed = set()  # the places that the next check looks at
        warnings.simplefilter("ignore", tensor_io.CheckpointWarning)  # a warning excuses nothing here

    def teardown(self):
        self.changed = {"run", "mirror", *self.elsewhere}
        try:
            self.every_place_holds_what_it_must()
        finally:
            shutil.rmtree(self.top)

    @invariant()
    def every_place_holds_what_it_must(self):
        while self.changed:
            place = self.changed.pop()
            {"run": self.run, "mirror": self.mirror, **self.elsewhere}[place].check(self.top / place)

    def files_of(self, number):
        return list(self.directory.glob(f"ckpt-{number}[.-]*"))

    @initialize(options=RETENTION, layout=LAYOUT, saves=SAVES)
    def begin(self, options, layout, saves):
        self.reopen(options, layout)
        self.save(saves, wait=True)

    @rule(options=RETENTION, layout=LAYOUT)
    def reopen(self, options, layout):
        self.options, self.manager = options, tensor_io.CheckpointManager(self.directory, **options, **layout)

    @rule(saves=SAVES, wait=st.booleans())
    def save(self, saves, wait):
        for number, score in saves:
            options = self.run.remembered() | self.options
            saved = Saved(next(self.serials), metrics={} if score is None else {"score": score}, options=options)
            more = {"metrics": saved.metrics, "files": saved.files(), "durable": False}
            if options.get("keep_best") and not options.get("best_metric"):
                with pytest.raises(errors.InvalidArgumentError):
                    self.manager.save(number, saved.state(), **more)
                continue
            if number in self.run.pinned:
                with pytest.raises(errors.FailedPreconditionError, match="pinned"):
                    self.manager.save(number, saved.state(), **more)
                continue
            self.manager.save(number, saved.state(), blocking=wait, **more)
            self.run.commit(number, saved)
            self.run.prune(**options)
        self.manager.wait()
        self.changed.add("run")

    @precondition(has_steps)
    @rule(suffix=st.sampled_from(["", ".safetensors"]))
    def save_a_later_step_without_the_manager(self, suffix):
        saved = Saved(next(self.serials), options=self.run.remembered(), is_managed=False)
        path = self.directory / f"ckpt-{100 + saved.serial}{suffix}"
        tensor_io.save(path, saved.state(), files=saved.files(), durable=False)
        self.run.commit(100 + saved.serial, saved)
        self.changed.add("run")

    @precondition(has_steps)
    @rule(pick=PICKS)
    def pin_or_unpin(self, pick):
        number = self.run.pick(pick)
        (self.manager.unpin if number in self.run.pinned else self.manager.pin)(number)
        self.run.pinned ^= {number}

    @precondition(has_steps)
    @rule(pick=PICKS, score=SCORES)
    def add_metrics(self, pick, score):
        self.manager.add_metrics(number := self.run.pick(pick), {"score": score})
        self.run.steps[number].metrics = {"score": score}

    @precondition(is_in_order)
    @rule(pick=PICKS)
    def delete(self, pick):
        if (number := self.run.pick(pick)) in self.run.pinned:
            with pytest.raises(errors.FailedPreconditionError):
                self.manager.delete(number)
        else:
            self.manager.delete(number)
            del self.run.steps[number]
        self.changed.add("run")

    @precondition(has_steps)
    @rule(pick=PICKS)
    def damage(self, pick):
        saved = self.run.steps[number := self.run.pick(pick)]
        weight = saved.model()["weight"].tobytes()
        for file in self.files_of(number):
            if weight in (data := file.read_bytes()):
                file.unlink()  # as it may be a link that other steps share
                file.write_bytes(data.replace(weight, bytes(len(weight))))
        saved.is_damaged = True
        self.changed.add("run")

    @precondition(is_in_order)
    @rule()
    def lose_the_latest_step(self):
        number = list(self.run.steps)[-1]
        if number not in self.run.pinned and f'"ckpt-{number}' in self.state_file().partition("\n")[0]:
            for file in self.files_of(number):
                file.unlink()
            del self.run.steps[number]
            self.run.has_lost_its_latest = True
            self.changed.add("run")

    def state_file(self):
        return (self.directory / "checkpoint").read_text()

    @precondition(is_in_order)
    @rule(pick=PICKS)
    def roll_back_by_editing_the_state_file(self, pick):
        number = self.run.pick(pick)
        names = [Path(self.manager.path(each)).name for each in (number, *self.run.steps)]
        lines = [f'model_checkpoint_path: "{names[0]}"', *(f'all_model_checkpoint_paths: "{n}"' for n in names[1:])]
        (self.directory / "checkpoint").write_text("\n".join(lines))
        self.run.rolled_back_to = None if names[0] == names[-1] else number
        self.changed.add("run")

    @rule(strict=st.booleans())
    def restore(self, strict):
        intact = [number for number in self.run.resumable() if not self.run.steps[number].is_damaged]
        served = Saved(0).model()
        with expecting_damage(not intact and (self.run.steps or self.run.has_lost_its_latest)):
            restored = self.manager.restore(subtree="model", into=served, strict=strict)
            assert (restored and restored[0]) == (intact[-1] if intact else None)
        if intact or not strict:
            assert_same(served, (self.run.steps[intact[-1]] if intact else Saved(0)).model())

    @rule()
    def watch(self):
        served, last, announced = Saved(0).model(), Saved(0), []
        for number, _ in self.manager.watch(timeout=0, subtree="model", into=served):
            announced.append(number)
            assert_same(served, (last := self.run.steps[number]).model())
        assert announced == [number for number in self.run.resumable() if not self.run.steps[number].is_damaged]
        assert_same(served, last.model())

    @precondition(has_steps)
    @rule(pick=PICKS, name=st.sampled_from(FORMAT_NAMES))
    def convert(self, pick, name):
        saved = self.run.steps[number := self.run.pick(pick)]
        with expecting_damage(saved.is_damaged):
            tensor_io.convert(self.manager.path(number), self.top / name, durable=False)
            self.elsewhere[name] = copy.copy(saved)
        self.changed.update(self.elsewhere.keys() & {name})

    @precondition(has_steps)
    @rule(pick=PICKS)
    def copy_out(self, pick):
        saved = self.run.steps[number := self.run.pick(pick)]
        name = "copy" + Path(self.manager.path(number)).suffix
        with contextlib.suppress(errors.DataLossError if saved.is_damaged else ()):  # or the damage goes with it
            tensor_io.copy(self.manager.path(number), self.top / name, overwrite=True)
            self.elsewhere[name] = copy.copy(saved)
        self.changed.update(self.elsewhere.keys() & {name})

    @precondition(has_steps)
    @rule(pick=PICKS)
    def take_the_optimizer_out_in_place(self, pick):
        saved = self.run.steps[number := self.run.pick(pick)]
        path = self.manager.path(number)
        if number in self.run.pinned:
            with pytest.raises((errors.FailedPreconditionError, errors.DataLossError)):
                tensor_io.convert(path, path, names=lambda name: not name.startswith("optimizer"))
            return
        with expecting_damage(saved.is_damaged):
            tensor_io.convert(path, path, names=lambda name: not name.startswith("optimizer"), durable=False)
            saved.has_optimizer = False
        self.changed.add("run")

    @precondition(has_steps)
    @rule()
    def export(self):
        saved, folder = self.run.steps[self.run.resumable()[-1]], self.top / "folder"
        with expecting_damage(saved.is_damaged or self.run.has_lost_its_latest):
            tensor_io.export(self.directory, folder)
            assert_same(tensor_io.load(folder), saved.model())
            assert (folder / "note.txt").read_bytes() == saved.files()["note.txt"]

    @precondition(lambda machine: has_steps(machine) and not machine.run.has_lost_its_latest)
    @rule()
    def sync(self):
        try:
            filesystems.sync(self.directory, self.top / "mirror", delete=True)
        except errors.DataLossError:  # a damaged step never replaces the mirror's intact one
            kept = [n for n, saved in self.run.steps.items() if saved.is_damaged and n in self.mirror.steps]
            assert any(tensor_io.verify(tensor_io.CheckpointManager(self.top / "mirror").path(n)) for n in kept)
            shutil.rmtree(self.top / "mirror")
            filesystems.sync(self.directory, self.top / "mirror")
        self.mirror = copy.deepcopy(self.run)
        self.changed.add("mirror")


class TwoTiers(RuleBasedStateMachine):
    """A mirrored run, on machines that come and go. The mirror keeps its last two steps, and multiples of 3."""

    def __init__(self):
        super().__init__()
        self.top, self.serials = Path(tempfile.mkdtemp()), itertools.count(1)
        self.saved, self.pinned = {}, set()  # the last commit of each number that has not been deleted, in order
        self.manager = None

    def teardown(self):
        shutil.rmtree(self.top)

    @initialize(layout=LAYOUT)
    def begin(self, layout):
        self.layout = layout
        self.restart(loses_disk=False)

    @rule(loses_disk=st.booleans())
    def restart(self, loses_disk):
        if loses_disk:
            shutil.rmtree(self.top / "near", ignore_errors=True)
        far = tensor_io.CheckpointManager(self.top / "far", max_to_keep=2, keep_every=3)
        self.manager = tensor_io.CheckpointManager(self.top / "near", max_to_keep=1, mirror=far, **self.layout)
        last = list(self.saved.items())[-1:]
        assert_same(self.manager.restore(), (last[0][0], last[0][1].state()) if last else None)

    @rule(numbers=st.lists(st.integers(0, 9), min_size=1, max_size=4), wait=st.booleans(), pins=st.booleans())
    def save(self, numbers, wait, pins):
        serial_before = next(self.serials)
        for number in (each for each in numbers if each not in self.pinned):
            self.saved.pop(number, None)
            self.saved[number] = saved = Saved(next(self.serials))
            self.manager.save(number, saved.state(), files=saved.files(), blocking=wait, durable=False)
            if pins and number == numbers[0]:
                self.manager.pin(number)
                self.pinned.add(number)
        self.manager.close()
        if next(self.serials) > serial_before + 1:  # it has saved, and so pruned all that is not owed
            assert set(self.manager.steps()) - self.pinned <= {list(self.saved)[-1]}

    @precondition(lambda machine: machine.pinned)
    @rule(pick=PICKS, deletes=st.booleans())
    def unpin(self, pick, deletes):
        self.pinned.remove(number := sorted(self.pinned)[pick % len(self.pinned)])
        self.manager.unpin(number)
        if deletes and number != list(self.saved)[-1]:
            self.manager.delete(number)
            del self.saved[number]
            assert number not in {*self.manager.steps(), *self.manager.mirror.steps()}
        self.manager.close()

    @invariant()
    def the_mirror_has_the_newest_and_all_that_it_keeps(self):
        far = self.manager.mirror
        assert set(far.pinned_steps()) == self.pinned
        for number in {*list(self.saved)[-1:], *self.pinned, *(each for each in self.saved if each % 3 == 0)}:
            self.saved[number].check(far.path(number))


class Publishing(RuleBasedStateMachine):
    """A publisher and its followers. Whatever happens, each holds wholly the version that it names."""

    def __init__(self):
        super().__init__()
        self.top, self.random = Path(tempfile.mkdtemp()), np.random.default_rng(0)
        self.weights = {name: self.random.integers(0, 999, (20, 30), np.uint16) for name in "ab"}
        self.versions, self.is_damaged = {}, False
        self.served = [
            copy.deepcopy(self.weights),
            {name: self.part_of(each * 0) for name, each in self.weights.items()},
        ]
        self.followers = [tensor_io.Follower(self.top / "weights", into=each) for each in self.served]
        self.held = [None, None]

    @staticmethod
    def part_of(array):
        return tensor_io.Shard(array[3:9, 10:].copy(), array.shape, (3, 10))

    def teardown(self):
        shutil.rmtree(self.top)

    @initialize(full_every=st.integers(1, 4), keep=st.integers(1, 3))
    def begin(self, full_every, keep):
        self.restart(full_every, keep)

    @rule(full_every=st.integers(1, 4), keep=st.integers(1, 3))
    def restart(self, full_every, keep):
        self.publisher = tensor_io.Publisher(self.top / "weights", full_every=full_every, keep=keep)

    @rule(steps=st.lists(st.integers(0, 12), min_size=1, max_size=3), names=st.sampled_from(["", "a", "ab"]))
    def publish(self, steps, names):
        for step in steps:
            for name in names:
                self.weights[name] += self.random.random((20, 30)) < 0.05
            self.publisher.publish(step, self.weights)
            self.versions.pop(step, None)
            self.versions[step] = copy.deepcopy(self.weights)
        self.publisher.wait()

    @precondition(lambda machine: machine.versions)
    @rule(pick=PICKS)
    def damage(self, pick):
        files = sorted(file for file in (self.top / "weights").glob("*.data-*") if file.stat().st_size)
        data = (file := files[pick % len(files)]).read_bytes()
        file.write_bytes(data[:-1] + bytes([(data[-1] + 1) % 256]))
        self.is_damaged = True

    @rule(number=st.integers(0, 1), is_spoilt=st.booleans())
    def poll(self, number, is_spoilt):
        served, follower = self.served[number], self.followers[number]
        array = getattr(served["a"], "array", served["a"])
        array[0, 0] += is_spoilt
        step = None
        with contextlib.suppress(errors.DataLossError if self.is_damaged else ()):
            step = follower.poll()
            assert follower.step == (list(self.versions)[-1] if self.versions else None)
        if step is None:
            array[0, 0] -= is_spoilt
        else:
            self.held[number] = self.versions[step]
        for name, wanted in (self.held[number] or {}).items():
            assert_same(*((served[name].array, self.part_of(wanted).array) if number else (served[name], wanted)))

    @invariant()
    def every_version_that_stays_is_whole(self):
        run = tensor_io.CheckpointManager(self.top / "weights")
        assert run.steps()[-1:] == list(self.versions)[-1:] and len(run.steps()) <= 12
        for step in run.steps():
            with contextlib.suppress(errors.DataLossError if self.is_damaged else ()):
                assert_same(tensor_io.load(run.path(step)), self.versions[step])


TestCheckpoints, TestTwoTiers, TestPublishing = Checkpoints.TestCase, TwoTiers.TestCase, Publishing.TestCase
TestCheckpoints.settings = settings(
    max_examples=int(os.environ.get("TENSORENV_CHAINS", 30)),
    stateful_step_count=20,
    phases=[Phase.generate],  # a chain is short, and shrinking one takes minutes
    report_multiple_bugs=False,
)
TestTwoTiers.settings = TestPublishing.settings = settings(
    TestCheckpoints.settings, max_examples=TestCheckpoints.settings.max_examples // 3
)
pytestmark = pytest.mark.usefixtures("own_cache")
