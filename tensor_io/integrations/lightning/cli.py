"""Makes LightningCLI's `--ckpt_path` work with the plugin's files.

Before it makes the Trainer, and so the plugin, LightningCLI reads that file's hyperparameters with `torch.load`. It has
no hook for that, so its method is wrapped. For one of the plugin's files, it is shown a small file of torch's with the
same hyperparameters. Any other path reaches it untouched.
"""

from __future__ import annotations

import argparse
import enum
import functools
import os
import sys
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import torch

from filesystems.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError, UnimplementedError
from filesystems.internal import described, locate_expanded

from ...core.notices import some
from ...storage import records
from . import hyperparameters

_KEY = "hyper_parameters"


def adapt(cli_class: Any, register_types: Callable[[], None]) -> None:
    """Wraps the class's `_parse_ckpt_path`, unless that is done, or Lightning is too old to have it.

    `register_types` is called before each read of one of our files.
    """
    original = vars(cli_class).get("_parse_ckpt_path")
    if original is None or hasattr(original, "reads_safetensors"):
        return

    @functools.wraps(original)
    def parse_ckpt_path(cli: Any) -> None:
        command = cli.config.get("subcommand")
        path = command and cli.config[command].get("ckpt_path")
        if path and _is_ours(str(path)):
            register_types()
            _parse_with(original, cli, command, path)
        else:
            original(cli)

    vars(parse_ckpt_path)["reads_safetensors"] = True
    cli_class._parse_ckpt_path = parse_ckpt_path


def _is_ours(path: str) -> bool:
    """Whether it is in a format that tensorenv writes, as after `convert` or `average` too."""
    try:
        reader = records.open_named(locate_expanded(path), native_only=True)
    except (NotFoundError, FailedPreconditionError, InvalidArgumentError, UnimplementedError):
        return False  # it may be torch's, or in a store that only Lightning knows
    if reader:
        reader.close()
    return reader is not None  # else it may be "best" or "last", or a directory


def _parse_with(original: Callable[[Any], None], cli: Any, command: str, path: Any) -> None:
    """Runs LightningCLI's own method on a temporary file that has the checkpoint's hyperparameters."""
    stored, left_out = hyperparameters.stored_by_plugin(str(path), _KEY)
    model, defaults = cli.config[command].get("model") or {}, _defaults(cli, command) if left_out else {}
    options = {name: f"init_args.{name}" if "class_path" in model else name for name in left_out}
    given = {option: model[option] for option in options.values() if option in model}  # a link's target has no option
    if lacking := [
        name for name, option in options.items() if option in given and given[option] == defaults.get(option)
    ]:
        cause = f"the hyperparameters {some(lacking)} could not be stored"
        advice = "give them as options of --model, or use load_from_checkpoint"
        raise described(InvalidArgumentError(f"{cause}: {advice}"), "load", locate_expanded(str(path)))
    with tempfile.TemporaryDirectory() as directory:
        cli.config[command]["ckpt_path"] = stand_in = os.path.join(directory, "hyperparameters.ckpt")
        torch.save({_KEY: _as_options(stored)}, stand_in)
        try:
            original(cli)
        finally:
            cli.config[command]["ckpt_path"] = path
    for option, value in given.items():  # which parsing a subclass's arguments again has reset
        cli.config[command]["model"][option] = value


def _defaults(cli: Any, command: str) -> Any:
    """The options that the model would have if the user gave none."""
    parser, model = cli._parser(command), cli.config[command].get("model") or {}
    if "class_path" in model:
        return parser.parse_args([f"--model={model['class_path']}"], _skip_validation=True)["model"]
    return parser.get_defaults().get("model") or {}


def _as_options(value: Any) -> Any:
    """Gives a value as a configuration file would spell it, since `torch.load` takes no other classes here."""
    if (omegaconf := sys.modules.get("omegaconf")) and omegaconf.OmegaConf.is_config(value):
        value = omegaconf.OmegaConf.to_container(value, resolve=True)
    if isinstance(value, Mapping | argparse.Namespace):
        items = value if isinstance(value, Mapping) else vars(value)
        return {key: _as_options(item) for key, item in items.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_as_options, value))
    if isinstance(value, enum.Enum):
        return value.name
    return os.fspath(value) if isinstance(value, os.PathLike) else value
