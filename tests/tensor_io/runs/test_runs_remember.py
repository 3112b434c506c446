"""A run never forgets in silence: not a step, not its policy, and not that it exists."""

import errno
import itertools
import os

import pytest

import tensor_io
from filesystems import errors, gfile
from tensor_io import CheckpointManager, CheckpointWarning
from tests.support.checkpoints import assert_same, state_at
from tests.support.helpers import names, symlink, write
from tests.support.internals import LocalBackend
from tests.support.scenarios import torch_file
from tests.support.stores import OBJECT_STORES, on

pytestmark = pytest.mark.filterwarnings("error")
sharded = pytest.mark.parametrize(
    ("format", "index"), [("bundle", ".index"), ("safetensors", ".safetensors.index.json")]
)


def train(manager, steps, **options):
    for step in steps:
        manager.save(step, state_at(step), metrics={"loss": abs(step - 2)}, durable=False, **options)
    return manager


@sharded
def test_a_lost_index(tmp_path, format, index):
    manager = train(CheckpointManager(tmp_path, format=format), [5, 3], max_shard_size=1)
    os.remove(tmp_path / f"ckpt-3{index}")
    for latest in (manager.latest_step, lambda: manager.restore()[0]):
        with pytest.warns(CheckpointWarning, match="the index of ckpt-3.* is missing"):
            assert latest() == 5
    os.remove(tmp_path / f"ckpt-5{index}")
    with pytest.raises(errors.DataLossError, match="no other step is left"):
        manager.restore()
    left = names(tmp_path)
    with pytest.warns(CheckpointWarning, match="left alone"):
        train(manager, [3], max_shard_size=1)
    assert_same(tensor_io.load(manager.path(3)), state_at(3))
    assert set(left) < set(names(tmp_path))


def test_only_the_latest_step_is_missed(tmp_path):
    manager = train(CheckpointManager(tmp_path, format="npz"), [1, 2, 3])
    os.remove(tmp_path / "ckpt-2.npz")
    assert manager.restore()[0] == 3
    os.remove(tmp_path / "ckpt-3.npz")
    with pytest.warns(CheckpointWarning, match="ckpt-3.npz is gone"):
        assert manager.restore()[0] == 1


@on(*OBJECT_STORES)
@pytest.mark.parametrize("ask", [lambda url: CheckpointManager(url).restore(), tensor_io.latest_checkpoint])
def test_a_missing_bucket_is_not_a_new_run(store, ask):
    assert ask(store.url("run")) is None
    with pytest.raises(errors.NotFoundError, match="no bucket 'mistyped'"):
        ask(f"{store.protocol}://mistyped/run")


def test_a_file_or_a_dangling_link_is_not_a_new_run(tmp_path):
    write(tmp_path / "file", b"")
    symlink(tmp_path / "scratch", "/not/mounted")
    with pytest.raises(errors.FailedPreconditionError):
        CheckpointManager(tmp_path / "file").restore()
    with pytest.raises(errors.NotFoundError, match="link to /not/mounted"):
        CheckpointManager(tmp_path / "scratch/run").restore()


@pytest.mark.parametrize(
    "theirs",
    [
        "ckpt-100.pt",
        "checkpoint_100",
        "ckpt_100.tar",
        "ckpt-100",
        "epoch=3-step=100.ckpt",
        "checkpoint-100/",
        "100/",
        "global_step100/",
        "model_100.safetensors",
    ],
)
def test_another_trainers_checkpoints_are_named(tmp_path, theirs):
    gfile.mkdir(tmp_path / theirs) if theirs.endswith("/") else write(tmp_path / theirs, torch_file())
    manager = CheckpointManager(tmp_path)
    for step in (None, 99):
        with pytest.warns(CheckpointWarning, match=f"holds '{theirs.rstrip('/')}', which a manager does not restore"):
            assert (train(manager, [step] if step else []).restore() or [None])[0] == step
    assert train(manager, [101]).restore()[0] == 101


def test_logs_and_settings_are_not_checkpoints(tmp_path):
    for name in ("config.json", "events.out.tfevents.1700000000", "train-100.log"):
        write(tmp_path / name, b"")
    gfile.mkdir(tmp_path / "logs")
    assert CheckpointManager(tmp_path).restore() is None
    for name in ("20240101", "eval_step_500", "samples_epoch_20", "preds_step100.npz"):
        gfile.mkdir(tmp_path / name)
    assert train(CheckpointManager(tmp_path), [5]).restore()[0] == 5


