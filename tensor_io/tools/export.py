"""Implements `export`, which plans a model's folder from what `models.source` finds, checks it, and writes it."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from typing import Any

from filesystems import internal as fs
from filesystems.errors import AlreadyExistsError, FailedPreconditionError, InvalidArgumentError, NotFoundError
from filesystems.internal import Location, PathArg, Progress, locate_expanded, reporting, require_meant, rereading

from ..core import casting
from ..core.dtypes import DType
from ..core.notices import some, warn
from ..core.tensors import Tensor
from ..formats.shared import model_folder
from ..formats.shared.model_folder import ADAPTER, ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, MODEL
from ..frameworks import hugging_face
from ..read import views
from ..read.views import Rename
from ..storage import records
from ..storage.resolve import on_one_commit
from ..write.options import SaveOptions, Size
from ..write.plan import plan_for
from . import in_place
from .changes import Cast, quantized_in
from .convert import Conversion, ConvertReport
from .models import adapters, configs, inputs, merging, target, ties
from .models import files as model_files
from .models.bases import local_base
from .models.files import File
from .models.model import Model, Weights
from .models.source import (
    Step,
    choose_adapter,
    open_base,
    open_model,
    require_step,
    shapes_of_named_base,
)

_ONTO_BASE = "that would change the adapter's base: export to another directory"


def export(
    source: PathArg,
    directory: PathArg,
    *,
    step: Step = None,
    subtree: str | None = None,
    rename: Rename = None,
    dtype: Any = None,
    weights_only: bool = False,
    adapter: str | None = None,
    merge_adapter: bool = False,
    base: PathArg | None = None,
    max_shard_size: Size = None,
    overwrite: bool = True,
    progress: Progress = None,
) -> ConvertReport:
    """Writes a folder for `from_pretrained` or for PEFT, from a run, a checkpoint or a model's directory.

    It has the weights as safetensors, and the side files. It refuses a folder in which files of an earlier model would
    change what it gives. The options that are not listed here are as for `convert`.

    Args:
        step: of a run: a number, "best" or "latest".
        subtree: the model's branch. By default a training state gives its "model" or its "state_dict".
        dtype: the type for all floats, which the configuration then names too.
        weights_only: leaves out the files that only serve to resume training, such as the optimizer's.
        adapter: the name of one of several. By default a PEFT model gives its active one.
        merge_adapter: folds a plain LoRA adapter into its base, and so gives a whole model.
        base: that base, if it is not in the source, and not where the adapter's configuration says.
    """
    folder = locate_expanded(directory).absolute()
    with reporting("export", locate_expanded(source), folder):
        require_meant(directory)
        require_step(step)
        views.require_rename(rename)
        if base is not None and not merge_adapter:
            raise InvalidArgumentError("base is the model to merge into, so it needs merge_adapter")
        cast_to = None if dtype is None else casting.float_type(dtype, "dtype")
        options = SaveOptions(overwrite=overwrite, max_shard_size=max_shard_size, progress=progress)
        plan_for(folder.child(MODEL), options)  # which refuses a bad option before anything is read

    def attempt() -> ConvertReport:
        with contextlib.ExitStack() as opened:
            with reporting("export", locate_expanded(source), folder):
                own, given = on_one_commit([source, base]) if base else (source, None)
                model = open_model(own, opened, step, subtree, rename, adapter, target.config_in(folder))
                has_only_a_named_one = len(model.adapter_names()) == 1 and not (model.base or model.adapter)
                if merge_adapter or (has_only_a_named_one and (cast_to or weights_only)):
                    choose_adapter(model, None, opened)
                job = _Export(model, folder, options, cast_to)
                if weights_only:
                    job.leave_out(list(filter(model_folder.is_training_state, job.files)), "it only serves to resume")
                if merge_adapter:
                    job.plan_merged(given, opened)
                else:
                    job.plan_as_stored()
                job.require_room()
            return job.write()

    return rereading(attempt)


@dataclasses.dataclass
class _Output:
    """One file of weights, or one set."""

    weights: Weights
    conversion: Conversion
    tensors: dict[str, Tensor]
    extras: dict[str, Any] = dataclasses.field(default_factory=dict)


class _Export:
    """One export. A `plan_` method settles what to write, `require_room` checks the folder, and `write` writes."""

    def __init__(self, model: Model, folder: Location, options: SaveOptions, dtype: DType | None) -> None:
        self._model, self._folder, self._options, self._dtype = model, folder, options, dtype
        self._present = target.files_in(folder)
        self._outputs: dict[str, _Output] = {}
        self._left_out = dict(model.left_out)
        self._sources = [model.source.reader]
        self._is_in_own_directory = bool(model.directory and fs.is_same(model.directory, folder))
        self._is_merge = False
        self.files = {} if self._is_in_own_directory else dict(model.files)

    def leave_out(self, names: list[str], why: str) -> None:
        """Drops these side files from the export, and notes why for the report."""
        self._left_out |= {name: why for name in names if self.files.pop(name, None)}

    # Planning

    def plan_as_stored(self) -> None:
        """Plans the base, the adapter or both as the source has them, each with its configuration."""
        model = self._model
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
        if self._dtype or self._options.max_shard_size:
            raise InvalidArgumentError(
                f"it has no weights that can be read, to cast or shard, in {some(list(self.files))}"
            )

    def plan_merged(self, given: PathArg | Location | None, opened: contextlib.ExitStack) -> None:
        """Plans one whole model, with the adapter folded into its base. `given` is the caller's `base`."""
        model, self._is_merge = self._model, True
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
            if in_place.replaces(plan_for(self._folder.child(MODEL), self._options), base.source.reader):
                raise FailedPreconditionError(_ONTO_BASE)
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
        if GENERATION_CONFIG not in self._present or (noted and self._is_merge):  # which would replace it by its base's
            self.files |= noted
        else:
            target.require_same_generation(self._folder, noted.get(GENERATION_CONFIG), config)

    def _take_named_bases_files(self, opened: contextlib.ExitStack) -> None:
        """Takes the side files of the adapter's named base, for a source that has the base's weights itself.

        A source that also has the configuration can do without them.
        """
        model = self._model
        named = local_base(model.adapter_config)
        is_itself = named and model.directory and fs.is_same(named, model.directory)
        if is_itself or not model.adapter_config.get("base_model_name_or_path"):
            return
        try:
            self._take_files_of(open_base(model, None, opened))
        except (FailedPreconditionError, NotFoundError) as error:
            if not model.own_config():
                raise
            self._left_out["the base's tokenizer"] = error.message

    def _take_files_of(self, base: Model) -> None:
        """Takes a base's side files, since an adapter's folder may lack the configuration and the tokenizer."""
        self._sources.append(base.source.reader)
        self.files = inputs.beneath(self.files, base.recorded_files | base.files) | self.files

    def _casts(self, weights: Weights) -> list[Cast]:
        return [Cast(weights.view, self._dtype)] if self._dtype else []

    def _output(self, name: str, weights: Weights, casts: list[Cast]) -> _Output:
        files = weights.whole.files
        shards = [files.size(each) for each in files.weights if each.startswith(("model-", "pytorch_model-"))]
        # PEFT reads no index. A step keeps the size of its shards.
        limit = None if name == ADAPTER else self._options.max_shard_size or max(shards, default=None)
        plan = plan_for(self._folder.child(name), dataclasses.replace(self._options, max_shard_size=limit))
        conversion = Conversion(weights.whole, weights.subtree, plan, weights.names, tensors_only=True)
        self._sources.append(weights.whole.reader)
        return _Output(weights, conversion, {tensor.name: tensor for tensor in conversion.tensors(casts)})

    def _add(self, name: str, weights: Weights, casts: list[Cast]) -> _Output:
        output = self._outputs[name] = self._output(name, weights, casts)
        if in_place.replaces(output.conversion.plan, weights.whole.reader):
            self._require_nothing_lost(weights)
            output.conversion.replace(weights.whole, None)
        return output

    def _require_nothing_lost(self, weights: Weights) -> None:
        """Refuses an export onto its own source if that has more than the model's tensors, which alone would remain."""
        whole, subtree, view, _ = weights
        is_chosen = subtree is not None and self._model.is_chosen
        tensors = set(view.keys.values())
        outside = [] if is_chosen else [name for name, key in whole.keys.items() if key not in tensors]
        values = (view if is_chosen else whole).plain_values()
        shared = ["its adapter or its base"] if self._model.is_attached else []
        in_place.require_none([*outside, *values, *whole.files, *shared], "export to another directory")

    def _planned_config(self) -> configs.Config | None:
        """Gives the configuration that `from_pretrained` would read, as things stand. None also if it is no JSON."""
        if CONFIG not in self.files:
            return target.config_in(self._folder) if CONFIG in self._present else None
        with contextlib.suppress(InvalidArgumentError):
            return configs.parse(CONFIG, self.files[CONFIG].read())
        return None

    def _finish_model(self, config: configs.Config | None, follows_weights: bool) -> None:
        """Makes the configuration and the weights agree."""
        if config is None:
            return
        tensors = self._outputs[MODEL].tensors
        if configs.is_tied(config):
            for name, other in ties.repeats(tensors).items():
                del tensors[name]
                self._left_out[name] = f"it is tied to {other}"
        if self._dtype or follows_weights:
            config = configs.with_dtype(config, configs.main_dtype(each[1:3] for each in tensors.values()))
        config = {key: value for key, value in config.items() if key != "transformers_weights"}  # which names a file
        if config != self._planned_config():
            self.files[CONFIG] = File.holding(configs.encode(config))

    # Writing

    def require_room(self) -> None:
        """Refuses a folder where the export would harm its source or its base, or mix with an earlier model."""
        folder, base = self._folder, local_base(self._model.adapter_config)
        if base and not (self._is_in_own_directory and not self._is_merge) and fs.is_same(base, folder):
            raise FailedPreconditionError(_ONTO_BASE)
        adapter = self._model.adapter
        if self._is_in_own_directory and adapter and not fs.is_same(adapter.whole.reader.location.parent, folder):
            raise FailedPreconditionError("that would replace its default adapter: export to another directory")
        if not self._options.overwrite:
            taken = [name for name in self.files if fs.find(model_files.below(folder, name))]
            taken += [file for name in self._outputs for file in records.candidates(name) if file in self._present]
            if taken:
                raise AlreadyExistsError(f"the directory has {some(taken)} already")
        for reader in {id(each): each for each in self._sources}.values():
            for name in self.files:
                in_place.require_apart(model_files.below(folder, name), reader)
        kept = self._model.files.keys() if self._is_in_own_directory and not self._is_merge else set()
        target.require_nothing_in_the_way(folder, self._present - kept, self.files, self._outputs)
        extras = self._outputs[ADAPTER].extras if ADAPTER in self._outputs else {}
        if noted := hugging_face.trained_in(hugging_face.records_within(extras, None)):
            target.require_same_tokens(folder, self._present - kept - self.files.keys(), noted["config"])

    def write(self) -> ConvertReport:
        """Writes what was planned, and gives the report.

        The weights go first, and what only serves training goes last.
        """
        names = sorted(self.files, key=model_folder.is_training_state)
        if self._outputs:
            # Reading a side file verifies it. That comes first, so that damage leaves no new weights beside old files.
            for name in names:
                if not model_folder.is_training_state(name):
                    collections.deque(self.files[name].chunks(), maxlen=0)
        reports = [
            output.conversion.write(list(output.tensors.values()), output.extras) for output in self._outputs.values()
        ]
        files = model_files.write({name: self.files[name] for name in names}, self._folder, self._options.overwrite)
        if replaced := [name for name in self._model.left_out if name in self._model.source.files]:
            warn(
                f"{self._model.source.path}: left out the side files {some(replaced)}, whose place its own tensors take"
            )
        lacking = [each.left_out for each in reports] or [
            dict.fromkeys(self._model.source.plain_values(), "a plain value")
        ]
        stored = {name for output in self._outputs.values() for name in output.weights.names}
        stored.update(self._model.adapter.names if self._model.adapter else ())  # which a merge has taken in
        return ConvertReport(
            [name for each in reports for name in each.written],
            {name: why for each in lacking for name, why in each.items() if name not in stored} | self._left_out,
            [],
            [*map(str, files), *(file for each in reports for file in each.files)],
        )
