import concurrent.futures
import math
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import warnings

import numpy as np
import pytest

import tensor_io
from filesystems import errors, gfile
from tensor_io import CheckpointManager, CheckpointWarning
from tests.support.checkpoints import assert_same, in_any_generation, layouts, state_at
from tests.support.command import report, tensorenv
from tests.support.helpers import DATA, copy_tree, environment, flip_bit, names, python, read, write
from tests.support.internals import Commit, locate, locks
from tests.support.stores import WRITABLE, on, one_server_each


def run_of(directory, steps, **options):
    manager = CheckpointManager(directory, **options)
    for step in steps:
        manager.save(step, state_at(step))
    return manager


@on(*WRITABLE)
@pytest.mark.parametrize("format", ["bundle", "safetensors", "npz"])
@one_server_each
def test_order_follows_commits(store, format):
    manager = CheckpointManager(store.url("run"), max_to_keep=2, format=format)
    assert (manager.restore(), manager.steps(), names(store.root)) == (None, [], [])
    for step in (900, 1000, 200):
        manager.save(step, state_at(step), metrics={"loss": np.float32(step)})
    fresh = CheckpointManager(store.url("run"))
    assert fresh.metrics() == {1000: {"loss": 1000.0}, 200: {"loss": 200.0}} and fresh.steps() == [1000, 200]
    assert_same(fresh.restore(), (200, state_at(200)))
    assert_same(fresh.restore(1000), (1000, state_at(1000)))
    with pytest.raises(errors.NotFoundError, match="no step 900"):
        fresh.restore(900)


def test_order_needs_neither_the_pointer_nor_times(tmp_path, monkeypatch):
    run_of(tmp_path, [1000])
    stale = read(tmp_path / "checkpoint")
    monkeypatch.setattr(time, "time_ns", lambda: 5)
    run_of(tmp_path, [200])
    os.utime(tmp_path / "ckpt-200.index", (1, 1))
    for pointer in (stale, b"garbage", None):
        (tmp_path / "checkpoint").unlink() if pointer is None else write(tmp_path / "checkpoint", pointer)
        assert CheckpointManager(tmp_path).restore()[0] == tensor_io.load(tmp_path)["step"] == 200
        assert tensor_io.latest_checkpoint(tmp_path) == str(tmp_path / "ckpt-200")


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"max_to_keep": 1}, [7]),
        ({"max_to_keep": None}, [1, 2, 3, 4, 5, 6, 7]),
        ({"max_to_keep": 2, "keep_every": 3}, [3, 6, 7]),
        ({"max_to_keep": 1, "keep_best": 2, "best_metric": "m"}, [2, 4, 7]),
        ({"max_to_keep": 1, "keep_best": 1, "best_metric": "m", "best_mode": "max"}, [3, 7]),
    ],
)
def test_retention(tmp_path, options, kept):
    for step, score in enumerate([math.nan, 1, 9, 2, None, 2, math.nan], start=1):
        manager = CheckpointManager(tmp_path, **options)
        manager.save(step, state_at(step), metrics={} if score is None else {"m": score})
    assert manager.steps() == kept and len(names(tmp_path)) == 2 * len(kept) + 1
    assert manager.best_step() == (kept[0] if "keep_best" in options else None)


@pytest.mark.parametrize(
    "action",
    [
        lambda path: CheckpointManager(path, max_to_keep=0),
        lambda path: CheckpointManager(path, keep_best=1).save(1, {}),
        lambda path: CheckpointManager(path, best_mode="low"),
        lambda path: CheckpointManager(path, format="pt"),
        lambda path: CheckpointManager(path).save(-1, {}),
        lambda path: CheckpointManager(path).save(1.5, {}),
        lambda path: CheckpointManager(path).save(1, {}, metrics={"m": "low"}),
        lambda path: CheckpointManager(path).save(1, {"x": object()}, blocking=False),
    ],
)
def test_bad_arguments(tmp_path, action):
    with pytest.raises(errors.InvalidArgumentError):
        action(tmp_path / "run")
    assert names(tmp_path) == []


