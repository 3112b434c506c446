import concurrent.futures
import json
import os
from pathlib import Path

import pytest

import tensor_io
from filesystems import cached, errors
from tests.support.checkpoints import assert_same, layouts, state_at
from tests.support.helpers import contents, environment, killed, python, write
from tests.support.stores import ONE_OF_EACH, STRICT, on

pytestmark = pytest.mark.usefixtures("own_cache")


def held(cache):
    return sorted(data for name, data in contents(cache).items() if "/" in name)


@on(*ONE_OF_EACH, *STRICT, "generic", "http")
def test_it_is_never_stale(store):
    for data in (b"one", b"two", b""):
        store.fill({"d/a [1].txt": data})
        path = cached(store.url("d/a [1].txt"))
        assert type(path) is str and Path(path).name == "a [1].txt" and Path(path).read_bytes() == data
    with pytest.raises(errors.NotFoundError, match="missing"):
        cached(store.url("missing"))


@on(*ONE_OF_EACH)
@layouts
@pytest.mark.turns("store", ("minio", "sftp"))
def test_all_of_a_checkpoints_files(store, name, options):
    store.fill({name + "-other": b"x"})
    for step in (1, 2):
        tensor_io.save(store.url(name), state_at(step), **options)
        assert_same(tensor_io.load(path := cached(store.url(name))), state_at(step))
        assert store.kind == "local" or not os.path.exists(path + "-other")


@on(*ONE_OF_EACH)
def test_a_directory(store):
    store.fill({"d/a": b"1", "d/e/b": b"2"})
    assert contents(cached(store.url("d"))) == {"a": b"1", "e/b": b"2"}
    store.fill({"d/c": b"3"})
    assert contents(cached(store.url("d"))) == {"a": b"1", "e/b": b"2", "c": b"3"}


@on("s3", "minio")
@pytest.mark.slow
def test_eight_ranks_download_once(store, tmp_path):
    store.fill({"a": (data := os.urandom(3 << 20))})
    proxy = store.proxy()
    code = store.setup_code + "import sys; print(filesystems.cached(*sys.argv[1:]), end='')"
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        ranks = [pool.submit(python, code, store.url("a"), tmp_path, env=environment()) for _ in range(8)]
    [path] = {rank.result().stdout for rank in ranks}
    assert Path(path).read_bytes() == data
    assert sum(request.answered_bytes for request in proxy.requests) < 1.1 * len(data)


@on("s3", "minio")
@pytest.mark.slow
def test_an_outage_is_not_answered_from_the_cache(store):
    store.fill({"a": b"1"})
    proxy = store.proxy(deadline=3)
    cached(store.url("a"))
    proxy.fail(503)
    with pytest.raises((ConnectionError, TimeoutError)):
        cached(store.url("a"))


@on("s3", "minio", "sftp")
def test_a_killed_download_leaves_nothing_that_passes_for_whole(store, tmp_path):
    store.fill({"a": (data := os.urandom(20 << 20)), "b": b"1"})
    code = store.setup_code + "filesystems.cached(*sys.argv[1:], progress=progress)"
    killed(code, 0.01, store.url("a"), tmp_path)
    assert held(tmp_path) and not list(tmp_path.rglob("a"))
    cached(store.url("b"), tmp_path)
    assert held(tmp_path) == [b"1"]
    killed(code, 0.01, store.url("a"), tmp_path)
    assert Path(cached(store.url("a"), tmp_path)).read_bytes() == data and len(held(tmp_path)) == 2


@on("memory")
def test_a_copy_that_was_changed_or_deleted_is_fetched_again(store):
    store.fill({"a": b"1"})
    for spoil in (os.remove, lambda path: write(path, b"22")):
        spoil(cached(store.url("a")))
        assert Path(cached(store.url("a"))).read_bytes() == b"1"


@on("memory")
def test_a_file_that_changes_during_its_download(store):
    store.fill({"a": b"old"})
    path = cached(store.url("a"), progress=lambda done, total: done and store.fill({"a": b"new"}))
    assert Path(path).read_bytes() == b"new"


@on("memory")
def test_the_limit_removes_what_was_used_longest_ago_and_nothing_of_the_users(store, tmp_path, monkeypatch):
    store.fill({name: name.encode() * 100 for name in "abc"} | {"large": bytes(251)})
    (tmp_path / "mine").mkdir()
    write(tmp_path / "mine/own", b"z")
    monkeypatch.setenv("TENSORENV_CACHE_SIZE", "250")
    for name in "ab":
        cached(store.url(name), tmp_path)
    for manifest in tmp_path.glob("*.json"):
        os.utime(manifest, (1, 1))
    for name in "ac":
        cached(store.url(name), tmp_path)
    assert held(tmp_path) == [b"a" * 100, b"c" * 100, b"z"]
    with pytest.raises(errors.ResourceExhaustedError, match="max_size"):
        cached(store.url("large"), tmp_path)
    assert len(held(tmp_path)) == 3 and Path(cached(store.url("large"), tmp_path, max_size="1kB")).exists()
    with pytest.raises(errors.InvalidArgumentError, match="local disk"):
        cached(store.url("a"), store.root)


@on("memory", "minio")
def test_shards_under_any_names(store):
    for name in "ab":
        tensor_io.save(store.url(f"layer-{name}.safetensors"), {name: state_at(1)["b"]})
    index = {"metadata": {}, "weight_map": {name: f"layer-{name}.safetensors" for name in "ab"}}
    store.fill({"m.safetensors.index.json": json.dumps(index).encode()})
    assert list(tensor_io.load(cached(store.url("m.safetensors")))) == ["a", "b"]
    with pytest.warns(tensor_io.CheckpointWarning, match="left 'layer-a"):
        tensor_io.remove(store.url("m.safetensors"))


@on("sftp")
def test_a_link_that_is_pointed_at_a_like_file(store):
    store.fill({"1": b"1", "2": b"2"})
    for name in "12":
        os.utime(store.disk / name, (1, 1))
        (store.disk / "latest").unlink(missing_ok=True)
        (store.disk / "latest").symlink_to(name)
        assert Path(cached(store.url("latest"))).read_text() == name
