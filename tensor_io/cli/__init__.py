"""Implements the `tensorenv` command, a thin layer over the library. Start reading in `app`.

To add a command (`check.py` is a short one to copy):

1. Put the work itself in the library, such as in `tensor_io/tools`. A command only parses and prints.
2. Write a `@click.command()` function in a module here. Its docstring is its help, with examples. Take shared flags
   from `options`, such as `@options.storage` and `@options.as_json`, and print through `output`.
3. Return True to exit with 1, for "differs" or "damaged". Let errors rise: `app` makes each a line and an exit code.
4. Name the function in `_COMMANDS` in `app`, which also gives it `-v`, and describe it in docs/command-line.md.
"""

from .app import main

__all__ = ["main"]
