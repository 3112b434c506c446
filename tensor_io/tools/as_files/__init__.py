"""Copies, moves and removes checkpoints as files, without decoding a tensor.

`copying` and `removing` implement the library's calls, and `copy_checks` has a copy's refusals. For the command line,
`selection` turns paths and patterns into files and whole checkpoints, which `cp_mv_rm` acts on.
"""
