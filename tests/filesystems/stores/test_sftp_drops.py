"""The SSH connection drops under an open file, and the server is there again at once."""

import asyncio
import contextlib
import os
import threading
import time

import asyncssh
import pytest

import filesystems
from filesystems import errors, gfile
from tests.support import servers
from tests.support.helpers import names, read, write
from tests.support.internals import RandomAccessFile, locate
from tests.support.stores import on

pytestmark = pytest.mark.posix
both_modes = pytest.mark.parametrize("mode", ["ab", "wb"])


class Flaky:
    """A server in this process. `fault(write, data)` stands in for the next write of `log`, or for a later one."""

    def __init__(self):
        self.loop, self.connections = asyncio.new_event_loop(), []
        self.fault, self.writes_before_fault = None, 0
        self.thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self.thread.start()
        self.listener = self.run(self.listen())

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

    async def listen(flaky):
        class Server(asyncssh.SSHServer):
            def connection_made(self, connection):
                flaky.connections.append(connection)

            def begin_auth(self, username):
                return False

        class Files(asyncssh.SFTPServer):
            def __init__(self, channel):
                super().__init__(channel)
                self.own_connection = channel.get_connection()

            def write(self, file, offset, data):
                def write(data):
                    os.lseek(file.fileno(), offset, os.SEEK_SET)
                    return os.write(file.fileno(), data)

                if self.own_connection not in flaky.connections:  # requests that were under way
                    raise asyncssh.SFTPConnectionLost("dropped")
                if flaky.fault and b"log" in os.fsencode(file.name):
                    flaky.writes_before_fault -= 1
                    if flaky.writes_before_fault < 0:
                        fault, flaky.fault = flaky.fault, None
                        fault(write, data)
                        flaky.abort()
                        return 0
                return write(data)

        keys = [asyncssh.generate_private_key("ssh-ed25519")]
        return await asyncssh.listen("127.0.0.1", 0, server_factory=Server, server_host_keys=keys, sftp_factory=Files)

    def abort(self):
        while self.connections:
            self.connections.pop().abort()

    def drop(self):
        async def abort():
            self.abort()

        self.run(abort())

    def close(self):
        self.loop.call_soon_threadsafe(self.listener.close)
        self.drop()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()


@pytest.fixture
def flaky(tmp_path, monkeypatch):
    monkeypatch.setattr("filesystems.stores.shared.requests._FIRST_PAUSE", 0.001)
    with contextlib.closing(Flaky()) as server:
        port = server.listener.get_port()
        server.root, server.path = f"sftp://127.0.0.1:{port}", tmp_path / "log"
        server.url = f"{server.root}{server.path}"
        server.configure = lambda **more: filesystems.configure(server.root, **servers.sftp_options(port), **more)
        server.configure(attempts=3)
        yield server
        filesystems.configure(server.root)


def add(path, data):
    with open(path, "ab") as file:
        file.write(data)


def started(flaky, mode):
    log = gfile.GFile(flaky.url, mode)
    log.write(b"first\n")
    log.flush()
    return log


def assert_refused(log, path):
    before = path.exists() and path.read_bytes()
    for step in (log.flush, log.close):
        with pytest.raises(errors.AbortedError, match="open it anew"):
            step()
    assert (path.exists() and path.read_bytes()) == before


@pytest.mark.parametrize("mode", ["ab", "wb", "xb"])
def test_a_drop_between_writes_or_before_the_close(flaky, mode):
    with started(flaky, mode) as log:
        flaky.drop()
        log.write(b"second\n")
        log.flush()
        assert flaky.path.read_bytes() == b"first\nsecond\n"
        flaky.drop()
    assert names(flaky.path.parent) == ["log"] and flaky.path.read_bytes() == b"first\nsecond\n"


