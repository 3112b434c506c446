"""Tensor checkpoints that are TensorFlow-compatible and crash-safe, on local disk and any fsspec store."""

from . import distributed
from .catalog import TensorInfo
from .checkpoint import Checkpoint, open
from .converting import ConvertReport, convert
from .frameworks.shard import Shard
from .loading import load
from .notices import CheckpointWarning
from .runs.manager import CheckpointManager
from .runs.stopping import StopSignal
from .saving import save
from .tf_train import latest_checkpoint, list_variables, load_checkpoint, load_variable
from .verifying import VerifyReport, verify

__all__ = [
    "Checkpoint",
    "CheckpointManager",
    "CheckpointWarning",
    "ConvertReport",
    "Shard",
    "StopSignal",
    "TensorInfo",
    "VerifyReport",
    "convert",
    "distributed",
    "latest_checkpoint",
    "list_variables",
    "load",
    "load_checkpoint",
    "load_variable",
    "open",
    "save",
    "verify",
]
