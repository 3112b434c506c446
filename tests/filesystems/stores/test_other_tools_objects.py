"""Keys and headers that other tools have made, on each cloud."""

import gzip

import numpy as np
import pytest

import tensor_io
from filesystems import WriteMode, errors, gfile
from tests.support import servers
from tests.support.command import error_line
from tests.support.helpers import names, read, write
from tests.support.internals import Headers, RandomAccessFile, locate, upload
from tests.support.stores import STRICT, Store, on


def put(store, name, data=b"", headers=None):
    """Under exactly that key."""
    root = locate(store.root)
    writer = root.backend.open_writer(f"{root.path}/{name}", WriteMode.CREATE)
    writer.use_headers(headers or Headers())
    writer.write(memoryview(data))
    writer.close()


def keys(store):
    raw, root = store.raw()
    prefix = root.partition("/")[2] + "/"
    if store.protocol == "s3":
        found = [
            item["Key"] for item in raw.call_s3("list_objects_v2", Bucket=servers.BUCKET, Prefix=prefix)["Contents"]
        ]
    else:
        found = [
            item["name"] for item in raw.call("GET", "b/{}/o", servers.BUCKET, prefix=prefix, json_out=True)["items"]
        ]
    return sorted(filter(None, (key.removeprefix(prefix) for key in found)))


@on(*STRICT)
def test_an_empty_key_beside_a_directory_is_its_marker(store):
    tensor_io.save(store.url("d/model.safetensors"), {"w": np.arange(3)})
    put(store, "d")
    put(store, "empty")
    assert gfile.isdir(store.url("d")) and not gfile.isdir(store.url("empty")) and read(store.url("empty")) == b""
    assert [files for _, _, files in gfile.walk(store.root)] == [["empty"], ["model.safetensors"]]
    assert list(tensor_io.load(store.url("d"))) == ["w"]
    gfile.rename(store.url("d"), store.url("e"))
    assert (names(store.root), names(store.url("e"))) == (["e", "empty"], ["model.safetensors"])
    put(store, "e")
    gfile.rmtree(store.url("e"))
    assert names(store.root) == ["empty"]


@on(*STRICT)
def test_a_name_that_is_a_file_and_a_directory(store):
    for name in ("top/d", "top/d/a"):
        put(store, name, name.encode())
    with pytest.raises(errors.FailedPreconditionError, match="both a file and a directory"):
        gfile.rename(store.url("top/d"), store.url("top/e"))
    gfile.rename(store.url("top"), store.url("new"))
    assert (read(store.url("new/d")), read(store.url("new/d/a"))) == (b"top/d", b"top/d/a")
    gfile.rmtree(store.url("new/d"))
    assert names(store.url("new")) == []


@on("minio")
@pytest.mark.parametrize("moved", ["top", "top/d"])
def test_a_directory_that_the_store_hides_behind_a_file(store, moved):
    def fill(marker):
        for name, data in [("top/d/a", b"hidden"), ("top/d", marker), ("top/z", b"z")]:
            put(store, name, data)

    fill(b"")
    gfile.rename(store.url(moved), store.url("new"))
    assert read(store.url("top/d/a".replace(moved, "new"))) == b"hidden" and not gfile.exists(store.url(moved))
    fill(b"")
    gfile.rmtree(store.url(moved))
    assert not gfile.exists(store.url(moved))
    fill(b"bytes")
    with pytest.raises(errors.FailedPreconditionError, match="top/d was also a directory"):
        gfile.rename(store.url(moved), store.url("other"))
    assert read(store.url("top/d/a")) == b"hidden"


@on("strict-s3", "strict-gcs")
def test_keys_with_empty_segments_move_and_go_with_their_directory(store, tmp_path):
    odd = ["//a", "//b//c", "/sub//d", "/sub/e"]
    for name in odd:
        put(store, f"d{name}", name.encode())
    with pytest.raises(errors.FailedPreconditionError, match="d//.*which no path can name"):
        gfile.rename(store.url("d"), tmp_path / "d")
    assert "no path can name" in error_line("cp", "-r", store.url("d"), tmp_path / "d", **store.environment)
    assert names(tmp_path) == []
    gfile.rename(store.url("d"), store.url("e"))
    assert [key for key in keys(store) if not key.endswith("/")] == [f"e{name}" for name in odd]
    gfile.rmtree(store.url("e"))
    assert keys(store) == []


@on("strict-s3")  # the GCS emulator resolves them itself
def test_keys_with_dots_are_never_resolved(store):
    for name in ("a", "d/../a", "d/./a"):
        put(store, name, name.encode())
    with pytest.raises(errors.FailedPreconditionError, match="no path can name"):
        gfile.rename(store.url("d"), store.url("e"))
    assert keys(store) == ["a", "d/../a", "d/./a"]
    gfile.rmtree(store.url("d"))
    assert (keys(store), read(store.url("a"))) == (["a"], b"a")


