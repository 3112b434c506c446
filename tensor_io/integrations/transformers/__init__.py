"""Keeps the checkpoints of transformers' Trainer on any store, and loads a model from there.

Start reading in `callback`, which hands each save to `training`. That asks `job` for the ranks, `trials` for the
directory and `folders` for the files. `loading` stands apart, and has `load_model`.
"""

from filesystems.internal import publish_classes

from .callback import CheckpointCallback
from .loading import load_model

__all__ = ["CheckpointCallback", "load_model"]

publish_classes(__name__)
