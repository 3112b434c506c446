"""Lightning's checkpoints as checksummed safetensors files, committed whole on any store."""

from __future__ import annotations

import inspect
import io
import sys
from typing import Any, TypeVar

import torch

from filesystems import internal as fs
from filesystems.errors import InvalidArgumentError
from filesystems.internal import PathArg, locate

from ..core import kinds, structure
from ..core.notices import some, warn
from ..core.tensors import snapshot
from ..frameworks import adapters, objects
from ..read.catalog import Catalog
from ..read.loading import load
from ..runs.background import BackgroundJob
from ..write import saving

# The two packages are copies of each other, and each takes only its own class for a plugin.
if "pytorch_lightning" in sys.modules and "lightning" not in sys.modules:
    from pytorch_lightning.plugins import CheckpointIO as _Plugin
else:
    from lightning.pytorch.plugins import CheckpointIO as _Plugin

__all__ = ["CheckpointIO", "load_from_checkpoint"]

M = TypeVar("M")
_HYPERPARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
_IMPORTING = ("_instantiator", "_class_path")  # hyperparameters that name a module for Lightning to import


def _comes_back(value: Any) -> bool:
    """As itself: a module would come back as its state dict."""

    def state_of(path: structure.Path, each: Any) -> Any:
        holder = objects.holder_of(each)
        return holder.state(each) if holder and holder.turn is None else each

    try:
        tree = structure.take_apart(value, lambda path, leaf: adapters.of(leaf) or ..., state_of)
    except InvalidArgumentError:
        return False
    return all(leaf is not ... for _, leaf in structure.leaves(tree))


def _know_omegaconf() -> None:
    """Hydra's configurations are the commonest hyperparameters."""
    if omegaconf := sys.modules.get("omegaconf"):
        config = omegaconf.OmegaConf
        for cls in (omegaconf.DictConfig, omegaconf.ListConfig):
            name = f"omegaconf.{cls.__name__}"
            kinds.register_type(cls, name, lambda each: config.to_container(each, resolve=True), config.create)


def _storable(checkpoint: dict[str, Any], path: PathArg) -> dict[str, Any]:
    """Lightning collects a constructor's arguments unasked, so one that only pickle could store must not end a run."""
    _know_omegaconf()
    state = {key: value for key, value in checkpoint.items() if not str(key).endswith("hparams_type")}
    for key in _HYPERPARAMETERS:
        if type(given := state.get(key)) is dict:
            state[key] = {name: value for name, value in given.items() if _comes_back(value)}
            if left_out := [name for name in given if name not in state[key]]:
                advice = "give them to load_from_checkpoint, or their classes to register_type"
                warn(f"{locate(path).parent}: left out the hyperparameters {some(left_out)}: {advice}")
    return state


def _load(path: PathArg) -> dict[str, Any]:
    _know_omegaconf()
    with Catalog(path) as catalog:
        is_nested = catalog.is_nested
    # Into an empty dict, each array comes as what it was saved from.
    checkpoint: dict[str, Any] = load(path, into={}) if is_nested else load(path, framework="torch")
    return checkpoint


class CheckpointIO(_Plugin):  # type: ignore[misc]
    """For `Trainer(plugins=[...])`. It also resumes from Lightning's own files, and runs no code from them.

    With `blocking=False` a save returns once the state is copied. An older checkpoint is then removed only after the
    new one is committed, and an error surfaces at the next save or load, or when training ends.
    """

    def __init__(self, *, blocking: bool = True, durable: bool = True) -> None:
        self._blocking, self._durable = blocking, durable
        self._job: BackgroundJob | None = None

    def save_checkpoint(self, checkpoint: dict[str, Any], path: PathArg, storage_options: Any = None) -> None:
        self.teardown()
        # One file under the very name given, since Lightning looks for it, links to it and numbers it by itself.
        with saving.telling(None, location := locate(path)):
            if storage_options is not None:
                raise InvalidArgumentError("storage_options go to filesystems.configure, not to save_checkpoint")
            plan = saving.prepare(path, _storable(checkpoint, path), None, format="safetensors", durable=self._durable)
        plan.replaces_any_file = True  # such as the last.ckpt of a run that began without this plugin
        if self._blocking:
            return saving.write(plan, None)
        plan.tensors = snapshot(plan.tensors)
        fs.connect(location)
        self._job = BackgroundJob(lambda: saving.write(plan, None))

    def load_checkpoint(self, path: PathArg, map_location: Any = None, weights_only: Any = None) -> dict[str, Any]:
        """Tensors come on the CPU, from where Lightning moves them."""
        self.teardown()
        return _load(path)

    def remove_checkpoint(self, path: PathArg) -> None:
        location, earlier = locate(path).absolute(), self._job

        def remove() -> None:
            if earlier:
                earlier.wait()
            fs.discard(location)

        if earlier:
            self._job = BackgroundJob(remove)
        else:
            remove()

    def teardown(self) -> None:
        """Waits for a save in flight, and raises its error."""
        if self._job is not None:
            self._job.wait()
            self._job = None


_handed_over: dict[int, dict[str, Any]] = {}


def _take_over(token: int) -> dict[str, Any]:
    return _handed_over[token]


class _Token(int):
    """Unpickles as a checkpoint that is in memory already, so that its tensors are not copied."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _take_over, (int(self),)


def load_from_checkpoint(cls: type[M], path: PathArg, **options: Any) -> M:
    """As `cls.load_from_checkpoint(path, **options)`, for a LightningModule or a LightningDataModule."""
    checkpoint, device = _load(path), options.pop("map_location", None)
    for key in filter(checkpoint.__contains__, _HYPERPARAMETERS):
        for name in _IMPORTING:
            checkpoint[key].pop(name, None)
    # Lightning takes only a file for torch.load. This one is made here, and holds nothing of the stored one.
    torch.save(_Token(id(checkpoint)), file := io.BytesIO())
    file.seek(0)
    method = cls.load_from_checkpoint  # type: ignore[attr-defined]
    options |= {"weights_only": False} if "weights_only" in inspect.signature(method).parameters else {}
    _handed_over[id(checkpoint)] = checkpoint
    try:
        made: Any = method(file, **options)
    finally:
        del _handed_over[id(checkpoint)]
    moved: M = made.to(device) if isinstance(device, str | torch.device) and hasattr(made, "to") else made
    return moved
