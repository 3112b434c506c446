"""Runs the `tensorenv` command, as a real process unless `run` says otherwise."""

import contextlib
import io
import json
import subprocess
import sys
import warnings
from unittest import mock

import pytest

from .helpers import environment
from .internals import main

COMMAND = [sys.executable, "-m", "tensor_io"]


def tensorenv(*arguments, code=0, **settings):
    command = [*COMMAND, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment(**settings), timeout=120)
    assert done.returncode == code, done.stdout + done.stderr
    return done


def in_this_process(*arguments, code=0):
    """For tests with many commands, and nothing to say of the process. It reaches the stores that are configured."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch("signal.signal"),
        warnings.catch_warnings(),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as ended,
    ):
        main(list(map(str, arguments)))
    assert ended.value.code == code, out.getvalue() + err.getvalue()
    return subprocess.CompletedProcess(arguments, code, out.getvalue(), err.getvalue())


def report(*arguments, run=tensorenv, **options):
    def not_json(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(run(*arguments, "--json", **options).stdout, parse_constant=not_json)


def error_line(*arguments, code=2, run=tensorenv, **settings):
    done = run(*arguments, code=code, **settings)
    [line] = done.stderr.splitlines()
    assert line.startswith("tensorenv: ") and not done.stdout
    return line
