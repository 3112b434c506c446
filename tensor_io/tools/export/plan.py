"""Settles which weights, configurations and side files an export writes. It changes nothing."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

from filesystems import internal as fs
from filesystems.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from filesystems.internal import Location, PathArg

from ...core.dtypes import DType
from ...core.notices import some
from ...core.tensors import Tensor
from ...formats.shared import model_folder
from ...formats.shared.model_folder import ADAPTER, ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, MODEL
from ...write.options import SaveOptions
from ...write.plan import plan_for
from .. import in_place
from ..changes import Cast, quantized_in
from ..convert import Conversion
from ..models import adapters, configs, inputs, merging, target, ties
from ..models.bases import local_base
from ..models.files import File
from ..models.model import Model, Weights
from ..models.source import open_base, shapes_of_named_base

ONTO_BASE = "that would change the adapter's base: export to another directory"


@dataclasses.dataclass
class _Output:
    """One file of weights, or one set."""

    weights: Weights
    conversion: Conversion
    tensors: dict[str, Tensor]
    extras: dict[str, Any] = dataclasses.field(default_factory=dict)


class ExportPlan:
    """What one export is to write. Call `plan_as_stored` or `plan_merged` to fill it in."""

    def __init__(self, model: Model, folder: Location, options: SaveOptions, dtype: DType | None) -> None:
        self.model, self.folder, self.options, self._dtype = model, folder, options, dtype
        self.present = target.files_in(folder)  # the folder's files
        self.outputs: dict[str, _Output] = {}  # the weights to write, by file
        self.left_out = dict(model.left_out)  # each with the reason, for the report
        self.sources = [model.source.reader]  # all that it reads from
        self.is_in_own_directory = bool(model.directory and fs.is_same(model.directory, folder))
        self.is_merge = False
        self.files = {} if self.is_in_own_directory else dict(model.files)  # the side files to write

    def leave_out(self, names: list[str], why: str) -> None:
        """Drops these side files from the export, and notes why for the report."""
        self.left_out |= {name: why for name in names if self.files.pop(name, None)}

    def plan_as_stored(self) -> None:
        """Plans the base, the adapter or both as the source has them, each with its configuration."""
        model = self.model
        if not (model.base or model.adapter):
            return self._require_only_files()
        # Without its configuration, a base beside an adapter is of no use; with that, `from_pretrained` looks for it.
        has_base = model.base and (not model.adapter or CONFIG in model.files)
        if model.head and not has_base:
            model.add_head(shapes_of_named_base(model))
        if model.base and has_base:
            if model.adapter and (model.is_merged or model.adapter_config.get("layer_replication")):
                cause = "PEFT has merged the adapter into this base, or replicated its layers, and would do so again"
                raise FailedPreconditionError(f"{cause}: save it without {CONFIG}, which exports the adapter alone")
            self._add(MODEL, model.base, self._casts(model.base))
            config = self._planned_config()
            if (model.recorded_config or CONFIG in model.files) and GENERATION_CONFIG not in model.files:
                self._use_generation_settings(model.recorded_files, model.recorded_config or config or {})
            is_recorded = model.recorded_config and (config or CONFIG not in model.files)
            self._finish_model(model.own_config() if is_recorded else config, follows_weights=not model.is_a_folder)
        if model.adapter:
            output = self._add(ADAPTER, model.adapter, self._casts(model.adapter))
            options = model.adapter_config
            if has_base and model.is_attached and adapters.changes_base(options):  # that has been done
                options = options | {"init_lora_weights": True}
            if options != model.config(ADAPTER_CONFIG):
                self.files[ADAPTER_CONFIG] = File.holding(configs.encode(options))
            if not has_base:
                output.extras = model.adapter_extras()
                self.leave_out([CONFIG], "from_pretrained would look for the base beside it")

    def _require_only_files(self) -> None:
        if not self.files:
            raise InvalidArgumentError("it holds neither tensors nor side files")
        if self._dtype or self.options.max_shard_size:
            raise InvalidArgumentError(
                f"it has no weights that can be read, to cast or shard, in {some(list(self.files))}"
            )

    def plan_merged(self, given: PathArg | Location | None, opened: contextlib.ExitStack) -> None:
        """Plans one whole model, with the adapter folded into its base. `given` is the caller's `base`."""
        model, self.is_merge = self.model, True
        if not model.adapter:
            raise InvalidArgumentError("it has no adapter to merge")
        base = model if model.base and not given else None
        merging.require_plain_lora(model.adapter_config, is_attached=bool(base and model.is_attached))
        if base and model.is_merged:
            cause = "PEFT had merged the adapter into this base when it was saved"
            raise FailedPreconditionError(f"{cause}: give the original with base=")
        if base is None:
            base = open_base(model, given, opened)
        else:
            self._take_named_bases_files(opened)
        assert base.base is not None
        if base is not model:
            if in_place.replaces(plan_for(self.folder.child(MODEL), self.options), base.source.reader):
                raise FailedPreconditionError(ONTO_BASE)
            self._take_files_of(base)
        self.files.pop(ADAPTER_CONFIG, None)
        self.leave_out(list(filter(model_folder.is_training_state, self.files)), "it belongs to the adapter's training")
        self.leave_out(["README.md"], "it is the card of the adapter or the base")
        config = model.config_on(base, is_given=bool(given)) or self._planned_config()
        if GENERATION_CONFIG not in model.files and (noted := model.generation_files(base, bool(given))) is not None:
            self.files.pop(GENERATION_CONFIG, None)  # the base's, which the model that was saved may have left behind
            self._use_generation_settings(noted, config or {})
        elif GENERATION_CONFIG not in self.files:
            self._use_generation_settings({}, config or {})
        if quantized_in(base.base.view) or (config or {}).get("quantization_config"):
            raise FailedPreconditionError(
                "the base is quantized, and so cannot take a merge: give it in floats, with base="
            )
        output, casts = self._add(MODEL, base.base, []), self._casts(base.base)
        adapter = self._output(ADAPTER, model.adapter, []).tensors
        output.tensors, config = merging.merge(
            output.tensors, adapter, model.adapter_config, config, self._dtype, base.own_config()
        )
        model.require_head({name: tensor.shape for name, tensor in output.tensors.items()})
        for cast in casts:
            output.tensors = {name: cast.apply(name, tensor) for name, tensor in output.tensors.items()}
        self._finish_model(config, follows_weights=not base.is_a_folder)

    def _use_generation_settings(self, noted: dict[str, File], config: configs.Config) -> None:
        """Plans the model's generation settings, or checks those that the folder has.

        `noted` has the file for those that the model had, or none for the usual ones.
        """
        if GENERATION_CONFIG not in self.present or (noted and self.is_merge):  # which would replace it by its base's
            self.files |= noted
        else:
            target.require_same_generation(self.folder, noted.get(GENERATION_CONFIG), config)

    def _take_named_bases_files(self, opened: contextlib.ExitStack) -> None:
        """Takes the side files of the adapter's named base, for a source that has the base's weights itself.

        A source that also has the configuration can do without them.
        """
        model = self.model
        named = local_base(model.adapter_config)
        is_itself = named and model.directory and fs.is_same(named, model.directory)
        if is_itself or not model.adapter_config.get("base_model_name_or_path"):
            return
        try:
            self._take_files_of(open_base(model, None, opened))
        except (FailedPreconditionError, NotFoundError) as error:
            if not model.own_config():
                raise
            self.left_out["the base's tokenizer"] = error.message

    def _take_files_of(self, base: Model) -> None:
        """Takes a base's side files, since an adapter's folder may lack the configuration and the tokenizer."""
        self.sources.append(base.source.reader)
        self.files = inputs.beneath(self.files, base.recorded_files | base.files) | self.files

    def _casts(self, weights: Weights) -> list[Cast]:
        return [Cast(weights.view, self._dtype)] if self._dtype else []

    def _output(self, name: str, weights: Weights, casts: list[Cast]) -> _Output:
        files = weights.whole.files
        shards = [files.size(each) for each in files.weights if each.startswith(("model-", "pytorch_model-"))]
        # PEFT reads no index. A step keeps the size of its shards.
        limit = None if name == ADAPTER else self.options.max_shard_size or max(shards, default=None)
        plan = plan_for(self.folder.child(name), dataclasses.replace(self.options, max_shard_size=limit))
        conversion = Conversion(weights.whole, weights.subtree, plan, weights.names, tensors_only=True)
        self.sources.append(weights.whole.reader)
        return _Output(weights, conversion, {tensor.name: tensor for tensor in conversion.tensors(casts)})

    def _add(self, name: str, weights: Weights, casts: list[Cast]) -> _Output:
        output = self.outputs[name] = self._output(name, weights, casts)
        if in_place.replaces(output.conversion.plan, weights.whole.reader):
            self._require_nothing_lost(weights)
            output.conversion.replace(weights.whole, None)
        return output

    def _require_nothing_lost(self, weights: Weights) -> None:
        """Refuses an export onto its own source if that has more than the model's tensors, which alone would remain."""
        whole, subtree, view, _ = weights
        is_chosen = subtree is not None and self.model.is_chosen
        tensors = set(view.keys.values())
        outside = [] if is_chosen else [name for name, key in whole.keys.items() if key not in tensors]
        values = (view if is_chosen else whole).plain_values()
        shared = ["its adapter or its base"] if self.model.is_attached else []
        in_place.require_none([*outside, *values, *whole.files, *shared], "export to another directory")

    def _planned_config(self) -> configs.Config | None:
        """Gives the configuration that `from_pretrained` would read, as things stand. None also if it is no JSON."""
        if CONFIG not in self.files:
            return target.config_in(self.folder) if CONFIG in self.present else None
        with contextlib.suppress(InvalidArgumentError):
            return configs.parse(CONFIG, self.files[CONFIG].read())
        return None

    def _finish_model(self, config: configs.Config | None, follows_weights: bool) -> None:
        """Makes the configuration and the weights agree."""
        if config is None:
            return
        tensors = self.outputs[MODEL].tensors
        if configs.is_tied(config):
            for name, other in ties.repeats(tensors).items():
                del tensors[name]
                self.left_out[name] = f"it is tied to {other}"
        if self._dtype or follows_weights:
            config = configs.with_dtype(config, configs.main_dtype(each[1:3] for each in tensors.values()))
        config = {key: value for key, value in config.items() if key != "transformers_weights"}  # which names a file
        if config != self._planned_config():
            self.files[CONFIG] = File.holding(configs.encode(config))
