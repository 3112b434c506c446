"""Stores and restores a model's hyperparameters, which come back as they were, or else must be given again."""

from __future__ import annotations

import argparse
import collections.abc
import enum
import inspect
import re
import sys
import types
import typing
from typing import Any

import numpy as np

from filesystems.errors import InvalidArgumentError
from filesystems.internal import Location, PathArg, described, locate_expanded

from ...core import kinds, structure
from ...core.notices import some, warn
from ...frameworks import adapters, attributes, objects
from ...read.catalog import Catalog
from ...read.load import load
from . import pickled

# Each key for hyperparameters, and the one under which Lightning puts their class if that is OmegaConf's.
_HYPERPARAMETERS = {"hyper_parameters": "hparams_type", "datamodule_hyper_parameters": "datamodule_hparams_type"}
_LEFT_OUT = "left_out_of_"  # before such a key: what could be kept of those that will not come back
_INTERPOLATION = re.compile(r"(\\*)\$\{")  # with the backslashes before it
_AS_SPELLED = (bool, int, float, str, list, dict, type(None), Any, inspect.Parameter.empty)  # in a configuration file
_OLDER_KEYS = ("hparams", "module_arguments")  # which Lightning still reads for a module


def _resolved(config: Any) -> Any:
    """Gives an OmegaConf configuration as plain containers that a new one reads alike.

    An entry that does not resolve stays as written.
    """
    omegaconf = sys.modules["omegaconf"]
    written = omegaconf.OmegaConf.to_container(config)

    def entry(key: Any) -> Any:
        try:
            value = config[key]
        except omegaconf.errors.OmegaConfBaseException:
            return written[key]
        if omegaconf.OmegaConf.is_config(value):
            return _resolved(value)
        return _INTERPOLATION.sub(lambda found: 2 * found[1] + "\\${", value) if isinstance(value, str) else value

    is_dict = isinstance(written, dict)
    return {key: entry(key) for key in written} if is_dict else type(written)(map(entry, range(len(written))))


def state_of_config(config: Any) -> Any:
    """Gives an OmegaConf configuration as plain containers, to be stored.

    They keep its interpolations, unless those reach into a parent, which is not stored.
    """
    omegaconf = sys.modules["omegaconf"]
    library, state = omegaconf.OmegaConf, _resolved(config)
    try:
        library.create(state)
        written = library.to_container(config)
        return written if _resolved(library.create(written)) == state else state
    except omegaconf.errors.OmegaConfBaseException as error:  # as for what only `allow_objects` lets in
        raise InvalidArgumentError(f"is a configuration that cannot be made again: {error!s:.100}") from error


def _with_plain_scalars(value: Any) -> Any:
    """Turns NumPy scalars into Python's. One would come back as an array, which is neither an int nor a key."""
    if type(value) in (argparse.Namespace, types.SimpleNamespace):
        return type(value)(**_with_plain_scalars(vars(value)))
    if type(value) is collections.deque:
        return collections.deque(map(_with_plain_scalars, value), value.maxlen)
    if type(value) in (dict, list, tuple, collections.OrderedDict) or type(value).__name__ == "AttributeDict":
        return structure.rebuilt(
            value, {key: _with_plain_scalars(item) for key, item in structure.children(value) or ()}
        )
    return structure.plain_scalar(value)


def _comes_back(value: Any) -> bool:
    """Whether a load without a template gives the value back as itself. A module or a dataclass would be a dict."""

    def state_of(path: structure.Path, each: Any) -> Any:
        holder = objects.holder_of(each)
        if holder and (isinstance(holder, kinds.Kind) or type(each) in kinds.ENUMS.names):
            return holder.state(each)
        return each if adapters.of(each) else ...

    def tensor(path: structure.Path, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray | np.generic):  # safetensors has no text or times, and keeps no subclass
            return leaf if type(leaf) is np.ndarray and leaf.dtype.kind not in "OSUTMm" else ...
        if framework := adapters.of(leaf):
            framework.describe(leaf)  # which refuses a sparse one
        return leaf

    try:
        tree = structure.take_apart(value, tensor, state_of)
    except InvalidArgumentError:
        return False
    return all(leaf is not ... for _, leaf in structure.leaves(tree))


