"""What raw fsspec gets wrong on each store, seen from a second, independent client where that matters."""

import concurrent.futures
import gc
import os
import pickle
import random
import threading
import weakref

import pytest

import filesystems
from filesystems import WriteMode, errors, gfile
from tests.support import servers
from tests.support.helpers import environment, names, python, read, write
from tests.support.internals import LOCAL, RandomAccessFile, StagedFile, locate, s3_backend, upload
from tests.support.stores import OBJECT_STORES, READ_ONLY, WRITABLE, on, one_server_each

MIB = 1 << 20
LARGE = random.Random(0).randbytes(11 * MIB + 3)


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(upload, "PART_BYTES", 5 * MIB)


@on(*WRITABLE)
@pytest.mark.parametrize("old", [None, b"abc", LARGE[: 6 * MIB]], ids=["missing", "small", "large"])
def test_append_keeps_the_old_bytes_and_sync_shows_them(store, old, small_parts):
    raw, root = store.raw()
    if old:
        raw.pipe_file(f"{root}/log", old)
    with gfile.GFile(store.url("log"), "ab") as file:
        file.write(b"+1")
        file.sync()
        assert raw.cat_file(f"{root}/log") == (old or b"") + b"+1"
        file.write(b"+2")
    assert raw.cat_file(f"{root}/log") == (old or b"") + b"+1+2"
    write(store.url("log"), b"replaced")
    assert raw.cat_file(f"{root}/log") == b"replaced"


@on("local", "memory", *OBJECT_STORES, "sftp", "openssh")
def test_two_appenders_lose_nothing(store):
    with gfile.GFile(store.url("log"), "a") as one, gfile.GFile(store.url("log"), "a") as two:
        for file, text in [(one, "a"), (two, "b"), (one, "c")]:
            file.write(text)
            file.flush()
    assert read(store.url("log")) == b"abc"


@on("s3", "minio", "strict-gcs", "azure")
def test_an_append_that_loses_a_race_goes_after_the_winner(store):
    raw, root = store.raw()
    write(store.url("log"), b"old")
    proxy = store.proxy()

    def interfere(method, url):
        if method in ("PUT", "POST"):
            proxy.fail(None)
            raw.pipe_file(f"{root}/log", b"old+theirs")

    with gfile.GFile(store.url("log"), "a") as file:
        proxy.fault = interfere
        file.write("+ours")
    assert read(store.url("log")) == b"old+theirs+ours"


@on(*WRITABLE)
@pytest.mark.parametrize("size", [10 * MIB, len(LARGE)])
def test_a_large_staged_file_shows_whole_or_not_at_all(store, size, small_parts):
    raw, root = store.raw()
    write(store.url("f"), b"old")
    with pytest.raises(KeyError), filesystems.atomic_write(store.url("f")) as file:
        file.write(LARGE)
        raise KeyError
    assert (names(store.root), raw.cat_file(f"{root}/f")) == (["f"], b"old")
    if store.kind in ("s3", "minio"):
        assert not raw.list_multipart_uploads(servers.BUCKET)
    with StagedFile(locate(store.url("f"))) as file:
        reserved = file.reserve(8)
        assert reserved == (store.kind not in ("gcs", "sftp", "openssh"))
        file.append(LARGE[8 * reserved : size])
        if reserved:
            file.write_at(0, LARGE[:8])
    assert raw.cat_file(f"{root}/f") == read(store.url("f")) == LARGE[:size]


@on("local", "memory", "s3", "minio", "strict-gcs", "azure", "sftp", "openssh")
@pytest.mark.parametrize("data", [b"", b"small", LARGE], ids=["empty", "small", "large"])
def test_exclusive_create_holds_against_a_racing_writer(store, data, small_parts):
    with pytest.raises(errors.AlreadyExistsError), filesystems.atomic_write(store.url("f"), overwrite=False) as file:
        file.write(data)
        write(store.url("f"), b"first")
    assert (names(store.root), read(store.url("f"))) == (["f"], b"first")


@on(*WRITABLE)
def test_another_clients_write_shows_at_once(store):
    raw, root = store.raw()
    write(store.url("f"), b"old")
    assert (names(store.root), gfile.exists(store.url("g")), read(store.url("f"))) == (["f"], False, b"old")
    raw.pipe_file(f"{root}/f", b"longer than before")
    raw.pipe_file(f"{root}/g", b"")
    assert (names(store.root), gfile.exists(store.url("g"))) == (["f", "g"], True)
    assert read(store.url("f")) == b"longer than before"
    assert gfile.stat(store.url("f")).mtime_nsec > 1.7e18


