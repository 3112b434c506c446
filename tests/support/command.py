"""Runs the `tensorenv` command as a real process."""

import json
import subprocess
import sys

from .helpers import environment

COMMAND = [sys.executable, "-m", "tensor_io.cli"]


def tensorenv(*arguments, code=0, **settings):
    command = [*COMMAND, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment(**settings), timeout=120)
    assert done.returncode == code, done.stdout + done.stderr
    return done


def report(*arguments, **options):
    def not_json(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(tensorenv(*arguments, "--json", **options).stdout, parse_constant=not_json)


def error_line(*arguments, code=2, **settings):
    done = tensorenv(*arguments, code=code, **settings)
    [line] = done.stderr.splitlines()
    assert line.startswith("tensorenv: ") and not done.stdout
    return line
