"""Handles models as transformers and PEFT keep them, for `export` and `load_model`. No framework is imported.

Start reading in `source`, which finds a `model.Model` in a run, a checkpoint or a directory. `sorting` and `adapters`
divide its tensors into a base and an adapter, `merging` folds one into the other, and `target` checks an export's
folder. `configs`, `files`, `inputs` and `ties` know what goes with the weights.
"""
