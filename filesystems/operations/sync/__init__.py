"""Makes one directory a mirror of another, while a trainer may be saving and pruning checkpoints in the source.

Start at `passes`, which tells the steps of a sync and carries them out. `plan` decides what a pass copies and deletes,
`damage` finds what must not be mirrored, and `source` copes with a source that changes. `copying.copier` does the
copying.
"""
