"""After a crash at any instant, a restore gives the last committed state or the new one, whole."""

import contextlib
import itertools
import random
import signal
import subprocess
import sys
import time
import warnings

import numpy as np
import pytest

import filesystems
import tensor_io
from filesystems import errors, gfile
from tensor_io import state_file
from tests.support.checkpoints import LAYOUTS, assert_same, state_at
from tests.support.helpers import environment, names, read
from tests.support.simulated import PowerCut, SimulatedStore
from tests.support.stores import on

RUN = "sim://disk/new/run"
rules = pytest.mark.parametrize("posix", [True, False], ids=["posix", "objects"])


class Replace:
    """Saves over the same path. `first` gives the first save other options than the later ones."""

    def __init__(self, name, options, first=None):
        self.path, self.options, self.first = f"{RUN}/{name}", options, options if first is None else first

    def save(self, step):
        tensor_io.save(self.path, state_at(step), **(self.first if step == 1 else self.options))

    def restore(self):
        try:
            return tensor_io.load(self.path)
        except errors.NotFoundError as error:
            if "shard is missing" in error.message:
                raise

    def assert_tidy(self, step):
        with tensor_io.open(self.path) as ckpt:
            assert len(names(RUN)) == len(ckpt._catalog.reader.files())

    def assert_finished(self, step):
        pass


class Prune:
    """Saves a new step, which removes the one before."""

    def __init__(self, name, options):
        self.format, self.options = name.partition(".")[2] or None, options

    def manager(self):
        return tensor_io.CheckpointManager(RUN, max_to_keep=1, format=self.format)

    def save(self, step):
        self.manager().save(step, state_at(step), **self.options)

    def restore(self):
        with warnings.catch_warnings(action="error"):  # a fallback would mean that a damaged step was visible
            for step in self.manager().steps():
                self.manager().restore(step)
            return (self.manager().restore() or [None])[-1]

    def assert_tidy(self, step):
        assert [name for name in names(RUN) if not name.startswith(f"ckpt-{step}")] == ["checkpoint"]

    def assert_finished(self, step):
        assert state_file.parse(read(f"{RUN}/checkpoint")).latest.startswith(f"ckpt-{step}")


SHARDED = {"format": "safetensors", "max_shard_size": 100}
SCENARIOS = {
    **{f"replace-{layout}": Replace(*LAYOUTS[layout]) for layout in list(LAYOUTS)[:5]},
    **{f"prune-{layout}": Prune(*LAYOUTS[layout]) for layout in ("bundle", "safetensors", "safetensors-shards")},
    "bundle-to-npz": Replace("c", {"format": "npz"}, first={}),
    "file-to-shards": Replace("c", SHARDED, first={"format": "safetensors"}),
    "shards-to-bundle": Replace("c", {}, first=SHARDED),
}
scenarios = pytest.mark.parametrize("scenario", SCENARIOS.values(), ids=SCENARIOS)


@pytest.fixture(autouse=True)
def _unregister():
    yield
    filesystems.register("sim", None)


def disk_after(scenario, posix, steps, skipped_sync=None):
    disk = SimulatedStore(posix).after_reboot()
    disk.make_dir("/disk")
    disk.root.history.clear()
    for step in range(1, steps + 1):
        scenario.save(step)
    disk = disk.after_reboot(random.Random(0))
    disk.skipped_sync = skipped_sync
    return disk


def attempt(scenario, disk, step, fault):
    """Whether the save returned, and whether the fault came at all."""
    first_call, faults = disk.calls, []

    def decide(number, operation):
        if error := fault(number - first_call):
            faults.append(operation)
        return error

    disk.fault = decide
    try:
        with warnings.catch_warnings(action="ignore"):
            scenario.save(step)
    except (PowerCut, errors.OpError):
        assert faults
        return False, faults
    finally:
        disk.fault = lambda number, operation: None
    return True, faults


def cut_at(cut):
    return lambda number: PowerCut() if number >= cut else None


def assert_one_of(scenario, steps):
    found = scenario.restore()
    step = found["step"] if found else 0
    assert step in steps
    if step:
        assert_same(found, state_at(step))
    return step


def assert_survives_power_cuts(scenario, posix, old, skipped_sync=None, reboots=6):
    start = disk_after(scenario, posix, old, skipped_sync)
    for cut in itertools.count(1):
        disk = start.after_reboot()
        finished, _ = attempt(scenario, disk, old + 1, cut_at(cut))
        for seed in range((reboots if posix else 1) * (1 + 3 * finished)):
            disk.after_reboot(random.Random(seed * 1000 + cut))
            assert_one_of(scenario, {old + 1} if finished else {old, old + 1})
            if finished:
                scenario.assert_finished(old + 1)
            if seed < 2:
                scenario.save(old + 2)
                assert_one_of(scenario, {old + 2})
                scenario.assert_tidy(old + 2)
        if finished:
            assert cut > 5
            return start.sync_sites


def assert_survives_a_kill_and_then_a_power_cut(skipped_sync=None):
    """The second process finds changes that are visible, but were never synced."""
    scenario = SCENARIOS["replace-bundle"]
    start = disk_after(scenario, True, 1, skipped_sync)
    for kill in itertools.count(1):
        killed = start.after_reboot()
        finished, faults = attempt(scenario, killed, 2, cut_at(kill))
        if finished:
            return
        for cut in range(1, 45) if faults[0] == "sync" else ():
            disk = killed.after_reboot()
            attempt(scenario, disk, 3, cut_at(cut))
            for seed in range(4):
                disk.after_reboot(random.Random(seed * 1000 + cut))
                assert_one_of(scenario, {1, 2, 3})