@on(*OBJECT_STORES, "http")
def test_an_object_replaced_during_a_read_is_an_error(store):
    store.fill({"f": b"a" * MIB})  # more than comes with the opening
    with RandomAccessFile(locate(store.url("f"))) as file:
        assert file.read(0, 10) == b"a" * 10
        store.fill({"f": b"b" * MIB})
        if store.kind == "http":  # whose only token here is a time in seconds
            os.utime(store.disk / "f", (1, 1))
        with pytest.raises(errors.AbortedError, match="replaced"):
            file.read(MIB - 10, 10)


@on("s3", "azure")
def test_a_small_object_keeps_the_version_that_was_opened(store):
    store.fill({"f": b"a" * 100})
    with RandomAccessFile(locate(store.url("f"))) as file:
        store.fill({"f": b"b" * 100})
        assert file.read(0, 200) == b"a" * 100


@on(*OBJECT_STORES)
def test_making_a_directory_never_makes_a_bucket(store):
    for make, path in [(gfile.mkdir, ""), (gfile.makedirs, ""), (gfile.makedirs, "/a/b"), (gfile.mkdir, "/a")]:
        with pytest.raises(errors.NotFoundError):
            make(f"{store.protocol}://absent{path}")
    with pytest.raises(errors.NotFoundError):
        write(f"{store.protocol}://absent/f", b"")
    assert not store.raw()[0].exists("absent")
    assert gfile.isdir(f"{store.protocol}://{servers.BUCKET}")


@on(*WRITABLE)
def test_moves_between_stores(store, tmp_path):
    write(tmp_path / "f", LARGE)
    (tmp_path / "d/empty").mkdir(parents=True)
    gfile.rename(tmp_path / "f", tmp_path / "d/f")
    gfile.rename(tmp_path / "d", store.url("d"))
    assert (names(tmp_path), names(store.url("d"))) == ([], ["empty", "f"])
    gfile.rename(store.url("d/f"), tmp_path / "back")
    assert (read(tmp_path / "back"), names(store.url("d"))) == (LARGE, ["empty"])


@on("s3")
def test_a_move_that_fails_keeps_its_source(store, tmp_path):
    (tmp_path / "d").mkdir()
    for name in ("d/1", "d/2"):
        write(tmp_path / name, b"precious")
    store.proxy(attempts=1).fail(503, method="PUT", containing="/2")
    for name in ("d/2", "d"):
        with pytest.raises(errors.UnavailableError):
            gfile.rename(tmp_path / name, store.url(name))
    assert (names(tmp_path / "d"), names(store.root)) == (["1", "2"], [])


@on("generic", "sftp", "s3", "gcs", "azure")
def test_moving_a_file_onto_another_spelling_of_itself_keeps_it(store):
    write(store.url("f"), b"precious")
    aliases = {"s3": "s3a", "gs": "gcs", "az": "abfs"}
    scheme, _, rest = store.url("./f").partition("://")
    gfile.rename(
        store.url("f"), f"{aliases[scheme]}://{rest}" if scheme in aliases else store.disk / "f", overwrite=True
    )
    assert (names(store.root), read(store.url("f"))) == (["f"], b"precious")


@on("s3", "minio")
def test_a_copy_too_large_for_one_request(store, monkeypatch):
    monkeypatch.setattr(s3_backend, "_COPY_PART_BYTES", 10 * MIB)  # a part may be half of this, and S3 wants 5 MiB
    write(store.url("f"), LARGE)
    proxy = store.proxy()
    gfile.copy(store.url("f"), store.url("g"))
    assert sum(request.answered_bytes for request in proxy.requests) < 10_000
    assert sum("partNumber" in request.url for request in proxy.requests) == 2
    assert read(store.url("g")) == LARGE


@on(*OBJECT_STORES)
def test_glob_is_one_shallow_listing(store):
    store.fill({f"d/{name}": b"" for name in ["a.json", "b.txt", *(f"sub/{n}/x.json" for n in range(20))]})
    proxy = store.proxy()
    assert gfile.glob(store.url("d/*.json")) == [store.url("d/a.json")]
    assert len(proxy.requests) == 1 and proxy.requests[0].answered_bytes < 3000


