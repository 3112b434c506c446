"""Paths that were meant to be somewhere else: a URL that has been through pathlib, and `~`."""

import os
import pathlib
import pickle

import numpy as np
import pytest

import env
import filesystems
import tensor_io
from filesystems import Path, errors, gfile
from tests.support.command import error_line, in_this_process
from tests.support.helpers import contents, names, read, write
from tests.support.internals import internal

pytestmark = [
    pytest.mark.usefixtures("own_cache", "place"),
]
STATE = {"w": np.ones(2)}


@pytest.fixture
def place(tmp_path, monkeypatch):
    for name in ("work/results", "home"):
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "work")
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    write("results/loss", b"1")
    tensor_io.save("results/ckpt", STATE, durable=False)


def c_style(call):
    def run(path):
        call(path, status := env.TF_NewStatus())
        if env.TF_GetCode(status):
            raise errors.error_for_code(env.TF_GetCode(status), env.TF_Message(status))

    return run


def cache_in(directory):
    write("memory://wrong-place", b"1")
    try:
        filesystems.cached("memory://wrong-place", directory)
    finally:
        gfile.remove("memory://wrong-place")


MAKE_PARENTS = {
    "makedirs": gfile.makedirs,
    "Path.mkdir": lambda path: (Path(path) / "below").mkdir(parents=True),
    "TF_RecursivelyCreateDir": c_style(env.TF_RecursivelyCreateDir),
    "TF_NewCheckpointWriter": c_style(env.TF_NewCheckpointWriter),
    "sync": lambda path: filesystems.sync("results", path),
    "cached": cache_in,
    "save": lambda path: tensor_io.save(path, STATE),
    "manager": lambda path: tensor_io.CheckpointManager(path).save(1, STATE),
    "tensor_io.copy": lambda path: tensor_io.copy("results/ckpt", path),
    "convert": lambda path: tensor_io.convert("results/ckpt", path),
    "export": lambda path: tensor_io.export("results/ckpt", path),
}
NEED_PARENTS = {
    "GFile": lambda path: write(path, b"1"),
    "GFile w+": lambda path: gfile.GFile(path, "w+").close(),
    "atomic_write": lambda path: filesystems.atomic_write(path).close(),
    "mkdir": gfile.mkdir,
    "copy": lambda path: gfile.copy("results/loss", path),
    "rename": lambda path: gfile.rename("results/loss", path),
    "touch": lambda path: Path(path).touch(),
    "symlink_to": lambda path: Path(path).symlink_to("results"),
    "TF_NewWritableFile": c_style(env.TF_NewWritableFile),
}
WRITES = MAKE_PARENTS | NEED_PARENTS


@pytest.mark.posix
@pytest.mark.parametrize("how", WRITES)
def test_a_url_that_has_been_through_pathlib_is_refused(how):
    flattened = pathlib.Path("s3://bucket/run")
    for path in (flattened, flattened.resolve()):
        with pytest.raises(errors.InvalidArgumentError, match=r"give s3://\.\.\. as a str"):
            WRITES[how](path)
    assert names(".") == ["results"]
    os.makedirs("s3:/bucket")  # as an earlier mistake has left it
    with pytest.raises(errors.InvalidArgumentError):
        WRITES[how](flattened)
    assert names("s3:/bucket") == []


@pytest.mark.posix
@pytest.mark.parametrize("how", WRITES)
def test_after_a_dot_it_is_a_directory_of_that_name(how):
    if how in NEED_PARENTS:
        gfile.makedirs("./s3:/bucket")
    WRITES[how]("./s3:/bucket/run")
    assert os.path.isdir("s3:/bucket") and (names("s3:/bucket") or how == "TF_NewCheckpointWriter")


@pytest.mark.posix
@pytest.mark.parametrize("url", ["GS://b/a", "abfss://c@a/x", "file:///a", "ram://a", "https://host/a"])
def test_every_known_scheme_is_refused(url):
    with pytest.raises(errors.InvalidArgumentError):
        gfile.makedirs(pathlib.Path(url))
    assert names(".") == ["results"]


@pytest.mark.posix
@pytest.mark.parametrize("path", ["notes:/a", "mirror/https:/host", "s3:a/b"])
def test_other_names_with_a_colon_are_literal(path):
    gfile.makedirs(path)
    gfile.makedirs(os.path.abspath(f"{path}/b"))
    assert os.path.isdir(f"{path}/b")


@pytest.mark.posix
def test_a_location_remembers_how_it_was_spelled():
    def derived(path):
        return pickle.loads(pickle.dumps(internal.locate(path).absolute().child("a").parent))

    with pytest.raises(errors.InvalidArgumentError):
        internal.create_dirs(derived("s3:/bucket"))
    internal.create_dirs(derived("./s3:/bucket"))
    assert [internal.locate(path).url for path in ("./s3:/bucket", "./~", "./a")] == ["./s3:/bucket", "./~", "a"]


@pytest.mark.posix
@pytest.mark.parametrize(
    "command", ["cp results/loss", "cp -r results", "cp results/ckpt", "mv results/l*", "sync results", "check"]
)
def test_the_commands_refuse_it(command):
    assert "pathlib drops a slash" in error_line(*command.split(), "s3:/bucket/run", run=in_this_process)
    assert names(".") == ["results"] and read("results/loss") == b"1"


