"""Describes a model as a source has it: its weights, its adapter, and the configuration that goes with them."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from filesystems.errors import InvalidArgumentError
from filesystems.internal import Location

from ...core.boxes import Shape
from ...core.notices import some
from ...formats.shared.model_folder import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, has_tokenizer
from ...formats.shared.reader import Spec
from ...frameworks import hugging_face
from ...read.catalog import Catalog
from . import adapters, configs
from .configs import Config
from .files import File

_OF_THE_TASK = ("architectures", "id2label", "label2id", "problem_type")  # in a configuration
_SAVE_THE_REST = "export a save of the model itself, or train with those in modules_to_save"


class Weights(NamedTuple):
    """Some of an open checkpoint's tensors."""

    whole: Catalog
    subtree: str | None
    view: Catalog  # of that subtree
    names: dict[str, str]  # for each tensor's name in the view, the one in a folder

    def specs(self) -> dict[str, Spec]:
        """Gives each tensor's spec, by its name in a folder."""
        return {new: self.view.spec(old) for old, new in self.names.items()}

    def shapes(self) -> dict[str, Shape]:
        """Gives each tensor's shape, by its name in a folder."""
        return {name: spec.shape for name, spec in self.specs().items()}


@dataclasses.dataclass
class Model:
    """A model in an open source. It has a `base`, an `adapter` or both, unless the source has only side files."""

    source: Catalog
    files: dict[str, File]  # without the weights
    base: Weights | None = None
    adapter: Weights | None = None
    adapter_config: Config = dataclasses.field(default_factory=dict)
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)  # files, and why
    directory: Location | None = None  # if the files lie in one
    # Its configuration was written with these very weights. One that was given with `files=` may be the base model's.
    is_a_folder: bool = False
    is_chosen: bool = False  # by a `subtree` of the caller's
    is_attached: bool = False  # the base is as PEFT held it, with the adapter on it
    is_merged: bool = False  # and that has been added into its weights
    config_at_target: Config = dataclasses.field(default_factory=dict)  # the one that an export's folder has
    resized: Collection[str] = ()  # as in `adapters.Split`
    head: dict[str, str] = dataclasses.field(default_factory=dict)  # `adapters.frozen_head`, by the view's names
    recorded_config: Config | None = None  # the one that the model had when it was saved
    recorded_files: dict[str, File] = dataclasses.field(default_factory=dict)  # which go with that, for a whole model

    @property
    def name(self) -> str:
        """Its name as transformers and PEFT give it, so that an adapter which is trained on it finds it again."""
        place = str(self.directory or self.source.path)
        on_hub = re.fullmatch(r"hf://(?:models/)?([^/@]+/[^/@]+)/?", place)
        return on_hub[1] if on_hub else place

    def config(self, name: str = CONFIG) -> Config | None:
        """Parses one of its JSON files, by default config.json. Gives None if it lacks that file."""
        return configs.parse(name, self.files[name].read()) if name in self.files else None

    def own_config(self) -> Config | None:
        """Gives its config.json updated with the recorded values, or whichever of the two it has."""
        given, recorded = self.config(), self.recorded_config
        if given and recorded:
            return configs.as_saved(given, recorded)
        return recorded if given is None else given

    def config_on(self, base: Model, is_given: bool) -> Config | None:
        """Gives the configuration for this adapter on a base.

        A base that the caller has given may be unlike its own.
        """
        own, theirs = self.own_config(), base.own_config()
        if not own and (noted := self._trained_in):
            is_given |= not self._names_its_base() or bool(self.adapter_config.get("layer_replication"))
            own = configs.stored_as(noted["config"], theirs) if theirs else noted["config"]
        if not (is_given and own and theirs):
            return own or theirs
        config = theirs | {key: own[key] for key in _OF_THE_TASK if key in own}
        # A decoder classifies a text by its last token that is no padding, so there the id belongs to the task.
        is_own = configs.classifies_texts(own, self.adapter_config) or configs.padding(theirs) is None
        is_known = "pad_token_id" in own or configs.padding(own) is not None
        return configs.with_padding(config, configs.padding(own)) if is_own and is_known else config

    def generation_files(self, base: Model, is_given: bool) -> dict[str, File] | None:
        """Gives this adapter's generation settings as a file: no file for the usual ones, and None for its base's."""
        if GENERATION_CONFIG in self.files:
            return {GENERATION_CONFIG: self.files[GENERATION_CONFIG]}
        if self.recorded_config:
            own = self.recorded_files
        elif "generation_config" in self._trained_in:
            noted, is_given = self._trained_in["generation_config"], is_given or not self._names_its_base()
            own = _as_generation_file(noted) if isinstance(noted, dict) else {}
        else:
            return None
        if not is_given:
            return own
        if not has_tokenizer(self.files):
            return None
        # A base that the caller has given keeps its settings, and also stops where the tokenizer that is served ends.
        trained = _generation_in(own, self.recorded_config or self._trained_in["config"])
        theirs = _generation_in(base.recorded_files | base.files, base.own_config() or {})
        stops = list(dict.fromkeys(configs.stop_tokens(trained) + configs.stop_tokens(theirs)))
        if set(stops) == set(configs.stop_tokens(theirs)):
            return None
        return _as_generation_file(theirs | {"eos_token_id": stops})

    @property
    def _trained_in(self) -> hugging_face.Record:
        return hugging_face.trained_in(self.adapter.whole.model_records(None)) if self.adapter else {}

    def _names_its_base(self) -> bool:
        """Whether the adapter's configuration, which may have been edited, names the base that was noted."""
        return self._trained_in.get("base") == hugging_face.base_of(self.adapter_config)

    def adapter_extras(self) -> dict[str, Any]:
        """Gives the extras for this adapter's file, for when it has no base beside it."""
        with contextlib.suppress(InvalidArgumentError):  # a file that is no JSON
            if config := self.own_config():
                noted = self._trained_in | {"config": config}
                if self.recorded_config and GENERATION_CONFIG not in self.files:
                    file = self.recorded_files.get(GENERATION_CONFIG)
                    noted["generation_config"] = file and configs.parse(GENERATION_CONFIG, file.read())
                return hugging_face.extras_of_adapter(self.adapter_config, noted)
        return {hugging_face.KEY: {"": {hugging_face.TRAINED_IN: noted}}} if (noted := self._trained_in) else {}

    def add_head(self, base: Mapping[str, Shape]) -> None:
        """Gives the adapter what a base with these tensors lacks of the frozen head. That began as random values."""
        if self.adapter:
            spec = self.adapter.view.spec
            lacking = {
                old: new for old, new in self.head.items() if not adapters.is_supplied(new, spec(old).shape, base)
            }
            self.adapter = self.adapter._replace(names=self.adapter.names | lacking)

    def noted_names(self, key: str) -> list[str]:
        """Gives the base's parameters that a Trainer's step has noted under this key."""
        return [adapters.in_base(name) for name in self._trained_in.get(key, ()) if not adapters.is_unused(name)]

    def require_what_was_trained(self) -> None:
        """Refuses an adapter that lacks weights of the base that were unfrozen by hand. PEFT does not save those."""
        kept = set(map(adapters.in_base, self.adapter.names.values() if self.adapter else ()))
        if lost := [name for name in self.noted_names("changed") if name not in kept]:
            cause = f"{some(lost)} of the base were trained too, and PEFT did not save them"
            raise InvalidArgumentError(f"{cause}: {_SAVE_THE_REST}")

    def require_head(self, merged: Mapping[str, Shape]) -> None:
        """Refuses a merged model that lacks a frozen part of the head that it was trained with.

        PEFT does not save those parts, which began as random values if the base lacks them too.
        """
        head = (name for name in self.noted_names("head") if name not in merged)
        if lost := [name for name in head if not adapters.is_supplied(name, (), merged)]:
            cause = f"it was trained with {some(lost)}, which neither the adapter nor the base has"
            raise InvalidArgumentError(f"{cause}: {_SAVE_THE_REST}")

    def adapter_names(self) -> list[str]:
        """Gives the names of the adapters in its files. PEFT puts any but the default into a subfolder."""
        inner = (name.removesuffix(f"/{ADAPTER_CONFIG}") for name in self.files if name.endswith(f"/{ADAPTER_CONFIG}"))
        in_subfolders = [name for name in inner if "/" not in name]
        return ["default", *in_subfolders] if self.adapter else in_subfolders


def _as_generation_file(settings: Config) -> dict[str, File]:
    return {GENERATION_CONFIG: File.holding(configs.encode(settings))}


def _generation_in(files: Mapping[str, File], config: Config) -> Config:
    file = files.get(GENERATION_CONFIG)
    return configs.parse(GENERATION_CONFIG, file.read()) if file else configs.usual_generation(config)
