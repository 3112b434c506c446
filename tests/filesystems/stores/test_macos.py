"""macOS's calls, played by Linux. No Mac has run these."""

import errno
import os
import sys

import pytest

import filesystems
from tests.support.helpers import read
from tests.support.internals import posix

pytestmark = pytest.mark.posix
F_FULLFSYNC = 51  # sys/fcntl.h


@pytest.fixture
def mac(monkeypatch):
    """Gives the syncs that were asked for. Its `refusal` is what the full one fails with."""
    import fcntl

    class Calls(list):
        refusal = None

    def full_sync(descriptor, command):
        calls.append((command, os.path.isdir(descriptor)))
        if calls.refusal:
            raise OSError(calls.refusal, os.strerror(calls.refusal))

    calls = Calls()
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(posix, "_linux_libc", posix._linux_libc.__wrapped__)
    monkeypatch.delattr(os, "posix_fallocate")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", F_FULLFSYNC, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", full_sync)
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append(("fsync", os.path.isdir(descriptor))))
    return calls


def copy_durably(tmp_path):
    (tmp_path / "old").write_bytes(data := bytes(2 << 20))  # enough to be preallocated on Linux
    with filesystems.atomic_write(tmp_path / "new") as file:
        file.write(read(tmp_path / "old"))
    assert read(tmp_path / "new") == data


def test_a_durable_write_goes_past_the_drives_cache(tmp_path, mac):
    copy_durably(tmp_path)
    assert mac[0] == (F_FULLFSYNC, False) and set(mac[1:]) == {(F_FULLFSYNC, True)}


def test_a_volume_without_a_full_sync_gets_a_plain_one(tmp_path, mac):
    mac.refusal = errno.ENOTSUP
    copy_durably(tmp_path)
    assert mac[:2] == [(F_FULLFSYNC, False), ("fsync", False)]


def test_a_full_sync_that_fails_is_not_covered_up(tmp_path, mac):
    mac.refusal = errno.EIO
    with pytest.raises(filesystems.errors.OpError, match="Input/output"):
        copy_durably(tmp_path)
    assert not (tmp_path / "new").exists()
