"""Works on whole checkpoints: converting, averaging, exporting, comparing, copying and removing them.

Start reading in `convert`, whose `Conversion` also serves `average` and `export`. `changes` and `in_place` help it, and
`models` knows the folders of transformers and PEFT. `diff` compares two checkpoints, with `analysis`. `as_files` copies
and removes them.
"""
