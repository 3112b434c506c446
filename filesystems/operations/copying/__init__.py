"""Copies and moves files so that each file, and each checkpoint, arrives whole.

Start at `transfer`, which copies one file, and then `copier`, which copies many in a safe order. For that, `grouping`
finds the checkpoints among the files, and `replacing` commits each over the target's.

`versions` and `comparing` tell whether a file needs a copy, `guarding` keeps private files private, and `pins` protects
pinned steps. `renaming` and `path_copy` build `rename` and `Path.copy` on the rest.
"""
