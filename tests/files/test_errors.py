import errno
import json
import pickle

import pytest

import filesystems
from filesystems import errors, gfile
from filesystems.failures import classify
from filesystems.registry import locate
from tests.support.helpers import DATA, environment, python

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
    assert str(copy) == copy.message == f"delete {tmp_path}/no: No such file or directory"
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
        lambda: gfile.stat("file://relative/path"),
    ],
)
def test_bad_settings_and_urls_are_refused(call):
    with pytest.raises(errors.InvalidArgumentError):
        call()


@pytest.mark.parametrize("repository", ["owner/name", "datasets/owner/name@v1.0", "owner/name@refs/pr/3"])
def test_a_hub_repository_is_a_root(repository):
    location = locate(f"hf://{repository}/folder/file")
    assert location.parent.parent.is_root and location.resolve("../../../../x").url == f"hf://{repository}/x"
