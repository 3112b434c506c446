"""Metrics that come later, pins and deletions."""

import concurrent.futures
import json
import math
import re
import threading

import pytest

import filesystems
import tensor_io
from filesystems import errors, gfile
from tensor_io import CheckpointManager
from tests.support.checkpoints import assert_same, state_at
from tests.support.command import report, tensorenv
from tests.support.helpers import contents, copy_tree, environment, names, python, read, write
from tests.support.internals import LockFile, RunIndex, state_file
from tests.support.stores import ONE_OF_EACH, on

NOTES = "tensorenv-run.json"


def trained(directory, steps, **options):
    manager = CheckpointManager(directory, **options)
    for step in steps:
        manager.save(step, state_at(step), metrics={"train": step})
    return manager


@on(*ONE_OF_EACH)
@pytest.mark.filterwarnings("ignore:.*no step has the best_metric")
def test_later_metrics_and_pins_count_rewrite_nothing_and_are_copied(store, tmp_path, own_cache):
    trainer = trained(store.url("run"), [1, 2, 3], max_to_keep=3, keep_best=1, best_metric="loss")
    before, evaluator = contents(store.url("run")), CheckpointManager(store.url("run"))
    evaluator.add_metrics(1, {"loss": 0.5, "odd": math.inf})
    evaluator.add_metrics(1, {"loss": 0.1})
    evaluator.add_metrics(3, {"loss": 0.2})
    evaluator.pin(2)
    assert contents(store.url("run")).items() > before.items()
    copy_tree(store.url("run"), tmp_path / "copied")
    filesystems.sync(store.url("run"), tmp_path / "synced")
    for manager in (trainer, CheckpointManager(tmp_path / "copied"), CheckpointManager(tmp_path / "synced")):
        for step in (4, 5, 6):
            manager.save(step, state_at(step))
        assert (manager.steps(), manager.best_step(), manager.pinned_steps()) == ([1, 2, 4, 5, 6], 1, [2])
        assert manager.metrics()[1] == {"train": 1, "loss": 0.1, "odd": math.inf}
    evaluator.unpin(2)
    trainer.save(7, state_at(7))
    assert trainer.steps() == [1, 5, 6, 7]


@on(*ONE_OF_EACH)
@pytest.mark.parametrize("format", ["bundle", "safetensors", "npz"])
def test_deleting(store, format):
    manager = trained(store.root, [1, 2, 3], format=format)
    manager.pin(2)
    for delete in (manager.delete, lambda step: tensor_io.remove(manager.path(step))):
        with pytest.raises(errors.FailedPreconditionError, match="step 2 is pinned"):
            delete(2)
    manager.delete(3)
    assert manager.restore()[0] == 2 and tensor_io.latest_checkpoint(store.root) == manager.path(2)
    tensor_io.remove(manager.path(1))
    manager.unpin(2)
    manager.delete(2)
    assert manager.restore() is None and names(store.root) == [NOTES]


@on("local", "s3")
@pytest.mark.parametrize("format", ["bundle", "npz"], ids=["the same format", "another"])
@pytest.mark.parametrize("blocking", [True, False])
def test_a_save_does_not_replace_a_pinned_step_and_says_how_to_unpin(store, format, blocking):
    trained(store.root, [1, 2], max_to_keep=2).pin(1)
    before, manager = contents(store.root), CheckpointManager(store.root, format=format)
    with pytest.raises(errors.FailedPreconditionError, match="step 1 is pinned") as refusal, manager:
        manager.save(1, state_at(9), blocking=blocking)
    assert contents(store.root) == before
    eval(re.search(r"tensor_io\.CheckpointManager.*", refusal.value.message)[0])
    manager.save(1, state_at(9))
    assert_same(manager.restore(), (1, state_at(9)))