@pytest.mark.parametrize(
    ("mode", "arrived", "others", "wanted"),
    [
        *[(mode, arrived, b"", b"second\n") for mode in ("ab", "wb") for arrived in (0, 3, 7)],
        ("ab", 0, b"section\n", b"section\nsecond\n"),
        ("ab", 7, b"section\n", b"second\nsection\n"),
    ],
)
def test_a_drop_in_a_write(flaky, mode, arrived, others, wanted):
    with started(flaky, mode) as log:
        flaky.fault = lambda write, data: (write(data[:arrived]), add(flaky.path, others))
        log.write(b"second\n")
        log.flush()
        log.write(b"third\n")
    assert not flaky.fault and flaky.path.read_bytes() == b"first\n" + wanted + b"third\n"


@pytest.mark.parametrize(("mode", "others"), [("wb", b""), ("ab", b""), ("ab", b"<other>")])
def test_a_drop_between_the_blocks_of_a_large_write(flaky, mode, others, monkeypatch):
    monkeypatch.setattr("asyncssh.sftp.MAX_SFTP_WRITE_LEN", 1 << 14, raising=False)
    data = os.urandom(5 << 14)
    with started(flaky, mode) as log:
        flaky.fault, flaky.writes_before_fault = lambda write, data: (write(data), add(flaky.path, others)), 1
        log.write(data)
    assert not flaky.fault and flaky.path.read_bytes() == b"first\n" + data[: 2 << 14] + others + data[2 << 14 :]


def test_a_flush_that_has_failed_can_be_repeated_with_more(flaky):
    flaky.configure(attempts=1)
    with started(flaky, "ab") as log:
        flaky.fault = lambda write, data: write(data)
        log.write(b"second\n")
        with pytest.raises(errors.UnavailableError):
            log.flush()
        log.write(b"third\n")
    assert flaky.path.read_bytes() == b"first\nsecond\nthird\n"


@pytest.mark.parametrize("others", [b"", b"other\n"])
def test_a_full_disk_leaves_part_of_an_append(flaky, others):
    def fill_up(write, data):
        write(data[:3])
        raise asyncssh.SFTPFailure("no space")

    log = started(flaky, "ab")
    flaky.fault = fill_up
    log.write(b"second\n")
    with pytest.raises(errors.OpError, match="no space"):
        log.flush()
    add(flaky.path, others)
    if others:
        assert_refused(log, flaky.path)
    else:
        log.close()
        assert flaky.path.read_bytes() == b"first\nsecond\n"


@both_modes
@pytest.mark.parametrize(
    "meanwhile",
    [
        lambda path: add(path, b"the second\n"),
        lambda path: path.write_bytes(b"other\n"),
        lambda path: path.write_bytes(b"fir"),
        lambda path: path.unlink(),
    ],
    ids=["the same bytes among another's", "replaced", "cut", "removed"],
)
def test_a_log_that_cannot_be_sure_refuses(flaky, mode, meanwhile):
    log = started(flaky, mode)
    flaky.fault = lambda write, data: meanwhile(flaky.path)
    log.write(b"second\n")
    with pytest.raises(errors.AbortedError):
        log.flush()
    assert_refused(log, flaky.path)


def test_a_new_log_does_not_go_on_in_a_replacement_that_begins_like_it(flaky):
    log = started(flaky, "wb")
    write(flaky.url, b"first\nof another run\n")
    flaky.drop()
    log.write(b"second\n")
    assert_refused(log, flaky.path)


def test_a_log_whose_last_write_was_pushed_along_goes_on(flaky, monkeypatch):
    with started(flaky, "ab") as log:
        with monkeypatch.context() as patch:
            patch.setattr(flaky, "abort", lambda: None)
            flaky.fault = lambda write, data: (add(flaky.path, b"other\n"), write(data))
            log.write(b"second\n")
            log.flush()
        flaky.fault = lambda write, data: None
        log.write(b"third\n")
    assert flaky.path.read_bytes() == b"first\nother\nsecond\nthird\n"


def test_a_private_log_that_was_removed_is_made_again_as_private(flaky):
    flaky.path.touch(0o600)
    with started(flaky, "ab") as log:
        flaky.path.unlink()
        flaky.drop()
        log.write(b"secret\n")
    assert (flaky.path.read_bytes(), flaky.path.stat().st_mode & 0o777) == (b"secret\n", 0o600)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("meanwhile", ["a race", "a drop", "a rename"])
