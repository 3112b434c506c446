"""Loads a `.keras` or a `.weights.h5` into a Keras object, as Keras's own loader would.

Such a file has a group for each layer and optimizer, named after the attributes and classes that lead to it. What its
`save_own_variables` gave is in `GROUP/vars`, and what its `save_assets` wrote is in the zip's `assets/GROUP`.
"""

from __future__ import annotations

import re
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from filesystems.errors import InvalidArgumentError

from ...core import structure
from ...core.archives import Archive
from ...core.holders import SKIPPED, Loose
from ...core.notices import some, warn
from ...core.structure import Tree
from . import hooks as hooks

_IN_A_GROUP = re.compile(r"((?:.*?/)??)vars/(.+)")
_LEGACY = re.compile(r"model_weights/.*|.*:0")
_MEANINGS = {
    **dict.fromkeys(("StringLookup", "IntegerLookup", "TextVectorization"), ("vocabulary",)),
    "Discretization": ("bin_boundaries",),
    "Normalization": ("mean", "variance"),
}
_USE_KERAS = "use keras.saving.load_model"


def _names(stored: Tree) -> list[str]:
    content = structure.bare(stored)
    is_flat = isinstance(content, dict) and "variables" not in content
    return [name for name in content if isinstance(name, str)] if is_flat else []


def _usual(name: str) -> str:
    """Some releases of Keras wrote backslashes on Windows, and 2.13 had another name for a model's layers."""
    return name.replace("\\", "/").replace("_layer_checkpoint_dependencies", "layers")


def is_file(stored: Tree) -> bool:
    """Tells whether the stored tree is from a file of Keras 3's layout.

    It refuses the legacy one, whose order is not read.
    """
    names = _names(stored)
    if any(_IN_A_GROUP.fullmatch(_usual(name)) for name in names):
        return True
    if any(map(_LEGACY.fullmatch, names)):
        raise InvalidArgumentError("cannot take a file in Keras's legacy layout: use its load_weights")
    return isinstance(stored, Archive)  # of a model that has only a vocabulary, say


def _is_saveable(node: Any) -> bool:
    return hasattr(type(node), "_obj_type")


def _may_have_a_group(node: Any) -> bool:
    return _is_saveable(node) or isinstance(node, list | dict | tuple)


def _children(node: Any) -> Iterator[tuple[str, Any]]:
    """Yields an object's children.

    By the names of their groups. Keras's rules for those are private, so only this depends on them.
    """
    try:
        from keras.src.saving.saving_lib import _walk_saveable
        from keras.src.utils.naming import to_snake_case
    except ImportError as error:
        raise InvalidArgumentError(
            f"cannot take a file of Keras's with Keras {keras.version()}: {_USE_KERAS}"
        ) from error
    if _is_saveable(node):
        yield from _walk_saveable(node)
        return
    counts: dict[str, int] = {}
    for item in filter(_may_have_a_group, node.values() if isinstance(node, dict) else node):
        name = to_snake_case(type(item).__name__) if _is_saveable(item) else "container"
        counts[name] = counts.get(name, -1) + 1
        yield (f"{name}_{counts[name]}" if counts[name] else name), item


def _walk(node: Any, group: str, seen: dict[int, Any], within: Container[str] | None) -> Iterator[tuple[str, Any]]:
    """Each object under the first group that leads to it, of those `within`. A group ends in a slash, but the root."""
    if not _may_have_a_group(node) or id(node) in seen:
        return
    if group and within is not None and group not in within:
        return
    seen[id(node)] = node  # which keeps its id from being used again
    if _is_saveable(node):
        yield group, node
    for name, item in _children(node):
        yield from _walk(item, f"{group}{name}/", seen, within)


def _settings(config: Any, key: str) -> list[Any]:
    """Each value that a model's configuration has for a setting."""
    if isinstance(config, dict) and key in config:
        value = config[key]
        return [value["config"].get("value") if isinstance(value, dict) and "config" in value else value]
    return [found for _, item in structure.children(config) or () for found in _settings(item, key)]


def _words(words: Any) -> list[str]:
    """For comparing. A float is taken as the float32 that Keras computes with."""
    flat = np.ravel(words)
    flat = flat.astype(np.float32) if flat.dtype.kind == "f" else flat
    return [word.decode(errors="replace") if isinstance(word, bytes) else str(word) for word in flat]


