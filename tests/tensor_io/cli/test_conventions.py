import contextlib
import io
import os
import re
import signal
import subprocess
import warnings

import numpy as np
import pytest

import tensor_io
from tests.support import servers
from tests.support.command import COMMAND, as_a_process, error_line, report, tensorenv
from tests.support.helpers import environment, names
from tests.support.internals import commands, main, parse_size
from tests.support.stores import on

HOSTILE = "\x1b]0;title\x07\x1b[31m[bold]<b>\u202e\nrow\x9b"


def in_a_terminal(*arguments, **settings):
    ours, theirs = os.openpty()
    variables = {name: value for name, value in environment(TERM="xterm").items() if name != "NO_COLOR"} | settings
    process = subprocess.Popen([*COMMAND, *map(str, arguments)], stdout=theirs, stderr=theirs, env=variables)
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError):  # which is how a terminal ends
        while data := os.read(ours, 1 << 16):
            shown += data
    os.close(ours)
    assert process.wait() == 0
    return shown.decode()


@pytest.mark.parametrize("command", commands.commands)
def test_help_has_examples(command):
    assert f"  tensorenv {command} " in tensorenv(command, "--help").stdout


def test_version():
    assert as_a_process("--version").stdout == f"tensorenv {tensor_io.__version__}\n"


@pytest.mark.parametrize(
    ("text", "size"), [("500MB", 500 * 10**6), ("2GiB", 2 << 30), ("2g", 2 * 10**9), (" 1.5 kb ", 1500), ("77", 77)]
)
def test_sizes(text, size):
    assert parse_size(text) == size


def test_an_error_is_one_line_with_the_next_step(tmp_path):
    assert re.search("missing: .*; check the path", error_line("inspect", tmp_path / "missing", run=as_a_process))
    assert "`tensorenv inspect --help`" in error_line("inspect", "a", "--bogus")
    assert "KEY=VALUE" in error_line("ls", "-o", "nonsense")
    down = servers.s3_options(servers.free_port()) | {"attempts": 1}
    line = error_line("ls", "s3://bucket", *(f"-o{key}={value}" for key, value in down.items()))
    assert "try again" in line and down["secret"] not in line


@pytest.mark.posix
def test_colour_and_progress_only_in_a_terminal(tmp_path):
    tensor_io.save(tmp_path / "c", {"x": np.zeros(1000)})
    piped = as_a_process("verify", tmp_path / "c")
    assert "\x1b" not in piped.stdout and piped.stderr == ""
    shown = in_a_terminal("verify", tmp_path / "c")
    assert "\x1b[32mok" in shown and "verifying c" in shown and "100% of 8.0 kB" in shown
    assert not re.search(r"\x1b\[(\d+;)*[349]\d", in_a_terminal("verify", tmp_path / "c", NO_COLOR="1"))


@pytest.mark.posix
def test_text_from_a_file_stays_text(tmp_path):
    manager = tensor_io.CheckpointManager(tmp_path / "run")
    manager.save(1, {HOSTILE: np.ones(1), "note": HOSTILE}, metadata={HOSTILE: HOSTILE}, metrics={HOSTILE: 1})
    tensor_io.save(other := tmp_path / HOSTILE, {})
    step = manager.path(1)
    for arguments, code in [
        (["inspect", step], 0),
        (["inspect", step, "--tree", "--stats"], 0),
        (["inspect", tmp_path / "run"], 0),
        (["inspect", step, "--json"], 0),
        (["diff", step, other], 1),
        (["verify", other], 0),
        (["ls", tmp_path], 0),
        (["inspect", f"{other}.missing"], 2),
    ]:
        done = tensorenv(*arguments, code=code)
        shown = done.stdout + done.stderr
        assert "[bold]<b>" in shown and shown.replace("\n", "").isprintable() and "\nrow" not in shown, arguments
    assert report("inspect", step)["tensors"][0]["name"] == HOSTILE


@pytest.mark.parametrize("arguments", [["cat", "c.data-00000-of-00001"], ["inspect", "c", "--no-fold"]])
def test_a_closed_pipe_is_quiet(tmp_path, arguments):
    tensor_io.save(tmp_path / "c", {f"tensor{n}": np.zeros(100) for n in range(5000)})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, *arguments], cwd=tmp_path, env=environment(), **pipes) as process:
        process.stdout.read(10)
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@on("http")
@pytest.mark.parametrize(
    "arguments", [["convert", "c", "out.safetensors"], ["cp", "c", "out"], ["cp", "", "out", "-r"]]
)
@pytest.mark.parametrize("interrupt", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.sweep(2)
def test_an_interrupt_leaves_no_partial_result(store, tmp_path, arguments, interrupt):
    tensor_io.save(store.disk / "c", {"a": np.zeros(1 << 20), "b": np.zeros(1 << 20)}, max_shard_size=1)
    proxy, stalled = store.proxy(), []

    def stall_once_writing_has_begun(method, url):
        if (
            method == "GET"
            and "00001-of" in url
            and any(path.is_file() for path in tmp_path.rglob("*c.data*" if "-r" in arguments else "*out.*"))
        ):
            stalled.append(url)
            return "stall"

    proxy.fault = stall_once_writing_has_begun
    command = [*COMMAND, arguments[0], store.url(arguments[1]), *arguments[2:]]
    # A shell's background job ignores SIGINT, and its children would inherit that.
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(command, cwd=tmp_path, env=environment(), stderr=subprocess.PIPE)
    signal.signal(signal.SIGINT, usual)
    with process:
        servers.wait_until(lambda: stalled)
        process.send_signal(interrupt)
        assert (process.stderr.read(), process.wait()) == (b"tensorenv: interrupted\n", 130)
    assert names(tmp_path) == []


def test_it_runs_where_stdout_is_only_text(monkeypatch):
    """As in a notebook."""
    monkeypatch.setattr("sys.stdout", text := io.StringIO())
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with warnings.catch_warnings(), pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert text.getvalue().startswith("tensorenv ")
