"""A request that lands late, or a writer that wakes without its lease, breaks no save that has returned."""

import concurrent.futures
import contextlib
import io
import itertools
import random
import threading

import numpy as np
import pytest

import tensor_io
from filesystems import errors
from tests.support.checkpoints import assert_same, state_at
from tests.support.helpers import read
from tests.support.internals import (
    Commit,
    ObjectStore,
    ShardNames,
    changes,
    commit,
    internal,
    journal,
    locate,
    locks,
    object_writer,
    parallel,
    raw_bundles,
    requests,
)
from tests.support.scenarios import RUN, SCENARIOS, Prune, Replace, every_scenario, minor_ones_take_turns
from tests.support.simulated import PowerCut, serve
from tests.support.simulated_bucket import Client, Clock
from tests.support.stores import on

rules = pytest.mark.parametrize("strict", [True, False], ids=["strict", "lax"])
pytestmark = pytest.mark.filterwarnings("ignore:.*old files were not removed")


@pytest.fixture(autouse=True)
def clock(monkeypatch, one_core):
    """Without waits and helper threads, each request has a number that is the same in every run."""
    clock, for_each = Clock(), parallel.for_each
    for module in (locks, journal):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(requests, "_FIRST_PAUSE", 0)
    monkeypatch.setattr(parallel, "for_each", lambda work, items, threads: for_each(work, items, 1))
    yield clock
    serve(None)


def bucket_after(scenario, strict, steps):
    Client(start := {}, strict)
    scenario.plant()
    for step in range(1, steps + 1):
        scenario.commit(step)
    scenario.prepare(steps + 1)
    return start


def returns(scenario, step):
    try:
        scenario.save(step)
    except (errors.AbortedError, errors.UnavailableError, errors.AlreadyExistsError):
        return False
    return True


def assert_recovers(scenario, clock):
    """Saves go on at once, and once no request can land any more they leave nothing behind."""
    scenario.commit(4)
    scenario.assert_one_of({4})
    clock.sleep(journal.LONGEST_DELAY + 1)
    scenario.commit(5)
    scenario.assert_one_of({5})
    scenario.assert_tidy(5)


def moments(seed, samples):
    """Before which of the next save's requests the stray one lands: first, last, and at some in between."""
    return [1, None, *(range(2, 50) if samples is None else random.Random(seed).sample(range(2, 40), samples))]


def assert_survives_late_requests(scenario, strict, clock, samples=2, third=3):
    start = bucket_after(scenario, strict, 1)
    for late, attempts in ((late, attempts) for late in itertools.count(1) for attempts in (5, 1)):
        for moment in moments(late, samples):
            sender = Client(bucket := dict(start), strict, attempts)
            sender.late_change = late
            possible = {2} if returns(scenario, 2) else {1, 2}
            if not sender.late:
                assert late > 2
                return
            assert attempts == 1 or possible == {2}
            successor = Client(bucket, strict)
            scenario.assert_one_of(possible)
            scenario.prepare(third)
            due = moment and successor.requests_made + moment
            successor.before_request = lambda number, due=due, sender=sender: number == due and sender.deliver()
            possible = {third} if returns(scenario, third) else possible | {third}
            assert moment or possible == {third}
            sender.deliver()
            scenario.assert_one_of(possible)
            assert_recovers(scenario, clock)


