"""Works on whole checkpoints: converting, averaging, exporting, comparing, copying and removing them.

Start reading in `convert`, whose `Conversion` also serves `average` and `export`. `changes` and `in_place` help it, and
`models` knows the folders of transformers and PEFT.

`copying` and `removing` treat a checkpoint as files, and `copy_checks` has a copy's refusals. For the command line,
`selection` turns paths into items, which `cp_mv_rm` acts on. `diff` compares two checkpoints, with `analysis`.
"""
