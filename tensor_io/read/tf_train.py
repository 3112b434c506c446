"""Stands in for `tf.train`'s functions that read checkpoints, with the same argument names."""

from __future__ import annotations

from typing import Any

from filesystems.internal import (
    PathArg,
    as_text,
    child_url,
    locate_expanded,
    reporting,
    require_meant,
    require_type,
    rereading,
)

from ..formats.bundle.messages import decode_name, encode_name
from ..storage.run_index import state_file
from ..storage.run_index.latest import latest_in
from . import checkpoint
from .checkpoint import Checkpoint


class CheckpointReader:
    """What `load_checkpoint` returns. A dtype is TensorFlow's name for it, which compares equal to a `tf.DType`."""

    def __init__(self, ckpt: Checkpoint) -> None:
        self._ckpt = ckpt

    def has_tensor(self, tensor_str: str | bytes) -> bool:
        """Whether the checkpoint has a tensor of this name."""
        return _as_name(tensor_str) in self._ckpt

    def get_tensor(self, tensor_str: str | bytes) -> Any:
        """Reads a tensor as a NumPy array. A scalar comes as a NumPy scalar, or as bytes."""
        return self._ckpt[_as_name(tensor_str)][()]

    def get_variable_to_shape_map(self) -> dict[str, list[int]]:
        """Each tensor's shape, by its name."""
        return {name: list(self._ckpt.info(name).shape) for name in self._ckpt}

    def get_variable_to_dtype_map(self) -> dict[str, str]:
        """The name of each tensor's type, by the tensor's name."""
        return {name: self._ckpt.info(name).dtype for name in self._ckpt}

    def debug_string(self) -> bytes:
        """A line for each tensor with its name, type and shape, as TensorFlow prints them."""
        infos = map(self._ckpt.info, sorted(self._ckpt, key=encode_name))
        aliases = {"float32": "float", "float64": "double", "float16": "half"}
        lines = (
            f"{i.name} (DT_{aliases.get(i.dtype, i.dtype).upper()}) [{','.join(map(str, i.shape))}]\n" for i in infos
        )
        return encode_name("".join(lines))


def _as_name(name: str | bytes) -> str:
    require_type("a tensor's name", name, str | bytes, "str or bytes")
    return decode_name(name) if isinstance(name, bytes) else name


def load_checkpoint(ckpt_dir_or_file: PathArg) -> CheckpointReader:
    """A reader with TensorFlow's methods: `get_tensor`, `has_tensor`, and the maps of shapes and dtypes."""
    return CheckpointReader(checkpoint.open(ckpt_dir_or_file))


def list_variables(ckpt_dir_or_file: PathArg) -> list[tuple[str, list[int]]]:
    """(name, shape) for each tensor, sorted by name."""
    with checkpoint.open(ckpt_dir_or_file) as ckpt:
        return sorted(CheckpointReader(ckpt).get_variable_to_shape_map().items())


def load_variable(ckpt_dir_or_file: PathArg, name: str) -> Any:
    """Reads one tensor as `CheckpointReader.get_tensor` does. A `:0` at the end of the name is ignored."""

    def attempt() -> Any:
        with checkpoint.open(ckpt_dir_or_file) as ckpt:
            return CheckpointReader(ckpt).get_tensor(_as_name(name).removesuffix(":0"))

    return rereading(attempt)


def latest_checkpoint(checkpoint_dir: PathArg, latest_filename: str | None = None) -> str | None:
    """The path of a run's latest checkpoint, or None. Unlike TensorFlow, it still finds a run that was moved.

    Where the latest is lost it gives DATA_LOSS, so that a job does not start afresh or from an older step.
    """
    directory = locate_expanded(checkpoint_dir)
    state_name = as_text(latest_filename or state_file.NAME)
    with reporting("find the latest checkpoint in", directory):
        require_meant(checkpoint_dir)
        newest = latest_in(directory, state_name, is_run=True)
    if newest is None:
        return None
    if newest.parent.path != directory.path:
        return newest.url
    return child_url(as_text(checkpoint_dir), newest.name, directory.syntax)
