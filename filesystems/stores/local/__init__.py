"""Serves the local disk, and whatever is mounted on it.

Start with `disk`, which has the backend. `file_lock` is its lock, `permissions` chooses the modes of new files,
`mounts` finds out what a mount lacks, and `platforms` has all that differs between operating systems.
"""
