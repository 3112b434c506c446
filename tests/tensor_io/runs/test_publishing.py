"""Weights that reach a follower as patches: exact, cheap, and never half applied."""

import contextlib
import copy
import itertools
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import filesystems
import tensor_io
from filesystems import errors
from tensor_io import CheckpointManager, Follower, Publisher, Shard
from tensor_io.distributed import MemoryStore
from tests.support.checkpoints import assert_same, on_ranks, sample
from tests.support.command import error_line, report, tensorenv
from tests.support.helpers import flip_bit
from tests.support.internals import differences
from tests.support.proxy import Answer, Server, ranged
from tests.support.simulated import SimulatedStore, serve
from tests.support.stores import on


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(differences, "BLOCK", 10_007)  # so that small tensors have several
    yield
    serve(None)


def version(step):
    """Each step moves about 1% of the values by a little, and leaves one tensor alone."""
    state = {
        "w": sample("bfloat16", (300, 200)),
        "v": sample("float32", (40, 50, 6)),
        "frozen": sample("int8", (9999,)),
    }
    for number in range(step):
        random = np.random.default_rng(number)
        for bits in (state["w"].view("u2"), state["v"].view("u4")):
            bits += (random.integers(-2, 3, bits.shape) * (random.random(bits.shape) < 0.012)).astype(bits.dtype)
    return state | {"step": step, "scale": np.array(step, "f4")}


def publish(url, steps, **options):
    with Publisher(url, **options) as publisher:
        for step in steps:
            publisher.publish(step, version(step))


def patches_in(url):
    return [each["step"] for each in report("inspect", url)["steps"] if each["patch"]]


def blank():
    return {name: value * 0 if name == "step" else np.zeros_like(value) for name, value in version(0).items()}


def data_read(proxy):
    total = sum(each.answered_bytes for each in proxy.requests if each.method == "GET" and ".data-" in each.url)
    proxy.requests.clear()
    return total


@given(
    st.sampled_from(["u1", "u2", "u4", "u8"]),
    st.integers(1, 3000),
    st.sampled_from([0, 0.001, 0.1, 1]),
    st.integers(0, 9),
)
def test_a_difference_is_exact(kind, count, share, seed):
    random = np.random.default_rng(seed)
    old, other = (random.integers(0, 256, count * int(kind[1]), np.uint8).view(kind) for _ in range(2))
    new = np.where(random.random(count) < share, other, old)
    data = differences.encode_and_update(0, updated := old.copy(), new)
    [found] = differences.applied([old], [differences.decode(data, old.dtype, count)])
    assert found.tolist() == updated.tolist() == new.tolist()


def test_a_malformed_difference_is_data_loss_or_stays_within_its_piece():
    data = differences.encode_and_update(0, np.zeros(900, "u2"), (np.arange(900) % 300 == 299).astype("u2"))
    refused = 0
    for at in range(len(data)):
        for changed in (data[:at], data[:at] + bytes([data[at] ^ 0x41]) + data[at + 1 :]):
            try:
                assert all(each.positions.max() < 900 for each in differences.decode(changed, np.dtype("u2"), 900))
            except errors.DataLossError:
                refused += 1
    assert refused > len(data)


@on("local", "s3", "gcs", "azure", "sftp")
def test_a_follower_gets_each_version_in_place(store):
    served = blank()
    follower, array = Follower(store.url("weights"), into=served), served["w"]
    assert follower.poll() is None
    with Publisher(store.url("weights"), full_every=3, keep=2) as publisher:
        for step in range(7):
            publisher.publish(step, version(step))
            publisher.wait()
            if step != 4:
                assert (follower.poll(), follower.poll(), follower.step) == (step, None, step)
                assert_same(served, version(step))
    assert served["w"] is array and CheckpointManager(store.url("weights")).steps() == [3, 4, 5, 6]
    assert follower.poll(4) == 4
    assert_same(served, version(4))


@on("s3")
def test_a_follower_reads_only_what_it_lacks(store):
    proxy, whole = store.proxy(), version(0)
    served, part = blank(), {"w": Shard(np.zeros((100, 50), whole["w"].dtype), (300, 200), (150, 20))}
    followers = [Follower(store.url("w"), into=served), Follower(store.url("w"), into=part, names="w")]
    with Publisher(store.url("w")) as publisher:
        for step in range(6):
            publisher.publish(step, version(step))
            publisher.wait()
            if step == 4:
                served["v"][0, 0, 0] = part["w"].array[0, 0] = 7  # they are no longer the patch's base
            for follower in followers if step != 2 else ():
                data_read(proxy)
                assert follower.poll() == step
                assert (data_read(proxy) < whole["w"].nbytes / 20) == (step in (1, 3, 5))
            if step != 2:
                assert_same([served, part["w"].array], [version(step), version(step)["w"][150:250, 20:70]])