def assert_survives_a_pause(scenario, strict, clock, samples=2):
    start = bucket_after(scenario, strict, 1)
    for pause, moment in ((n, moment) for n in itertools.count(1) for moment in moments(n, samples)[1:]):
        paused, awake = threading.Event(), threading.Event()

        def stop(number, pause=pause, paused=paused, awake=awake):
            if number >= pause:
                paused.set()
                assert awake.wait(60)

        Client(bucket := dict(start), strict).before_request = stop
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            first = pool.submit(returns, scenario, 2)
            first.add_done_callback(lambda _, paused=paused: paused.set())
            paused.wait()
            if first.done():
                assert first.result() and pause > 5
                return

            def wake(number=moment, moment=moment, awake=awake, first=first):
                if number == moment:
                    awake.set()
                    first.result()

            had_the_lock = (
                isinstance(scenario, Replace) and f"disk/new/run/.{locate(scenario.path).name}.lock" in bucket
            )
            try:
                Client(bucket, strict)
                scenario.prepare(3)
                Client(bucket, strict).before_request = wake
                has_returned = returns(scenario, 3)
                Client(bucket, strict)
                assert has_returned or moment
                scenario.assert_one_of({2, 3} if has_returned or first.result() else {1, 2, 3})
            finally:
                wake()
        # A save that failed may have committed. One that had yet to take the lock, or is another step, may come last.
        if has_returned:
            scenario.assert_one_of({3} if had_the_lock else {2, 3})
        else:
            scenario.assert_one_of({2, 3} if first.result() else {1, 2, 3})
        assert_recovers(scenario, clock)


@rules
@every_scenario
@pytest.mark.sweep(2)
@minor_ones_take_turns("strict")
@pytest.mark.slow
def test_any_request_may_land_late(scenario, strict, clock):
    assert_survives_late_requests(scenario, strict, clock)


@rules
@every_scenario
@pytest.mark.sweep(2)
@minor_ones_take_turns("strict")
@pytest.mark.slow
def test_a_writer_may_be_paused_before_any_request(scenario, strict, clock):
    assert_survives_a_pause(scenario, strict, clock, samples=1)


@pytest.mark.full
def test_every_pair_of_moments(clock):
    assert_survives_late_requests(SCENARIOS["replace-bundle"], False, clock, samples=None)
    assert_survives_a_pause(SCENARIOS["replace-bundle"], False, clock, samples=None)


def test_a_late_record_does_not_fit_when_the_old_state_is_saved_again(clock):
    assert_survives_late_requests(SCENARIOS["replace-bundle"], False, clock, third=1)


def test_a_late_delete_spares_a_record_that_was_written_again(clock):
    assert_survives_late_requests(SCENARIOS["bundle-to-npz"], True, clock, third=1)


def each_late_change(work, strict):
    """Does `work` once for each change that it makes, which gets no answer. Yields how to let that one land."""
    for late, attempts in ((late, attempts) for late in itertools.count(1) for attempts in (5, 1)):
        Client(bucket := {}, strict)
        change = work()
        sender = Client(bucket, strict, attempts)
        sender.late_change = late
        with contextlib.suppress(errors.UnavailableError):
            change()
        if not sender.late:
            assert late > 2
            return
        Client(bucket, strict)
        yield sender


@pytest.mark.parametrize("name", ["m.safetensors", "m.npz"])
def test_a_late_file_does_not_fit_when_the_bytes_that_it_was_to_replace_are_saved_again(name):
    def replace():
        tensor_io.save(path, state_at(1))
        return lambda: tensor_io.save(path, state_at(2))

    path = f"{RUN}/{name}"
    for sender in each_late_change(replace, strict=False):
        tensor_io.save(path, state_at(1))
        sender.deliver()
        assert_same(tensor_io.load(path), state_at(1))


@rules
def test_a_late_delete_spares_a_save_that_follows_a_removal(strict):
    def remove():
        tensor_io.save(path, state_at(1))
        return lambda: tensor_io.remove(path)

    path, deleting_the_record = f"{RUN}/c", 3
    for sender in each_late_change(remove, strict):
        if strict or sender.late_change != deleting_the_record:  # which no name can protect
            tensor_io.save(path, state_at(1))
            sender.deliver()
            assert_same(tensor_io.load(path), state_at(1))


@rules
def test_a_late_record_hides_no_save_in_another_format(strict, clock):
    path, refusals = f"{RUN}/c", 0
    for sender in each_late_change(lambda: lambda: tensor_io.save(path, state_at(1)), strict):
        try:
            tensor_io.save(path, state_at(2), format="npz")
        except errors.FailedPreconditionError as error:
            assert "c.index may still arrive" in error.message
            refusals += 1
            sender.deliver()
            clock.sleep(journal.LONGEST_DELAY + 1)
            tensor_io.save(path, state_at(2), format="npz")
        sender.deliver()
        assert_same(tensor_io.load(path), state_at(2))
    assert refusals == 2  # with and without a second attempt


