"""Defines the options and argument types that several commands share."""

from __future__ import annotations

import functools
import logging
import os
import re
from collections.abc import Callable, Iterable
from typing import Any

import click

from filesystems.errors import InvalidArgumentError
from filesystems.internal import OPTIONS_VARIABLE, configure_from_text, expand_home, parse_size

from ..read.catalog import Names

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def path(text: str) -> str:
    """Expands `~` in an argument that is a path or a pattern. No shell does in quotes, after `=`, or on Windows."""
    return expand_home(text)


def path_that_goes(text: str) -> str:
    """Does what `path` does, for what is removed or moved away, but refuses a `~` that may mean two places.

    With a shell's own `rm`, a quoted `~` is a directory of that name.
    """
    expanded, (first, _, rest) = path(text), text.replace(os.sep, "/").partition("/")
    if text.startswith("~") and expanded != text and (os.path.lexists(first) or not rest.strip("/.*")):
        raise click.BadParameter(f"{text} may mean two places: write ./{text}, or {expanded}")
    return expanded


def _schemes_in(arguments: Iterable[Any]) -> set[str]:
    paths = [each for argument in arguments for each in (argument if isinstance(argument, tuple) else [argument])]
    return {scheme for text in paths if isinstance(text, str) for scheme in re.findall(r"(?:^|::)(\w+)://", text)}


def storage(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds `-o KEY=VALUE` to a command, and configures the stores with those options before it runs."""

    @click.option(
        "-o",
        "--option",
        "settings",
        multiple=True,
        metavar="[SCHEME.]KEY=VALUE",
        help=f"A storage option, such as s3.endpoint_url=URL or anon=true. Also read from ${OPTIONS_VARIABLE}.",
    )
    @functools.wraps(command)
    def configured(settings: tuple[str, ...], **arguments: Any) -> Any:
        configure_from_text(settings, _schemes_in(arguments.values()))
        return command(**arguments)

    return configured


def pattern(text: str) -> re.Pattern[str]:
    """Compiles a regular expression, and makes a bad one a usage error."""
    try:
        return re.compile(text)
    except re.error as error:
        raise click.BadParameter(f"{text!r} is not a regular expression ({error}); `.*` matches anything") from error


def patterns(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> Names:
    """Compiles a repeated option's regular expressions, as a click callback. None given selects all names."""
    return list(map(pattern, texts)) or None


def size(context: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
    """Parses a size such as 500MB into bytes, as a click callback."""
    try:
        return None if text is None else parse_size(text)
    except InvalidArgumentError as error:
        raise click.BadParameter(error.message) from error


def _show_log(context: click.Context, parameter: click.Parameter, count: int) -> None:
    """Sends our own log to stderr for `-v`. The drivers' logs stay off, since they show credentials."""
    context.meta["verbosity"] = verbosity = context.meta.get("verbosity", 0) + count
    if count:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("tensorenv: %(asctime)s.%(msecs)03d %(message)s", "%H:%M:%S"))
        for log in map(logging.getLogger, ("filesystems", "tensor_io")):
            log.handlers = [handler]
            log.setLevel(logging.INFO if verbosity == 1 else logging.DEBUG)


verbose = click.option(
    "-v", "--verbose", count=True, expose_value=False, callback=_show_log, help="Log to stderr; -vv each request too."
)
as_json: Decorator = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
force: Decorator = click.option("-f", "--force", is_flag=True, help="Replace what exists.")
plain_names: Decorator = click.option("--plain-names", is_flag=True, help="Shorten TensorFlow's object-graph keys.")
name_filter: Decorator = click.option(
    "--filter", "names", multiple=True, metavar="REGEX", callback=patterns, help="Only tensors whose name has a match."
)
