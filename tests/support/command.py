"""Runs the `tensorenv` command."""

import contextlib
import io
import json
import re
import subprocess
import sys
import warnings
from unittest import mock

import pytest

from .helpers import environment
from .internals import main

COMMAND = [sys.executable, "-m", "tensor_io"]


def tensorenv(*arguments, code=0, **settings):
    """Runs it in this process, which saves starting Python, unless it has variables or options that would stay set."""
    has_lasting_option = any(re.match("-o|--option|-v", str(argument)) for argument in arguments)
    return (as_a_process if settings or has_lasting_option else in_this_process)(*arguments, code=code, **settings)


def as_a_process(*arguments, code=0, **settings):
    command = [*COMMAND, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment(**settings), timeout=120)
    assert done.returncode == code, done.stdout + done.stderr
    return done


def in_this_process(*arguments, code=0):
    """It reaches the stores that this process has configured."""
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", newline="\n") for _ in range(2))
    with (
        mock.patch("signal.signal"),
        warnings.catch_warnings(action="default"),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as ended,
    ):
        main(list(map(str, arguments)))
    stdout, stderr = (stream.detach().getvalue().decode() for stream in (out, err))
    assert ended.value.code == code, stdout + stderr
    return subprocess.CompletedProcess(arguments, code, stdout, stderr)


def report(*arguments, run=tensorenv, **options):
    def not_json(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(run(*arguments, "--json", **options).stdout, parse_constant=not_json)


def error_line(*arguments, code=2, run=tensorenv, **settings):
    done = run(*arguments, code=code, **settings)
    [line] = done.stderr.splitlines()
    assert line.startswith("tensorenv: ") and not done.stdout
    return line
