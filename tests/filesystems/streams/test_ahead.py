"""Read-ahead gives the file's bytes, whatever the order of the reads, and saves requests."""

import random

import pytest

from filesystems import errors
from tests.support.helpers import write
from tests.support.internals import RandomAccessFile, ahead, locate
from tests.support.stores import on

DATA = random.Random(0).randbytes(3_000_000)


@pytest.fixture
def opened(store, monkeypatch):
    monkeypatch.setattr(ahead, "_BACKGROUND_WINDOW", 1 << 18)
    write(store.url("f"), DATA)
    proxy = store.proxy(attempts=1)
    reader = ahead.ReadAhead(RandomAccessFile(locate(store.url("f"))), in_background=True)

    def read(offset, size):
        return (buffer := bytearray(size))[: reader.read_into(offset, memoryview(buffer))]

    return read, proxy


@on("s3")
def test_runs_and_jumps(opened):
    (read, _), seeded = opened, random.Random(1)
    for _ in range(8):
        offset = seeded.randrange(len(DATA) + 9)
        for size in seeded.choices([0, 12, 5000, 70_000, 600_000], k=20):
            assert read(offset, size) == DATA[offset : offset + size]
            offset += size + seeded.choice([0, 0, 0, 100])


@on("s3")
def test_small_reads_in_sequence_fetch_each_byte_once(opened):
    read, proxy = opened
    assert b"".join(read(offset, 1000) for offset in range(0, len(DATA), 1000)) == DATA
    assert sum(request.method == "GET" for request in proxy.requests) <= 2 + len(DATA) // (1 << 18) + 1


@on("s3")
def test_a_failure_in_the_background_is_the_readers_and_can_be_repeated(opened):
    read, proxy = opened
    assert read(0, 1000) + read(1000, 1000) + read(2000, 200_000) == DATA[:202_000]
    proxy.fault = lambda method, url: 503
    with pytest.raises(errors.UnavailableError):
        for offset in range(202_000, len(DATA), 1000):
            assert read(offset, 1000) == DATA[offset : offset + 1000]
    proxy.fault = lambda method, url: None
    assert read(offset, len(DATA)) == DATA[offset:]
