"""A run in two tiers: what reaches the mirror, what a restore takes, and what an outage does."""

import contextlib
import itertools
import multiprocessing
import pickle
import shutil
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import pytest

import tensor_io
from filesystems import errors
from tensor_io import CheckpointManager, CheckpointWarning
from tensor_io.distributed import MemoryStore
from tests.support.checkpoints import assert_same, layouts, on_ranks, state_at
from tests.support.helpers import flip_bit, python, read, write
from tests.support.internals import mirror_saver, mirror_upload
from tests.support.simulated import SimulatedStore, serve
from tests.support.stores import on

FAR = "sim://bucket/run"


class Link:
    """The way to a simulated store, which can be held up in the middle of an upload, or made to fail."""

    def __init__(self):
        self.error, self.is_open, self.is_waiting = None, threading.Event(), threading.Event()
        self.is_open.set()
        self.store = serve(SimulatedStore(posix=False))
        self.store.fault = lambda number, operation: self.error and self.error("injected")
        self.written, open_writer = [], self.store.open_writer

        def waiting(path, mode):
            if ".data-" in path:
                self.written.append(path)
                self.is_waiting.set()
                assert self.is_open.wait(60)
            return open_writer(path, mode)

        self.store.open_writer = waiting

    def hold_up_first_save(self, run):
        self.is_open.clear()
        run.save(1, state_at(1))
        assert self.is_waiting.wait(60)


