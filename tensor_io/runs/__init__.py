"""Saves, restores and prunes a training run, which is a directory of numbered checkpoints.

Start at `manager`. It saves through `saver`, which `retention` and `pruning` serve, and loads through `restoring` and
`watching`. `editing` changes steps that are committed. `mirror` and `tiers` keep a second copy of a run, and
`publishing` brings weights to servers. The order of a run's steps is explained in `storage.run_index`.
"""