class _Part(NamedTuple):
    group: str
    value: Any
    names: dict[str, str]  # for each key of its store, the tensor's name in the file
    assets: dict[str, bytes]


def _is_a_variable(item: Any, owner: Any) -> bool:
    """Or a copy of one, which is what many hooks store."""
    if isinstance(item, keras.Variable):
        return True
    alike = [each for each in owner.variables if tuple(each.shape) == np.shape(item)]
    return any(np.array_equal(hooks.as_numpy(each), hooks.as_numpy(item)) for each in alike)


def _targets(part: _Part) -> dict[str, Any]:
    """Variables are filled in place. All else is read for `load_own_variables`: into a copy, if its form is known."""
    group, value, names, _ = part
    targets: dict[str, Any] = {}
    if hooks.has_own_store(value):  # whose hook need not assign what it reads unchanged
        targets = dict.fromkeys(names, Loose(None))
        for key, item in hooks.store_of(value).items():
            targets[key] = np.array(hooks.as_numpy(item)) if _is_a_variable(item, value) else Loose(None)
    elif hooks.is_lookup(lookup := _lookup_of(value)):
        if hooks.has_idf_weights(lookup):
            targets["idf_weights"] = Loose(None)
    elif isinstance(value, keras.Optimizer):
        if len(names) != len(value.variables):  # they go by their order, so none of them is known to be right
            return {f"{group}{type(value).__name__}": Loose(None)}
        targets = {str(place): variable for place, variable in enumerate(value.variables)}
    else:
        for key, item in hooks.store_of(value).items():  # a kernel with LoRA's weights merged into it is no variable
            targets[key] = item if isinstance(item, keras.Variable) else np.array(hooks.as_numpy(item))
    return {names.get(key, f"{group}vars/{key}"): target for key, target in targets.items()}


def _lookup_of(part: Any) -> Any:
    """A `TextVectorization` hands its hooks on to a lookup within it."""
    return getattr(part, "_lookup_layer", part)


def _require_same_meaning(part: _Part, config: Any) -> None:
    """Refuses a layer whose vocabulary or bins would differ from the file's.

    What a layer was made with is in the configuration, which only `load_model` applies.
    """
    group, value, _, assets = part
    if hooks.has_own_assets(value) and not assets and hooks.assets_of(value):
        raise InvalidArgumentError(f"has {value.name!r}, for which the file has no assets/{group}: {_USE_KERAS}")
    if hooks.is_lookup(value) and not assets:
        setting, own = "vocabulary", value.get_config().get("vocabulary")
        own = _settings({setting: own}, setting)[0]
    elif isinstance(value, keras.layers.Discretization):
        setting, own = "bin_boundaries", value.bin_boundaries
    else:
        return
    if _words(own) not in map(_words, _settings(config, setting)):
        cause = f"has {value.name!r}, whose {setting} is not that in the file's config.json"
        raise InvalidArgumentError(f"{cause}: make it with the same, or {_USE_KERAS}")


def _meanings(config: Any) -> Iterator[tuple[str, str, Any]]:
    """Each setting that gives weights their meaning, in order: its layer's name, its own, and its value."""
    if isinstance(config, dict) and isinstance(settings := config.get("config"), dict):
        for key in _MEANINGS.get(str(config.get("class_name")), ()):
            yield str(settings.get("name")), key, _settings({key: settings.get(key)}, key)[0]
    for _, item in structure.children(config) or ():
        yield from _meanings(item)


def _require_same_layers(model: Any, config: Any) -> None:
    """Compares the settings in `_MEANINGS` layer by layer, if both configurations have as many of them."""
    if not (theirs := list(_meanings(config))):
        return
    try:
        ours = list(_meanings(keras.saving.serialize_keras_object(model)))
    except (NotImplementedError, TypeError):  # a subclass need not have a configuration
        return
    for (name, key, own), (_, its_key, stored) in zip(ours, theirs, strict=True) if len(ours) == len(theirs) else ():
        if key == its_key and own is not None and stored is not None and _words(own) != _words(stored):
            cause = f"has {name!r}, whose {key} is not that in the file's config.json"
            raise InvalidArgumentError(f"{cause}: make it with the same, or {_USE_KERAS}")


