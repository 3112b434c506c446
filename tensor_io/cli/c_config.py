"""Implements `tensorenv c-config`, which prints the flags for building against the C library."""

from __future__ import annotations

import shlex

import click

from filesystems import internal as fs

from ..core.notices import warn
from ..tools import c_library


@click.command("c-config")
@click.option("--cflags", is_flag=True, help="Print the flags that find tensorenv.h.")
@click.option("--libs", is_flag=True, help="Print the flags that link the library, and build it if need be.")
def c_config(cflags: bool, libs: bool) -> None:
    """Print the compiler's flags for a program that uses the C library.

    \b
    Example:
      tensorenv c-config --cflags --libs      # as in: cc program.c $(tensorenv c-config --cflags --libs)
    """
    if not (cflags or libs):
        raise click.UsageError("give --cflags, --libs or both")
    flags = [f"-I{c_library.SOURCES}"] if cflags else []
    if libs:
        directory = c_library.build().parent
        flags += [f"-L{directory}", "-ltensorenv", f"-Wl,-rpath,{directory}"]
        if not (python := fs.python_library()).exists():
            advice = "`apt install libpython3-dev` or `conda install libpython=VERSION` gives it"
            warn(f"{python} is missing, so a program cannot start Python: {advice}")
    if (line := shlex.join(flags)) != " ".join(flags):
        warn("a path in the flags had to be quoted, which $(...) does not undo: use eval")
    click.echo(line)
