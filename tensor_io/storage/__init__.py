"""Finds the files that make a checkpoint or a run, and commits or deletes them safely.

Start at `commit`, which has the steps of a save, a replacement and a removal.

| module | answers |
|---|---|
| `records` | which file commits the checkpoint of a name |
| `inventory` | which files belong to the checkpoint that is there |
| `refusals`, `pins` | whether it may be replaced or removed |
| `generations` | which names the new shards get |
| `journal` | which shards a crash has left, and which names must not be used again |
| `resolve` | which checkpoint a reader's path stands for |
| `run_index` | which steps a run has, and in which order |
"""
