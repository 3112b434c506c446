"""Runs the command for `python -m tensor_io.cli`."""

from .app import main

main()
