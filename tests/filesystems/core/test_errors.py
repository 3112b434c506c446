import errno
import json
import pickle
import re

import pytest

import filesystems
from filesystems import errors, gfile
from tests.support.helpers import DATA, environment, python, symlink
from tests.support.internals import classify, locate
from tests.support.stores import on

RECORDED = json.loads((DATA / "errno_to_code.json").read_text())


def test_codes_and_classes_are_tensorflows():
    assert {code.name: code.value for code in errors.Code} == {row["name"]: row["value"] for row in RECORDED["codes"]}
    for row in RECORDED["codes"][1:]:
        error = errors.error_for_code(row["value"], "why")
        assert (type(error).__name__, error.error_code, error.message) == (row["exception"], row["value"], "why")


def test_errno_mapping():
    for name, code in RECORDED["errno"].items():
        if hasattr(errno, name):
            assert errors.code_for_errno(getattr(errno, name)).name == code, name
            assert classify(OSError(getattr(errno, name), "why")).error_code == errors.Code[code], name
    assert errors.code_for_errno(0) == errors.Code.OK
    assert errors.code_for_errno(9999) == errors.Code.UNKNOWN


def test_an_error_is_the_builtin_too_and_pickles_with_its_cause(tmp_path):
    with pytest.raises(FileNotFoundError) as raised:
        gfile.remove(tmp_path / "no")
    copy = pickle.loads(pickle.dumps(raised.value))
    assert type(copy) is errors.NotFoundError
    assert str(copy) == copy.message == f"delete {tmp_path / 'no'}: No such file or directory"
    assert copy.errno == copy.__cause__.errno == errno.ENOENT
    with pytest.raises(IsADirectoryError):
        gfile.remove(tmp_path)


def test_a_cause_that_cannot_pickle_does_not_stop_the_error():
    # In a new process: importing Dask replaces the pickling of every exception with its own.
    code = """
        import pickle, threading
        from filesystems import errors
        error = errors.UnavailableError("down")
        error.__cause__ = RuntimeError(threading.Lock())
        print(pickle.loads(pickle.dumps(error)).message)
    """
    assert python(code).stdout == "down\n"


def test_messages_hold_no_credentials():
    with pytest.raises(errors.UnimplementedError) as raised:
        gfile.stat("nosuch://me:hunter22@127.0.0.1/x?X-Amz-Signature=abc123")
    assert "hunter22" not in str(raised.value)

    class Talkative(filesystems.Backend):
        def stat(self, path):
            raise RuntimeError("refused swordfish99 at https://127.0.0.1/?sig=abc123&x=1")

        list_dir = open_reader = stat

    filesystems.configure("talkative", secret="swordfish99")
    filesystems.register("talkative", Talkative())
    with pytest.raises(
        errors.UnknownError, match=r"stat talkative://a: RuntimeError: refused \*\*\* at .*sig=\*\*\*&x=1"
    ):
        gfile.stat("talkative://a")


@pytest.mark.parametrize(
    ("url", "module", "extra"),
    [
        ("s3://b/k", "s3fs", "s3"),
        ("gs://b/k", "gcsfs", "gcs"),
        ("az://b/k", "adlfs", "azure"),
        ("sftp://127.0.0.1/k", "sshfs", "sftp"),
        ("http://127.0.0.1/k", "aiohttp", "http"),
        ("hf://a/b", "huggingface_hub", "hf"),
    ],
)
def test_a_missing_driver_names_its_extra(url, module, extra):
    code = f"""
        import sys; sys.modules[{module!r}] = None
        from filesystems import errors, gfile
        for call in (gfile.exists, gfile.isdir, gfile.listdir):
            try: call({url!r})
            except errors.UnimplementedError as error: print(error)
    """
    assert python(code, env=environment()).stdout.count(f"[{extra}] extra") == 3


def test_importing_loads_neither_numpy_nor_fsspec():
    code = "import sys, filesystems; filesystems.gfile.glob('*'); print({'numpy', 'fsspec'} & set(sys.modules))"
    assert python(code, env=environment()).stdout == "set()\n"


@pytest.mark.parametrize(
    "call",
    [
        lambda: filesystems.configure("/data", key="x"),
        lambda: filesystems.configure("s3", deadline="soon"),
        lambda: filesystems.configure("s3", attempts=0),
        lambda: filesystems.register("my/fs", None),
        lambda: filesystems.register("myfs", object()),
        lambda: gfile.stat("s3://"),
        lambda: gfile.stat("http://127.0.0.1:99999/x"),
        pytest.param(lambda: gfile.stat("file://relative/path"), marks=pytest.mark.posix),  # on Windows, a share
    ],
)
def test_bad_settings_and_urls_are_refused(call):
    with pytest.raises(errors.InvalidArgumentError):
        call()


