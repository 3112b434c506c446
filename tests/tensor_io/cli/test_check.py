"""`tensorenv check`."""

import pytest

from filesystems import gfile
from tests.support import servers
from tests.support.command import as_a_process, error_line, report, tensorenv
from tests.support.fronts import s3
from tests.support.helpers import names, read, write
from tests.support.stores import FRONTS, on

NEW, SEEN = "a file is created only if it is new", "only the version seen is replaced"


def lacking(store, url, code):
    found = report("check", url, code=code)
    assert (found["safe"], found["url"]) == (not code, url)
    assert len(found["guarantees"]) >= 10 or not found["guarantees"][0]["holds"]
    return {each["guarantee"]: each["cause"] for each in found["guarantees"] if not each["holds"]}


@on("local", "sftp", "openssh", *(kind for kind in FRONTS if kind != "s3-no-conditions"))
def test_a_good_store_is_safe_and_is_left_as_it_was(store):
    write(store.url("mine"), b"kept")
    assert lacking(store, store.url("not/yet"), 0) == {}
    assert (names(store.root), read(store.url("mine"))) == (["mine"], b"kept")


@on("minio")
def test_a_guarantee_that_a_save_does_not_need(store):
    assert list(lacking(store, store.root, 0)) == ["only the version seen is deleted"]


@on("s3")
@pytest.mark.parametrize(
    ("front", "cause"), [(s3.IgnoringConditions, "ignores the condition"), (s3.RefusingConditions, "no such condition")]
)
def test_a_store_without_conditions_is_not_safe(store, front, cause):
    store.proxy(front)
    found = lacking(store, store.root, 1)
    assert cause in found[NEW] and cause in found[SEEN] and names(store.root) == []


@on("gcs", "rclone")
def test_other_servers_that_let_two_writers_in(store):
    assert NEW in lacking(store, store.root, 1) and names(store.root) == []


@on("s3")
def test_credentials_for_one_prefix_and_none_to_list(store):
    home = store.url("team")
    store.proxy(lambda port: s3.Policy(port, home.split("/", 3)[3] + "/", may_list=True))
    assert lacking(store, home, 0) == {}
    store.proxy(lambda port: s3.Policy(port, home.split("/", 3)[3] + "/", may_list=False))
    assert "listing was refused" in lacking(store, home, 1)["a file is written, read, listed and deleted"]
    raw, root = store.raw()
    assert raw.find(f"{root}/team") == []


def test_what_it_prints(tmp_path):
    lines = as_a_process("check", tmp_path).stdout.splitlines()
    assert f"holds  {NEW}" in lines and lines[-1] == f"a save to {tmp_path} would be safe"


@on("zip")
def test_a_read_only_store(store):
    lines = tensorenv("check", store.root, code=1).stdout.splitlines()
    assert lines[0].startswith("FAILS") and "read-only" in lines[0] and "NOT be safe" in lines[1]


@on("s3")
def test_a_store_that_cannot_be_asked(store):
    assert "no such bucket" in error_line("check", "s3://absent/path")
    assert not gfile.exists("s3://absent")
    assert "no option 'colour'" in error_line("check", store.root, "-o", "colour=red", **store.environment)
    store.configure(servers.s3_options(servers.free_port()) | {"attempts": 1})
    assert "check the address" in error_line("check", store.root)


@on("s3")
def test_what_it_cannot_remove_is_named(store):
    store.proxy().fault = lambda method, url: 403 if method == "DELETE" or "?delete" in url else None
    done = tensorenv("check", store.root, code=1)
    [left] = names(store.root)
    assert f"{store.url(left)} may be left behind" in done.stderr