class KerasFile:
    """A stored tree, paired with the parts of a Keras object."""

    def __init__(self, value: Any, stored: Tree) -> None:
        self._value, self._contents = value, stored.contents() if isinstance(stored, Archive) else None
        self._stores: dict[str, dict[str, str]] = {}
        for name in _names(stored):
            if found := _IN_A_GROUP.fullmatch(_usual(name)):
                self._stores.setdefault(found[1], {})[found[2]] = name
        assets = {_usual(name): data for name, data in self._contents.assets.items()} if self._contents else {}
        hooks.require_relative(assets)

        # Releases differ in which containers they enter, so an object that is reached twice goes where the file has it.
        paths = [*self._stores, *assets]
        groups = {path[: at + 1] for path in paths for at, sign in enumerate(path) if sign == "/"}
        places = {id(part): (group, part) for within in (None, groups) for group, part in _walk(value, "", {}, within)}
        self._parts = [
            _Part(group, part, self._stores.get(group, {}), self._below(group, assets, part))
            for group, part in places.values()
        ]
        taken = {part.group + name for part in self._parts for name in part.assets}
        self._spare_assets = sorted(assets.keys() - taken)

    @staticmethod
    def _below(group: str, assets: dict[str, bytes], part: Any) -> dict[str, bytes]:
        if not hasattr(part, "load_assets"):
            return {}
        return {name.removeprefix(group): data for name, data in assets.items() if name.startswith(group)}

    def unbuilt_optimizers(self) -> list[Any]:
        """Lists the optimizers that are not built, and for which the file has more variables than they have."""
        optimizers = [part for part in self._parts if isinstance(part.value, keras.Optimizer)]
        return [each for _, each, names, _ in optimizers if not each.built and len(names) > len(each.variables)]

    def template(self) -> dict[str, Any]:
        """Gives the template, by the file's names.

        It refuses an object that the file would leave with other assets or settings.
        """
        # Keras 2 stored metrics, which Keras 3 does not load. A model that is not compiled is loaded for serving.
        unwanted = ("metrics/",) if getattr(self._value, "optimizer", None) else ("metrics/", "optimizer/")
        wanted = {part.group for part in self._parts if not isinstance(part.value, keras.Metric)}
        spare = [names for group, names in self._stores.items() if group.startswith(unwanted) and group not in wanted]
        template: dict[str, Any] = {name: SKIPPED for names in spare for name in names.values()}
        for part in self._parts:
            template |= _targets(part)
            if self._contents:
                _require_same_meaning(part, self._contents.config)
        if self._contents:
            _require_same_layers(self._value, self._contents.config)
        return template

    def restore(self, state: dict[str, Any]) -> None:
        """Calls the hooks, once the variables of `template` are filled."""
        for _, value, names, assets in self._parts:
            store = {key: state.get(name) for key, name in names.items()}
            is_filled = all(isinstance(item, keras.Variable) for item in store.values())
            is_whole = all(item is not None for item in store.values())  # `strict` and `names` may leave some out
            if store and is_whole and not is_filled and hasattr(value, "load_own_variables"):
                value.load_own_variables({key: hooks.as_numpy(item) for key, item in store.items()})
            if assets:
                _give_assets(value, assets)
        if self._spare_assets:
            warn(f"left out the assets {some(self._spare_assets)}, for which into has no layer")


def _give_assets(part: Any, assets: dict[str, bytes]) -> None:
    lookup = _lookup_of(part)
    if hooks.is_lookup(lookup):
        lookup.input_vocabulary = None  # with which it would ignore the file's, and give the weights another meaning
    if hooks.has_idf_weights(lookup) and not hooks.has_own_assets(part):  # for which Keras 3.7's own hook fails
        lines = re.split(r"\r?\n", assets["vocabulary.txt"].decode())
        words = list(map(int, lines)) if isinstance(lookup, keras.layers.IntegerLookup) else lines
        hooks.set_vocabulary(lookup, words, lookup.idf_weights_const)
    else:
        hooks.give_assets(part, assets)
