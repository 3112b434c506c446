"""Implements `tensorenv convert` and `tensorenv export`, over the library's calls of those names."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
from collections.abc import Callable
from typing import Any

import click

from filesystems.internal import locate_expanded

from .. import formats
from ..read import views
from ..read.catalog import Catalog, Names
from ..tools.convert import convert as convert_checkpoint
from ..tools.export import export as export_model
from . import options, output


def _renamed(rules: list[tuple[re.Pattern[str], str]], name: str) -> str:
    for old, new in rules:
        name = old.sub(new, name)
    return name


def _rules(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> Callable[[str], str]:
    """Parses the values of --rename into one function from an old name to a new one."""
    rules = []
    for text in texts:
        old, equals, new = text.rpartition("=")
        try:
            if not equals:
                raise re.error("it has no =")
            options.pattern(old).sub(new, "")
        except (re.error, IndexError) as error:
            raise click.BadParameter(f"{text!r} is not REGEX=REPLACEMENT: {error}") from error
        rules.append((options.pattern(old), new))
    return functools.partial(_renamed, rules)


def _writing_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that `convert` and `export` share."""
    shared = (
        click.option(
            "--rename", multiple=True, metavar="REGEX=NEW", callback=_rules, help="Rewrite names; rules apply in order."
        ),
        click.option("--dtype", "--cast", metavar="TYPE", help="Cast floats, to float16, bfloat16, float32 and so on."),
        click.option(
            "--max-shard-size", "--shard-size", metavar="SIZE", callback=options.size, help="Such as 500MB, 2GiB or 2g."
        ),
    )
    return functools.reduce(lambda wrapped, option: option(wrapped), reversed(shared), command)


@click.command()
@click.argument("source")
@click.argument("target")
@click.option("--format", type=click.Choice(list(formats.WRITABLE)), help="By default, TARGET's suffix decides.")
@click.option("--subtree", metavar="NAME", help="Take one branch for the whole.")
@options.name_filter
@_writing_options
@click.option(
    "--cast-filter", "cast_names", multiple=True, metavar="REGEX", callback=options.patterns, help="Cast only these."
)
@click.option("--compress", is_flag=True, help="Deflate an npz.")
@options.plain_names
@click.option("--no-optimizer-slots", is_flag=True, help="Like --plain-names, without the optimizer's slot variables.")
@options.force
@options.as_json
@options.storage
def convert(
    source: str,
    target: str,
    names: Names,
    plain_names: bool,
    no_optimizer_slots: bool,
    force: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Write a checkpoint in another format or to another store.

    Every tensor is verified on the way.

    \b
    Examples:
      tensorenv convert saved_model/ model.safetensors --no-optimizer-slots
      tensorenv convert run/ s3://bucket/model.safetensors --dtype bfloat16 --max-shard-size 2GB
      tensorenv convert run/ckpt-200 half --dtype bfloat16 --cast-filter '^model/'
      tensorenv convert model.safetensors encoder.npz --filter '^encoder' --rename '^encoder\\.='
    """
    plain: dict[str, Any] = {
        "plain_names": plain_names or no_optimizer_slots,
        "optimizer_slots": not no_optimizer_slots,
    }
    if settings["cast_names"] and not settings["dtype"]:
        raise click.UsageError("--cast-filter limits a cast, so it needs --dtype")
    for flag, selection in (("--filter", names), ("--cast-filter", settings["cast_names"])):
        if selection:
            with Catalog(source, **plain) as catalog:
                if not views.below(catalog, settings["subtree"]).select(selection):
                    raise click.UsageError(f"{flag} matches no tensor; `tensorenv inspect {catalog.path}` lists them")
    with output.progress_bar("converting") as bar:
        report = convert_checkpoint(source, target, names=names, overwrite=force, progress=bar, **plain | settings)
    if as_json:
        return output.print_json(dataclasses.asdict(report))
    left_out = f", and left out {len(report.left_out):,} (--json lists them)" if report.left_out else ""
    *shards, record = report.files
    names_of_shards = list(map(os.path.basename, shards))
    beside = f" and {' ... '.join(dict.fromkeys(names_of_shards[:1] + names_of_shards[-1:]))}" if shards else ""
    output.say(f"wrote {output.plural(len(report.written), 'tensor')} to {record}{beside}{left_out}")


def _step(context: click.Context, parameter: click.Parameter, text: str | None) -> int | str | None:
    if text not in (None, "best", "latest") and not re.fullmatch("[0-9]+", text or ""):
        raise click.BadParameter(f"{text!r} is not a step's number, `best` or `latest`")
    return int(text) if text and text.isdigit() else text


@click.command()
@click.argument("source")
@click.argument("directory")
@click.option("--step", metavar="STEP", callback=_step, help="Of a run: a number, `best`, or by default `latest`.")
@click.option("--subtree", metavar="NAME", help="The model's branch; by default `model` or `state_dict`.")
@click.option("--weights-only", is_flag=True, help="Leave out what only serves to resume, such as the optimizer.")
@click.option("--adapter", metavar="NAME", help="One of several adapters.")
@click.option("--merge-adapter", is_flag=True, help="Fold a LoRA adapter into its base.")
@click.option("--base", metavar="PATH", help="That base, if it is not where the adapter says.")
@_writing_options
@options.force
@options.as_json
@options.storage
def export(source: str, directory: str, force: bool, as_json: bool, **settings: Any) -> None:
    """Write a folder that `from_pretrained` loads.

    It has the weights and the side files, from a run, a checkpoint or a model's directory.

    \b
    Examples:
      tensorenv export s3://bucket/run model/ --step best --weights-only
      tensorenv export s3://bucket/lora model/ --merge-adapter
      tensorenv export run/ckpt-200 model/ --subtree ema --dtype bfloat16
    """
    with output.progress_bar("exporting") as bar:
        report = export_model(source, directory, overwrite=force, progress=bar, **settings)
    if as_json:
        return output.print_json(dataclasses.asdict(report))
    tensors, files = output.plural(len(report.written), "tensor"), output.plural(len(report.files), "file")
    output.say(f"wrote {files} to {locate_expanded(directory)}, with {tensors}")