def test_saving_a_step_again_in_another_format(tmp_path):
    run_of(tmp_path, [1, 2])
    manager = CheckpointManager(tmp_path, format="npz")
    manager.save(1, state_at(9))
    assert (manager.steps(), manager.restore()[1]["step"]) == ([2, 1], 9)
    assert not gfile.exists(tmp_path / "ckpt-1.index")


HARM = {
    "data": lambda prefix: flip_bit(f"{prefix}.data-00000-of-00001", 100),
    "lost shard": lambda prefix: os.unlink(f"{prefix}.data-00000-of-00001"),
    "index": lambda prefix: flip_bit(f"{prefix}.index", 20),
}


@pytest.mark.parametrize("harm", HARM.values(), ids=HARM)
def test_fallback_on_damage(tmp_path, harm):
    manager = run_of(tmp_path, [1, 2, 3])
    harm(tmp_path / "ckpt-3")
    template = state_at(0)
    with pytest.warns(CheckpointWarning, match="restored step 2.*ckpt-3"):
        assert_same(CheckpointManager(tmp_path).restore(into=template), (2, state_at(2)))
    with pytest.raises(errors.DataLossError):
        manager.restore(3)
    harm(tmp_path / "ckpt-1"), harm(tmp_path / "ckpt-2")
    with pytest.raises(errors.DataLossError, match="every step is damaged"):
        CheckpointManager(tmp_path).restore()
    manager.save(3, state_at(3))
    assert_same(manager.restore(), (3, state_at(3)))


def test_a_damaged_step_leaves_no_trace_in_a_partial_restore(tmp_path):
    manager = CheckpointManager(tmp_path)
    manager.save(1, {"old": np.ones(4)})
    manager.save(2, {"new": np.full(4, 2.0), "old": np.full(4, 2.0)})
    flip_bit(tmp_path / "ckpt-2.data-00000-of-00001", 40)
    with pytest.warns(CheckpointWarning):
        restored = manager.restore(into={"new": np.zeros(4), "old": np.zeros(4)}, strict=False)
    assert_same(restored, (1, {"new": np.zeros(4), "old": np.ones(4)}))


def test_only_damage_falls_back(tmp_path):
    manager = run_of(tmp_path, [1])
    manager.save(2, {"other": np.ones(1)})
    with pytest.raises(errors.InvalidArgumentError, match="does not fit"):
        manager.restore(into=state_at(0))
    with pytest.raises(KeyError):
        manager.restore(names="b")


def test_a_run_that_lost_its_only_index_is_not_a_fresh_run(tmp_path):
    run_of(tmp_path, [1])
    (tmp_path / "ckpt-1.index").unlink()
    with pytest.raises(errors.DataLossError, match="ckpt-1"):
        CheckpointManager(tmp_path).restore()


@on("s3")
@pytest.mark.parametrize("file", ["ckpt-2.index", "ckpt-2.data", "list-type"])
@pytest.mark.parametrize(("status", "kind"), [(503, errors.UnavailableError), (403, errors.PermissionDeniedError)])
def test_an_outage_or_a_denial_raises(store, file, status, kind):
    run_of(store.root, [1, 2])
    store.proxy(attempts=1).fail(status, containing=file)
    with pytest.raises(kind):
        CheckpointManager(store.root).restore()


@on("s3")
def test_a_commit_whose_answer_is_lost_is_read_back(store):
    store.proxy(attempts=1).fail("lose answer", times=1, method="PUT", containing=".index")
    assert run_of(store.root, [1]).steps() == [1]


def test_a_save_in_the_background(tmp_path):
    release = threading.Event()
    state = state_at(1)
    with CheckpointManager(tmp_path) as manager:
        manager.save(1, state, blocking=False, progress=lambda done, total: release.wait())
        state["w"]["a"][:] = -1
        state["step"] = -1
        assert manager.steps() == []
        threading.Timer(0.1, release.set).start()
        manager.save(2, state_at(2), blocking=False)
        assert 1 in manager.steps()
    assert manager.steps() == [1, 2]
    assert_same(manager.restore(1), (1, state_at(1)))


