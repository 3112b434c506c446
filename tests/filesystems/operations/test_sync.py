import concurrent.futures
import contextlib
import itertools
import os
import threading
import warnings

import numpy as np
import pytest

import filesystems
import tensor_io
from filesystems import errors, gfile, sync
from tests.support.checkpoints import assert_same, layouts, state_at
from tests.support.command import error_line, in_this_process
from tests.support.helpers import contents, killed, names, symlink
from tests.support.internals import LOCAL, RandomAccessFile, Snapshot
from tests.support.stores import ONE_OF_EACH, STRICT, on

pytestmark = pytest.mark.usefixtures("own_cache")

FILES = {"a": b"1", "empty": b"", "d/b [1]" + "*" * (os.name != "nt"): b"22", "d/e/é": b"333", ".hidden": b"4"}


def fill(top, files):
    for name, data in files.items():
        path = filesystems.Path(top) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)


@pytest.fixture(params=["up", "down", "within"])
def sides(request, store, tmp_path):
    source = str(tmp_path / "source") if request.param == "up" else store.url("source")
    return source, str(tmp_path / "new/target") if request.param == "down" else store.url("new/target")


@on(*ONE_OF_EACH, *STRICT, "generic")
def test_only_what_is_new_or_changed_is_copied(sides):
    source, target = sides
    fill(source, FILES)
    gfile.makedirs(gfile.join(source, "nothing"))
    assert sync(source, target) == filesystems.SyncReport(sorted(FILES), [], [])
    assert contents(target) == FILES and gfile.isdir(gfile.join(target, "nothing"))
    assert sync(source, target) == filesystems.SyncReport([], [], sorted(FILES))

    fill(source, {"a": b"9", "new": b"5"})  # at once, and of the same size
    fill(target, {"d/e/é": b"999", "extra/x": b"6"})
    before = contents(target)
    planned = sync(source, target, delete=True, dry_run=True)
    assert contents(target) == before
    assert sync(source, target, delete=True) == planned
    assert (planned.copied, planned.deleted) == (["a", "d/e/é", "new"], ["extra/x"])
    assert contents(target) == contents(source) and not gfile.exists(gfile.join(target, "extra"))


