"""Memory, sockets and descriptors stay in proportion to the job."""

import gc
import os
import sys
import threading
import time
import tracemalloc
import weakref
import zipfile

import numpy as np
import pytest

import filesystems
import tensor_io
from filesystems import gfile
from tests.support.helpers import environment, python, read, write
from tests.support.internals import PerProcess, locate
from tests.support.proxy import Answer, Server
from tests.support.stores import OBJECT_STORES, on


def descriptors_come_down_to(most):
    for _ in range(100):  # other threads close them
        gc.collect()
        if len(os.listdir("/dev/fd")) <= most:
            return True
        time.sleep(0.05)
    return False


@on("local", "s3", "minio")
def test_reading_a_whole_file_holds_it_once(store):
    write(store.url("a"), data := os.urandom(1 << 20) * 48)
    tracemalloc.start()
    try:
        found = read(store.url("a"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert found == data and peak < 1.5 * len(data)


@pytest.mark.posix
def test_archives_are_closed(tmp_path):
    before = len(os.listdir("/dev/fd"))
    for number in range(50):
        with zipfile.ZipFile(tmp_path / f"{number}.zip", "w") as archive:
            archive.writestr("member", "text")
        assert read(f"zip://member::{tmp_path}/{number}.zip") == b"text"
    assert descriptors_come_down_to(before + 10)


@pytest.mark.posix
def test_signed_urls_share_a_connection():
    with Server(lambda message: Answer(200, {}, message.query["signature"].encode())) as server:
        filesystems.configure(server.url, encoded=True)
        before = len(os.listdir("/dev/fd"))
        files = [gfile.GFile(f"{server.url}/file?signature={number}") for number in range(50)]
        assert [file.read() for file in files] == list(map(str, range(50)))
        assert descriptors_come_down_to(before + 60)  # of which each file's temporary copy has one
        del files
        assert descriptors_come_down_to(before + 5)
        filesystems.configure(server.url)


@on(*OBJECT_STORES, "sftp", "http")
def test_old_clients_are_released_in_silence_but_not_while_in_use(store):
    store.fill({"a": b"1"})
    code = """
import gc, os, sys, time, filesystems
from filesystems import gfile
def rotate(first):
    for number in range(first, first + 8):
        filesystems.configure(sys.argv[1], deadline=60 + number)
        assert gfile.exists(sys.argv[2])
    gc.collect(), time.sleep(0.5), gc.collect()
    return len(os.listdir("/dev/fd")), len(gc.get_objects())
(file := gfile.GFile(sys.argv[2])).seek(0)
before, after = rotate(0), rotate(8)
assert after[0] <= before[0] + 1 and after[1] < before[1] + 20_000, (before, after)
assert file.read() == "1"
"""
    assert not python(store.setup_code + code, store.root, store.url("a"), env=environment()).stderr


@on("s3")
def test_a_backend_that_is_in_use_stays_the_only_one(store):
    held, others = locate(store.root), []
    for number in range(10):
        filesystems.configure(store.root, deadline=60 + number)
        others.append(weakref.ref(locate(store.root).backend))
    filesystems.configure(store.root)
    gc.collect()
    assert locate(store.root).backend is held.backend and sum(each() is not None for each in others) <= 4


def test_a_missing_name_is_not_compared_with_every_other(tmp_path):
    calls = {}
    for count in (3000, 30_000):
        tensor_io.save(tmp_path / "c", {f"layer.{n}.weight": np.zeros(1) for n in range(count)})
        with tensor_io.open(tmp_path / "c") as ckpt:
            counted = []
            sys.setprofile(lambda *arguments: counted.append(1))  # noqa: B023
            try:
                found, for_get = ckpt.get("layer.2500.wieght", 7), len(counted)
                with pytest.raises(KeyError, match=r"did you mean 'layer\.2500\.weight'"):
                    ckpt["layer.2500.wieght"]
            finally:
                sys.setprofile(None)
            calls[count] = len(counted)
            assert found == 7 and for_get < 10 and ckpt.get("layer.1.weight") == 0
    assert calls[30_000] < 1.5 * calls[3000]


def test_a_released_driver_leaves_the_users_credential_open():
    adlfs, closed = pytest.importorskip("adlfs"), []

    class Credential:
        async def get_token(self, *scopes, **options):
            raise AssertionError("nothing is requested")

        async def close(self):
            closed.append(self)

    options = {"account_name": "a", "account_host": "127.0.0.1:9", "credential": Credential(), "anon": False}
    driver = weakref.ref(PerProcess(lambda: adlfs.AzureBlobFileSystem(**options, skip_instance_cache=True)).get())
    for thread in [each for each in threading.enumerate() if each.name == "tensorenv-closing"]:
        thread.join()
    gc.collect()
    assert driver() is None and not closed
