"""Reads the hyperparameters in Lightning's own files, each exactly as it was or not at all.

A plain load keeps only the tensors of an object that it cannot build. That will not do for a constructor's argument,
so these are made anew from the pickle's stand-ins, out of a fixed few classes. No code from the file is run.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import importlib
import io
import pathlib
import sys
import types
import zipfile
from typing import Any

import torch

from filesystems.internal import RandomAccessFile

from ...formats.others.pickles import StandIn, Unpickling, fields_of, name_of
from ...formats.others.pytorch.numpy_values import raw_bytes, scalar_in
from ...formats.shared import zip_members
from ...formats.shared.region import Region

_MOST_VALUES = 1_000_000  # in one hyperparameter. A pickle may repeat its own parts without end
_PICKLES_BEFORE_THE_STATE = 3  # in torch's older format
_DICTS = {"builtins.dict": dict, "collections.OrderedDict": collections.OrderedDict}
_NAMESPACES = {"argparse.Namespace": argparse.Namespace, "types.SimpleNamespace": types.SimpleNamespace}
_CALLS = {
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "builtins.complex": complex,
    "builtins.range": range,
    "builtins.xrange": range,  # as protocol 2 spells it
    "collections.Counter": collections.Counter,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
}
_PATHS = {f"{module}.{name}Path" for module in ("pathlib", "pathlib._local") for name in ("Posix", "Windows")}
_CONFIGS = ("omegaconf.dictconfig.DictConfig", "omegaconf.listconfig.ListConfig", "omegaconf.tupleconfig.TupleConfig")
_LIGHTNING = ("lightning", "lightning_fabric", "pytorch_lightning")
_NUMPY_ARRAYS = ("multiarray._reconstruct", "._frombuffer")


class _UnreadableError(ValueError):
    """A pickled value could be made only by running its own code."""


def checkpoint_in(file: RandomAccessFile) -> dict[str, Any]:
    """Gives the items of what `torch.save` was given, as stand-ins without their storages."""
    region, unpickling = Region(file), Unpickling(file.size)
    stream: Any = region
    if file.read(0, len(zip_members.MAGIC)) == zip_members.MAGIC:
        with zipfile.ZipFile(stream) as archive:
            names = [name for name in archive.namelist() if name.partition("/")[2] == "data.pkl"]
            stream = io.BytesIO(archive.read(min(names)))
    else:
        for _ in range(_PICKLES_BEFORE_THE_STATE):
            unpickling.load(stream)
    return fields_of(unpickling.load(stream, lambda storage: StandIn("storage")))


def hyperparameters(pickled: Any, loaded: Any) -> tuple[Any, list[str] | None]:
    """Gives the hyperparameters that can be made, and the names of the rest, or None if not even those are known.

    `loaded` is what a plain load gave for them, and lends its tensors.
    """
    if name_of(pickled) in _CONFIGS:  # whose values may refer to each other
        try:
            return _rebuilt(pickled, loaded), []
        except _UnreadableError:
            return {}, list(fields_of(fields_of(pickled).get("_content"))) or None
    if name_of(pickled) not in (*_DICTS, *_NAMESPACES) and not getattr(pickled, "pairs", None):
        return {}, None
    made, items = {}, fields_of(pickled)
    if name_of(pickled) not in _NAMESPACES and not all(isinstance(key, str) for key, _ in pickled.all_pairs()):
        with contextlib.suppress(_UnreadableError):  # they are one argument, then, and no names of arguments
            return _rebuilt(pickled, loaded), []
        return {}, None
    for name, item in items.items():
        with contextlib.suppress(_UnreadableError):
            made[name] = _rebuilt(item, _child(loaded, name))
    return made, [name for name in items if name not in made]


def _rebuilt(pickled: Any, loaded: Any) -> Any:
    try:
        return _Builder().value(pickled, loaded)
    except Exception as error:  # also from a class that refuses what is stored for it, and from a cycle
        raise _UnreadableError from error


def _child(loaded: Any, key: Any) -> Any:
    try:
        return loaded[key] if isinstance(loaded, dict | list | tuple) else None
    except (LookupError, TypeError):
        return None


class _Builder:
    """Makes a value from the pickle's stand-ins, with a limit on the number of its parts."""

    def __init__(self) -> None:
        self._room = _MOST_VALUES

    def _count(self) -> None:
        self._room -= 1
        if self._room < 0:
            raise _UnreadableError

    def value(self, pickled: Any, loaded: Any = None) -> Any:
        """Makes one value, or raises `_UnreadableError`. `loaded` is what a plain load gave, and lends its tensors."""
        self._count()
        if pickled is None or isinstance(pickled, int | float | str | bytes):
            return pickled
        if isinstance(pickled, list | tuple):
            return type(pickled)(self.value(item, _child(loaded, place)) for place, item in enumerate(pickled))
        if pickled.args is not None:
            return self._object(pickled, loaded)
        module, _, name = pickled.name.partition(".")
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        raise _UnreadableError

    def _items(self, pickled: StandIn, loaded: Any) -> dict[Any, Any]:
        pairs = [(self.value(key), item) for key, item in pickled.all_pairs()]
        return {key: self.value(item, _child(loaded, key)) for key, item in pairs}

    def _object(self, pickled: StandIn, loaded: Any) -> Any:
        name = pickled.name
        if name in _DICTS and not fields_of(pickled.state):
            return _DICTS[name](self._items(pickled, loaded))
        if name.partition(".")[0] in _LIGHTNING and name.endswith(".AttributeDict"):
            package = "lightning.fabric" if "lightning.fabric" in sys.modules else "lightning_fabric"
            return importlib.import_module(f"{package}.utilities").AttributeDict(self._items(pickled, loaded))
        if name in _NAMESPACES:
            return _NAMESPACES[name](**(self._items(pickled.state, loaded) if pickled.state else {}))
        if name in _CALLS:
            return _CALLS[name](*self.value((pickled.items,) if pickled.items else pickled.args))
        if name in _PATHS:
            return pathlib.Path(*self.value(pickled.args))
        if name in _CONFIGS and "omegaconf" in sys.modules:
            return self._config(pickled)
        if name.startswith("torch._utils._rebuild_tensor") and isinstance(loaded, torch.Tensor):
            return loaded
        if name.startswith("numpy.") and name.endswith(_NUMPY_ARRAYS):
            return loaded.numpy() if isinstance(loaded, torch.Tensor) else loaded.copy(order="K")
        for plain in (scalar_in(pickled), raw_bytes(pickled)):
            if isinstance(plain, int | float | complex | str | bytes):
                return plain
        raise _UnreadableError

    def _config(self, pickled: StandIn) -> Any:
        """Makes an OmegaConf configuration with its parents, into which its interpolations may reach."""
        parent = fields_of(pickled).get("_parent")
        return sys.modules["omegaconf"].OmegaConf.create(self._content(pickled), parent and self._config(parent))

    def _content(self, node: Any) -> Any:
        """What a node of a configuration holds, as plain containers."""
        self._count()
        if name_of(node) not in _CONFIGS:
            return self.value(fields_of(node)["_val"])
        content = fields_of(node)["_content"]
        if isinstance(content, StandIn):
            return {self.value(key): self._content(item) for key, item in content.all_pairs()}
        if isinstance(content, list | tuple):
            return (tuple if name_of(node).endswith("TupleConfig") else list)(map(self._content, content))
        return self.value(content)