@pytest.mark.parametrize(
    "theirs",
    [
        "run/checkpoint",
        "run/checkpoint-final/x",
        "run/best_model/x",
        "run/model-00001-of-00002.safetensors",
        "run.index",
    ],
)
def test_any_sign_of_saving_keeps_a_new_run_from_being_silent(tmp_path, theirs):
    gfile.makedirs((tmp_path / theirs).parent)
    write(tmp_path / theirs, torch_file())
    with pytest.warns(CheckpointWarning, match="no step to restore"):
        assert CheckpointManager(tmp_path / "run").restore() is None


@pytest.mark.parametrize(("steps", "damaged"), [([1, 2, 3], 1), ([1, 2, 3], 3), ([100, 900], 900)])
@pytest.mark.parametrize("has_pointer", [True, False])
def test_a_damaged_step_is_not_later_than_those_saved_since(tmp_path, steps, damaged, has_pointer):
    manager = train(CheckpointManager(tmp_path, max_to_keep=3), steps)
    os.truncate(tmp_path / f"ckpt-{damaged}.index", 10)
    for step in range(10, 16):
        if not has_pointer:
            os.remove(tmp_path / "checkpoint")
        train(manager, [step])
        assert manager.restore()[0] == tensor_io.load(tmp_path)["step"] == step
        assert tensor_io.latest_checkpoint(tmp_path) == str(tmp_path / f"ckpt-{step}")


def test_every_damaged_step_that_is_passed_over_is_named(tmp_path):
    manager = train(CheckpointManager(tmp_path), [7, 5, 3])
    for step in (5, 3):
        os.truncate(tmp_path / f"ckpt-{step}.index", 10)
    with pytest.warns(CheckpointWarning) as caught:
        assert manager.restore()[0] == 7
    assert [str(each.message).split(".index")[0][-1] for each in caught] == ["3", "5"]


def test_a_run_remembers_each_option_until_that_one_is_given_again(tmp_path):
    train(CheckpointManager(tmp_path, max_to_keep=2, keep_best=1, best_metric="loss", keep_every=4), range(1, 11))
    for step in range(11, 15):
        again = train(CheckpointManager(tmp_path), [step])
    assert (again.steps(), again.best_step()) == ([2, 4, 8, 12, 13, 14], 2)
    assert train(CheckpointManager(tmp_path, max_to_keep=3), [15]).steps() == [2, 4, 8, 12, 13, 14, 15]
    assert train(CheckpointManager(tmp_path, keep_best=2), [16]).steps() == [2, 4, 8, 12, 14, 15, 16]
    assert train(CheckpointManager(tmp_path, keep_every=None), [17]).steps() == [2, 4, 15, 16, 17]
    assert train(CheckpointManager(tmp_path, keep_best=0), [18]).steps() == [16, 17, 18]
    assert train(CheckpointManager(tmp_path), [19]).steps() == [17, 18, 19]


@pytest.mark.parametrize("options", [{}, {"keep_every": 4}, {"best_metric": "loss"}, {"best_mode": "max"}])
def test_without_max_to_keep_it_keeps_every_step(tmp_path, options):
    assert train(CheckpointManager(tmp_path, **options), range(7)).steps() == list(range(7))


def test_best_metric_alone_keeps_the_best(tmp_path):
    train(CheckpointManager(tmp_path, max_to_keep=1), [2])
    assert train(CheckpointManager(tmp_path, best_metric="loss"), [3, 4]).steps() == [2, 4]


def test_keep_best_without_a_metric_is_refused_before_anything_is_saved(tmp_path):
    train(CheckpointManager(tmp_path, keep_best=1, best_metric="loss"), [1])
    before = names(tmp_path)
    for manager in (CheckpointManager(tmp_path, best_metric=None), CheckpointManager(tmp_path / "new", keep_best=1)):
        with pytest.raises(errors.InvalidArgumentError, match="keep_best is 1, which needs best_metric"):
            manager.save(2, {})
    assert names(tmp_path) == before


def test_a_step_that_is_copied_in_does_not_bring_its_runs_policy(tmp_path):
    manager = train(CheckpointManager(tmp_path / "run"), [1, 2])
    tensor_io.copy(train(CheckpointManager(tmp_path / "other", max_to_keep=1), [3]).path(3), tmp_path / "run/ckpt-3")
    assert train(manager, [4, 5]).steps() == [1, 2, 3, 4, 5]


