"""A copy, a move or a mirror on one disk opens up nothing, even for an instant."""

import errno
import os
import pathlib
import stat
import struct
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
    os.chmod("source/below", 0o750 if line == "cp -r" else 0o2750)
    os.chmod("source/file", 0o755)
    before = modes("source")
    in_this_process(*line.split(), "source", "new/target")
    assert modes("new/target") == before


def test_a_copy_obeys_the_umask():
    write("source", b"1")
    os.chmod("source", 0o666)
    gfile.copy("source", "target")
    assert mode("target") == 0o644


MERGES = ["sync source pub/source", "cp -rf source pub"]


def open_files(top):
    """The files that others can reach and read."""
    found = set()
    for path in pathlib.Path(top).iterdir():
        if path.is_file() and mode(path) & stat.S_IROTH:
            found.add(path.as_posix())
        elif path.is_dir() and mode(path) & stat.S_IXOTH:
            found |= open_files(path)
    return found


@pytest.mark.parametrize("line", MERGES)
@pytest.mark.parametrize(("ours", "theirs"), [(0o700, 0o755), (0o750, 0o711), (0o744, 0o755)])
def test_a_merge_closes_what_comes_and_no_directory_that_is_there(line, ours, theirs):
    fill("source", 0o644)
    os.makedirs("source/new/deeper")
    write("source/new/deeper/file", b"1")
    os.chmod("source", ours)
    fill("pub/source", 0o644, theirs)
    write("pub/source/below/theirs", b"1")
    in_this_process(*line.split())
    assert open_files("pub") == {"pub/source/below/theirs"}
    assert [mode(f"pub/source/{name}") for name in (".", "below", "new/deeper/file")] == [theirs, theirs, 0o644]


@pytest.mark.parametrize("line", MERGES)
def test_a_merge_into_another_groups_directory_gives_that_group_nothing(line):
    if os.geteuid():
        pytest.skip("only root can give a file any group")
    for directory, group, bits in (("source", 1234, 0o770), ("pub/source", 4321, 0o2770)):
        os.makedirs(directory)
        os.chown(directory, -1, group)
        os.chmod(directory, bits)
    write("source/file", b"1")
    in_this_process(*line.split())
    assert (mode("pub/source"), mode("pub/source/file")) == (0o2770, 0o600)


@pytest.mark.parametrize("closed", ["below/file", "below", "."])
def test_what_was_made_private_is_closed_by_the_next_sync(closed):
    os.makedirs("source/below")
    write("source/below/file", b"1")
    filesystems.sync("source", "target")
    os.chmod(f"source/{closed}", mode(f"source/{closed}") & 0o700)
    filesystems.sync("source", "target", dry_run=True)
    assert mode("target/below/file") == 0o644
    assert filesystems.sync("source", "target").copied == []
    assert mode("target/below/file") == 0o600


def test_sync_changes_no_mode_behind_a_link_in_the_target():
    for directory in ("source", "target"):
        os.mkdir(directory)
    write("source/file", b"1")
    write("elsewhere", b"1")
    os.chmod("source/file", 0o600)
    os.symlink("../elsewhere", "target/file")
    filesystems.sync("source", "target")
    assert mode("elsewhere") == 0o644


@pytest.mark.parametrize("line", ["sync", "cp -r"])
def test_a_private_directory_above_the_one_that_is_named_does_not_count(line):
    os.mkdir("home", 0o700)
    os.mkdir("home/run")
    write("home/run/file", b"1")
    in_this_process(*line.split(), "home/run", "target")
    assert modes("target") == {".": 0o755, "file": 0o644}