def test_no_step_is_saved_again_while_the_pins_cannot_be_read(tmp_path):
    manager = trained(tmp_path, [1])
    write(tmp_path / NOTES, b"[]")
    with pytest.raises(errors.DataLossError, match=NOTES):
        manager.save(1, state_at(9))
    assert_same(manager.restore(), (1, state_at(1)))


def test_no_step_is_called_best_or_unpinned_while_the_added_metrics_cannot_be_read(tmp_path):
    manager = tensor_io.CheckpointManager(tmp_path, best_metric="loss")
    manager.save(1, state_at(1), metrics={"loss": 2})
    manager.save(2, state_at(2))
    manager.add_metrics(2, {"loss": 1})
    manager.pin(2)
    write(tmp_path / NOTES, b"[]")
    for question in (manager.best_step, manager.pinned_steps):
        with pytest.raises(errors.DataLossError, match=NOTES):
            question()
    with pytest.warns(tensor_io.CheckpointWarning, match="no added metric shows"):
        assert manager.metrics() == {1: {"loss": 2}, 2: {}}


EDITS = {
    "a pin": (lambda other: other.pin(1), [1, 2, 3]),
    "a metric": (lambda other: other.add_metrics(1, {"train": 9}), [1, 2, 3]),
    "a deletion": (lambda other: other.delete(2), [1, 3]),
    "a save": (lambda other: other.save(4, state_at(4), metrics={"train": 4}), [3, 4]),
}


@on("s3", "minio")
@pytest.mark.parametrize(("edit", "kept"), EDITS.values(), ids=EDITS)
def test_an_edit_counts_that_comes_between_a_saves_look_at_the_run_and_its_lock(store, monkeypatch, edit, kept):
    """The two share a round trip, so either may reach the store first."""
    manager = trained(store.root, [1, 2], max_to_keep=2, best_metric="train", best_mode="max")
    has_looked, scan, take = threading.Event(), RunIndex.scan, LockFile.take

    def noted_scan(index, **options):
        run = scan(index, **options)
        if options.get("coming"):
            has_looked.set()
        return run

    def late_take(turn, timeout=None):
        if timeout == 0:
            assert has_looked.wait(60)
            patches.undo()
            edit(CheckpointManager(store.root))
        take(turn, timeout)

    with monkeypatch.context() as patches:
        patches.setattr(RunIndex, "scan", noted_scan), patches.setattr(LockFile, "take", late_take)
        manager.save(3, state_at(3), metrics={"train": 3})
    listed = state_file.parse(read(store.url("checkpoint"))).paths
    assert manager.steps() == kept and listed == [f"ckpt-{step}" for step in kept]


def test_a_step_that_is_not_there(tmp_path):
    for manager in (trained(tmp_path / "run", [1]), CheckpointManager(tmp_path / "none")):
        for edit in (manager.pin, manager.unpin, manager.delete, lambda step: manager.add_metrics(step, {"a": 1})):  # noqa: B023
            with pytest.raises(errors.NotFoundError, match="no step 5"):
                edit(5)
    assert names(tmp_path) == ["run"] and NOTES not in names(tmp_path / "run")


def test_a_step_that_is_saved_again_loses_the_old_ones_metrics(tmp_path):
    trained(tmp_path, [1]).add_metrics(1, {"loss": 0})
    assert trained(tmp_path, [1]).metrics() == {1: {"train": 1}}


def test_a_damaged_step_can_be_deleted(tmp_path):
    manager = trained(tmp_path, [1, 2])
    write(tmp_path / "ckpt-2.index", b"")
    manager.delete(2)
    assert manager.restore()[0] == 1 and not list(tmp_path.glob("ckpt-2*"))


@pytest.mark.parametrize("text", [b"", b"[]", b'{"version": 1, "pinned": ["1"], "metrics": []}', b'{"version": 2}'])
def test_nothing_is_pruned_while_the_pins_cannot_be_read(tmp_path, text):
    manager = trained(tmp_path, [1], max_to_keep=1)
    write(tmp_path / NOTES, text)
    with pytest.warns(tensor_io.CheckpointWarning, match=f"{NOTES}.*nothing is pruned"):
        manager.save(2, state_at(2))
    with pytest.raises(errors.OpError, match=NOTES):
        manager.pin(2)
    assert manager.steps() == [1, 2] and manager.restore()[0] == 2 and (tmp_path / NOTES).read_bytes() == text