CONTENT = {"Content-Type": "text/csv", "Cache-Control": "no-cache", "Content-Language": "de"}


def headers_of(url):
    with RandomAccessFile(locate(url)) as file:
        return file.stored_headers()


@on(*STRICT, "minio")
@pytest.mark.parametrize("size", [0, 9, 6 << 20])
def test_headers_survive_an_append_an_edit_a_copy_and_a_rename(store, size, monkeypatch):
    monkeypatch.setattr(upload, "PART_BYTES", 5 << 20)
    # Neither moto nor this MinIO tells in a HEAD that an object has tags.
    headers = Headers(CONTENT, {"owner": "me"}, {"kind": "a b"} if store.protocol == "az" else {})
    put(store, "f", bytes(size), headers)
    with gfile.GFile(store.url("f"), "ab") as file:
        file.write(b"+")
    with gfile.GFile(store.url("f"), "r+b") as file:
        file.write(b"!")
    gfile.copy(store.url("f"), store.url("g"))
    gfile.rename(store.url("g"), store.url("h"))
    assert headers_of(store.url("h")) == headers and gfile.stat(store.url("h")).length == size + 1
    raw, root = store.raw()
    seen = raw.info(f"{root}/h")
    assert "text/csv" in (
        seen.get("ContentType"),
        seen.get("contentType"),
        seen.get("content_settings", {}).get("content_type"),
    )
    write(store.url("h"), b"another file")
    assert not headers_of(store.url("h")).metadata


@on("strict-gcs", "strict-azure")
def test_headers_go_to_another_cloud_as_far_as_it_can_hold_them(store, tmp_path):
    s3 = Store("s3", tmp_path, store.cleanup)
    put(s3, "f", b"data", Headers(CONTENT, {"owner": "me", "made-by": "hand"}))
    gfile.copy(s3.url("f"), store.url("f"))
    kept = {"owner": "me"} | ({"made-by": "hand"} if store.protocol == "gs" else {})
    assert headers_of(store.url("f")) == Headers(CONTENT, kept)


@on("s3", "minio", "azure")
def test_headers_that_a_store_cannot_hold_do_not_stop_a_write(store):
    metadata = {
        "owner": "me",
        "Owner": "again",
        "long": "x" * 9000,
        "dc:title": "a",
        "text": "é\n",
        "is_directory": "true",
    }
    put(store, "f", b"data", Headers({"Content-Disposition": "inline; filename=é"}, metadata))
    found = headers_of(store.url("f"))
    assert found.metadata == {"owner": "me"} | ({} if store.kind == "azure" else {"is_directory": "true"})
    assert "Content-Disposition" not in found.content and read(store.url("f")) == b"data"


@on("strict-s3", "minio", "strict-azure")  # the GCS emulator decodes such an object
def test_an_encoded_object_is_read_and_copied_as_stored_and_takes_no_append(store):
    put(store, "f", stored := gzip.compress(b"text" * 99), Headers({"Content-Encoding": "gzip"}))
    with pytest.raises(errors.FailedPreconditionError, match="Content-Encoding is gzip"):
        gfile.GFile(store.url("f"), "a")
    with pytest.raises(errors.FailedPreconditionError, match="gzip"), gfile.GFile(store.url("f"), "r+") as file:
        file.write("plain")
    gfile.rename(store.url("f"), store.url("g"))
    assert read(store.url("g")) == stored and headers_of(store.url("g")).content["Content-Encoding"] == "gzip"


@on("s3")
def test_a_new_encoded_object_can_be_flushed_and_written_on(store):
    store.configure(store.options | {"s3_additional_kwargs": {"ContentEncoding": "gzip"}})
    with gfile.GFile(store.url("f"), "wb") as file, gzip.GzipFile(fileobj=file, mode="wb") as packed:
        packed.write(b"one")
        packed.flush()
        packed.write(b"two")
    assert gzip.decompress(read(store.url("f"))) == b"onetwo"


@on("gcs-folders", "azure-lake")
def test_real_directories_show_while_empty_and_go_with_their_tree(store):
    write(store.url("d/sub/f"), b"x")
    gfile.remove(store.url("d/sub/f"))
    assert gfile.isdir(store.url("d/sub")) and (names(store.url("d")), names(store.url("d/sub"))) == (["sub"], [])
    gfile.rename(store.url("d"), store.url("e"))
    assert (names(store.root), names(store.url("e"))) == (["e"], ["sub"])
    gfile.rmtree(store.url("e"))
    assert names(store.root) == [] and not gfile.exists(store.url("e/sub"))
