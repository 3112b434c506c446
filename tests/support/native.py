"""Builds the library, and programs that link it, under AddressSanitizer and UndefinedBehaviorSanitizer."""

import functools
import os
import shlex
import tempfile
from pathlib import Path

import pytest

from .command import tensorenv
from .helpers import ROOT, run
from .internals import python_library

SOURCES = Path(__file__).with_name("c")
SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all"
CACHE = {"XDG_CACHE_HOME": str(ROOT / "build/cache")}
# Python frees little at exit. What our C allocates has no frame of Python's above it, so its leaks still show.
_LEAK_OPTIONS = f"suppressions={SOURCES / 'python_leaks.txt'}:print_suppressions=0:malloc_context_size=2"
# GCC 12's leak checker guesses the bounds of a loaded library's thread-local storage, and crashes on a wrong guess.
CHECKING = {"LSAN_OPTIONS": _LEAK_OPTIONS + ":intercept_tls_get_addr=0"}
_programs = tempfile.TemporaryDirectory()


@functools.cache
def our_flags(checks=SANITIZERS):
    return tuple(shlex.split(tensorenv("c-config", "--cflags", "--libs", CFLAGS=checks, **CACHE).stdout + checks))


@functools.cache
def compiled(source, *flags, compiler="cc"):
    program = tempfile.mktemp(dir=_programs.name)
    run(compiler, "-Wall", "-Werror", source, *flags, "-o", program)
    return program


def run_linked(source, *arguments, flags=(), checks=SANITIZERS, env=None, compiler="cc", **options):
    if not python_library().exists():
        pytest.skip("this Python has no shared library for a program to start")
    program = compiled(source, *flags, *our_flags(checks), compiler=compiler)
    return run(program, *arguments, env=(os.environ if env is None else env) | CHECKING, errors="replace", **options)