@pytest.mark.parametrize("call", [CheckpointManager.wait, CheckpointManager.close, lambda manager: manager.save(2, {})])
def test_a_background_error_surfaces_once(tmp_path, call):
    (tmp_path / "ckpt-1.index").mkdir()
    manager = CheckpointManager(tmp_path)
    manager.save(1, state_at(1), blocking=False)
    with pytest.raises(errors.FailedPreconditionError):
        call(manager)
    call(manager)


@on("local", "s3")
def test_a_normal_exit_waits_for_the_save_and_tells_of_its_failure(store):
    code = """
import sys, time, numpy, tensor_io
slow = lambda done, total: time.sleep(0.2)
tensor_io.CheckpointManager(sys.argv[1]).save(1, {"x": numpy.ones(5 << 20)}, blocking=False, progress=slow)
tensor_io.CheckpointManager(sys.argv[1] + "/other").save(1, {}, blocking=False, progress=lambda *_: 1 / 0)
"""
    done = python(store.setup_code + code, store.root, env=environment(), check=False)
    assert CheckpointManager(store.root).restore()[1]["x"].sum() == 5 << 20
    assert "failed at exit: division by zero" in done.stderr and done.returncode == 120


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("method", ["main", *multiprocessing.get_all_start_methods()])
def test_an_unawaited_failure_fails_the_process_after_its_other_exit_work(tmp_path, method, fails):
    (tmp_path / "job.py").write_text(f"""
import atexit, multiprocessing, sys

def train():
    import tensor_io
    tensor_io.CheckpointManager("run").save(1, {{}}, blocking=False, progress=lambda *_: 1 / {int(not fails)})

if __name__ == "__main__":
    atexit.register(print, "registered earlier")
    if {method!r} == "main":
        train()
    else:
        (worker := multiprocessing.get_context({method!r}).Process(target=train)).start()
        worker.join()
        sys.exit(worker.exitcode)
""")
    done = subprocess.run([sys.executable, "job.py"], cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert (done.returncode != 0, done.stdout) == (fails, "registered earlier\n"), done.stderr


def test_the_stop_signal():
    before = signal.getsignal(signal.SIGTERM)
    with tensor_io.StopSignal() as stop:
        assert not stop.should_stop()
        signal.raise_signal(signal.SIGTERM)
        assert stop.should_stop()
    assert signal.getsignal(signal.SIGTERM) == before


def test_the_watcher_copes_with_pruning_and_damage(tmp_path):
    trainer = run_of(tmp_path, [1, 2], max_to_keep=2)
    watcher = CheckpointManager(tmp_path).watch(interval=0.01, timeout=0.1)
    assert_same(next(watcher), (1, state_at(1)))
    for step in (3, 4):
        trainer.save(step, state_at(step))
    HARM["data"](tmp_path / "ckpt-3")
    with pytest.warns(CheckpointWarning, match="step 3"):
        assert next(watcher)[0] == 4
    later = trainer.watch(timeout=0, skip_existing=True)
    trainer.save(4, state_at(5))
    assert [state["step"] for _, state in watcher] == [state["step"] for _, state in later] == [5]


@on("local", "memory")
@pytest.mark.sweep(1)
@pytest.mark.slow
def test_readers_beside_a_busy_trainer(store):
    trainer = run_of(store.root, [0], max_to_keep=1)
    with concurrent.futures.ThreadPoolExecutor() as pool, warnings.catch_warnings(action="error"):
        training = pool.submit(lambda: [trainer.save(step, state_at(step), durable=False) for step in range(1, 150)])
        watching = pool.submit(lambda: list(CheckpointManager(store.root).watch(interval=0.001, timeout=1)))
        while not training.done():
            step, state = CheckpointManager(store.root).restore()
            assert_same(state, state_at(step))
        training.result()
    seen = [step for step, state in watching.result() if state["step"] == step]
    assert seen == sorted(set(seen)) and seen[-1] == 149


def test_it_removes_only_what_it_made(tmp_path):
    run_of(tmp_path, [1])
    tensor_io.save(tmp_path / "ckpt-2", state_at(2))
    for suffix in (".index", ".data-00000-of-00001"):
        gfile.copy(tmp_path / f"ckpt-1{suffix}", tmp_path / f"ckpt-77{suffix}")
    for name in ("notes.txt", "ckpt-1.notes", "ckpt-88.data-00000-of-00001", ".ckpt-x.lock"):
        write(tmp_path / name, b"somebody's")
    foreign = set(names(tmp_path)) - {"ckpt-1.index", "ckpt-1.data-00000-of-00001"}
    for name in (".ckpt-5.lock", "ckpt-5.data-00000-of-00001", ".ckpt-5.index.tmp-0123456789abcdef"):
        write(tmp_path / name, b"")
    journal = '{"name": "ckpt-5", "shards": ["ckpt-5.data-00000-of-00001"], "writer": "", "until": 0}'
    write(tmp_path / ".ckpt-5.lock-0123456789abcdef", journal)
    before = names(tmp_path)
    with pytest.warns(CheckpointWarning, match="index of ckpt-88 is missing"):
        CheckpointManager(tmp_path, max_to_keep=1).restore()
    assert names(tmp_path) == before
    with Commit(locate(tmp_path / "ckpt-6")):
        write(tmp_path / "ckpt-6.data-00000-of-00001", b"a live writer's")
        run_of(tmp_path, [3], max_to_keep=1)
    assert set(names(tmp_path)) - foreign == {
        "ckpt-3.index",
        "ckpt-3.data-00000-of-00001",
        "ckpt-6.data-00000-of-00001",
    }
    assert foreign < set(names(tmp_path))


@pytest.mark.parametrize(
    ("case", "steps"),
    [
        ("manager", [6, 8, 14]),
        ("manager_non_ascii", [6, 8, 12]),
        ("manager_stale_paths", [7, 9, 15]),
        ("v1_sharded", [74179]),
    ],
)
def test_resuming_tensorflows_run(tmp_path, case, steps):
    copy_tree(DATA / "checkpoints" / case, str(tmp_path))
    manager = CheckpointManager(tmp_path, max_to_keep=1)
    assert_same(manager.restore(), (steps[-1], tensor_io.load(DATA / "checkpoints" / case)))
    theirs = read(tmp_path / "checkpoint")
    for step in (1, 2):
        manager.save(step, state_at(step))
    assert manager.steps() == [*steps, 2]
    write(tmp_path / "checkpoint", theirs)  # as if we had crashed before the pointer
    assert manager.restore()[0] == 2


@on("s3")
def test_a_copied_run_works_and_leaves_the_original_alone(store, tmp_path):
    run_of(tmp_path, [5, 3])
    write(tmp_path / "checkpoint", f'model_checkpoint_path: "{tmp_path}/ckpt-3"')
    raw, root = store.raw()
    raw.put(f"{tmp_path}/", f"{root}/copy/", recursive=True)
    before = names(tmp_path)
    manager = CheckpointManager(store.url("copy"), max_to_keep=1)
    assert manager.restore()[0] == 3
    manager.save(4, state_at(4))
    assert (manager.steps(), names(tmp_path)) == ([4], before)


@on("local", "memory", "s3", "azure", "sftp")
@layouts
@pytest.mark.sweep(6)
@pytest.mark.turns("store", ("s3", "azure"))
def test_racing_writers_leave_one_whole_checkpoint(store, name, options):
    def save(step, path, **more):
        try:
            tensor_io.save(store.url(path), state_at(step), **options, **more)
        except errors.AlreadyExistsError:
            return None
        return step

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda step: save(step, f"a/{name}"), [1, 2, 3]))
        [winner] = filter(None, pool.map(lambda step: save(step, f"b/{name}", overwrite=False), [1, 2, 3]))
    found = tensor_io.load(store.url("a"))
    assert_same(found, state_at(found["step"]))
    assert_same(tensor_io.load(store.url("b")), state_at(winner))
    assert in_any_generation(names(store.url("a"))) == in_any_generation(names(store.url("b")))