def killed_at(request, strict, name="c"):
    """A bucket with a checkpoint, whose replacing save has died with that change on its way. Gives its connection."""

    def die(number):
        if sender.late:
            raise PowerCut

    Client(bucket := {}, strict)
    tensor_io.save(f"{RUN}/{name}", state_at(1))
    sender = Client(bucket, strict, attempts=1)
    sender.late_change, sender.before_request = request, die
    with pytest.raises(PowerCut):
        tensor_io.save(f"{RUN}/{name}", state_at(2))
    journal._kept_here.clear()  # which died with it
    Client(bucket, strict)
    assert_same(tensor_io.load(f"{RUN}/{name}"), state_at(1))
    return sender


SHARD, RECORD = 3, 4  # among a save's changes, after its lock and its journal


@rules
def test_a_dead_writers_record_finds_its_shards_unless_a_commit_has_shut_it_out(strict):
    sender = killed_at(RECORD, strict)
    with pytest.raises(errors.AlreadyExistsError):
        tensor_io.save(f"{RUN}/c", state_at(3), overwrite=False)
    Commit(locate(f"{RUN}/c")).run(Commit.clear_leftovers)
    sender.deliver()
    assert_same(tensor_io.load(f"{RUN}/c"), state_at(2))


@pytest.mark.parametrize("name", ["m.safetensors", "m.npz"])
def test_a_dead_writers_file_does_not_fit_when_the_bytes_that_it_was_to_replace_are_saved_again(name):
    sender = killed_at(2, False, name)  # its only change after its lock
    tensor_io.save(f"{RUN}/{name}", state_at(1))
    sender.deliver()
    assert_same(tensor_io.load(f"{RUN}/{name}"), state_at(1))


def test_a_nonce_is_no_array_to_numpy():
    killed_at(2, False, "m.npz")
    tensor_io.save(f"{RUN}/m.npz", {"w": np.ones(2)})
    with np.load(io.BytesIO(read(f"{RUN}/m.npz"))) as arrays:
        assert arrays.zip.comment and list(arrays) == ["w"]


def test_a_journals_hour_begins_when_its_silent_writer_is_taken_over(monkeypatch, clock):
    sender = killed_at(RECORD, True)
    monkeypatch.setattr(locks, "_process_space", lambda: "another machine")
    clock.sleep(journal.LONGEST_DELAY + 1)  # as if its upload had taken that long
    for _ in range(2):
        Commit(locate(f"{RUN}/c")).run(Commit.clear_leftovers)
    sender.deliver()
    assert_same(tensor_io.load(f"{RUN}/c"), state_at(2))


def test_a_writer_that_died_before_its_record_stops_no_change_of_format(monkeypatch):
    killed_at(SHARD, True)
    monkeypatch.setattr(locks, "_process_space", lambda: "another machine")
    tensor_io.save(f"{RUN}/c", state_at(3), format="npz")
    assert_same(tensor_io.load(f"{RUN}/c"), state_at(3))


@pytest.mark.parametrize("request_number", [SHARD, RECORD])
def test_a_removal_leaves_shards_only_for_a_record_that_may_land(request_number, clock):
    (sender := Client(bucket := {}, True)).late_change = request_number
    tensor_io.save(f"{RUN}/c", state_at(1))
    if request_number == RECORD:
        with pytest.warns(tensor_io.CheckpointWarning, match="remove it again in an hour"):
            tensor_io.remove(f"{RUN}/c")
        clock.sleep(journal.LONGEST_DELAY + 1)
    tensor_io.remove(f"{RUN}/c")
    assert sender.late and not [key for key in bucket if ".lock" not in key]


def late(name, strict, **options):
    return lambda clock: assert_survives_late_requests(SCENARIOS[name], strict, clock, **options)