def _comes_back_in_config(value: Any) -> bool:
    return _comes_back(sys.modules["omegaconf"].OmegaConf.create([value], flags={"allow_objects": True}))


def _is_kept_as_data(value: Any) -> bool:
    """For one that is left out: whether its values are worth storing, and can be, as a dataclass's."""
    if (items := structure.children(value)) is None:
        return structure.is_plain(value) or bool(adapters.of(value) and _comes_back(value))
    return adapters.is_data(value) and not attributes.of(value) and all(_is_kept_as_data(item) for _, item in items)


def storable(checkpoint: dict[str, Any], location: Location) -> dict[str, Any]:
    """Gives the checkpoint with those hyperparameters set aside that would not load as they were, and warns of them.

    Lightning collects a constructor's arguments unasked, so one that only pickle could store must not end a run.
    """
    state = {key: value for key, value in checkpoint.items() if key not in _HYPERPARAMETERS.values()}
    for key in _HYPERPARAMETERS:
        if key not in state:
            continue
        given = state[key] = _with_plain_scalars(state[key])
        is_config = type(given).__name__ == "DictConfig" and not _comes_back(given)
        given = _resolved(given) if is_config else given
        comes_back = _comes_back_in_config if is_config else _comes_back
        if type(given) is dict and (lost := {name: each for name, each in given.items() if not comes_back(each)}):
            kept = {name: each for name, each in given.items() if name not in lost}
            state[key] = sys.modules["omegaconf"].OmegaConf.create(kept) if is_config else kept
            state[_LEFT_OUT + key] = {
                name: each if _is_kept_as_data(each) else f"{each!r:.200}" for name, each in lost.items()
            }
            advice = "give them to load_from_checkpoint, or their classes to register_type"
            warn(f"{location.parent}: left out the hyperparameters {some(list(lost))}: {advice}")
    return state


def note_classes(checkpoint: dict[str, Any]) -> None:
    """Tells Lightning which hyperparameters are OmegaConf's, as it expects of a checkpoint."""
    for key, key_of_class in _HYPERPARAMETERS.items():
        if not isinstance(checkpoint.get(key, {}), dict):
            checkpoint[key_of_class] = type(checkpoint[key])


def stored_by_plugin(path: PathArg, key: str) -> tuple[Any, list[str]]:
    """Reads the hyperparameters under `key`, and the names of those that were left out. It reads no weights."""
    with Catalog(path) as catalog:
        names = [*catalog.keys, *catalog.plain_values()]
        lost_in_conversion = catalog.reader.extras.get("incomplete", {}).get(key, [])
    if None in lost_in_conversion:
        cause = "a conversion has left out its hyperparameters: give them to load_from_checkpoint"
        raise described(InvalidArgumentError(cause), "load", locate_expanded(path))

    def branch(top: str) -> Any:
        is_stored = any(name.partition("/")[0] == top for name in names)
        return load(path, subtree=top, into={}) if is_stored else {}

    stored = branch(key)
    for name in lost_in_conversion:  # of which a part may be there
        stored.pop(name, None)
    return stored, [*branch(_LEFT_OUT + key), *lost_in_conversion]


def _rebuild_pickled(checkpoint: dict[str, Any], cls: Any, originals: dict[str, Any]) -> list[str]:
    """Makes those of a file that Lightning wrote itself exact, and gives the names of those that cannot be."""
    unread = []
    for key in _keys_of(cls):
        if originals.get(key) is not None:
            checkpoint[key], names = pickled.hyperparameters(originals[key], checkpoint.get(key))
            unread += _arguments_of(cls) if names is None else names
    note_classes(checkpoint)
    return unread