@on("local", "s3")
@pytest.mark.sweep(1)
@pytest.mark.slow
def test_racing_processes_and_a_reader(store):
    code = """
import sys, numpy, tensor_io
for _ in range(int(sys.argv[3])):
    tensor_io.CheckpointManager(sys.argv[1]).save(7, {"w": [numpy.full(9999, int(sys.argv[2]))] * 3})
"""
    run_of(store.root, [7])
    rounds = 40 if store.kind == "local" else 3
    with concurrent.futures.ThreadPoolExecutor() as pool, warnings.catch_warnings(action="error"):
        writers = [
            pool.submit(python, store.setup_code + code, store.root, n, rounds, env=environment()) for n in (1, 2)
        ]
        while not all(writer.done() for writer in writers):
            arrays = CheckpointManager(store.root).restore()[1]["w"]
            assert isinstance(arrays, dict) or len(np.unique(arrays)) == 1
        assert all(writer.result() for writer in writers)
    generation = 1 if store.kind == "local" else 1 + 2 * rounds
    assert names(store.root) == ["checkpoint", f"ckpt-7.data-00000-of-{generation:05d}", "ckpt-7.index"]


@on("memory", "s3", "sftp")
@pytest.mark.sweep(1)
@pytest.mark.slow
def test_leases(store, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.0)
    write(store.url(".c.lock"), b"another-machine 1 token 1\n")
    tensor_io.save(store.url("c"), state_at(1))
    with Commit(locate(store.url("c"))), pytest.raises(errors.DeadlineExceededError):
        locks.LockFile(locate(store.url(".c.lock"))).take(timeout=2)  # a live holder keeps it beyond one lease

    def stall(done, total):
        if done and total > done:
            write(store.url(".c.lock"), b"another-machine 1 usurper 1\n")
            time.sleep(0.6)

    with pytest.raises(errors.AbortedError, match="took over"):
        tensor_io.save(store.url("c"), state_at(2), max_shard_size=1, progress=stall)
    assert_same(tensor_io.load(store.url("c")), state_at(1))
    assert b"usurper" in read(store.url(".c.lock"))


