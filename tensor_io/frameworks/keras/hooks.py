"""Handles the state that a Keras object keeps outside its variables, by `save_own_variables` and `save_assets`."""

from __future__ import annotations

import pathlib
import tempfile
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np

from filesystems.errors import InvalidArgumentError

from ...core.dtypes import Array

_VARIABLE_HOOKS, _ASSET_HOOKS = ("save_own_variables", "load_own_variables"), ("save_assets", "load_assets")


def _overrides(part: Any, hooks: Iterable[str]) -> bool:
    """Whether any of these methods comes from outside Keras."""
    methods = [getattr(part, hook) for hook in hooks if hasattr(part, hook)]
    return any(not str(getattr(method, "__module__", "")).startswith("keras.") for method in methods)


def has_own_store(part: Any) -> bool:
    """Tells whether code from outside Keras saves or loads the object's variables."""
    return _overrides(part, _VARIABLE_HOOKS)


def has_own_assets(part: Any) -> bool:
    """Tells whether code from outside Keras saves or loads the object's assets."""
    return _overrides(part, _ASSET_HOOKS)


def is_lookup(part: Any) -> bool:
    """Tells whether it is one of Keras's own layers that hold a vocabulary themselves."""
    return isinstance(part, keras.layers.StringLookup | keras.layers.IntegerLookup)


def has_idf_weights(part: Any) -> bool:
    """Tells whether it is a lookup layer in TF-IDF mode."""
    return is_lookup(part) and part.output_mode == "tf_idf"


def as_numpy(value: Any) -> Array:
    """Converts a tensor of any of Keras's backends, or text, to a NumPy array."""
    return np.asarray(value if isinstance(value, np.ndarray | str | bytes) else keras.ops.convert_to_numpy(value))


def _call(part: Any, hook: str, argument: Any) -> None:
    try:
        if hasattr(part, hook):
            getattr(part, hook)(argument)
    except (MemoryError, Warning):
        raise
    except Exception as error:
        raise InvalidArgumentError(f"has {part.name!r}, whose {hook} fails: {type(error).__name__}: {error}") from error


def store_of(part: Any) -> dict[str, Any]:
    """Gives what it would put in a file of Keras's: variables, and any other values."""
    store: dict[str, Any] = {}
    _call(part, "save_own_variables", store)
    return store


def assets_of(part: Any) -> dict[str, bytes]:
    """Runs the object's `save_assets`, and gives the files that it wrote, by their relative paths."""
    with tempfile.TemporaryDirectory() as directory:
        _call(part, "save_assets", directory)
        files = sorted(file for file in pathlib.Path(directory).rglob("*") if file.is_file())
        return {file.relative_to(directory).as_posix(): file.read_bytes() for file in files}


def require_relative(names: Iterable[Any]) -> None:
    """Refuses stored assets that would be written outside their directory, on any system."""
    for name in names:
        path = pathlib.PureWindowsPath(str(name))
        if path.anchor or not path.parts or any(not part.strip(". ") for part in path.parts):
            raise InvalidArgumentError(f"cannot take the asset {name!r:.200}, which leads out of its directory")


def give_assets(part: Any, assets: Mapping[str, bytes]) -> None:
    """Writes the assets to a temporary directory, and runs the object's `load_assets` on that."""
    with tempfile.TemporaryDirectory() as directory:
        for name, content in assets.items():
            file = pathlib.Path(directory, name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
        part.load_assets(directory)


def set_vocabulary(layer: Any, words: list[Any], idf_weights: Any = None) -> None:
    """Sets a layer's vocabulary, with its IDF weights if there are any."""
    if idf_weights is None:
        layer.set_vocabulary(words)
    else:  # which may be padded to `max_tokens`
        layer.set_vocabulary(words, idf_weights=np.asarray(idf_weights)[: len(words)])
    if is_lookup(layer):
        layer.input_vocabulary = None  # or Keras would save the one that it was made with


def has_state(part: Any) -> bool:
    """Whether `state_of` has anything for it. That depends only on how it was made, and not on what it has learnt."""
    is_binned = isinstance(part, keras.layers.Discretization)
    return is_binned or has_idf_weights(part) or has_own_store(part) or has_own_assets(part)


def state_of(part: Any) -> dict[str, Any]:
    """Gives what it has beside its variables and its vocabulary. In its "store", a number stands for that variable."""
    state: dict[str, Any] = {}
    if has_own_store(part):
        places = {id(variable): place for place, variable in enumerate(part.variables)}
        store = store_of(part).items()
        state["store"] = {key: places[id(item)] if id(item) in places else as_numpy(item) for key, item in store}
    if has_own_assets(part):
        state["assets"] = {name: np.frombuffer(content, np.uint8) for name, content in assets_of(part).items()}
    if has_idf_weights(part):
        weights = getattr(part, "idf_weights_const", None)
        state["idf_weights"] = None if weights is None else np.asarray(weights)
    if isinstance(part, keras.layers.Discretization):
        state["bin_boundaries"] = None if part.bin_boundaries is None else list(map(float, part.bin_boundaries))
    return state


def needs_more_than_variables(part: Any) -> bool:
    """Whether its `state_of` has anything else that it has learnt. Bins that it was made with are the program's."""
    state = state_of(part)
    if getattr(part, "num_bins", 0) is None:
        state.pop("bin_boundaries", None)
    others = [item for key, item in state.items() if key != "store" and not (key == "assets" and not item)]
    return bool(others) or not all(type(item) is int for item in state.get("store", {}).values())


def restore(part: Any, state: dict[str, Any]) -> None:
    """Gives it a `state_of`, once its variables are loaded. The idf weights are left to go with the vocabulary."""
    if "store" in state and hasattr(part, "load_own_variables"):
        variables = part.variables
        exact = [np.array(as_numpy(variable)) for variable in variables]
        store = state["store"].items()
        part.load_own_variables({key: exact[item] if type(item) is int else as_numpy(item) for key, item in store})
        for variable, value in zip(variables, exact, strict=True):  # the hooks may round, or merge LoRA's weights
            variable.assign(value)
    if "assets" in state and hasattr(part, "load_assets"):
        give_assets(part, {name: as_numpy(content).tobytes() for name, content in state["assets"].items()})
    if "bin_boundaries" in state:
        part.bin_boundaries = state["bin_boundaries"]