def paused(name, strict, **options):
    return lambda clock: assert_survives_a_pause(SCENARIOS[name], strict, clock, **options)


def prune_any_version(checkpoint, record, version):
    commit.prune(checkpoint, record)


def lowest_free_generation(names, earlier, found):
    return next(each for each in itertools.count(1) if not found.existing(names.of(each)))


MENDS = {
    "a record names the version it replaces": (
        [(object_writer.ObjectWriter, "only_over", lambda *_: None)],
        paused("replace-npz", True),
    ),
    "any write names the version it replaces": (
        [(object_writer.ObjectWriter, "only_over", lambda *_: None), (changes, "_LOOKS", 0)],
        late("replace-npz", True),
    ),
    "a delete names its version": (
        [(ObjectStore, "delete_version", lambda store, path, seen: store.delete_file(path))],
        late("bundle-to-npz", True, third=1),
    ),
    "an unanswered request keeps the journal": (
        [(Commit, "_keep_journal_if_unanswered", lambda _: False)],
        late("replace-bundle", False, samples=None),
    ),
    "a generation is not used again": (
        [(ShardNames, "generation_after", lowest_free_generation)],
        late("replace-bundle", False, third=1),
    ),
    "a silent writer's journal stays": (
        [(internal, "has_ended", lambda _: True)],
        paused("replace-bundle", False, samples=None),
    ),
    "an alias is the same file": (
        [(internal, "is_same", lambda a, b: a.url == b.url), (raw_bundles, "prune", prune_any_version)],
        late("merge-onto-itself", False),
    ),
    "a writer checks its lease": ([(locks.Lease, "check", lambda _: None)], paused("replace-bundle", False)),
}


@pytest.mark.full
@pytest.mark.parametrize(("patches", "suite"), MENDS.values(), ids=MENDS)
def test_taking_out_a_mend_fails_the_suite(monkeypatch, clock, patches, suite):
    for patch in patches:
        monkeypatch.setattr(*patch)
    with pytest.raises((AssertionError, errors.NotFoundError, errors.DataLossError, tensor_io.CheckpointWarning)):
        suite(clock)


READERS = {
    "load": lambda path: tensor_io.load(path)["step"],
    "verify": lambda path: tensor_io.verify(path).ok,
    "convert": lambda path: bool(tensor_io.convert(path, "memory://converted/c").written),
    "load_variable": lambda path: tensor_io.load_variable(path, "b")[0],
}


@every_scenario
@pytest.mark.filterwarnings("error", "ignore:.*the index of ckpt-[12].* is missing")
@pytest.mark.parametrize("reader", READERS)
@minor_ones_take_turns("reader")
def test_a_reader_finds_old_or_new_whichever_request_a_commit_comes_before(scenario, reader):
    start = bucket_after(scenario, False, 1)
    for path in [RUN, f"{RUN}/checkpoint"] if isinstance(scenario, Prune) else [scenario.path]:
        for moment in itertools.count(1):
            client = Client(bucket := dict(start), False)

            def commit_now(number, moment=moment, bucket=bucket):
                if number == moment:
                    Client(bucket, False)
                    scenario.save(2)

            client.before_request = commit_now
            assert READERS[reader](path) in (1, 2)
            if client.requests_made < moment:
                break


@on("s3", "minio", "azure")
@pytest.mark.parametrize(("method", "containing"), [("PUT", ".index"), ("DELETE", ".data-"), ("DELETE", ".lock")])
@pytest.mark.parametrize("later_saves", [0, 1])
@pytest.mark.sweep(2)
def test_a_late_request_on_a_real_server(store, method, containing, later_saves):
    tensor_io.save(store.url("c"), state_at(1))
    proxy = store.proxy()
    proxy.fail("late", times=1, method=method, containing=containing)
    for step in range(2, 3 + later_saves):
        tensor_io.save(store.url("c"), state_at(step))
    proxy.deliver()
    assert_same(tensor_io.load(store.url("c")), state_at(step))
