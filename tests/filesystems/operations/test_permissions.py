"""A copy, a move or a mirror on one disk opens up nothing, even for an instant."""

import errno
import os
import pathlib
import stat
import zipfile

import numpy as np
import pytest

import filesystems
import tensor_io
from filesystems import gfile
from tests.support.command import in_this_process
from tests.support.helpers import write
from tests.support.stores import on

pytestmark = [pytest.mark.posix, pytest.mark.usefixtures("own_cache", "place")]
STATE = {"a": np.ones(4), "b": np.ones(4)}


@pytest.fixture
def place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def modes(top):
    return {str(path.relative_to(top)): mode(path) for path in [pathlib.Path(top), *pathlib.Path(top).rglob("*")]}


def fill(top, file_mode, directory_mode=0o755):
    os.makedirs(f"{top}/below")
    for name in ("file", "below/file", "checkpoint"):
        write(f"{top}/{name}", top.encode())
    tensor_io.save(f"{top}/ckpt", STATE | {"top": top}, durable=False)
    tensor_io.save(f"{top}/m.safetensors", STATE | {"top": top}, max_shard_size=32, durable=False)
    for path in [pathlib.Path(top), *pathlib.Path(top).rglob("*")]:
        path.chmod(directory_mode if path.is_dir() else file_mode)


@pytest.fixture
def staged_modes(monkeypatch):
    """The modes that staging files have had just before a change of mode, or of name."""
    seen = set()
    for real in (os.chmod, os.replace, os.link):

        def spy(path, *arguments, real=real):
            if ".tmp-" in os.fspath(path) and ".lock" not in os.fspath(path) and "/target/" in os.path.abspath(path):
                seen.add(mode(path))
            return real(path, *arguments)

        monkeypatch.setattr(os, real.__name__, spy)
    return seen


def command(line):
    return lambda: in_this_process(*line.split())


WAYS = {
    "gfile.copy": lambda: gfile.copy("source/file", "target/file", overwrite=True),
    "tensor_io.copy": lambda: tensor_io.copy("source/ckpt", "target/ckpt", overwrite=True),
    "sync": lambda: filesystems.sync("source", "target"),
    **{
        line: command(line)
        for line in ["cp -rf source/* target", "mv -f source/ckpt target", "mv -f source/m.safetensors target"]
    },
}


@pytest.mark.parametrize("is_replacing", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_private_files_stay_private(way, is_replacing, request):
    fill("source", 0o600)
    fill("target", 0o644) if is_replacing else os.mkdir("target")
    old = {path: path.stat().st_ino for path in pathlib.Path("target").rglob("*")}
    for path in filter(pathlib.Path.is_file, old):
        os.link(path, f"old{old[path]}")  # so that its inode is not used again
    seen = request.getfixturevalue("staged_modes")
    WAYS[way]()
    new = [path for path in pathlib.Path("target").rglob("*") if path.is_file() and path.stat().st_ino != old.get(path)]
    assert {mode(path) for path in new} == seen == {0o600}
    assert set(modes("source").values()) == {0o600, 0o755}


@pytest.mark.parametrize("way", WAYS)
def test_a_private_file_that_is_replaced_stays_private(way):
    fill("source", 0o644)
    fill("target", 0o600)
    WAYS[way]()
    assert set(modes("target").values()) == {0o600, 0o755}


@pytest.mark.parametrize("line", ["cp -r", "sync", "mv"])
def test_a_tree_keeps_its_modes(line, monkeypatch):
    def across_disks(source, target, real=os.replace):
        if os.path.isdir(source):
            raise OSError(errno.EXDEV, "another disk")
        real(source, target)

    monkeypatch.setattr(os, "replace", across_disks)
    fill("source", 0o644, 0o700)
    os.chmod("source/below", 0o750)
    os.chmod("source/file", 0o755)
    before = modes("source")
    in_this_process(*line.split(), "source", "new/target")
    assert modes("new/target") == before


def test_a_copy_obeys_the_umask():
    write("source", b"1")
    os.chmod("source", 0o666)
    gfile.copy("source", "target")
    assert mode("target") == 0o644


def test_sync_closes_what_it_puts_into_an_open_directory_and_not_the_directory():
    fill("source", 0o644)
    os.chmod("source", 0o700)
    os.makedirs("shared/below")
    filesystems.sync("source", "shared")
    assert mode("shared") == 0o755 and {mode(path) for path in pathlib.Path("shared").iterdir()} == {0o600, 0o700}


def test_another_group_gains_nothing():
    if os.geteuid():
        pytest.skip("only root can give a file any group")
    write("source", b"1")
    os.chown("source", -1, 12345)
    os.chmod("source", 0o640)
    gfile.copy("source", "target")
    assert mode("target") == 0o600


@on("sftp")
def test_on_one_sftp_server(store):
    store.fill({"source/secrets/key": b"1"})
    (store.disk / "source/secrets").chmod(0o700)
    (store.disk / "source/secrets/key").chmod(0o600)
    filesystems.sync(store.url("source"), store.url("target"))
    gfile.copy(store.url("source/secrets/key"), store.url("copy"))
    assert [mode(store.disk / name) for name in ("target/secrets", "target/secrets/key", "copy")] == [
        0o700,
        0o600,
        0o600,
    ]


def test_a_file_that_a_team_may_write_to_stays_so():
    write("source", b"1")
    write("target", b"2")
    os.chmod("target", 0o664)
    gfile.copy("source", "target", overwrite=True)
    assert mode("target") == 0o664


def test_a_member_of_a_private_archive_is_private_in_a_shared_cache():
    with zipfile.ZipFile("private.zip", "w") as archive:
        archive.writestr("member", b"1")
    os.chmod("private.zip", 0o600)
    os.mkdir("shared")
    assert mode(filesystems.cached("zip://member::private.zip", "shared")) == 0o600
