"""Holds each algorithm of the package, written once for all stores.

Start at `urls.registry`, which turns a URL into a `Location`, and `basic`, which works on one. `opening` gives file
objects, and `trees` walks directories. `copying` copies and moves, and asks `layouts` which files make a checkpoint.
`sync`, `cache` and `as_local` are built on those.
"""
