"""Turns a checkpoint of any format into arrays, for `load`, `open`, `verify` and `into=`.

Start at `load`. A `catalog` is the open checkpoint, and `views` show it under other names. `new_tensors` reads into new
arrays, and `into` into the user's own; `destinations` serves both. Below those, `assembly` builds tensors from stored
pieces, with `ranges` for whole runs of bytes and `spans` for parts. `streaming` goes through a tensor in bounded
memory.
"""