@pytest.fixture
def link(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield (made := Link())
    made.is_open.set()
    serve(None)


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_all(run, steps, **options):
    for step in steps:
        run.save(step, state_at(step), **options)


def until(is_so):
    deadline = time.monotonic() + 60
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@layouts
def test_a_new_machine_resumes_from_the_mirror(name, options):
    format = name.partition(".")[2] or None
    tied = np.arange(5.0)
    state = state_at(7) | {"tied": [tied, tied], "none": np.empty((0, 2))}
    state |= {} if format else {"words": np.array(["a", "bc"], object)}
    more = {"metrics": {"loss": 2}, "metadata": {"a": "b"}, "files": {"note.txt": b"hello"}, **options}
    with CheckpointManager("near", format=format, dedupe=True, mirror="far") as run:
        run.save(7, state, **more)
    sizes = [sum(file.stat().st_size for file in Path(tier).iterdir()) for tier in ("near", "far")]
    assert abs(sizes[0] - sizes[1]) < 30 and all(file.stat().st_nlink == 1 for file in Path("far").iterdir())
    shutil.rmtree("near")
    run = CheckpointManager("near", format=format, mirror="far")
    assert_same(run.restore(), (7, state))
    assert (run.latest_step(), run.steps(), run.mirror.metrics()) == (7, [], {7: {"loss": 2}})
    with tensor_io.open(run.path(7)) as checkpoint:
        assert (checkpoint.metadata, dict(checkpoint.files)) == ({"a": "b"}, {"note.txt": b"hello"})


@on("s3", "gcs", "azure", "sftp")
def test_on_every_store(store):
    with CheckpointManager("near", mirror=CheckpointManager(store.url("run"), max_to_keep=1)) as run:
        save_all(run, [1, 2], blocking=False)
    assert_same(CheckpointManager("other", mirror=store.url("run")).restore(), (2, state_at(2)))
    assert run.mirror.steps() == [2]


def test_steps_between_uploads_are_passed_over_but_not_those_that_the_mirror_keeps(link):
    far = CheckpointManager(FAR, max_to_keep=2, keep_every=4, best_metric="loss")
    with CheckpointManager("near", max_to_keep=1, mirror=far) as run:
        link.hold_up_first_save(run)
        for step in range(2, 12):
            run.save(step, state_at(step), metrics={"loss": abs(step - 5)})
            if step == 6:
                run.pin(6)
        assert run.steps() == [1, 4, 5, 6, 8, 11] and not run.is_busy
        link.is_open.set()
    assert [path.split("-")[1].split(".")[0] for path in link.written] == ["1", "4", "5", "6", "8", "11"]
    assert (far.steps(), far.pinned_steps(), run.steps(), run.best_step()) == ([4, 5, 6, 8, 11], [6], [6, 11], 5)


def test_uploads_go_on_though_a_save_comes_during_every_look_at_the_mirror(link):
    steps, list_dir, is_training = itertools.count(1), link.store.list_dir, threading.Event()

    def saving_meanwhile(*arguments):
        if is_training.is_set() and threading.current_thread().name == "tensorenv-mirror":
            save_all(run, [next(steps)], durable=False)
        return list_dir(*arguments)

    with CheckpointManager("near", max_to_keep=1, mirror=CheckpointManager(FAR, max_to_keep=1)) as run:
        link.store.list_dir = saving_meanwhile
        is_training.set()
        run.save(0, state_at(0))
        try:
            until(lambda: len(link.written) > 2)
        finally:
            is_training.clear()


def test_a_step_that_was_never_announced_does_not_end_a_later_rollback():
    with CheckpointManager("near", mirror=CheckpointManager("far", max_to_keep=None)) as run:
        save_all(run, [1, 2])
        run.wait()
        before_the_last = read("far/checkpoint")
        save_all(run, [3])
    write("far/checkpoint", before_the_last.replace(b"ckpt-2", b"ckpt-1", 1))
    for _ in range(2):
        with CheckpointManager("near", mirror="far") as run:
            assert run.restore()[0] == 1


def test_each_tier_remembers_its_own_retention(link):
    with CheckpointManager("near", max_to_keep=1, mirror=CheckpointManager(FAR, max_to_keep=2, keep_every=5)) as run:
        run.save(0, state_at(0))
    with CheckpointManager("other", max_to_keep=1, mirror=FAR) as run:
        link.error = errors.UnavailableError  # so it cannot learn of `keep_every` yet
        save_all(run, range(1, 9))
        link.error = None
    assert (run.mirror.steps(), run.steps()) == ([0, 5, 8], [8])
    save_all(CheckpointManager(FAR), [9, 11, 12])
    assert run.mirror.steps() == [0, 5, 11, 12]


def test_training_goes_on_through_an_outage(link, monkeypatch):
    with CheckpointManager("near", max_to_keep=2, mirror=CheckpointManager(FAR, max_to_keep=2)) as run:
        assert run.restore() is None
        link.error = errors.UnavailableError
        save_all(run, range(1, 30))
        assert run.steps() == [28, 29]
        with pytest.raises(errors.UnavailableError, match=FAR):
            run.wait()
        monkeypatch.setattr(mirror_saver, "_QUIET_OUTAGE", 0)
        with pytest.warns(CheckpointWarning, match="no upload has succeeded"):
            save_all(run, [30])
        monkeypatch.setattr(mirror_saver, "LONGEST_OUTAGE", 0)
        with pytest.raises(errors.UnavailableError, match="no upload has succeeded"):
            save_all(run, [31])
        link.error = None
        until(lambda: run.mirror.steps() == [31])  # with no further call


def test_a_mirror_that_falls_ever_further_behind_stops_the_saves(link):
    with CheckpointManager("near", max_to_keep=1, mirror=CheckpointManager(FAR, max_to_keep=None)) as run:
        link.hold_up_first_save(run)
        save_all(run, range(2, 17))
        with pytest.raises(errors.ResourceExhaustedError, match="16 steps behind"):
            save_all(run, [17])
        link.is_open.set()
        run.wait()
        save_all(run, [17])
    assert (run.mirror.steps(), run.steps()) == (list(range(1, 18)), [17])


def test_a_refusal_is_an_error_and_costs_no_local_step(link):
    link.error = errors.PermissionDeniedError
    run = CheckpointManager("near", mirror=FAR)
    with pytest.raises(errors.PermissionDeniedError):
        for step in range(10_000):
            run.save(step, state_at(step), durable=False)
    assert run.steps()[-1] == step
    for _ in range(2):
        with pytest.raises(errors.PermissionDeniedError):
            run.close()
    link.error = None
    run.wait()
    assert run.mirror.steps() == [step]


@pytest.mark.parametrize("has_steps", [False, True])
def test_no_restore_without_the_mirror(link, has_steps):
    save_all(CheckpointManager("near"), [1] if has_steps else [])
    link.error = errors.UnavailableError
    for call in (CheckpointManager.restore, CheckpointManager.latest_step):
        with pytest.raises(errors.UnavailableError):
            call(CheckpointManager("near", mirror=FAR))


def test_the_last_commit_of_either_tier_is_the_latest(monkeypatch):
    with CheckpointManager("first", mirror="far") as run:
        save_all(run, [100])
    with monkeypatch.context() as patch, CheckpointManager("second", mirror="far") as other:
        patch.setattr(time, "time_ns", lambda now=time.time_ns: now() - 10**14)  # its clock is a day behind
        other.restore()
        save_all(other, [50])
    with run:
        assert_same(run.restore(), (50, state_at(50)))
    assert run.mirror.steps() == [100, 50]
    CheckpointManager("first").save(50, state_at(51))
    assert_same([run.restore(), run.restore(50)], [(50, state_at(51))] * 2)


@pytest.mark.parametrize("file", ["ckpt-2.data-00000-of-00001", "ckpt-2.index"])
def test_a_damaged_step_comes_from_the_other_tier(file):
    with CheckpointManager("near", mirror="far") as run:
        save_all(run, [1, 2])
    flip_bit(f"near/{file}", 3)
    with pytest.warns(CheckpointWarning, match="passed over"):
        assert_same(run.restore(), (2, state_at(2)))
    for each in Path("near").glob("ckpt-*"):
        each.unlink()
    with pytest.warns(CheckpointWarning, match="only the other tier"):
        assert_same(run.restore(), (2, state_at(2)))


@layouts
def test_damage_never_reaches_the_mirror(name, options):
    format = name.partition(".")[2] or None
    CheckpointManager("near", format=format).save(1, state_at(1), **options)
    CheckpointManager("near", format=format).save(2, {"w": np.random.default_rng(0).random(5000)}, **options)
    flip_bit(max(Path("near").glob("ckpt-2*"), key=lambda file: file.stat().st_size), 20_000)
    run = CheckpointManager("near", format=format, mirror="far")
    run.restore(1)
    with pytest.raises(errors.DataLossError, match="near"):
        run.wait()
    assert run.mirror.steps() == [1] and not list(Path("far").glob("*ckpt-2*"))


@pytest.mark.parametrize("tier", ["near", "far"])
def test_a_rollback_by_hand_in_either_tier_holds(tier):
    with CheckpointManager("near", mirror=CheckpointManager("far", max_to_keep=None)) as run:
        save_all(run, [1, 2, 3])
    CheckpointManager("near").save(4, state_at(4))
    state_file = Path(tier, "checkpoint")
    state_file.write_text('model_checkpoint_path: "ckpt-1"\n' + state_file.read_text().partition("\n")[2])
    for _ in range(2):
        with CheckpointManager("near", mirror="far") as run:
            assert run.restore()[0] == 1
            with pytest.raises(errors.FailedPreconditionError, match="save a step first"):
                run.delete(3)
    with run:
        run.save(2, state_at(22))
    assert_same(CheckpointManager("new", mirror="far").restore(), (2, state_at(22)))


def test_a_save_ends_a_rollback_in_the_mirror_before_it_gets_there(link):
    with CheckpointManager("near", mirror=CheckpointManager(FAR, max_to_keep=None)) as run:
        save_all(run, [1, 2, 3])
    write(f"{FAR}/checkpoint", read(f"{FAR}/checkpoint").replace(b"ckpt-3", b"ckpt-1", 1))
    with pytest.raises(errors.UnavailableError), CheckpointManager("near", mirror=FAR) as run:
        assert run.restore()[0] == 1
        link.error = errors.UnavailableError
        save_all(run, [10])
    link.error = None
    with CheckpointManager("near", mirror=FAR) as run:
        assert run.restore()[0] == 10
    assert run.mirror.latest_step() == 10


@pytest.mark.posix  # on Windows, each lease that a failure leaves must be waited out
def test_a_rollback_in_the_mirror_ends_only_in_a_new_step_whichever_request_fails(link):
    with CheckpointManager("near", mirror=CheckpointManager(FAR, keep_every=1)) as run:
        save_all(run, [1, 2], durable=False)
    save_all(CheckpointManager("near"), [3], durable=False)
    write(f"{FAR}/checkpoint", read(f"{FAR}/checkpoint").replace(b"ckpt-2", b"ckpt-1", 1))
    store = link.store
    for failing in range(1, 200, 3):
        shutil.copytree("near", disk := f"disk{failing}")
        far = store.after_reboot()
        with contextlib.suppress(errors.UnavailableError), CheckpointManager(disk, mirror=FAR) as run:
            assert run.restore()[0] == 1
            last = far.calls + failing
            far.fault = lambda number, _, last=last: errors.UnavailableError("injected") if number >= last else None
            save_all(run, [11], durable=False)
        far.fault = lambda number, _: None
        assert CheckpointManager(FAR).latest_step() in (1, 11)
        CheckpointManager(disk, mirror=FAR).close()
        assert CheckpointManager(FAR).latest_step() == 11
        if far.calls < last:
            break


def test_a_step_stays_until_the_mirror_has_its_added_metrics(link):
    with CheckpointManager("near", max_to_keep=1, mirror=CheckpointManager(FAR, max_to_keep=1, best_metric="l")) as run:
        for step, loss in enumerate([9, 1, 4]):
            run.save(step, state_at(step))
            run.wait()
            CheckpointManager("near").add_metrics(step, {"l": loss})
        save_all(run, [3])
    assert (run.mirror.steps(), run.steps()) == ([1, 3], [3])


@pytest.mark.parametrize("harm", [lambda: flip_bit("near/ckpt-2.index", 3), lambda: shutil.rmtree("near")])
def test_a_step_that_is_lost_before_its_upload_is_an_error(link, harm):
    run = CheckpointManager("near", mirror=FAR)
    link.error = errors.UnavailableError
    save_all(run, [1, 2])
    harm()
    link.error = None
    with pytest.raises(errors.DataLossError, match="step 2 was damaged or lost"):
        run.close()


def test_a_step_that_no_manager_has_saved_is_not_passed_over_in_silence():
    tensor_io.save("near/ckpt-0", state_at(0))
    with pytest.raises(errors.FailedPreconditionError, match=r"ckpt-0 .* is not uploaded: copy it"):
        CheckpointManager("near", mirror="far").close()
    tensor_io.copy("near/ckpt-0", "far/")
    with CheckpointManager("near", mirror="far") as run:
        run.pin(0)
        save_all(run, [1])
    tensor_io.copy("far/ckpt-0", "far/ckpt-9")
    assert (run.mirror.pinned_steps(), run.restore()[0]) == ([0], 9)


def test_a_step_made_by_hand_neither_loses_nor_wins_by_a_guess():
    with CheckpointManager("old", mirror="far") as run:
        save_all(run, [3])
    tensor_io.save("near/ckpt-4", state_at(4))
    run = CheckpointManager("near", mirror="far")
    with pytest.raises(errors.FailedPreconditionError, match="nothing tells if it is later"):
        run.restore()
    run.pin(4)
    save_all(run, [1])
    with pytest.raises(errors.FailedPreconditionError, match="outside the run, and unpin it"):
        run.close()
    run.unpin(4)
    run.close()
    assert run.restore()[0] == run.mirror.restore()[0] == 1


def test_only_a_save_ends_a_rollback_but_any_machines_does():
    def roll_back(tier):
        Path(tier, "checkpoint").write_bytes(read(f"{tier}/checkpoint").replace(b"ckpt-4", b"ckpt-3", 1))

    with CheckpointManager("near", mirror=CheckpointManager("far", max_to_keep=2)) as run:
        for step in range(1, 5):
            save_all(run, [step])
            run.wait()
        roll_back("far")
        run.pin(1)
    assert run.restore()[0] == 3
    roll_back("near")
    with CheckpointManager("other", mirror="far") as other:
        other.restore()
        save_all(other, [10])
    with pytest.raises(errors.FailedPreconditionError, match="save a step first"):
        run.delete(2)
    assert run.restore()[0] == 10


@pytest.mark.parametrize("has_edited", [False, True])
def test_wait_does_not_chase_another_process(link, has_edited):
    trainer, open_writer = CheckpointManager("near", max_to_keep=1), link.store.open_writer
    save_all(trainer, [1])

    def saving_meanwhile(path, mode):
        if ".data-" in path:
            save_all(trainer, [trainer.latest_step() + 1])
        return open_writer(path, mode)

    link.store.open_writer = saving_meanwhile
    with CheckpointManager("near", mirror=FAR) as evaluator:
        if has_edited:
            evaluator.add_metrics(1, {"loss": 1})
    assert trainer.steps() in ([2], [3])  # the thread has one try, and `close` another


def test_wait_uploads_what_another_process_has_left():
    save_all(CheckpointManager("near"), [1, 2])
    with CheckpointManager("near", mirror="far") as run:
        run.wait()
        assert run.mirror.steps() == [2]
        run.delete(2)
    assert run.mirror.steps() == [1]
    save_all(CheckpointManager("near"), [3])
    python("import gc, tensor_io; tensor_io.CheckpointManager('near', mirror='far').restore(); gc.collect()")
    assert run.mirror.steps() == [1, 3]


def test_a_step_that_is_saved_again_replaces_the_mirrors(link):
    with CheckpointManager("near", max_to_keep=1, mirror=CheckpointManager(FAR, max_to_keep=9)) as run:
        save_all(run, [2])
        run.wait()
        link.is_waiting.clear()
        link.hold_up_first_save(run)
        run.save(2, state_at(22))
        save_all(run, [3, 4])
        link.is_open.set()
    assert_same([run.mirror.steps(), run.restore(2)[1]], [[1, 2, 4], state_at(22)])


def test_a_stale_first_tier_gives_way_to_the_mirrors_commit():
    for disk, value in [("near", 3), ("other", 33)]:
        with CheckpointManager(disk, mirror="far") as run:
            run.save(3, state_at(value), metrics={"loss": value})
            run.save(value + 1, state_at(0), metrics={"loss": 20})
    with CheckpointManager("near", best_metric="loss", mirror="far") as run:
        run.pin(3)
        assert_same([tensor_io.load(run.path(3)), run.mirror.pinned_steps()], [state_at(33), [3]])
        assert run.best_step() == 4
    CheckpointManager("far").add_metrics(34, {"loss": 1})
    assert CheckpointManager("other", best_metric="loss", mirror="far").best_step() == 34


def test_a_save_is_refused_for_a_step_that_must_stay_in_the_mirror():
    save_all(far := CheckpointManager("far"), [1, 2])
    far.pin(2)
    with CheckpointManager("near", mirror="far") as run:
        with pytest.raises(errors.AlreadyExistsError):
            run.save(1, {}, overwrite=False)
        with pytest.raises(errors.FailedPreconditionError, match="pinned"):
            run.save(2, {})
        far.unpin(2)
        save_all(run, [2])


def test_steps_that_the_mirror_has_are_not_behind():
    for steps in (range(10), range(10, 20), [20]):
        with CheckpointManager("near", mirror=CheckpointManager("far", max_to_keep=None)) as run:
            save_all(run, steps, durable=False)
    assert run.mirror.steps() == list(range(21))


def test_a_rank_that_gives_up_does_not_keep_the_others_waiting(link):
    has_given_up = threading.Event()

    def train(group):
        run = CheckpointManager("near", group=group, mirror=FAR)
        save_all(run, [1])
        if group.rank:
            with pytest.raises(errors.UnavailableError):
                run.close()
            link.error = None
            return has_given_up.set()
        assert has_given_up.wait(60)
        run.close()

    link.error = errors.UnavailableError
    assert on_ranks(train, 2, MemoryStore(), timeout=600) == [None] * 2
    assert CheckpointManager(FAR).steps() == [1]


def test_edits_reach_both_tiers():
    with CheckpointManager("near", max_to_keep=2, mirror=CheckpointManager("far", max_to_keep=None)) as run:
        save_all(run, [1, 2, 3])
        run.wait()
        for step in (1, 2):  # of which the first is only in the mirror
            run.pin(step)
            run.add_metrics(step, {"loss": step})
        run.wait()
        assert (run.mirror.pinned_steps(), run.mirror.metrics()) == ([1, 2], {1: {"loss": 1}, 2: {"loss": 2}, 3: {}})
        with pytest.raises(errors.FailedPreconditionError, match="pinned"):
            run.delete(2)
        run.unpin(2)
        run.delete(3)
    assert (run.mirror.pinned_steps(), run.mirror.steps(), run.steps(), run.restore()[0]) == ([1], [1, 2], [2], 2)


@on("s3")
@pytest.mark.parametrize("format", ["bundle", "safetensors"])
def test_dedupe_uploads_a_frozen_shard_once(store, format):
    frozen, proxy = np.random.default_rng(0).random(200_000), store.proxy()
    with CheckpointManager("near", format=format, dedupe=True, mirror=store.url("run")) as run:
        for step in range(4):
            proxy.requests.clear()
            run.save(step, {"frozen": frozen, "step": np.array(step)})
            run.wait()
    assert sum(request.sent_bytes for request in proxy.requests) < frozen.nbytes / 20
    assert_same(run.mirror.restore()[1], {"frozen": frozen, "step": np.array(3)})


@pytest.mark.parametrize("dedupe", [False, True])
def test_each_rank_uploads_its_own_shard(link, monkeypatch, dedupe):
    whole, senders, send = np.arange(3000.0).reshape(3, -1), set(), mirror_upload.fs.duplicate

    def noting(source, target, **options):
        if "on_chunk" in options:
            senders.add((threading.current_thread(), source.name.split(".")[0], source.name))
        return send(source, target, **options)

    def state(rank, step):
        return {"w": tensor_io.Shard(whole[rank : rank + 1] + step, whole.shape, (rank, 0))}

    def train(group):
        with CheckpointManager("near", max_to_keep=1, group=group, dedupe=dedupe, mirror=FAR) as run:
            for step in range(1, 9):
                if group.rank == 0:
                    link.error = errors.UnavailableError if step in (3, 4) else None
                run.save(step, state(group.rank, step), blocking=step % 2 == 0)
        assert 8 in run.mirror.steps()

    def resume(group):
        step, found = CheckpointManager("other", group=group, mirror=FAR).restore(into=state(group.rank, 0))
        return step, found["w"].array.tolist() == state(group.rank, 8)["w"].array.tolist()

    monkeypatch.setattr(mirror_upload.fs, "duplicate", noting)
    assert on_ranks(train, 3, MemoryStore()) == [None] * 3
    assert len({thread for thread, step, _ in senders if step == "ckpt-8"}) == 3
    assert on_ranks(resume, 3, MemoryStore()) == [(8, True)] * 3


def test_an_exit_waits_for_the_upload_and_tells_of_its_failure():
    code = "import sys, tensor_io; tensor_io.CheckpointManager('near', mirror=sys.argv[1]).save(1, {}, blocking=False)"
    python(code, "far")
    assert CheckpointManager("far").steps() == [1]
    Path("file").touch()
    failed = python(code, "file/far", check=False)
    assert failed.returncode == 120 and "file" in failed.stderr


@pytest.mark.slow
def test_an_exit_waits_for_the_upload_of_a_save_that_outlasts_the_main_thread():
    python("""if True:
        import threading, time, tensor_io
        from filesystems import internal

        class Slow:
            def state_dict(self):
                has_begun.set()
                threading.main_thread().join()
                return {}

            def load_state_dict(self, state): ...

        internal.duplicate = lambda *a, send=internal.duplicate, **k: time.sleep(4) or send(*a, **k)
        run, has_begun = tensor_io.CheckpointManager("near", mirror="far"), threading.Event()
        threading.Thread(target=run.save, args=(1, {"slow": Slow()})).start()
        has_begun.wait()
    """)
    assert CheckpointManager("far").steps() == [1]


def test_an_exit_tries_again_after_a_wait_that_has_failed():
    python("""if True:
        import contextlib, tensor_io
        from filesystems import errors, internal

        def failing(*arguments, **options):
            raise errors.UnavailableError("injected")

        send, internal.duplicate = internal.duplicate, failing
        (run := tensor_io.CheckpointManager("near", mirror="far")).save(1, {})
        with contextlib.suppress(errors.UnavailableError):
            run.wait()
        internal.duplicate = send
    """)
    assert CheckpointManager("far").steps() == [1]


@pytest.mark.posix
@pytest.mark.slow
def test_an_exit_finishes_a_close_that_a_signals_handler_has_interrupted():
    python("""if True:
        import contextlib, gc, signal, time, tensor_io
        from filesystems import internal

        def preempt(*_):
            raise LookupError

        internal.duplicate = lambda *a, send=internal.duplicate, **k: time.sleep(5) or send(*a, **k)
        signal.signal(signal.SIGALRM, preempt)
        with contextlib.suppress(LookupError), tensor_io.CheckpointManager("near", mirror="far") as run:
            run.save(1, {})
            signal.setitimer(signal.ITIMER_REAL, 0.2)
        del run
        gc.collect()
    """)
    assert CheckpointManager("far").steps() == [1]


def test_a_step_is_owed_again_if_an_outage_has_hidden_its_first_upload(link):
    def failing_after_the_record(number, operation):
        with contextlib.suppress(FileNotFoundError):
            return link.store.node("/bucket/run/ckpt-1.index") and errors.UnavailableError("injected")

    link.store.fault = failing_after_the_record
    with CheckpointManager("near", max_to_keep=1, mirror=FAR) as run:
        save_all(run, [1])
        with pytest.raises(errors.UnavailableError):
            run.wait()
        run.save(1, state_at(11))
        save_all(run, [2, 3])
        link.store.fault = lambda number, operation: None
    assert_same(run.mirror.restore(1)[1], state_at(11))


def test_a_disk_that_comes_back_does_not_upload_what_has_been_overtaken():
    save_all(CheckpointManager("near"), [2])
    with CheckpointManager("other", mirror="far") as run:
        save_all(run, [3])
    CheckpointManager("near", mirror="far").close()
    assert run.mirror.steps() == [3]


def _save_and_close(run):
    with run:
        save_all(run, [2])


@pytest.mark.posix
def test_a_manager_takes_its_mirror_to_another_process():
    with CheckpointManager("near", mirror=CheckpointManager("far", max_to_keep=1)) as run:
        save_all(run, [1])
    with warnings.catch_warnings(action="ignore"):  # of forking with threads
        (child := multiprocessing.get_context("fork").Process(target=_save_and_close, args=[run])).start()
    child.join()
    assert run.mirror.steps() == [2]
    with pickle.loads(pickle.dumps(run)) as copy:
        save_all(copy, [3])
    assert run.mirror.steps() == [3]


@pytest.mark.parametrize(
    ("mirror", "cause"),
    [
        (lambda: "near/", "own directory"),
        (lambda: CheckpointManager("far", mirror="farther"), "two tiers"),
        (lambda: CheckpointManager("far", format="npz"), "keeps its format"),
    ],
)
def test_a_mirror_that_cannot_serve_is_refused(mirror, cause):
    with pytest.raises(errors.InvalidArgumentError, match=cause):
        CheckpointManager("near", mirror=mirror())


def test_is_busy_while_a_background_save_is_in_flight(link):
    link.is_open.clear()
    with CheckpointManager(FAR) as run:
        assert not run.is_busy
        run.save(1, state_at(1), blocking=False)
        assert run.is_busy
        link.is_open.set()
        until(lambda: not run.is_busy)
        assert run.steps() == [1]


@pytest.mark.parametrize("size", [1, 2])
def test_restore_passes_over_steps_that_are_not_finite(size):
    with CheckpointManager("near", max_to_keep=2, mirror=CheckpointManager("far", max_to_keep=None)) as run:
        for step, value in enumerate([1.0, np.nan, -np.inf]):
            run.save(step, {"a": np.ones(2), "b": np.array([0, value], np.float16)})

    def restore(group, step=None):
        into = {"a": np.zeros(2), "b": np.zeros(2, np.float16)}
        number, _ = CheckpointManager("near", mirror="far", group=group).restore(step, into=into, finite=True)
        return number, into["b"].tolist()

    with pytest.warns(CheckpointWarning, match="not finite: tensor 'b' has 1") as told:
        assert on_ranks(restore, size, MemoryStore()) == [(0, [0, 1])] * size
    assert not any("far" in Path(str(each.message).split(": ")[1]).parent.name for each in told)
    with pytest.raises(errors.DataLossError, match="step 1 is damaged or not finite"):
        restore(None, 1)
    assert run.restore()[0] == 2