def test_a_new_log_is_shared_after_a_fork(flaky, meanwhile, monkeypatch):
    path = flaky.path
    with started(flaky, "wb") as log:
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
        if meanwhile == "a race":  # the child's line lands just before the parent's
            monkeypatch.setattr(flaky, "abort", lambda: None)
            flaky.fault = lambda write, data: (add(path, b"child\n"), write(data))
        else:
            add(path, b"child\n")
        if meanwhile == "a drop":
            flaky.drop()
        elif meanwhile == "a rename":
            path = path.rename(path.with_name("moved"))
            flaky.path.write_bytes(b"first\n")
        log.write(b"second\n")
    monkeypatch.undo()
    assert path.read_bytes() == b"first\nchild\nsecond\n"


def test_a_staged_file_fails_and_spares_the_connection_of_a_log(flaky):
    target = flaky.url.replace("/log", "/whole")
    write(target, b"old")
    with started(flaky, "ab") as log:
        with pytest.raises(errors.UnavailableError), filesystems.atomic_write(target) as file:
            flaky.drop()
            log.write(b"second\n")
            log.flush()
            connections = list(flaky.connections)
            file.write(b"new")
        assert read(target) == b"old" and flaky.connections == connections
    assert names(flaky.path.parent) == ["log", "whole"]


def test_a_reader_goes_on_only_in_the_same_file(flaky):
    flaky.path.write_bytes(b"0123456789")
    with RandomAccessFile(locate(flaky.url)) as file:
        assert file.read(0, 3) == b"012"
        flaky.drop()
        assert file.read(3, 3) == b"345"
        flaky.drop()
        flaky.path.write_bytes(b"abcdefghij")
        os.utime(flaky.path, ns=(0, file.stat.mtime_nsec))
        for _ in range(2):
            with pytest.raises(errors.AbortedError):
                file.read(6, 3)


@pytest.mark.parametrize(("age", "changed"), [(0, 5000), (0, 15000), (3600, 0), (3600, 29999)])
def test_a_reader_never_joins_two_versions_with_one_length_and_time(flaky, age, changed):
    data, when = bytearray(40000), int(time.time()) - age

    def replace():
        flaky.path.write_bytes(data)
        os.utime(flaky.path, (when, when))

    replace()
    with RandomAccessFile(locate(flaky.url)) as file:
        for offset in (0, 10000, 20000):
            assert file.read(offset, 10000) == bytes(10000)
            flaky.drop()
        data[changed] = 1
        replace()
        with pytest.raises(errors.AbortedError):
            file.read(30000, 10000)


def test_a_reader_of_a_new_file_refuses_if_there_is_too_much_to_compare(flaky, monkeypatch):
    monkeypatch.setattr("filesystems.stores.sftp.recovery._MOST_TO_READ_AGAIN", 1)
    flaky.path.write_bytes(b"0123456789")
    with RandomAccessFile(locate(flaky.url)) as file:
        file.read(0, 3)
        flaky.drop()
        with pytest.raises(errors.AbortedError):
            file.read(3, 3)


def hang_up(store):
    def lose_connection(sftp):
        raise asyncssh.SFTPConnectionLost("dropped")

    with pytest.raises(errors.UnavailableError):
        locate(store.root).backend._session.run("hang up", lose_connection, retry=False)


@both_modes
@on("openssh", "plain-sftp", "rclone")
def test_other_servers(store, mode):
    with gfile.GFile(store.url("log"), mode) as log:
        for line in (b"first\n", b"second\n"):
            log.write(line)
            log.flush()
            hang_up(store)
    assert read(store.url("log")) == b"first\nsecond\n"


@on("rclone")
def test_a_server_that_would_empty_the_file_is_not_asked_to_open_it_again(store):
    log = gfile.GFile(store.url("log"), "wb")
    log.write(bytes(1 << 20))
    hang_up(store)
    with pytest.raises(errors.AbortedError, match="write it anew"):
        log.close()