@pytest.mark.posix
def test_a_change_that_keeps_size_and_time_is_noticed(tmp_path):
    fill(tmp_path / "source", {"a": b"old"})
    sync(tmp_path / "source", tmp_path / "target")
    before = (tmp_path / "source/a").stat()
    (tmp_path / "source/a").write_bytes(b"new")
    os.utime(tmp_path / "source/a", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert sync(tmp_path / "source", tmp_path / "target").copied == ["a"]
    assert contents(tmp_path / "target") == {"a": b"new"}


@on("s3", "minio")
def test_a_file_costs_one_request_and_an_unchanged_one_none(store, tmp_path, own_cache):
    fill(tmp_path, {f"{n % 5}/{n}": b"x" * n for n in range(50)})
    proxy = store.proxy()
    sync(tmp_path, store.url("t"))
    assert [request.method for request in proxy.requests].count("PUT") == 50 and len(proxy.requests) <= 55
    proxy.requests.clear()
    assert len(sync(tmp_path, store.url("t")).unchanged) == 50 and len(proxy.requests) == 1
    gfile.rmtree(own_cache)  # as on another machine
    assert len(sync(tmp_path, store.url("t")).unchanged) == 50
    assert "PUT" not in [request.method for request in proxy.requests]


@on(*ONE_OF_EACH)
def test_a_missing_source_deletes_nothing(store):
    store.fill({"target/a": b"1", "file": b""})
    for source, error in [(store.url("missing"), errors.NotFoundError), (store.url("file"), NotADirectoryError)]:
        with pytest.raises(error):
            sync(source, store.url("target"), delete=True)
    for source in ("", store.root, store.url("target"), store.url("target/inner")):
        with pytest.raises(errors.InvalidArgumentError):
            sync(source, store.url("target"), delete=True)
    assert contents(store.url("target")) == {"a": b"1"}


@on("s3", "minio")
@pytest.mark.parametrize("status", [403, 503])
def test_an_unlistable_source_deletes_nothing(store, tmp_path, status):
    store.fill({"a": b"1"})
    fill(tmp_path, {"b": b"2"})
    store.proxy(deadline=0.5).fail(status, containing="list-type")
    with pytest.raises(errors.OpError):
        sync(store.root, tmp_path, delete=True)
    assert contents(tmp_path) == {"b": b"2"}


@on("s3", "minio")
def test_a_failed_copy_deletes_nothing(store, tmp_path):
    store.fill({"old": b"1"})
    fill(tmp_path, {"new": b"2"})
    store.proxy().fail(403, method="PUT")
    with pytest.raises(errors.PermissionDeniedError):
        sync(tmp_path, store.root, delete=True)
    assert contents(store.root) == {"old": b"1"}


@on(*ONE_OF_EACH)
def test_a_file_and_a_directory_swap_only_with_delete(store):
    store.fill({"source/a": b"1", "source/b/c": b"2", "target/a/x": b"3", "target/b": b"4"})
    with pytest.raises(errors.FailedPreconditionError, match="a is a file on one side"):
        sync(store.url("source"), store.url("target"))
    assert sync(store.url("source"), store.url("target"), delete=True).deleted == ["a/x", "b"]
    assert contents(store.url("target")) == contents(store.url("source"))


def test_links(tmp_path):
    fill(tmp_path, {"source/a": b"1", "outside/b": b"2", "target/c": b"3"})
    symlink(tmp_path / "target/link", tmp_path / "outside")
    symlink(tmp_path / "source/unmounted", tmp_path / "gone")
    with pytest.raises(errors.NotFoundError, match="unmounted"):
        sync(tmp_path / "source", tmp_path / "target", delete=True)
    assert names(tmp_path / "target") == ["c", "link"]
    fill(tmp_path, {"gone/d": b"4"})
    sync(tmp_path / "source", tmp_path / "target", delete=True)
    assert contents(tmp_path / "target") == {"a": b"1", "unmounted/d": b"4"}
    assert contents(tmp_path / "outside") == {"b": b"2"}


def test_a_staging_file_goes_though_its_file_had_arrived(tmp_path):
    for name in ("source/a", "target/a", "target/.a.tmp-0123456789abcdef"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"whole")
    sync(tmp_path / "source", tmp_path / "target")
    assert contents(tmp_path / "target") == {"a": b"whole"}


@on("local", "s3", "minio", "sftp")
@pytest.mark.slow
def test_killed_and_run_again(store, tmp_path):
    manager = tensor_io.CheckpointManager(tmp_path, max_to_keep=None)
    for step in range(12):
        manager.save(step, {"w": np.full(300_000, step), "b": np.full(100_000, step)}, max_shard_size="1MB")
    for share in (0.4, 0.5):
        code = "import filesystems; filesystems.sync(*sys.argv[1:], progress=progress)"
        killed(store.setup_code + code, share, tmp_path, store.url("t"))
        mirror = tensor_io.CheckpointManager(store.url("t"))
        assert len(mirror.steps()) < 12 and all(tensor_io.verify(mirror.path(step)) for step in mirror.steps())
        assert not gfile.exists(store.url("t/checkpoint"))
    assert sync(tmp_path, store.url("t")).unchanged
    assert contents(store.url("t")) == contents(tmp_path)


@on("local", "minio")
@layouts
def test_a_checkpoint_that_is_replaced_is_never_mixed(store, tmp_path, name, options):
    seen = []

    def look(done, total):
        with looking, warnings.catch_warnings(action="ignore"):
            seen.append(tensor_io.load(store.url(name)))

    looking = threading.Lock()
    tensor_io.save(tmp_path / name, state_at(1), **options)
    sync(tmp_path, store.root)
    tensor_io.save(tmp_path / name, state_at(2), **options)
    sync(tmp_path, store.root, delete=True, progress=look)
    assert seen[0]["step"] == 1 and seen[-1]["step"] == 2
    for state in seen:
        assert_same(state, state_at(state["step"]))
    assert contents(store.root) == contents(tmp_path)


@on(*ONE_OF_EACH)
@pytest.mark.filterwarnings("ignore:.*the index of .* is missing")
@pytest.mark.slow
def test_the_mirror_of_a_live_run_is_always_valid(store, tmp_path):
    manager, mirror = tensor_io.CheckpointManager(tmp_path, max_to_keep=3), tensor_io.CheckpointManager(store.root)
    manager.save(0, state_at(0))
    sync(tmp_path, store.root)
    stop = threading.Event()

    def train():
        for step in range(1, 10**6):
            manager.save(step, state_at(step), max_shard_size=64)
            if stop.wait(0.03):
                return

    def evaluate():
        while not stop.wait(0.02):
            step, state = mirror.restore()
            assert_same(state, state_at(step))

    with concurrent.futures.ThreadPoolExecutor() as pool:
        jobs = [pool.submit(train), pool.submit(evaluate)]
        try:
            for _ in range(2 if store.kind == "sftp" else 6):
                with contextlib.suppress(errors.AbortedError):  # the run may outpace it
                    sync(tmp_path, store.root, delete=True)
                assert all(tensor_io.verify(mirror.path(step)) for step in mirror.steps())
                assert tensor_io.verify(tensor_io.latest_checkpoint(store.root))
        finally:
            stop.set()
    assert [job.result() for job in jobs] == [None, None]
    sync(tmp_path, store.root, delete=True)
    assert contents(store.root) == contents(tmp_path)


@pytest.mark.parametrize("is_published", [False, True])
def test_a_step_that_is_pruned_during_the_listing_leaves_no_pointer_to_it(tmp_path, monkeypatch, is_published):
    publisher = tensor_io.Publisher(tmp_path / "run", full_every=2, keep=1) if is_published else None
    weights = np.zeros(10_000, np.float16)

    def save(step):
        weights[step] = 1
        if publisher:
            publisher.publish(step, {"w": weights})
            publisher.wait()
        else:
            tensor_io.CheckpointManager(tmp_path / "run", max_to_keep=1).save(step, {"w": weights})

    save(1)
    save(2)
    sync(tmp_path / "run", tmp_path / "mirror")
    listing = Snapshot.of

    def overtaken_listing(top):
        """It has seen the old `checkpoint` file, and comes to the old steps' files only when they have gone."""
        monkeypatch.setattr(Snapshot, "of", listing)
        found = listing(top)
        save(3)
        assert not list((tmp_path / "run").glob("ckpt-[12]*"))
        found.files = {name: version for name, version in found.files.items() if not name.startswith("ckpt-")}
        return found

    monkeypatch.setattr(Snapshot, "of", overtaken_listing)
    sync(tmp_path / "run", tmp_path / "mirror", delete=True)
    latest = (tmp_path / "mirror/checkpoint").read_text().split('"')[1]
    assert tensor_io.verify(tmp_path / "mirror" / latest).ok
    sync(tmp_path / "run", tmp_path / "mirror", delete=True)
    assert contents(tmp_path / "mirror") == contents(tmp_path / "run")


@pytest.mark.parametrize(
    ("old", "new", "options"),
    [
        ("best", "best", {"format": "npz"}),
        ("best", "best", {"format": "safetensors", "max_shard_size": 128}),
        ("best/model.safetensors", "best/model.npz", {}),
    ],
)
def test_an_old_checkpoint_goes_though_a_pointer_has_changed_during_the_listing(
    tmp_path, monkeypatch, old, new, options
):
    run = tensor_io.CheckpointManager(tmp_path / "run")
    run.save(1, state_at(1))
    tensor_io.save(tmp_path / "run" / old, state_at(1))
    sync(tmp_path / "run", tmp_path / "mirror")
    tensor_io.remove(tmp_path / "run" / old)
    tensor_io.save(tmp_path / "run" / new, state_at(9), **options)
    listing = Snapshot.of

    def listing_and_then_a_save(top):
        monkeypatch.setattr(Snapshot, "of", listing)
        found = listing(top)
        run.save(2, state_at(2))
        return found

    monkeypatch.setattr(Snapshot, "of", listing_and_then_a_save)
    sync(tmp_path / "run", tmp_path / "mirror", delete=True)
    assert_same(tensor_io.load(tmp_path / "mirror/best"), state_at(9))


def test_nothing_is_written_through_a_link_in_the_target(tmp_path):
    fill(tmp_path, {"source/v1/f": b"one", "source/v2/f": b"two", "target/other": b""})
    symlink(tmp_path / "source/latest", tmp_path / "source/v2")
    symlink(tmp_path / "target/latest", tmp_path / "source/v1")
    with pytest.raises(errors.FailedPreconditionError, match=r"latest .*link"):
        sync(tmp_path / "source", tmp_path / "target")
    sync(tmp_path / "source", tmp_path / "target", delete=True)
    assert contents(tmp_path / "target") == {"v1/f": b"one", "v2/f": b"two", "latest/f": b"two"}
    assert contents(tmp_path / "source") == contents(tmp_path / "target")


@pytest.mark.posix
def test_a_private_file_stays_private(tmp_path):
    fill(tmp_path, {"source/key": b"1"})
    (tmp_path / "source/key").chmod(0o600)
    sync(tmp_path / "source", tmp_path / "target")
    assert (tmp_path / "target/key").stat().st_mode & 0o777 == 0o600


def test_a_change_of_layout(tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    tensor_io.save(source / "m.safetensors", state_at(1))
    sync(source, target)
    tensor_io.save(source / "m.safetensors", state_at(2), max_shard_size=64)
    before = contents(target)
    with pytest.raises(errors.FailedPreconditionError, match=r"m\.safetensors is an older layout.*sync with delete"):
        sync(source, target)
    assert contents(target) == before
    sync(source, target, delete=True)
    assert_same(tensor_io.load(target / "m.safetensors"), state_at(2))
    tensor_io.save(source / "m.safetensors", state_at(3), max_shard_size=64)
    (source / "m.safetensors.index.json").unlink()
    sync(source, target, delete=True)
    assert contents(target) == contents(source)


def while_reading(monkeypatch, name, change):
    """Calls `change(count)` each time that a file of that name in the source has been opened."""
    open_reader, counts = LOCAL.open_reader, itertools.count(1)

    def open_and_change(path):
        reader = open_reader(path)
        if path.endswith(os.path.join("source", name)):
            change(next(counts))
        return reader

    monkeypatch.setattr(type(LOCAL), "open_reader", staticmethod(open_and_change))


@pytest.mark.parametrize("name", ["notes", "ckpt.index"])
def test_a_sync_that_ends_behind_its_source_is_an_error(tmp_path, monkeypatch, name):
    source, target = tmp_path / "source", tmp_path / "target"
    fill(tmp_path, {f"source/{name}": b"0", "source/still": b"1", "target/extra": b"2"})
    with monkeypatch.context() as changing:
        while_reading(changing, name, lambda count: fill(source, {name: bytes([count]) * (count + 1)}))
        with pytest.raises(errors.AbortedError, match=f"behind, since {name} changed"):
            sync(source, target, delete=True)
        assert "behind" in error_line("sync", source, target, run=in_this_process)
    assert {"still", "extra"} <= set(names(target))
    sync(source, target, delete=True)
    assert contents(target) == contents(source)


def test_a_file_that_is_rewritten_as_it_is_copied_is_copied_again(tmp_path, monkeypatch):
    def with_a_rewrite_halfway(file):
        yield (start := file.read(0, 3))
        if start == b"old":
            fill(tmp_path, {"source/table": b"NEWNEW"})
        yield file.read(3, 3)

    fill(tmp_path, {"source/table": b"oldold"})
    monkeypatch.setattr(RandomAccessFile, "chunks", with_a_rewrite_halfway)
    sync(tmp_path / "source", tmp_path / "target")
    assert contents(tmp_path / "target") == {"table": b"NEWNEW"}


def test_a_log_that_keeps_growing_is_no_error(tmp_path, monkeypatch):
    fill(tmp_path, {"source/log": b"start"})
    with open(tmp_path / "source/log", "ab", buffering=0) as log:
        while_reading(monkeypatch, "log", lambda count: log.write(b"+"))
        assert sync(tmp_path / "source", tmp_path / "target").copied == ["log"]
    assert (tmp_path / "target/log").read_bytes().startswith(b"start")


@on("local", "memory", "s3")
def test_a_torn_copy_never_replaces_a_good_one(store, tmp_path, monkeypatch):
    def with_a_rewrite_halfway(file):
        yield file.read(0, 3)
        fill(tmp_path, {"source/table": bytes([next(versions)]) * 6})
        yield file.read(3, 3)

    versions = itertools.count()
    store.fill({"table": b"good"})
    fill(tmp_path, {"source/table": b"oldold"})
    with monkeypatch.context() as changing:
        changing.setattr(RandomAccessFile, "chunks", with_a_rewrite_halfway)
        with pytest.raises(errors.AbortedError, match="behind, since table changed"):
            sync(tmp_path / "source", store.root)
    assert contents(store.root) == {"table": b"good"}


def test_a_file_that_was_emptied_and_is_being_written_again_is_no_log(tmp_path, monkeypatch):
    fill(tmp_path, {"source/array": b"part", "target/array": b"whole" * 20})
    with open(tmp_path / "source/array", "ab", buffering=0) as array:
        while_reading(monkeypatch, "array", lambda count: array.write(b"+"))
        with pytest.raises(errors.AbortedError):
            sync(tmp_path / "source", tmp_path / "target")
    assert contents(tmp_path / "target") == {"array": b"whole" * 20}
