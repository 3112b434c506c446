"""A caller's mistake is told as theirs: never as UNKNOWN, and never in the words of our own code."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import filesystems
import tensor_io
from filesystems import errors, gfile
from tensor_io import CheckpointManager, CheckpointWarning
from tensor_io.distributed import DirectoryStore, Group, MemoryStore
from tests.support.checkpoints import state_at
from tests.support.command import as_a_process, tensorenv
from tests.support.helpers import names, write

JUNK = [None, 8, -1.5, "junk", b"junk", [8], {8: object()}, object()]
_SPEAKS_OF_INTERNALS = re.compile(r"object has no attribute|(?<![\w.])(?!(?:int|seek)\()[\w.]+\(\)")


def calls():
    """Each function, with arguments that work, and the options that it hands on."""
    manager, ckpt = CheckpointManager("run"), tensor_io.open("c")
    saving, loading = ["overwrite", "durable", "max_shard_size", "compress", "progress"], ["names", "framework", "into"]
    two = {"src": "file", "dst": "new", "overwrite": True}
    return [
        (tensor_io.save, {"path": "new", "state": {}}, []),
        (tensor_io.load, {"path": "c"}, []),
        (tensor_io.open, {"path": "c"}, []),
        (tensor_io.verify, {"path": "c"}, []),
        (tensor_io.convert, {"source": "c", "target": "new"}, ["format", *saving]),
        (tensor_io.average, {"sources": ["c"], "target": "new"}, ["format", *saving]),
        (tensor_io.copy, {"source": "c", "target": "new"}, []),
        (tensor_io.exists, {"path": "c"}, []),
        (tensor_io.remove, {"path": "new"}, []),
        (tensor_io.load_variable, {"ckpt_dir_or_file": "c", "name": "b"}, []),
        (tensor_io.latest_checkpoint, {"checkpoint_dir": "run"}, []),
        (tensor_io.Shard, {"array": np.ones(1), "shape": (1,), "start": (0,)}, []),
        (CheckpointManager, {"directory": "run"}, []),
        (manager.save, {"step": 1, "state": {}}, ["metadata", "format", "group", *saving]),
        (manager.restore, {}, loading),
        (manager.add_metrics, {"step": 1, "metrics": {}}, []),
        (manager.unpin, {"step": 1}, []),
        (manager.delete, {"step": 99}, []),
        (manager.path, {"step": 1}, []),
        (lambda **options: next(manager.watch(**options)), {"timeout": 0, "interval": 1}, ["junk", *loading]),
        (ckpt.read, {"name": "b"}, []),
        (ckpt.info, {"name": "b"}, []),
        (Group, {"rank": 0, "size": 1, "store": MemoryStore()}, []),
        (DirectoryStore, {"directory": "keys"}, []),
        (gfile.GFile, {"name": "new", "mode": "w"}, []),
        (gfile.GFile("file").read, {}, []),
        (gfile.GFile("file").readline, {}, []),
        (gfile.GFile("file").seek, {"offset": 0}, []),
        (gfile.GFile("log", "w").write, {"file_content": ""}, []),
        (gfile.copy, two, []),
        (gfile.glob, {"pattern": "*"}, []),
        (lambda **options: list(gfile.walk(**options)), {"top": "missing", "onerror": None}, []),
        (filesystems.atomic_write, {"path": "new"}, []),
        (filesystems.sync, {"source": "run", "target": "new"}, []),
        (filesystems.cached, {"url": "file"}, []),
    ]


@pytest.mark.filterwarnings("ignore::tensor_io.CheckpointWarning")
def test_any_argument_of_the_wrong_kind(tmp_path, monkeypatch, own_cache):
    monkeypatch.chdir(tmp_path)
    write("file", b"text"), tensor_io.save("c", state_at(1)), CheckpointManager("run").save(1, state_at(1))
    complaints, refusals = [], 0
    for number, (_, good, handed_on) in enumerate(calls()):
        call = calls()[number][0]
        for name in {*inspect.signature(call).parameters, *good, *handed_on} - {"options"}:
            for junk in JUNK:
                try:
                    call(**good | {name: junk})
                except Exception as error:
                    refusals += 1
                    is_theirs = isinstance(error, errors.OpError | TypeError | ValueError | IndexError)
                    if (
                        not is_theirs
                        or isinstance(error, errors.UnknownError)
                        or _SPEAKS_OF_INTERNALS.search(str(error))
                    ):
                        complaints.append(f"{call.__name__}({name}={junk!r}): {error!r}")
                for made in set(names(".")) - {"file", "log", "c.index", "c.data-00000-of-00001", "run"}:
                    gfile.rmtree(made)
    assert refusals > 400 and not complaints, "\n".join(complaints)


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        pytest.param(Path("s3://bucket/run"), "pathlib drops a slash", marks=pytest.mark.posix),
        pytest.param("work/s3:/bucket/run", "pathlib drops a slash", marks=pytest.mark.posix),
        ("work/~/run", "expanduser"),
        ("$SCRATCH/run", "expandvars"),
        ("work/${USER}/run", "expandvars"),
    ],
)
def test_checkpoints_refuse_a_path_that_was_meant_for_elsewhere(tmp_path, monkeypatch, path, advice):
    tensor_io.save(source := tmp_path / "source", state_at(1))
    gfile.mkdir(tmp_path / "here")
    monkeypatch.chdir(tmp_path / "here")
    for use in (
        tensor_io.load,
        tensor_io.latest_checkpoint,
        CheckpointManager,
        DirectoryStore,
        lambda path: tensor_io.save(path, {}),
        lambda path: tensor_io.convert(source, path),
        lambda path: tensor_io.average([source], path),
        lambda path: tensor_io.export(source, path, subtree="w"),
        lambda path: tensor_io.copy(source, path),
    ):
        with pytest.raises(errors.OpError, match=advice):
            use(path)
    assert gfile.listdir(".") == []
    CheckpointManager(f"./{path}").save(1, {})
    assert gfile.exists(tmp_path / "here" / path / "ckpt-1.index")


def test_checkpoints_expand_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    CheckpointManager("~/run").save(1, state_at(1))
    tensor_io.export("~/run", "~/model", subtree="w")
    tensor_io.save("~/saved", state_at(1), files="~/model")
    tensor_io.convert("~/saved", "~/converted")
    tensor_io.average(["~/saved"], "~/mean")
    tensor_io.copy("~/mean", "~/copy")
    tensor_io.remove("~/mean")
    assert tensor_io.load(tensor_io.latest_checkpoint("~/run"))["step"] == tensor_io.load("~/copy")["step"] == 1
    assert tensor_io.verify("~/converted") and not tensor_io.exists("~/mean")
    assert "ckpt-1" in tensorenv("verify", "~/run").stdout and "latest" in tensorenv("inspect", "~/run").stdout
    assert gfile.listdir(tmp_path) == ["home"]


@pytest.mark.parametrize("name", ["z.bin", "z.safetensor", "z.safetnesors", "z.NPZZ", "z.msgpack"])
def test_a_suffix_that_looks_like_another_formats_is_warned_of(tmp_path, name):
    tensor_io.save(tmp_path / "c", state_at(1))
    with pytest.warns(CheckpointWarning, match=f"TensorFlow bundle, in files such as {name}.index"):
        report = tensor_io.convert(tmp_path / "c", tmp_path / name)
    assert report.files == [f"{tmp_path / name}.data-00000-of-00001", f"{tmp_path / name}.index"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "name",
    ["model.ckpt", "model.ckpt-100", "v1.5", "model.best", pytest.param("12:30/c", marks=pytest.mark.posix), "a~/c"],
)
def test_ordinary_names_are_not(tmp_path, name):
    tensor_io.save(tmp_path / name, {})
    assert tensor_io.load(tmp_path / name) == {}


def test_the_command_names_the_files_that_it_wrote(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tensor_io.save("c", state_at(1))
    done = as_a_process("convert", "c", "z.bin", "--max-shard-size", "1")
    assert done.stdout.endswith(
        f"{tmp_path / 'z.bin.index'} and z.bin.data-00000-of-00003 ... z.bin.data-00002-of-00003\n"
    )
    assert "names no format" in done.stderr


def test_an_indexs_name_does_not_give_a_file_of_another_name(tmp_path):
    with pytest.raises(errors.InvalidArgumentError, match="faiss.index is named as the index"):
        tensor_io.save(tmp_path / "faiss.index", {}, format="npz")
