"""A flush downloads nothing that we wrote, and once a log is large sends only what is new."""

import os

import pytest

from filesystems import gfile
from tests.support.helpers import names, read, write
from tests.support.stores import OBJECT_STORES, STRICT, on

LARGE = 6 << 20
everywhere = on(*OBJECT_STORES, *STRICT)


def moved(proxy):
    """Bytes sent and received since the last call."""
    requests, proxy.requests = proxy.requests, []
    return sum(each.sent_bytes for each in requests), sum(each.answered_bytes for each in requests)


@everywhere
def test_a_small_log_is_never_downloaded(store):
    proxy, line = store.proxy(), os.urandom(100_000)
    with gfile.GFile(store.url("log"), "wb") as file:
        for _ in range(3):
            file.write(line)
            file.flush()
    for _ in range(3):
        with gfile.GFile(store.url("other"), "ab") as file:
            file.write(line)
    assert moved(proxy)[1] < len(line)
    assert read(store.url("log")) == read(store.url("other")) == line * 3


@everywhere
def test_a_large_log_gets_only_its_new_bytes(store):
    proxy, start = store.proxy(), os.urandom(LARGE)
    with gfile.GFile(store.url("log"), "wb") as file:
        for data in (start, b"1", b"2", b"3"):
            file.write(data)
            file.flush()
            sent, received = moved(proxy)
            is_making_blocks = data == b"1" and store.emulator == "azure"
            assert received < 20_000 and (sent < len(data) + 20_000 or is_making_blocks)
    with gfile.GFile(store.url("log"), "ab") as file:
        file.write(b"4")
    assert max(moved(proxy)) < 20_000
    assert read(store.url("log")) == start + b"1234" and names(store.root) == ["log"]


@everywhere
@pytest.mark.parametrize("size", [10, LARGE])
def test_what_others_write_in_between_is_kept(store, size):
    with gfile.GFile(url := store.url("log"), "ab") as one, gfile.GFile(url, "ab") as other:
        for file, data in ((one, bytes(size)), (other, b"1"), (one, b"2"), (other, b"3")):
            file.write(data)
            file.flush()
        assert read(url) == bytes(size) + b"123"
        write(url, replacement := b"x" * (size + 3))
        other.write(more := os.urandom(3 * size))
    assert read(url) == replacement + more and names(store.root) == ["log"]


@on("minio", *STRICT)  # moto ignores the condition on that request
@pytest.mark.parametrize("fault", ["lose answer", "race"])
def test_the_last_request_of_a_large_append(store, fault):
    last = {"azure": ("PUT", "blocklist"), "gcs": ("POST", "compose")}.get(store.emulator, ("POST", "uploadId"))
    for data in (bytes(LARGE), b"1"):
        with gfile.GFile(store.url("log"), "ab") as file:
            file.write(data)
    proxy = store.proxy()

    def once(method, url):
        if method == last[0] and last[1] in url:
            proxy.fail(None)
            if fault != "race":
                return fault
            with gfile.GFile(store.url("log"), "ab") as rival:
                rival.write(b"2")

    proxy.fault = once
    with gfile.GFile(store.url("log"), "ab") as file:
        file.write(b"3")
    assert proxy.fault is not once and names(store.root) == ["log"]
    assert read(store.url("log"))[LARGE:] == (b"123" if fault == "race" else b"13")


@on("s3", "minio")
def test_a_store_that_cannot_copy_a_part(store):
    write(store.url("log"), bytes(LARGE))
    store.proxy().fail(501, method="PUT", containing="partNumber")
    with gfile.GFile(store.url("log"), "ab") as file:
        file.write(b"1")
    assert read(store.url("log")) == bytes(LARGE) + b"1"