@on("s3")
@pytest.mark.parametrize("format", ["bundle", "safetensors"])
@pytest.mark.parametrize("served_as", [np.float32, np.float64])
def test_a_follower_of_a_run_reads_only_the_tensors_that_have_changed(store, format, served_as):
    proxy, run = store.proxy(), CheckpointManager(store.url("run"), dedupe=True, format=format)
    served = {"base": np.zeros(500_000, served_as), "adapter": np.zeros(100, served_as)}
    follower = Follower(store.url("run"), into=served, subtree="model", cast=True)
    for step in range(5):
        model = {"base": np.full(500_000, 1 + step // 4, np.float32), "adapter": np.full(100, step, np.float32)}
        run.save(step, {"model": model, "moments": np.full(500_000, step)})
        proxy.requests.clear()
        if step != 2:
            assert follower.poll() == step
            assert (sum(each.answered_bytes for each in proxy.requests) < 500_000) == (step in (1, 3))
            assert_same(served, {name: array.astype(served_as) for name, array in model.items()})


@pytest.mark.parametrize("file", ["ckpt-2.data-00000-of-00001", "ckpt-2.index", "ckpt-3.data-00000-of-00001"])
@pytest.mark.parametrize("harm", [Path.unlink, lambda file: flip_bit(file, 200), lambda file: file.write_bytes(b"")])
@pytest.mark.filterwarnings("ignore::tensor_io.CheckpointWarning")
def test_after_damage_the_model_is_still_one_version(file, harm):
    publish("weights", range(4))
    follower = Follower("weights", into=(served := blank()))
    follower.poll(1)
    harm(Path("weights", file))
    for attempt in (follower.poll, lambda: tensor_io.load("weights")):
        with pytest.raises((errors.DataLossError, errors.NotFoundError), match="ckpt-[23]"):
            attempt()
    assert follower.step == 1 and not tensor_io.verify("weights")
    assert_same(served, version(1))
    publish("weights", [4])
    assert follower.poll() == 4
    assert_same(served, version(4))


@pytest.mark.parametrize("start", [None, 0, 2])
def test_after_a_failure_at_any_request_the_model_is_still_one_version(start):
    store = serve(SimulatedStore(posix=False))
    publish("sim://b/weights", range(4))
    for failing in range(1, 1000):
        follower = Follower("sim://b/weights", into=(served := blank()))
        start is None or follower.poll(start)
        before, last = copy.deepcopy(served), store.calls + failing
        store.fault = lambda number, _, last=last: errors.UnavailableError("injected") if number >= last else None
        try:
            assert follower.poll() == 3
            break
        except errors.UnavailableError:
            assert_same([follower.step, served], [start, before])
        store.fault = lambda number, _: None
        assert follower.poll() == 3
        assert_same(served, version(3))
    assert failing > 5


@pytest.mark.parametrize("lost", ["index", "data-00000-of-00001"])
def test_the_version_after_a_failure_or_a_lost_link_is_whole(lost):
    store = serve(SimulatedStore(posix=False))
    with Publisher("sim://b/weights") as publisher:
        for step in range(7):
            store.fault = lambda number, _, step=step: errors.UnavailableError("injected") if step == 2 else None
            if step == 5:
                filesystems.gfile.remove(f"sim://b/weights/ckpt-3.{lost}")
            publisher.publish(step, version(step))
            if step == 2:
                with pytest.raises(errors.UnavailableError):
                    publisher.wait()
            publisher.wait()
    assert set(patches_in("sim://b/weights")) - {4} == {1, 6}
    assert_same(tensor_io.load("sim://b/weights"), version(6))


def test_every_call_gives_the_newest_version():
    publish("weights", range(3))
    wanted = version(2)
    tensor_io.convert("weights", "whole")
    tensor_io.export("weights", "folder")
    filesystems.sync("weights", "synced")
    tensorenv("cp", "-r", "weights", "copied")
    for path in ("weights", "weights/ckpt-2", "weights/ckpt-2.index", "whole", "synced", "copied"):
        assert_same(tensor_io.load(path), wanted)
    assert_same(tensor_io.load("folder")["w"], wanted["w"])
    with tensor_io.open("weights") as checkpoint:
        assert_same(checkpoint.read("w", np.s_[70:90, 5]), wanted["w"][70:90, 5])
    assert tensor_io.verify("weights").path.endswith("ckpt-2") and report("verify", "weights")["ok"]
    assert report("inspect", "weights", "--tree")["values"] == {"step": 2}
    assert [each["nbytes"] < 3000 for each in report("inspect", "weights")["steps"]] == [False, True, True]
    assert not report("diff", "weights", "whole")["differs"]


def test_nothing_parts_a_patch_from_what_it_needs():
    publish("weights", range(3), keep=1)
    run = CheckpointManager("weights")
    tensor_io.copy("weights/ckpt-0", "whole")
    tensor_io.convert("whole", "whole", dtype="float64")  # which no patch needs
    for command in (["cp", "weights/*", "to/"], ["mv", "weights/ckpt-0", "to/"]):
        assert "patch" in error_line(*command) and not Path("to").exists()
    for attempt in (
        lambda: tensor_io.copy("weights", "alone"),
        lambda: tensor_io.remove("weights/ckpt-1"),
        lambda: run.delete(0),
        lambda: run.save(1, {}),
        lambda: CheckpointManager("weights", mirror="far").wait(),
        lambda: tensor_io.save("weights/ckpt-0", {}),
        lambda: tensor_io.copy("whole", "weights/ckpt-1", overwrite=True),
        lambda: tensor_io.convert("weights/ckpt-0", "weights/ckpt-0", dtype="float16"),
    ):
        with pytest.raises(errors.FailedPreconditionError, match="patch"):
            attempt()
    run.pin(1)
    with pytest.raises(errors.FailedPreconditionError, match="step 1 is pinned"):
        publish("weights", [0])
    publish("weights", [3, 4], keep=1)
    assert run.steps() == [0, 1, 3, 4]
    assert_same(run.restore(1)[1], version(1))
    shutil.copytree("weights", "other", ignore=shutil.ignore_patterns("ckpt-3*"))
    with pytest.raises(errors.DataLossError, match="needs ckpt-3 beside it, which is gone"):
        tensor_io.load("other")


def test_a_sync_that_stops_anywhere_leaves_a_version_that_opens():
    start = serve(SimulatedStore(posix=False))
    publish("weights", range(3), keep=1)
    filesystems.sync("weights", "sim://b/copy")
    publish("weights", range(3, 7), keep=1)
    for cut in itertools.count(1):
        store = start.after_reboot()
        store.fault = lambda number, _, cut=cut: errors.UnavailableError("injected") if number >= cut else None
        with contextlib.suppress(errors.UnavailableError):
            filesystems.sync("weights", "sim://b/copy", delete=True)
        has_finished, store.fault = store.calls < cut, lambda number, _: None
        with warnings.catch_warnings(action="ignore"):  # of shards that have no index yet
            assert_same(found := tensor_io.load("sim://b/copy"), version(found["step"]))
        if has_finished:
            assert found["step"] == 6 and cut > 10
            return


def test_a_sync_whose_whole_version_is_pruned_takes_the_next():
    store = serve(SimulatedStore(posix=False))
    publish("sim://b/weights", range(3), keep=1)
    open_reader = store.open_reader

    def pruning_first(path):
        if "ckpt-0.data" in path:
            store.open_reader = open_reader
            publish("sim://b/weights", range(3, 6), keep=1)
        return open_reader(path)

    store.open_reader = pruning_first
    filesystems.sync("sim://b/weights", "copy", delete=True)
    assert CheckpointManager("copy").steps() == [3, 4, 5] and tensor_io.verify("copy")


def test_a_sync_keeps_the_targets_versions_for_a_damaged_chain_or_a_pin():
    publish("weights", range(3), keep=1)
    filesystems.sync("weights", "copy")
    CheckpointManager("copy").pin(2)
    publish("weights", [1], keep=1)
    with pytest.raises(errors.FailedPreconditionError, match="step 2 .* would lose step 1"):
        filesystems.sync("weights", "copy")
    CheckpointManager("copy").unpin(2)
    publish("weights", [5, 6], keep=1)
    flip_bit("weights/ckpt-5.data-00000-of-00001", 9)
    with pytest.raises(errors.DataLossError, match="ckpt-5"):
        filesystems.sync("weights", "copy", delete=True)
    assert_same(tensor_io.load("copy/ckpt-2"), version(2))


@on("s3")
def test_a_patch_is_cached_with_its_chain(store, own_cache):
    publish(store.url("weights"), range(3))
    assert_same(tensor_io.load(filesystems.cached(store.url("weights/ckpt-2"))), version(2))


@pytest.mark.skipif(sys.platform != "linux", reason="it counts the files in /proc")
def test_a_long_chain_keeps_few_files_open():
    with Publisher("weights", full_every=100) as publisher:
        for step in range(80):
            publisher.publish(step, {"w": np.arange(999) == step})
    before = len(list(Path("/proc/self/fd").iterdir()))
    with tensor_io.open("weights") as checkpoint:
        assert checkpoint["w"].argmax() == 79 and len(list(Path("/proc/self/fd").iterdir())) < before + 9


def test_a_follower_takes_a_step_that_is_rewritten_in_place():
    CheckpointManager("run").save(1, {"w": np.ones(3)})
    (follower := Follower("run", into=(served := {"w": np.zeros(3)}))).poll()
    tensor_io.convert("run/ckpt-1", "run/ckpt-1", transform=lambda name, array: array * 2)
    assert follower.poll() == 1 and served["w"].tolist() == [2, 2, 2]


def test_a_server_that_lists_nothing_is_not_taken_for_an_empty_run():
    def answer(message):
        return ranged(message, b"text", {}) if message.path.endswith("/checkpoint") else Answer(404, {}, b"")

    with Server(answer) as server, pytest.raises(errors.FailedPreconditionError, match="lists no files"):
        Follower(f"http://127.0.0.1:{server.port}/weights", into={}).poll()


def test_a_trainer_that_has_gone_back_publishes_its_steps_again():
    publish("weights", range(5))
    follower = Follower("weights", into=(served := blank()))
    follower.poll(2)
    with Publisher("weights") as publisher:
        for step in (2, 3):
            publisher.publish(step, version(step + 5))
    assert follower.poll() == 3 and CheckpointManager("weights").steps() == [0, 1, 2, 3]
    assert_same(served, version(8))


def test_a_training_run_is_no_place_to_publish():
    CheckpointManager("run").save(1, version(0))
    with pytest.raises(errors.FailedPreconditionError, match="a directory of its own"):
        publish("run", [1])
    assert_same(CheckpointManager("run").restore(), (1, version(0)))


def test_a_state_may_change_its_form():
    first, second = np.arange(500.0), np.arange(500.0) + 1
    states = [
        {"a": first, "b": second, "words": np.array(["x"], object)},
        {"a": first, "b": second.astype("f4"), "words": np.array(["yz"], object), "waves": first * 1j},
        {"a": first[::-1], "b": first.reshape(5, -1).T, "waves": first * 2j},
        {"a": second, "b": first},
        {"a": second, "b": second},
        {"a": second, "b": second},
        {"a": second, "b": first, "none": np.empty((0, 3))},
    ]
    with Publisher("weights") as publisher:
        for step, state in enumerate(states):
            publisher.publish(step, state, files={"note.txt": "x" * 300 * step}, metadata={"step": step})
    assert patches_in("weights") == [1, 2, 3, 5]
    for step, state in enumerate(states):
        assert_same(tensor_io.load(f"weights/ckpt-{step}"), state)
        with tensor_io.open(f"weights/ckpt-{step}") as checkpoint:
            assert (checkpoint.files["note.txt"], checkpoint.metadata) == (b"x" * 300 * step, {"step": step})


def test_targets_that_share_memory_are_patched_once():
    def tied(flat):
        return {"half": flat[:30_000], "flat": flat, "again": flat, "turned": flat.reshape(300, 200).T}

    follower = Follower("weights", into=tied(served := np.zeros(60_000, "u2")))
    with Publisher("weights") as publisher:
        for step in range(3):
            publisher.publish(step, tied(wanted := version(step)["w"].view("u2").reshape(-1)))
            publisher.wait()
            follower.poll()
            assert_same(served, wanted)


def test_ranks_patch_their_own_slices_for_followers_of_any_sharding():
    def part(step, rows, columns):
        whole = version(step)
        return whole | {"w": Shard(whole["w"][rows, columns].copy(), (300, 200), (rows.start, columns.start))}

    def train(group):
        with Publisher("weights", group=group) as publisher:
            for step in range(4):
                publisher.publish(step, part(step, slice(100 * group.rank, 100 * group.rank + 100), slice(0, 200)))

    assert on_ranks(train, 3, MemoryStore()) == [None] * 3 and patches_in("weights") == [1, 2, 3]
    assert_same(tensor_io.load("weights"), version(3))
    cuts = [np.s_[0:300, 0:200], np.s_[100:300, 0:200], np.s_[50:170, 30:31]]
    served = [part(9, *cut) for cut in cuts]
    followers = [Follower("weights", into=each) for each in served]
    for step in (0, 1, 3):
        for follower, state, cut in zip(followers, served, cuts, strict=True):
            follower.poll(step)
            assert_same(state | {"w": state["w"].array}, version(step) | {"w": version(step)["w"][cut]})
        for file in Path("weights").glob("ckpt-0.data*"):  # so that only patches can serve from here on
            file.unlink()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Follower("weights"), "cannot be changed in place"),
        (lambda: Follower("weights", into=(np.float32(0),)), "cannot be changed in place"),
        (lambda: Follower("weights", into={}, verify=False), "always verifies"),
        (lambda: Publisher("weights", full_every=0), "full_every must be"),
        (lambda: Publisher("weights", keep=1.5), "keep must be"),
    ],
)
def test_bad_options_are_refused(make, cause):
    with pytest.raises(errors.InvalidArgumentError, match=cause):
        make()