@on("local", "s3", "minio", "sftp")
@pytest.mark.slow
def test_no_pin_or_metric_is_lost_to_a_race(store):
    evaluator = """
import itertools, json, sys, tensor_io
manager, done = tensor_io.CheckpointManager(sys.argv[1]), []
for pick in itertools.cycle([min, max]):  # the first is the next to be pruned
    if len(done) == 3:
        break
    try:
        manager.pin(step := pick(set(manager.steps()) - set(manager.pinned_steps()), default=10**9))
    except FileNotFoundError:
        continue
    manager.add_metrics(step, {sys.argv[2]: step})
    done.append(step)
print(json.dumps(done))
"""
    manager, step = trained(store.root, [0], max_to_keep=2), 0
    with concurrent.futures.ThreadPoolExecutor() as pool:
        code = store.setup_code + evaluator
        jobs = {name: pool.submit(python, code, store.root, name, env=environment()) for name in "ab"}
        while not all(job.done() for job in jobs.values()):
            manager.save(step := step + 1, state_at(step))
            concurrent.futures.wait(jobs.values(), 0.05)
    for name, job in jobs.items():
        for step in json.loads(job.result().stdout):
            assert manager.metrics()[step][name] == step and tensor_io.verify(manager.path(step))


def test_inspect_marks_the_best_and_the_pinned(tmp_path):
    manager = trained(tmp_path, [1, 2, 3], keep_best=1, best_metric="train")
    manager.add_metrics(2, {"train": 0})
    for step in (2, 3):
        manager.pin(step)
    rows = tensorenv("inspect", tmp_path).stdout.splitlines()[2:]
    assert [row.split("  ")[-1] for row in rows[1:]] == ["best, pinned", "latest, pinned"] and rows[0].split()[
        -1
    ] == "1"
    marks = [(step["best"], step["pinned"]) for step in report("inspect", tmp_path)["steps"]]
    assert marks == [(False, False), (True, True), (False, True)]


def test_a_pin_can_be_cleared_after_its_files_were_removed(tmp_path):
    (manager := trained(tmp_path, [1, 2])).pin(1)
    for file in tmp_path.glob("ckpt-1.*"):
        file.unlink()
    manager.unpin(1)
    assert trained(tmp_path, [1]).pinned_steps() == []


@on("s3")
def test_an_added_metric_that_is_nan_stops_no_pruning(store):
    manager = CheckpointManager(store.root, max_to_keep=2)
    for step in (1, 2, 3):
        manager.save(step, state_at(step))
        manager.add_metrics(step, {"loss": float("nan")})
    assert manager.steps() == [2, 3]


@on("s3")
@pytest.mark.parametrize("earlier", [[], [1]])
def test_a_step_that_is_deleted_between_its_managers_scan_and_lock_prunes_no_other(store, monkeypatch, earlier):
    def scan_and_delete(index, **options):
        run = scan(index, **options)
        if options.get("coming") and not has_deleted:
            has_deleted.append(True)
            for name in ("ckpt-2.index", "ckpt-2.data-00000-of-00001"):  # all that a `delete` of it changes
                gfile.remove(store.url(name))
        return run

    manager, scan, has_deleted = CheckpointManager(store.root, max_to_keep=1), RunIndex.scan, []
    for step in earlier:
        manager.save(step, state_at(step))
    monkeypatch.setattr(RunIndex, "scan", scan_and_delete)
    manager.save(2, state_at(2))
    assert has_deleted and manager.steps() == earlier
    assert_same(manager.restore(), (1, state_at(1)) if earlier else None)