def test_sync_and_cached_expand_the_home_directory(tmp_path):
    filesystems.sync("results", "~/mirror")
    assert contents(tmp_path / "home/mirror") == contents("results")
    assert filesystems.cached(Path("~/mirror/loss")) == str(tmp_path / "home/mirror/loss")
    cache_in("~/cache")
    assert names(tmp_path / "home") == ["cache", "mirror"] and names(".") == ["results"]
    filesystems.sync("~/mirror", Path("./~") / "mirror")
    assert read("~/mirror/loss") == b"1" and names(".") == ["results", "~"]  # gfile is literal


def test_the_commands_expand_the_home_directory(tmp_path):
    in_this_process("cp", "results/loss", "~")
    in_this_process("mv", "~/lo*", "~/moved/")
    assert in_this_process("ls", "~/moved").stdout.split()[-1] == "loss"
    assert contents(tmp_path / "home") == {"moved/loss": b"1"}
    in_this_process("rm", "-r", "~/moved")
    assert names(tmp_path / "home") == [] and names(".") == ["results"]


def test_clearing_up_a_directory_named_tilde_never_takes_the_home_directory(tmp_path):
    write(tmp_path / "home/run", b"1")
    for path in ("~", "~/", "~/*"):
        assert "write ./~" in in_this_process("rm", "-rf", path, code=2).stderr
    gfile.makedirs("~/run")
    in_this_process("rm", "-r", "~/run", code=2)
    in_this_process("mv", "~/run", "rescued", code=2)
    in_this_process("rm", "-r", "./~")
    assert names(tmp_path / "home") == ["run"] and names(".") == ["results"]


def command(line):
    def run(path):
        line_of_error = error_line(*line.split(), path, run=in_this_process)
        raise errors.InvalidArgumentError(line_of_error)

    return run


CAREFUL = {
    **{how: WRITES[how] for how in ("TF_NewCheckpointWriter", "sync", "cached", "save", "manager", "tensor_io.copy")},
    **{line: command(line) for line in ("cp -r results", "cp results/l*", "mv results/ckpt", "sync results")},
}
MISTAKES = {
    "$SCRATCH/x": "expandvars",
    "scratch/$USER": "expandvars",
    "out/${RUN}_a/ck": "expandvars",
    "out/run_$JOB_ID/ck": "expandvars",
    "out/$(POD)/ck": "expandvars",
    "%SCRATCH%/ck": "expandvars",
    "memory://wrong/$USER/ck": "expandvars|on a local disk",
    "out/s3:/b/r": "pathlib drops a slash",
    "out/~/x": "expanduser",
    "~no-such-user/ck": "no user no-such-user",
}


@pytest.mark.posix
@pytest.mark.parametrize("how", CAREFUL)
def test_a_path_that_was_meant_for_elsewhere_is_refused(how):
    before = contents(".")
    for path, advice in (MISTAKES | {os.path.abspath("~/x"): "expanduser"}).items():
        with pytest.raises(errors.InvalidArgumentError, match=advice):
            CAREFUL[how](path)
    assert names(".") == ["results"] and contents(".") == before and not gfile.exists("memory://wrong")


@pytest.mark.posix
@pytest.mark.parametrize("path", MISTAKES)
def test_such_a_path_is_meant_once_gfile_has_made_it_or_after_a_dot(path):
    gfile.makedirs(path)
    assert "loss" in filesystems.sync("results", path).copied
    gfile.rmtree("memory://wrong" if "://" in path else path.partition("/")[0])
    assert "loss" in filesystems.sync("results", f"./{path}").copied


@pytest.mark.posix
@pytest.mark.parametrize(
    "path", ["c$/x", "a$b/x", "~$x/y", "A$1/x", "Map$URL.class", "a/$5 off", "a/~b/c", "~draft.npz", "lr:/x", "a/lr:/x"]
)
def test_an_ordinary_name_is_not_refused(path):
    filesystems.sync("results", path)
    assert read(f"{path}/loss") == b"1"


@pytest.mark.posix
@pytest.mark.parametrize("name", ["~", "~/a", "s3:/bucket"])
def test_a_path_that_a_dot_keeps_literal_is_another_path(name):
    literal, plain = Path(f"./{name}"), Path(name)
    assert literal != plain and len({literal, plain, Path(literal.as_posix())}) == 2
    assert (literal < plain) != (plain < literal)
    assert literal.as_posix() == f"./{name}" and Path("./a") == Path("a") and Path("./a").as_posix() == "a"


def test_what_lies_under_a_literal_tilde_is_not_passed_over(tmp_path):
    tensor_io.CheckpointManager("./~/runs/a").save(1, STATE)
    tensor_io.save("./~/ckpt", STATE, durable=False)
    (tmp_path / "home/runs/a").mkdir(parents=True)
    for call in (
        lambda: tensor_io.CheckpointManager("~/runs/a").restore(),
        lambda: tensor_io.latest_checkpoint("~/runs/a"),
        lambda: tensor_io.save("~/ckpt", STATE),
        lambda: filesystems.sync("results", "~/runs/a"),
    ):
        with pytest.raises(errors.InvalidArgumentError, match=r"nothing is at .*home.*, but \./~/\S+ exists"):
            call()
    assert tensor_io.CheckpointManager("~/runs/b").restore() is None
    filesystems.sync("./~/runs/a", tmp_path / "home/runs/a")
    assert tensor_io.CheckpointManager("~/runs/a").restore()[0] == 1


@pytest.mark.posix
def test_the_advice_for_a_literal_path_that_was_made_absolute_works():
    path = Path("./s3:/bucket/run").absolute()
    with pytest.raises(errors.InvalidArgumentError, match=r"absolute path works once \./s3: has been made"):
        path.mkdir(parents=True)
    Path("./s3:").mkdir()
    path.mkdir(parents=True)
    assert os.path.isdir("s3:/bucket/run")
