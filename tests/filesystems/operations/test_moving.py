"""Copies, moves and walks lose nothing to a second spelling, a racing writer, a stray request or a link."""

import itertools

import pytest

import filesystems
from filesystems import errors, gfile
from tests.support import servers
from tests.support.helpers import names, read, symlink, write
from tests.support.internals import locate
from tests.support.stores import OtherFileSystem, on

WITH_LINKS = ("local", "generic", "sftp", "openssh")


@on(*WITH_LINKS)
@pytest.mark.parametrize("move", [gfile.rename, gfile.copy])
@pytest.mark.parametrize(("source", "target"), [("d/f", "link/f"), ("link/f", "d/f"), ("to-f", "d/f"), ("d/f", "to-f")])
@pytest.mark.parametrize("spell", ["{root}/{}", "file://{disk}/{}"])
def test_onto_an_alias(store, move, source, target, spell):
    store.fill({"d/f": b"precious"})
    symlink(store.disk / "link", "d")
    symlink(store.disk / "to-f", "d/f")
    move(store.url(source), spell.format(target, root=store.root, disk=store.disk), overwrite=True)
    assert read(store.disk / target) == b"precious"
    assert not list(store.disk.rglob(".*"))


@on("generic")
@pytest.mark.parametrize("name", ["f", "d"])
def test_onto_another_letter_case(store, monkeypatch, name):
    store.fill({"f": b"precious", "d": None})
    strip = OtherFileSystem._strip_protocol
    monkeypatch.setattr(OtherFileSystem, "_strip_protocol", classmethod(lambda cls, path: strip(path).lower()))
    gfile.rename(store.url(name), store.url(name.upper()), overwrite=True)
    assert (names(store.disk), read(store.disk / "f")) == (["d", "f"], b"precious")


@on("generic", "sftp", "s3")
def test_twins_are_not_taken_for_one_file(store, tmp_path):
    for url in (store.url("f"), store.url("F"), tmp_path / "f"):
        write(url, b"same")
    gfile.rename(store.url("F"), store.url("f"), overwrite=True)
    gfile.rename(tmp_path / "f", store.url("f"), overwrite=True)
    assert (names(store.root), names(tmp_path)) == (["f"], [])


@on("generic", "sftp")
def test_a_directory_cannot_move_into_an_alias_of_itself(store):
    store.fill({"d/f": b"precious"})
    with pytest.raises(errors.InvalidArgumentError, match="into itself"):
        gfile.rename(store.url("d"), store.disk / "d/inner")
    assert names(store.url("d")) == ["f"]


def race_with(proxy, action, methods=("PUT", "POST")):
    """Runs `action` just before the next request that writes."""

    def once(method, url):
        if method in methods:
            proxy.fail(None)
            action()

    proxy.fault = once


@on("s3", "minio", "azure")
@pytest.mark.parametrize("move", [gfile.copy, gfile.rename])
@pytest.mark.parametrize("data", [b"", b"mine"])
def test_without_overwrite_the_store_itself_refuses(store, move, data):
    raw, root = store.raw()
    write(store.url("source"), data)
    race_with(store.proxy(), lambda: raw.pipe_file(f"{root}/target", b"theirs"))
    with pytest.raises(errors.AlreadyExistsError):
        move(store.url("source"), store.url("target"))
    assert (read(store.url("source")), read(store.url("target"))) == (data, b"theirs")


@on("gcs")
def test_gcs_is_sent_the_conditions_of_a_move(store):
    write(store.url("source"), b"mine")
    version, proxy = gfile.stat(store.url("source")).version, store.proxy()
    gfile.rename(store.url("source"), store.url("target"))
    [rewrite, delete] = [request.url for request in proxy.requests if request.method != "GET"]
    assert f"ifGenerationMatch=0&ifSourceGenerationMatch={version}" in rewrite
    assert delete.endswith(f"source?ifGenerationMatch={version}")


@on("generic")
def test_without_a_condition_it_looks_at_the_last_moment(store):
    with pytest.raises(errors.AlreadyExistsError), filesystems.atomic_write(store.url("f"), overwrite=False) as file:
        file.write(b"mine")
        write(store.disk / "f", b"theirs")
    assert (names(store.root), read(store.url("f"))) == (["f"], b"theirs")


@on("s3")
def test_a_failed_directory_move_takes_back_only_its_own(store, tmp_path):
    raw, root = store.raw()
    (tmp_path / "d").mkdir()
    for name in ("d/1", "d/2", "d/3"):
        write(tmp_path / name, b"mine")
    race_with(store.proxy(), lambda: raw.pipe({f"{root}/d/2": b"theirs", f"{root}/d/other": b"theirs"}))
    with pytest.raises(errors.AlreadyExistsError):
        gfile.rename(tmp_path / "d", store.url("d"))
    assert names(tmp_path / "d") == ["1", "2", "3"]
    assert {name: read(store.url(f"d/{name}")) for name in names(store.url("d"))} == {
        "2": b"theirs",
        "other": b"theirs",
    }


@on("s3")
def test_a_source_that_changed_during_its_move_stays(store, tmp_path):
    write(tmp_path / "log", b"old")
    race_with(store.proxy(), lambda: write(tmp_path / "log", b"old, and more"))
    with pytest.raises(errors.AbortedError, match="still there"):
        gfile.rename(tmp_path / "log", store.url("log"))
    assert read(tmp_path / "log") == b"old, and more"