@on(*OBJECT_STORES, "http")
def test_a_small_read_fetches_little_and_a_long_one_few_times(store):
    store.fill({"f": LARGE})
    proxy = store.proxy()
    with gfile.GFile(store.url("f"), "rb") as file:
        file.seek(5 * MIB)
        assert file.read(8) == LARGE[5 * MIB : 5 * MIB + 8]
        assert len(proxy.requests) <= 3 and sum(request.answered_bytes for request in proxy.requests) < 12_000
        assert b"".join(iter(lambda: file.read(1000), b"")) == LARGE[5 * MIB + 8 :]
    assert len(proxy.requests) <= 16


@on("s3", "minio", "azure")  # the GCS emulator does not page
@pytest.mark.full
@one_server_each
def test_listing_and_removal_page(store):
    backend = locate(store.root).backend
    keys = [f"{n:04}" for n in range(1100)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: backend.open_writer(locate(store.url(key)).path, WriteMode.CREATE).close(), keys))
    proxy = store.proxy()
    assert names(store.root) == keys
    assert len(proxy.requests) == 2
    gfile.rmtree(store.root)
    assert not gfile.exists(store.root)
    assert store.kind == "azure" or len(proxy.requests) < 16


@on("http-no-ranges")
def test_a_server_without_ranges_is_read_once(store):
    store.fill({"f": LARGE})
    proxy = store.proxy()
    with RandomAccessFile(locate(store.url("f"))) as file:
        assert [file.read(offset, 5) for offset in (MIB, 7)] == [LARGE[MIB : MIB + 5], LARGE[7:12]]
    assert [request.method for request in proxy.requests] == ["HEAD", "GET"]


@on("http")
def test_http_names_are_literal_unless_configured_as_encoded(store):
    store.fill({"a": b"decoy", "a#b": b"hash", "a b": b"space"})
    assert read(store.url("a#b")) == b"hash"
    with pytest.raises(errors.NotFoundError, match="encoded=True"):
        read(store.url("a%20b?sig=secret"))
    store.proxy(encoded=True).fail(403, method="HEAD")  # as for a signed URL
    assert read(store.url("a%20b?sig=secret")) == b"space"


@on("zip")
def test_a_changed_or_broken_archive(store):
    for content in (b"one", b"second"):
        store.fill({"f": content})
        assert read(store.url("f")) == content
    write(store.archive, b"not an archive")
    with pytest.raises(errors.DataLossError, match="archive"):
        read(store.url("f"))


@on(*WRITABLE, *READ_ONLY)
def test_threads(store):
    store.fill({"shared": LARGE[:100_000]})

    def work(number):
        if store.kind in WRITABLE:
            write(store.url(f"{number}"), b"%d" % number)
            assert read(store.url(f"{number}")) == b"%d" % number and f"{number}" in names(store.root)
        return shared.read(number * 1000, 1000)

    with RandomAccessFile(locate(store.url("shared"))) as shared, concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert b"".join(pool.map(work, range(24))) == LARGE[:24_000]


@on("local", *OBJECT_STORES, "sftp", "http", "zip")
@pytest.mark.posix
def test_forked_workers(store):
    store.fill({"f": b"0123456789"})
    code = """
import gc, os, sys, filesystems
from filesystems import gfile
url, writable = sys.argv[1], sys.argv[2] == "True"
assert gfile.GFile(url).read() == "0123456789"
if writable:
    log, staged = gfile.GFile(url + ".log", "a"), filesystems.atomic_write(url + ".staged")
    log.write("once"), staged.write(b"whole")
for worker in range(2):
    if not os.fork():
        log = staged = gc.collect()
        sys.exit(gfile.GFile(url).read() != "0123456789")
    assert os.wait()[1] == 0
if writable:
    log.close(), staged.close()
    assert (gfile.GFile(url + ".log").read(), gfile.GFile(url + ".staged").read()) == ("once", "whole")
print(gfile.stat(url).length)
"""
    done = python(store.setup_code + code, store.url("f"), store.kind in WRITABLE, env=environment(), timeout=60)
    assert done.stdout == "10\n"