@pytest.mark.parametrize(
    "meddling",
    ["sys.stderr = open('log', 'w'); sys.stderr.close()", "atexit.register(setattr, sys, 'stderr', sys.stderr)"],
)
def test_an_unawaited_failure_fails_the_process_whatever_became_of_stderr(tmp_path, meddling):
    saving = "tensor_io.CheckpointManager('run').save(1, {}, blocking=False, progress=lambda *_: 1 / 0)"
    code = f"import atexit, sys, tensor_io; {meddling}; {saving}"
    assert python(code, cwd=tmp_path, env=environment(), check=False).returncode == 120


def test_a_first_save_from_an_exit_handler(tmp_path):
    python(
        "import atexit, tensor_io; atexit.register(tensor_io.save, 'c', {'step': 1})", cwd=tmp_path, env=environment()
    )
    assert tensor_io.load(tmp_path / "c") == {"step": 1}


@pytest.mark.parametrize("steps", [[], [1]])
def test_inspect_shows_what_a_crash_has_left(tmp_path, steps):
    run = tensor_io.CheckpointManager(tmp_path)
    for step in steps:
        run.save(step, state_at(step))
    (tmp_path / "ckpt-5.data-00000-of-00001").write_bytes(b"someone else's")
    crashing = "tensor_io.CheckpointManager(sys.argv[1]).save(2, {'w': numpy.ones(1000)})"
    before_the_record = "tensor_io.storage.commit.Commit.finish = lambda *_: os._exit(1)"
    python(f"import os, sys, numpy, tensor_io; {before_the_record}; {crashing}", tmp_path, check=False)
    assert report("inspect", tmp_path)["leftovers"] == {"ckpt-2.data-00000-of-00001": 8000}
    assert "8.0 kB in 1 file left by saves that have crashed" in tensorenv("inspect", tmp_path).stdout
    run.save(3, state_at(3))
    assert report("inspect", tmp_path)["leftovers"] == {}