def assert_survives_a_failure_and_then_a_power_cut(skipped_sync=None):
    """The power goes while the failed save is clearing up."""
    scenario = SCENARIOS["replace-bundle"]
    start = disk_after(scenario, True, 1, skipped_sync)
    for failing in itertools.count(1):
        failure = {failing: errors.UnavailableError("injected")}
        _, faults = attempt(scenario, start.after_reboot(), 2, failure.get)
        if not faults:
            return
        for cut in range(failing + 1, failing + 15) if faults[0] == "sync" else ():
            disk = start.after_reboot()
            attempt(scenario, disk, 2, (failure | dict.fromkeys(range(cut, 200), PowerCut())).get)
            for seed in range(8):
                disk.after_reboot(random.Random(seed * 1000 + cut))
                assert_one_of(scenario, {1, 2})


@rules
@scenarios
@pytest.mark.parametrize("old", [0, 1], ids=["first", "second"])
def test_a_power_cut_at_every_call(scenario, posix, old):
    assert_survives_power_cuts(scenario, posix, old)


def test_a_kill_and_then_a_power_cut():
    assert_survives_a_kill_and_then_a_power_cut()


def test_a_failure_and_then_a_power_cut():
    assert_survives_a_failure_and_then_a_power_cut()


def test_taking_out_any_one_sync_fails_the_suite():
    def suite(skipped_sync):
        sites = set()
        for name, old in [("replace-npz", 0), ("prune-bundle", 0), ("prune-bundle", 1), ("replace-bundle", 1)]:
            sites |= assert_survives_power_cuts(SCENARIOS[name], True, old, skipped_sync)
        assert_survives_a_kill_and_then_a_power_cut(skipped_sync)
        assert_survives_a_failure_and_then_a_power_cut(skipped_sync)
        return sites

    sites = suite(None)
    assert len(sites) == 9, sites
    for site in sites:
        with contextlib.suppress(AssertionError, errors.OpError, tensor_io.CheckpointWarning):
            suite(site)
            pytest.fail(f"nothing needs the sync at {site}")


@rules
@scenarios
@pytest.mark.parametrize("kind", ["once", "for good", "answer lost"])
def test_a_failure_at_every_call(scenario, posix, kind):
    start = disk_after(scenario, posix, 1)
    for failing in itertools.count(1):
        disk = start.after_reboot()
        disk.fault_comes_late = kind == "answer lost"

        def fault(number, failing=failing):
            if number == failing or (number > failing and kind == "for good"):
                return errors.DeadlineExceededError("injected")

        finished, faults = attempt(scenario, disk, 2, fault)
        if finished and isinstance(scenario, Replace):
            assert not {"sync", "close"} & set(faults[:1])
        assert_one_of(scenario, {2} if finished else {1, 2})
        disk.after_reboot(random.Random(failing))
        assert_one_of(scenario, {2} if finished else {1, 2})
        disk.after_reboot()
        scenario.save(3)
        assert_one_of(scenario, {3})
        scenario.assert_tidy(3)
        if not faults:
            break


def test_a_commit_that_lands_after_its_timeout_finds_its_data():
    scenario = SCENARIOS["replace-bundle"]
    disk = disk_after(scenario, False, 1)
    late, open_writer = [], disk.open_writer

    def holding_back_the_index(path, mode):
        writer = open_writer(path, mode)
        if path.endswith(".index"):

            def time_out(close=writer.close):
                late.append(close)
                raise errors.DeadlineExceededError("injected")

            writer.close = time_out
        return writer

    disk.open_writer = holding_back_the_index
    with pytest.raises(errors.DeadlineExceededError):
        scenario.save(2)
    assert_one_of(scenario, {1})
    late[0]()
    assert_one_of(scenario, {2})


TRAINER = """
import itertools, sys, numpy, tensor_io
manager = tensor_io.CheckpointManager(sys.argv[1], max_to_keep=2)
for step in itertools.count((manager.latest_step() or 0) + 1):
    state = {"step": step, "w": [numpy.full(100_000, step)] * 3}
    manager.save(step, state, blocking=step % 2)
    tensor_io.save(sys.argv[1] + "/latest", state)
    manager.wait()
    print(step, flush=True)
"""


@on("local", "s3", "minio")
def test_real_kills_at_random_moments(store):
    seeded = random.Random(5)
    manager = tensor_io.CheckpointManager(store.root, max_to_keep=2)
    for _ in range(12 if store.kind == "local" else 5):
        command = [sys.executable, "-c", store.setup_code + TRAINER, store.root]
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment()) as trainer:
            first = trainer.stdout.readline()
            time.sleep(seeded.uniform(0, 0.05 if store.kind == "local" else 0.6))
            trainer.send_signal(signal.SIGKILL)
            committed = int((first + trainer.stdout.read()).split()[-1])
        with warnings.catch_warnings(action="error"):
            for state in (manager.restore()[1], tensor_io.load(store.url("latest"))):
                assert state["step"] in (committed, committed + 1)
                assert_same(state["w"], [np.full(100_000, state["step"])] * 3)
    manager.save(committed + 2, {})
    tensor_io.save(store.url("latest"), {})
    assert len(gfile.listdir(store.root)) == 7
