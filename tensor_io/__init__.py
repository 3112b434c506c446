"""Tensor checkpoints that are TensorFlow-compatible and crash-safe, on local disk and any fsspec store."""

from filesystems import __version__ as __version__
from filesystems.internal import publish_classes

from . import distributed, integrations
from .core.kinds import register_type
from .core.notices import CheckpointWarning
from .frameworks.per_rank import PerRank
from .frameworks.random_state import RandomState
from .frameworks.shard import Shard
from .read.catalog import TensorInfo
from .read.checkpoint import Checkpoint, open
from .read.load import load
from .read.tf_train import latest_checkpoint, list_variables, load_checkpoint, load_variable
from .read.verifying import VerifyReport, verify
from .runs.manager import CheckpointManager
from .runs.publishing.follower import Follower
from .runs.publishing.publisher import Publisher
from .runs.stopping import StopSignal
from .tools.as_files.copying import copy
from .tools.as_files.removing import exists, remove
from .tools.average import average
from .tools.convert import ConvertReport, convert
from .tools.export import export
from .write.saving import save

__all__ = [
    "Checkpoint",
    "CheckpointManager",
    "CheckpointWarning",
    "ConvertReport",
    "Follower",
    "PerRank",
    "Publisher",
    "RandomState",
    "Shard",
    "StopSignal",
    "TensorInfo",
    "VerifyReport",
    "average",
    "convert",
    "copy",
    "distributed",
    "exists",
    "export",
    "integrations",
    "latest_checkpoint",
    "list_variables",
    "load",
    "load_checkpoint",
    "load_variable",
    "open",
    "register_type",
    "remove",
    "save",
    "verify",
]

publish_classes(__name__)
