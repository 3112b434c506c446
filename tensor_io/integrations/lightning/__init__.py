"""Keeps Lightning's checkpoints as checksummed safetensors files, committed whole on any store."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import inspect
import io
import sys
from typing import Any, TypeVar

import torch

from filesystems import internal as fs
from filesystems.errors import InvalidArgumentError
from filesystems.internal import Location, PathArg, locate_expanded

from ...core import kinds
from ...core.staging import Staging
from ...read.catalog import Catalog
from ...read.load import load
from ...runs.background import BackgroundJob, staged
from ...write import saving
from ...write.options import SaveOptions
from . import cli, hyperparameters

__all__ = ["CheckpointIO", "load_from_checkpoint"]

M = TypeVar("M")
_PACKAGES = ("lightning.fabric", "lightning_fabric")  # copies of each other; pytorch_lightning uses the second
_TRAINERS = ("lightning.pytorch", "pytorch_lightning")
_INSTALLED = "lightning.fabric" if importlib.util.find_spec("lightning") else "lightning_fabric"
_Plugin: Any = importlib.import_module(f"{_INSTALLED}.plugins").CheckpointIO


def _register_with_hosts() -> None:
    """Registers the plugin and the types of whichever Lightning packages, and OmegaConf, are imported by now."""
    for package in filter(sys.modules.__contains__, _PACKAGES):
        importlib.import_module(f"{package}.plugins").CheckpointIO.register(CheckpointIO)
        attributes = importlib.import_module(f"{package}.utilities").AttributeDict
        kinds.register_type(attributes, "lightning.AttributeDict", dict, attributes)
    for package in filter(sys.modules.__contains__, _TRAINERS):
        with contextlib.suppress(ImportError):  # a jsonargparse that does not suit it matters only to its users
            cli.adapt(importlib.import_module(f"{package}.cli").LightningCLI, _register_with_hosts)
    if omegaconf := sys.modules.get("omegaconf"):  # Hydra's configurations are the commonest hyperparameters
        for cls in (omegaconf.DictConfig, omegaconf.ListConfig):
            kinds.register_type(
                cls, f"omegaconf.{cls.__name__}", hyperparameters.state_of_config, omegaconf.OmegaConf.create
            )


def _forget_listings(location: Location) -> None:
    """Clears fsspec's cached listings for a remote store.

    Lightning asks fsspec whether a name is free, and from a cached listing would overwrite its best checkpoint.
    """
    if not location.is_remote:
        return
    for package in filter(sys.modules.__contains__, _PACKAGES):
        with contextlib.suppress(Exception):  # fsspec lacks the scheme or our options, and so has no listing either
            importlib.import_module(f"{package}.utilities.cloud_io").get_filesystem(location.url).invalidate_cache()


def _load(path: PathArg) -> dict[str, Any]:
    _register_with_hosts()
    with Catalog(path) as catalog:
        is_nested = catalog.is_nested
    # Into an empty dict, each array comes as what it was saved from.
    checkpoint: dict[str, Any] = load(path, into={}) if is_nested else load(path, framework="torch")
    hyperparameters.note_classes(checkpoint)
    return checkpoint


class CheckpointIO(_Plugin):  # type: ignore[misc]
    """Saves and loads for `Trainer(plugins=[...])`. It also resumes from Lightning's files, and runs no code from them.

    With `blocking=False` a save returns once the state is copied. An older checkpoint is then removed only after the
    new one is committed, and an error surfaces at the next save or load, or when training ends. The copy's
    buffers are kept until then.
    """

    def __init__(self, *, blocking: bool = True, durable: bool = True) -> None:
        self._blocking, self._durable = blocking, durable
        self._job: BackgroundJob | None = None
        self._staging = Staging()
        _register_with_hosts()

    def save_checkpoint(self, checkpoint: dict[str, Any], path: PathArg, storage_options: Any = None) -> None:
        """Commits the checkpoint as one safetensors file at `path`, after any save in flight."""
        self._wait()
        _register_with_hosts()
        location = locate_expanded(path)
        # One file under the very name given, since Lightning looks for it, links to it and numbers it.
        with saving.describing(location):
            if storage_options is not None:
                raise InvalidArgumentError("storage_options go to filesystems.configure, not to save_checkpoint")
            options = SaveOptions(format="safetensors", durable=self._durable)
            plan = saving.prepare(path, hyperparameters.storable(checkpoint, location), None, options)
        plan.replaces_any_file = True  # such as the last.ckpt of a run that began without this plugin
        # With save_last="link" Lightning moves that link at once, and it must never lead nowhere.
        if self._blocking or location.backend.is_link(location.sibling("last.ckpt").path):
            saving.write(plan)
        else:
            work = staged(plan, self._staging, saving.write)
            fs.connect(location)
            self._job = BackgroundJob(work)
        _forget_listings(location)

    def load_checkpoint(self, path: PathArg, map_location: Any = None, weights_only: Any = None) -> dict[str, Any]:
        """Reads a checkpoint, after any save in flight. Tensors come on the CPU, from where Lightning moves them."""
        self._wait()
        return _load(path)

    def remove_checkpoint(self, path: PathArg) -> None:
        """Deletes a checkpoint's file. Behind a save in flight, it does so only once that has succeeded."""
        location, earlier = locate_expanded(path).absolute(), self._job

        def remove() -> None:
            if earlier:
                earlier.wait()
            fs.discard(location)

        if earlier:
            self._job = BackgroundJob(remove)
        else:
            remove()
        _forget_listings(location)

    def teardown(self) -> None:
        """Waits for a save in flight, and raises its error. Frees the buffers of background saves."""
        try:
            self._wait()
        finally:
            self._staging.free()

    def _wait(self) -> None:
        if self._job is not None:
            self._job.wait()
            self._job = None


_register_with_hosts()  # already now, since LightningCLI reads --ckpt_path before it makes any plugin

_handed_over: dict[int, dict[str, Any]] = {}


def _take_over(token: int) -> dict[str, Any]:
    return _handed_over[token]


class _Token(int):
    """Unpickles as a checkpoint that is in memory already, so that its tensors are not copied."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _take_over, (int(self),)


def load_from_checkpoint(cls: type[M], path: PathArg, **options: Any) -> M:
    """Does what `cls.load_from_checkpoint(path, **options)` does, for a LightningModule or a LightningDataModule."""
    checkpoint, device = _load(path), options.pop("map_location", None)
    key = cls.CHECKPOINT_HYPER_PARAMS_KEY  # type: ignore[attr-defined]
    hyperparameters.require_all(checkpoint, cls, path, options)
    if "_instantiator" not in options:  # the stored ones name code to import, which only the caller may choose
        for name in ("_instantiator", "_class_path"):
            if name in checkpoint.get(key, ()):
                del checkpoint[key][name]
    # Lightning takes only a file for torch.load. This one is made here, and holds nothing of the stored one.
    file = io.BytesIO()
    torch.save(_Token(id(checkpoint)), file)
    file.seek(0)
    method = cls.load_from_checkpoint  # type: ignore[attr-defined]
    if "weights_only" in inspect.signature(method).parameters:
        options["weights_only"] = False
    _handed_over[id(checkpoint)] = checkpoint
    try:
        made: Any = method(file, **options)
    finally:
        del _handed_over[id(checkpoint)]
    moved: M = made.to(device) if isinstance(device, str | torch.device) and hasattr(made, "to") else made
    return moved