def test_nothing_is_pruned_while_no_step_has_the_best_metric(tmp_path):
    manager = CheckpointManager(tmp_path, max_to_keep=1, best_metric="val_loss")
    with pytest.warns(CheckpointWarning, match="no step has the best_metric 'val_loss', only 'loss'"):
        train(manager, [1, 2, 3])
    assert manager.steps() == [1, 2, 3]
    manager.add_metrics(2, {"val_loss": 0})
    assert train(manager, [4]).steps() == [2, 4]


@pytest.mark.parametrize("stale", ["ckpt-1.index", "ckpt-1.data-00000-of-00001", "checkpoint"])
@pytest.mark.parametrize("times", [2, 999])
def test_a_stale_handle_is_tried_again_but_not_for_ever(tmp_path, monkeypatch, stale, times):
    train(CheckpointManager(tmp_path), [1])
    tries, open_reader = itertools.count(), LocalBackend.open_reader

    def fail(backend, path):
        if path.endswith(stale) and next(tries) < times:
            raise OSError(errno.ESTALE, "Stale file handle")
        return open_reader(backend, path)

    monkeypatch.setattr(LocalBackend, "open_reader", fail)
    if times == 2:
        assert CheckpointManager(tmp_path).restore()[0] == 1
        return
    for read in (CheckpointManager.restore, lambda manager: list(manager.watch(timeout=0))):
        with pytest.raises(errors.AbortedError, match="Stale file handle"):
            read(CheckpointManager(tmp_path))
    assert next(tries) < 20


def test_a_file_has_no_latest_checkpoint(tmp_path):
    tensor_io.save(tmp_path / "a.npz", {})
    assert tensor_io.latest_checkpoint(tmp_path / "a.npz") is None


def test_the_shards_of_a_damaged_step_are_kept_for_salvage_though_a_journal_names_them(tmp_path):
    manager = train(CheckpointManager(tmp_path), [1])
    shard = "ckpt-1.data-00000-of-00001"
    write(tmp_path / ".ckpt-1.lock-0123456789abcdef", f'{{"name":"ckpt-1","shards":["{shard}"],"writer":"","until":0}}')
    os.truncate(tmp_path / "ckpt-1.index", 10)
    train(manager, [2])
    assert shard in names(tmp_path)


@pytest.mark.parametrize("harm", [os.remove, lambda index: os.truncate(index, 10)], ids=["lost", "damaged"])
def test_harm_to_the_newest_step_does_not_bring_back_a_stricter_policy(tmp_path, harm):
    train(CheckpointManager(tmp_path, max_to_keep=2, keep_every=4), [1, 2])
    train(CheckpointManager(tmp_path, max_to_keep=None), [3])
    harm(tmp_path / "ckpt-3.index")
    with pytest.warns(CheckpointWarning, match="every step is kept until max_to_keep is given again"):
        train(CheckpointManager(tmp_path), [4])
    assert train(CheckpointManager(tmp_path), [5]).steps() == [1, 2, 4, 5]
    assert train(CheckpointManager(tmp_path, max_to_keep=1), [6]).steps() == [4, 6]


def test_accepting_a_loss_does_not_bring_back_a_stricter_policy(tmp_path):
    train(CheckpointManager(tmp_path, max_to_keep=3, format="npz"), [1, 2, 3])
    manager = train(CheckpointManager(tmp_path, max_to_keep=10, format="npz"), [4])
    os.remove(tmp_path / "ckpt-4.npz")
    write(tmp_path / "checkpoint", (tmp_path / "checkpoint").read_bytes().replace(b"ckpt-4", b"ckpt-3", 1))
    manager.delete(2)
    with pytest.warns(CheckpointWarning, match="a step after ckpt-3.npz is damaged or gone"):
        assert train(CheckpointManager(tmp_path), [5, 6]).steps() == [1, 3, 5, 6]


def test_a_plain_save_after_a_loss_also_says_that_pruning_stops(tmp_path):
    train(CheckpointManager(tmp_path, max_to_keep=3), [1, 2])
    os.remove(tmp_path / "ckpt-2.index")
    with pytest.warns(CheckpointWarning, match="every step is kept"):
        tensor_io.save(tmp_path / "ckpt-3", {})
