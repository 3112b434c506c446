"""Turns a user's state into a committed checkpoint: alone, as a group, or from Dask's workers.

Start at `saving.save`. `flattening` and `side_files` turn the state into tensors, and `plan` holds those and writes
them from one process. `group`, `dask`, `dedupe` and `copies` are the other ways to write. All of them commit through
`storage.commit`.
"""