@pytest.mark.parametrize("repository", ["owner/name", "datasets/owner/name@v1.0", "owner/name@refs/pr/3"])
def test_a_hub_repository_is_a_root(repository):
    location = locate(f"hf://{repository}/folder/file")
    assert location.parent.parent.is_root and location.resolve("../../../../x").url == f"hf://{repository}/x"


@pytest.mark.parametrize(
    "error",
    [
        errors.NotFoundError("why"),
        errors.NotFoundError(message="why"),
        errors.NotFoundError(None, None, "why"),
        errors.NotFoundError(None, None, message="why"),
        errors.NotFoundError(node_def=None, op=None, message="why"),
        errors.OpError(None, None, "why", errors.Code.NOT_FOUND),
    ],
)
def test_an_error_is_made_from_a_message_or_as_in_tensorflow(error):
    for each in (error, pickle.loads(pickle.dumps(error))):
        assert (str(each), each.message, each.strerror, each.node_def, each.op) == ("why", "why", "why", None, None)
        assert each.error_code == errors.Code.NOT_FOUND


@on("local", "memory", "s3")
def test_an_error_has_its_paths_and_cause_apart(store):
    with pytest.raises(errors.NotFoundError) as raised:
        gfile.copy(store.url("no"), store.url("new"))
    for error in (raised.value, pickle.loads(pickle.dumps(raised.value))):
        assert (error.filename, error.filename2) == (store.url("no"), store.url("new"))
        assert error.strerror.lower() == "no such file or directory"


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://hunter2@host/a", "https://***@host/a"),
        ("https://hunter2:x-oauth-basic@host:8/a", "https://***@host:8/a"),
        ("sftp://me:hun@ter2@host/a", "sftp://me:***@host/a"),
        ("sftp://me:hun/ter2@host/a", "sftp://me:***@host/a"),
        ("sftp://me:123456@host/a", "sftp://me:***@host/a"),
        ("https://host/a?api_key=abc&page=2&anything=hunter2", "https://host/a?api_key=***&page=2&anything=***"),
        ("https://me:hun ter2@host/a", "https://***@host/a"),
        ("https://host/my model?jwt=hunter2", "https://host/my model?jwt=***"),
        ("https://host/a?hunter2", "https://host/a?***"),
        ("https://host/a#jwt=hunter2", "https://host/a#jwt=***"),
        ("zip://member::https://hunter2@host/a.zip", "zip://member::https://***@host/a.zip"),
        ("sftp://me@host:22/a@b", None),
        ("https://host:8080/a@b", None),
        ("abfs://container@account.dfs.core.windows.net/a", None),
        ("hf://owner/name@main/a", None),
        ("s3://bucket/key=value/a?versionId=1234567", None),
    ],
)
def test_a_repr_shows_no_token_and_hides_nothing_else(url, shown):
    assert repr(gfile.GFile(url)) == f"<GFile {shown or url!r} mode='r'>"


@on("http")
@pytest.mark.parametrize("encoded", [False, True])
@pytest.mark.parametrize("fault", [403, "drop"])
def test_a_failed_request_shows_no_token(store, encoded, fault):
    store.proxy(encoded=encoded, attempts=1).fail(fault)
    with pytest.raises(errors.OpError) as raised:
        gfile.stat(store.url("f?code=hunter2").replace("://", "://hunter2@"))
    assert "hunter2" not in f"{raised.value!r} {raised.value.filename} {raised.value.strerror}"


@on("s3", "sftp", "http")
def test_a_mistyped_option_is_named(store):
    store.configure(store.options | {"anonymus": False})
    with pytest.raises(errors.InvalidArgumentError, match="this store has no option 'anonymus'$"):
        gfile.exists(store.url("f"))


@pytest.mark.parametrize(
    "call",
    [gfile.stat, lambda path: gfile.GFile(path).read(), lambda path: gfile.copy(path, "memory://x"), gfile.makedirs],
)
@pytest.mark.parametrize("name", ["link", "link/below"])
def test_a_link_that_points_nowhere_is_called_that(tmp_path, call, name):
    symlink(tmp_path / "link", "blobs/5e1f")
    with pytest.raises(errors.NotFoundError, match=re.escape(f"is a link to {tmp_path / 'blobs/5e1f'}, which is gone")):
        call(tmp_path / name)