@on("local", *OBJECT_STORES, "sftp")
def test_files_left_open_at_exit(store):
    code = """
import sys, filesystems
log = filesystems.gfile.GFile(sys.argv[1] + "/log", "w"); log.write("kept")
staged = filesystems.atomic_write(sys.argv[1] + "/staged"); staged.write(bytes(1 << 20))
reader = filesystems.gfile.GFile(sys.argv[1] + "/old"); reader.read(1)
"""
    write(store.url("old"), b"old")
    quiet_driver = environment(PYTHONWARNINGS="ignore::UserWarning")  # asyncssh warns of old ciphers on import
    done = python(store.setup_code + code, store.root, env=quiet_driver, timeout=60)
    assert (names(store.root), read(store.url("log")), done.stderr) == (["log", "old"], b"kept", "")


@on("s3")
def test_a_pickled_location_carries_its_options(store):
    write(store.url("f"), b"abc")
    code = """
        import pickle, sys
        from tests.support.internals import file_size
        print(file_size(pickle.loads(bytes.fromhex(sys.argv[1]))))
    """
    assert python(code, pickle.dumps(locate(store.url("f"))).hex(), env=environment()).stdout == "3\n"


@on("s3")
def test_the_longest_prefix_wins_and_fsspec_settings_count(store, monkeypatch):
    import fsspec.config

    write(store.url("f"), b"abc")
    filesystems.configure("s3")
    monkeypatch.setitem(fsspec.config.conf, "s3", store.options)
    dead = f"http://127.0.0.1:{servers.free_port()}"
    filesystems.configure(store.url("down"), endpoint_url=dead, attempts=1)
    try:
        assert read(store.url("f")) == b"abc"
        assert not gfile.exists(store.url("downstairs"))
        with pytest.raises(errors.UnavailableError):
            gfile.exists(store.url("down/f"))
    finally:
        filesystems.configure(store.url("down"))


@on("memory")
def test_a_store_without_append_says_so_before_touching_anything(store, monkeypatch):
    backend = locate(store.root).backend
    write(store.url("f"), b"old")
    monkeypatch.setattr(backend, "guarantees", backend.guarantees._replace(append=False))
    with pytest.raises(errors.UnimplementedError):
        gfile.GFile(store.url("f"), "a")
    assert read(store.url("f")) == b"old"


@on("s3")
def test_a_parent_that_another_writer_has_just_made_is_no_file(store, monkeypatch):
    backend = locate(store.root).backend
    is_directory = backend.is_directory

    def answer_and_then_lose_the_race(path):
        answer = is_directory(path)
        if path.endswith("/new"):
            backend.make_dir(path)
        return answer

    monkeypatch.setattr(backend, "is_directory", answer_and_then_lose_the_race)
    write(store.url("new/file"), b"x")
    assert read(store.url("new/file")) == b"x"


def test_removing_the_root_of_a_users_store_only_empties_it(tmp_path):
    def below(name):
        return lambda self, path, *more: getattr(LOCAL, name)(f"{tmp_path}{path}", *more)

    primitives = {name: below(name) for name in ("stat", "list_dir", "open_reader", "delete_file", "remove_dir")}
    folder = type("Folder", (filesystems.Backend,), primitives | {"guarantees": LOCAL.guarantees})

    (tmp_path / "d").mkdir()
    write(tmp_path / "d/f", b"")
    filesystems.register("folder", folder())
    try:
        gfile.rmtree("folder://")
    finally:
        filesystems.register("folder", None)
    assert names(tmp_path) == []


@on(*WRITABLE)
def test_an_error_that_was_handled_keeps_none_of_the_callers_objects_alive(store):
    def call():
        mine = threading.Event()
        write(store.url("new"), b"")
        assert not gfile.exists(store.url("missing"))
        return weakref.ref(mine)

    gfile.exists(store.root)
    gc.disable()
    try:
        assert call()() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("cache", ["simplecache", "filecache", "blockcache"])
@on("s3")
def test_a_file_is_read_through_each_cache(store, cache):
    write(store.url("f"), b"cached")
    assert read(f"{cache}::{store.url('f')}") == b"cached"


@pytest.mark.parametrize("step", ["stat", "open_limited"])
def test_an_interrupt_while_a_staged_file_is_opened_leaves_nothing(tmp_path, monkeypatch, step):
    real = getattr(LOCAL, step)

    def interrupted(*arguments):
        if step == "open_limited":
            real(*arguments).close()
        raise KeyboardInterrupt

    place = locate(tmp_path / "f")
    monkeypatch.setattr(LOCAL, step, interrupted)
    with pytest.raises(KeyboardInterrupt):
        StagedFile(place)
    assert not list(tmp_path.iterdir())