def let_one_user_read(path, attribute="access"):
    """As `setfacl -m u:1234:r` does to a private file, which then shows as 0640."""
    entries = [(0x01, 6, -1), (0x02, 4, 1234), (0x04, 0, -1), (0x10, 4, -1), (0x20, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(path, f"system.posix_acl_{attribute}", acl)
    except (AttributeError, OSError):
        pytest.skip("this filesystem has no POSIX ACLs")


@pytest.mark.parametrize("way", ["gfile.copy", "sync"])
@pytest.mark.parametrize("with_acl", ["source", "target", "source target"])
def test_group_bits_are_kept_only_under_the_same_acl(way, with_acl):
    for directory in ("source", "target"):
        os.mkdir(directory)
        if directory in with_acl:
            let_one_user_read(directory, "default")
    write("source/file", b"1")
    os.chmod("source/file", 0o640)
    WAYS[way]()
    assert mode("target/file") == (0o640 if with_acl == "source target" else 0o600)


def test_replacing_a_file_with_an_acl_does_not_open_it_to_its_group():
    write("file", b"1")
    let_one_user_read("file")
    filesystems.atomic_write("file").close()
    assert mode("file") == 0o600


def test_the_copy_of_a_read_only_file_is_its_owners_to_edit():
    write("template", b"1")
    os.chmod("template", 0o444)
    gfile.copy("template", "copy")
    assert mode("copy") == 0o644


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


@on("sftp")
def test_on_one_sftp_server_what_goes_into_a_more_open_directory_is_closed(store):
    store.fill({"source/file": b"1", "source/below/file": b"1", "target/theirs": b"1"})
    for name, bits in {"source": 0o700, "target": 0o755, "source/file": 0o644}.items():
        (store.disk / name).chmod(bits)
    filesystems.sync(store.url("source"), store.url("target"))
    assert [mode(store.disk / "target" / name) for name in (".", "file", "below")] == [0o755, 0o600, 0o700]


def test_a_file_that_a_team_may_write_to_stays_so():
    write("source", b"1")
    write("target", b"2")
    os.chmod("target", 0o664)
    gfile.copy("source", "target", overwrite=True)
    assert mode("target") == 0o664


@pytest.mark.parametrize(("bits", "directory_bits"), [(0o600, 0o700), (0o644, 0o755)])
def test_a_member_of_an_archive_is_as_private_as_the_archive(bits, directory_bits):
    tensor_io.save("ckpt", STATE, durable=False)
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("run/member", b"1")
        for file in pathlib.Path().glob("ckpt.*"):
            archive.write(file, f"run/{file}")
    os.chmod("a.zip", bits)
    os.makedirs("out/cache")
    gfile.copy("zip://run/member::a.zip", "out/copy")
    gfile.copy("simplecache::a.zip", "out/whole")
    tensor_io.copy("zip://run/ckpt::a.zip", "out/ckpt")
    filesystems.sync("zip://run::a.zip", "out/mirror")
    in_this_process("cp", "-r", "zip://run::a.zip", "out/tree")
    assert mode(filesystems.cached("zip://run/member::a.zip", "out/cache")) == bits
    gfile.rmtree("out/cache")
    assert {mode(path) for path in pathlib.Path("out").rglob("*") if path.is_file()} == {bits}
    assert mode("out/tree") == directory_bits


def test_a_move_onto_a_private_checkpoint_does_not_close_a_shards_other_names():
    fill("source", 0o644)
    fill("target", 0o600)
    os.link("source/ckpt.data-00000-of-00001", "shared")  # as the steps of a dedupe run share one
    in_this_process("mv", "-f", "source/ckpt", "target")
    assert mode("shared") == 0o644 and set(modes("target").values()) == {0o600, 0o755}


def test_what_is_mirrored_into_a_teams_directory_gets_the_teams_group():
    if os.geteuid():
        pytest.skip("only root can give a file any group")
    os.makedirs("source/below")
    write("source/below/file", b"1")
    os.chmod("source/below", 0o770)
    os.mkdir("team")
    os.chown("team", -1, 50)
    os.chmod("team", 0o2775)
    filesystems.sync("source", "team/run")
    assert modes("team/run") == {".": 0o2755, "below": 0o2700, "below/file": 0o644}
    assert {path.stat().st_gid for path in pathlib.Path("team").rglob("*")} == {50}
    os.chown("team/run/below/file", -1, 60)  # which a file that is replaced still keeps
    filesystems.atomic_write("team/run/below/file").close()
    assert os.stat("team/run/below/file").st_gid == 60
