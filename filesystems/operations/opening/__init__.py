"""Holds the calls that give a file object: `open`, `GFile` and `atomic_write`."""
