"""Turns a path or a URL into a `Location`. Start at `registry`, which finds the backend, with its `options`."""
