"""Compiles the C that the wheel ships, on first use, into the user's cache."""

from __future__ import annotations

import hashlib
import os
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..core.failures import reporting
from ..core.locks import LockFile
from ..core.logs import logger
from ..errors import FailedPreconditionError, UnimplementedError
from ..operations import basic
from ..operations.copying import transfer
from ..operations.urls.registry import locate
from ..operations.urls.user_cache import user_cache

_log = logger(__name__)
_HERE = Path(__file__).parent
_USUAL_FLAGS = "-O2 -g -Wall -Wextra -Werror"
_NEEDED_FLAGS = "-std=gnu11 -Wno-pedantic -shared -fPIC -fvisibility=hidden -pthread"


def python_library() -> Path:
    """Where this Python's shared library is, if it has one."""
    settings = sysconfig.get_config_vars()
    name = f"libpython{settings['LDVERSION']}{'.dylib' if sys.platform == 'darwin' else '.so.1.0'}"
    homes = [Path(sys.base_prefix, "lib"), Path(settings["LIBDIR"]), Path(settings["LIBDIR"], settings["MULTIARCH"])]
    return next((home / name for home in homes if (home / name).exists()), homes[0] / name)


def _literal(value: str | list[int]) -> str:
    """Writes a text or a list of numbers as a C literal."""
    if isinstance(value, list):
        return "{" + ", ".join(map(str, value)) + "}"
    return '"' + "".join(f"\\{byte:03o}" for byte in os.fsencode(value)) + '"'


def build(name: str, sources: Iterable[Path], tables: Mapping[str, list[int]] = {}) -> Path:
    """Gives the shared library of the bridge and `sources`, and compiles it unless the cache has it.

    Each of `tables` becomes a macro in settings.h.
    """
    import importlib.metadata

    if os.name != "posix":
        raise UnimplementedError(f"build {name}: native code is not built on Windows")
    settings = {"PYTHON_PROGRAM": sys.executable, "PYTHON_LIBRARY": str(python_library())} | dict(tables)
    header = "".join(f"#define {macro} {_literal(value)}\n" for macro, value in settings.items())
    files = sorted([*_HERE.glob("*.[ch]"), *sources])
    flags = shlex.split(f"{_USUAL_FLAGS} {os.environ.get('CFLAGS', '')} {_NEEDED_FLAGS}")
    digest = hashlib.sha256(b"".join([f"{header}{flags}".encode(), *map(Path.read_bytes, files)])).hexdigest()[:16]
    key = f"{importlib.metadata.version('tensorenv')}-{sysconfig.get_config_var('SOABI')}-{digest}"
    library = Path(user_cache("native").path, key, name)
    if not library.exists():
        with reporting("build", library):
            _build_once(library, [*flags, *(str(file) for file in files if file.suffix == ".c")], header)
    return library


def _build_once(library: Path, arguments: list[str], header: str) -> None:
    """Compiles under a lock, so that of many ranks that start together only one does, and the library appears whole."""
    import subprocess
    import tempfile

    compiler = _compiler()
    try:
        basic.create_dirs(locate(library.parent))
    except OSError as error:
        raise FailedPreconditionError(f"{error}; set XDG_CACHE_HOME to a directory that you can write") from error
    lock_file = LockFile(locate(library.with_name(".lock")))
    try:
        lock_file.take()
        if library.exists():
            return
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "settings.h").write_text(header, encoding="ascii")
            command = [*compiler, f"-I{scratch}", f"-I{_HERE}", *arguments, "-ldl", "-o", library.name]
            _log.info("running %s", shlex.join(command))
            done = subprocess.run(command, cwd=scratch, capture_output=True, text=True, errors="replace")
            if done.returncode:
                raise FailedPreconditionError(f"{compiler[0]} failed; CC and CFLAGS can change it:\n{done.stderr}")
            transfer.copy_file(locate(Path(scratch, library.name)), locate(library), durable=True)
    finally:
        lock_file.lock.release()


def _compiler() -> list[str]:
    choices = [shlex.split(named)] if (named := os.environ.get("CC", "").strip()) else [["cc"], ["gcc"], ["clang"]]
    for program, *options in choices:
        if found := shutil.which(program):
            return [os.path.abspath(found), *options]
    advice = "install one (`apt install gcc`, `dnf install gcc` or `conda install c-compiler`), or name yours in CC"
    raise FailedPreconditionError(f"it needs a C compiler, and `{choices[0][0]}` was not found: {advice}")