def write_atomically(url, data):
    with filesystems.atomic_write(url) as file:
        file.write(data)


@on("s3", "minio", "azure")
@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("how", ["write", "atomic_write", "copy"])
def test_a_late_write_does_not_undo_the_next(store, how, exists):
    store.fill({"source": b"first", **({"f": b"old"} if exists else {})})
    proxy = store.proxy()
    is_multipart = how == "copy" and store.kind != "azure"
    proxy.fail("late", times=1, method="POST" if is_multipart else "PUT", containing="uploadId" * is_multipart)
    if how == "copy":
        gfile.copy(store.url("source"), store.url("f"), overwrite=True)
    else:
        (write if how == "write" else write_atomically)(store.url("f"), b"first")
    write(store.url("f"), b"second")
    proxy.deliver()
    assert read(store.url("f")) == b"second"


@on("s3", "azure")  # MinIO ignores a delete's condition
def test_a_late_delete_does_not_undo_the_next_write(store):
    write(store.url("f"), b"old")
    proxy = store.proxy()
    proxy.fail("late", times=1, method="DELETE")
    gfile.remove(store.url("f"))
    write(store.url("f"), b"new")
    proxy.deliver()
    assert read(store.url("f")) == b"new"


@on("s3")
@pytest.mark.parametrize(("method", "status"), [("HEAD", 403), ("PUT", 501)])
def test_a_write_needs_neither_the_right_to_look_nor_conditions(store, method, status):
    store.proxy().fail(status, times=1, method=method, containing="/file")
    write(store.url("file"), b"new")
    assert read(store.url("file")) == b"new"


@on("s3", "minio")
def test_a_copy_keeps_its_headers_and_tags(store):
    raw, root = store.raw()
    raw.pipe_file(f"{root}/f", b"{}", ContentType="application/json", Metadata={"owner": "me"}, Tagging="kind=a%20b")
    gfile.copy(store.url("f"), store.url("g"))
    key = {"Bucket": servers.BUCKET, "Key": locate(store.url("g")).path[1:]}
    found = raw.call_s3("head_object", **key)
    assert (found["ContentType"], found["Metadata"]["owner"]) == ("application/json", "me")
    assert raw.get_tags(f"{root}/g") == {"kind": "a b"}


@pytest.fixture
def cycles(store):
    for run, other in ("ab", "ba"):
        (store.disk / run).mkdir()
        (store.disk / run / "file").touch()
        symlink(store.disk / run / "all", "..")
        symlink(store.disk / run / "other", f"../{other}")


@on("local", "sftp", "openssh")
@pytest.mark.parametrize("topdown", [True, False])
def test_a_walk_follows_links_but_not_back_to_where_it_is(store, cycles, topdown):
    rows = itertools.islice(gfile.walk(store.root, topdown), 99)
    assert sorted(row[0].removeprefix(store.root) for row in rows) == ["", "/a", "/a/other", "/b", "/b/other"]
    passed_over = []
    list(gfile.walk(store.root, topdown, passed_over.append))
    assert len(passed_over) == 6 and "leads back" in passed_over[0].message


@on("generic", "http")
def test_a_walk_ends_where_the_store_cannot_say_where_links_lead(store, cycles):
    with pytest.raises(errors.FailedPreconditionError, match="cycle"):
        list(itertools.islice(gfile.walk(store.root), 99))


@on(*WITH_LINKS)
def test_removing_a_tree_with_cycles(store, cycles):
    gfile.rmtree(store.url("a"))
    assert (names(store.disk), names(store.disk / "b")) == (["b"], ["all", "file", "other"])


def test_a_walk_of_directories_that_all_link_to_each_other(tmp_path):
    for one, other in itertools.permutations("abcdefghijkl", 2):
        (tmp_path / one).mkdir(exist_ok=True)
        symlink(tmp_path / one / other, f"../{other}")
    assert 12 < len(list(itertools.islice(gfile.walk(tmp_path), 999))) < 40


def test_one_link_moves_onto_another_to_the_same_file(tmp_path):
    write(tmp_path / "f", b"precious")
    for name in "ab":
        symlink(tmp_path / name, "f")
    gfile.rename(tmp_path / "a", tmp_path / "b", overwrite=True)
    assert (names(tmp_path), read(tmp_path / "b")) == (["b", "f"], b"precious")


@on("s3")
@pytest.mark.parametrize("data", [b"", b"mine"])
def test_a_copy_on_a_store_without_conditions(store, data):
    write(store.url("source"), data)
    store.proxy().fail(501, times=1, method="POST" if data else "PUT", containing="uploadId" if data else "")
    gfile.copy(store.url("source"), store.url("target"))
    assert read(store.url("target")) == data


@on("s3")
def test_a_directory_moves_with_credentials_for_one_prefix(store, tmp_path):
    store.fill({"mine": None})
    (tmp_path / "d").mkdir()
    write(tmp_path / "d/f", b"x")
    store.proxy().fault = lambda method, url: None if "/mine" in url or "%2Fmine" in url else 403
    gfile.rename(tmp_path / "d", store.url("mine/d"))
    assert read(store.url("mine/d/f")) == b"x"