def _lost_in_conversion(cls: Any, incomplete: dict[str, list[Any]]) -> list[str]:
    names = [name for key in _keys_of(cls) for name in incomplete.get(key, ())]
    return _arguments_of(cls) if None in names else names


def _keys_of(cls: Any) -> tuple[str, ...]:
    """Gives the keys under which a checkpoint may have this class's hyperparameters."""
    own = cls.CHECKPOINT_HYPER_PARAMS_KEY
    return (own, *_OLDER_KEYS) if own == "hyper_parameters" else (own,)


def _arguments_of(cls: Any) -> list[str]:
    parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
    return [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]


def _is_as_spelled(annotation: Any) -> bool:
    """Whether a configuration file's value of that type is the argument itself, as an enum's name is not."""
    origin = typing.get_origin(annotation)
    if origin in (list, dict, typing.Union, types.UnionType, collections.abc.Sequence, collections.abc.Mapping):
        return all(map(_is_as_spelled, typing.get_args(annotation)))
    if origin is typing.Literal:
        return not any(isinstance(each, enum.Enum) for each in typing.get_args(annotation))
    return annotation in _AS_SPELLED


def _require_instantiator(stored: Any, cls: Any, path: PathArg, given: dict[str, Any]) -> None:
    """Refuses stored options that are not yet arguments.

    LightningCLI stores options as they were spelled, and only its instantiator makes the arguments of them.
    """
    if "_instantiator" in given or "_instantiator" not in stored:
        return
    try:
        parameters = inspect.signature(cls.__init__, eval_str=True).parameters
    except (NameError, AttributeError):  # an annotation that is only for type checkers
        parameters = inspect.signature(cls.__init__).parameters

    def is_ready(name: str) -> bool:
        is_plain_type = name not in parameters or _is_as_spelled(parameters[name].annotation)
        names_a_class = isinstance(stored[name], dict) and "class_path" in stored[name]
        return stored[name] is None or (is_plain_type and not names_a_class)

    if spelled := [name for name in stored if name not in given and not is_ready(name)]:
        cause = f"LightningCLI has stored {some(spelled)} only as options: give them as keyword arguments, or, if you"
        advice = 'trust the file, _instantiator="lightning.pytorch.cli.instantiate_module"'
        raise described(InvalidArgumentError(f"{cause} {advice}"), "load", locate_expanded(path))


def require_all(checkpoint: dict[str, Any], cls: Any, path: PathArg, given: dict[str, Any]) -> None:
    """Readies a loaded checkpoint for making `cls`. Gives INVALID_ARGUMENT if a default would replace a lost value.

    `given` has the caller's keyword arguments.
    """
    with Catalog(path) as catalog:
        is_pickle = catalog.reader.format == "pytorch"
        originals = pickled.checkpoint_in(catalog.reader.record) if is_pickle else {}
        incomplete = {} if is_pickle else catalog.reader.extras.get("incomplete", {})
    lost = {
        "stored": list(checkpoint.get(_LEFT_OUT + cls.CHECKPOINT_HYPER_PARAMS_KEY, ())),
        "read without running code from the file": _rebuild_pickled(checkpoint, cls, originals),
        "found, since a conversion has left them out": _lost_in_conversion(cls, incomplete),
    }
    whole = checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_NAME)  # the one argument that takes them all, if any does
    whole = whole if whole in _arguments_of(cls) else None
    if whole in given or given.get("hparams_file") is not None:  # Lightning then uses none of the stored ones
        return
    takes_any = inspect.getfullargspec(cls.__init__).varkw is not None
    for verb, names in lost.items():
        wanted = (name for name in names if name not in given and (takes_any or name in _arguments_of(cls)))
        if lacking := list(map(str, names) if whole else wanted):
            advice = f"give {whole!r}, which holds them" if whole else "give them as keyword arguments"
            cause = f"the hyperparameters {some(lacking)} could not be {verb}: {advice}"
            raise described(InvalidArgumentError(cause), "load", locate_expanded(path))
    _require_instantiator(checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_KEY, {}), cls, path, given)
