import glob
import os
import re

import pytest

from filesystems import errors, gfile
from tests.support.helpers import symlink
from tests.support.stores import FRONTS, OBJECT_STORES, WRITABLE, on

TREE = {"a.json": b"1", "d/b.json": b"2", "d/e/c.json": b"3", "d/e/d/x.txt": b"4", "dd/e/b.json": b"5", "empty": None}
PATTERNS = ("**/*.json", "d/**/*.json", "d*/**/b.json", "**/e/**/*", "**/d/*", "no/**/*", "a.json/**/*", "**/**/c.*")


@on(*WRITABLE, "zip", "http")
def test_it_finds_what_pythons_glob_does(store, tmp_path):
    store.fill(TREE)
    for name, data in TREE.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).mkdir() if data is None else (tmp_path / name).touch()
    for pattern in (*PATTERNS, "**", "**/empty", "a**n"):
        wanted = {name.replace(os.sep, "/") for name in glob.glob(pattern, root_dir=tmp_path, recursive=True)}
        assert sorted(gfile.glob(store.url(pattern), recursive=True)) == sorted(map(store.url, wanted)), pattern
    assert sorted(gfile.glob(store.url("**/b.json"))) == [store.url("d/b.json")]


@on(*OBJECT_STORES, *FRONTS)
def test_it_costs_one_listing(store):
    store.fill({name: data for name, data in TREE.items() if data})
    gfile.glob(store.url("d*"))  # a store that takes no prefix says so once
    proxy = store.proxy()
    gfile.glob(store.url("d*"))
    for pattern in PATTERNS:
        proxy.requests.clear()
        found = gfile.glob(store.url(pattern), recursive=True)
        first_pages = [each for each in proxy.requests if not re.search("[tT]oken=|marker=", each.url)]
        assert len(first_pages) == 1 and bool(found) != pattern.startswith(("no", "a.")), pattern


@on("s3")
def test_a_denial_is_no_empty_result(store):
    store.proxy().fail(403)
    with pytest.raises(errors.PermissionDeniedError):
        gfile.glob(store.url("**/*"), recursive=True)


def test_links_are_followed_but_not_in_circles(tmp_path):
    (tmp_path / "d").mkdir()
    (tmp_path / "d/f").touch()
    symlink(tmp_path / "link", "d")
    symlink(tmp_path / "d/up", "..")
    found = gfile.glob(tmp_path / "**/f", recursive=True)
    assert str(tmp_path / "d/f") in found and len(found) <= 2
