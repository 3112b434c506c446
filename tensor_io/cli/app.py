"""Gathers the commands into one group, and is the one place where an error becomes a line and an exit code."""

from __future__ import annotations

import errno
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import click

from filesystems import __version__
from filesystems.errors import Code, OpError, StoreWarning

from ..core.limits import LimitError
from ..core.notices import CheckpointWarning
from . import c_config, check, convert, diff, files, inspect, listing, options, verify
from .output import say

DIFFERS_OR_DAMAGED = 1
COULD_NOT_RUN = 2
INTERRUPTED = 130
PIPE_CLOSED = 141

# Every command is named here. The docstring of this package says how to add one.
_COMMANDS = (
    *(inspect.inspect, diff.diff, verify.verify, convert.convert, convert.export),
    *(listing.ls, listing.du, listing.cat, files.cp, files.mv, files.rm, files.sync),
    *(check.check, c_config.c_config),
)
_CREDENTIALS = "check the permissions and credentials (-o KEY=VALUE)"
_NEXT_STEP = {
    Code.NOT_FOUND: "check the path, and for a bucket that it exists at this endpoint",
    Code.ALREADY_EXISTS: "use --force to replace it",
    Code.PERMISSION_DENIED: _CREDENTIALS,
    Code.UNAUTHENTICATED: _CREDENTIALS,
    Code.UNAVAILABLE: "check the address and the network, and try again",
    Code.DEADLINE_EXCEEDED: "try again, or allow longer with -o deadline=SECONDS",
    Code.RESOURCE_EXHAUSTED: "free some space, and try again",
    Code.DATA_LOSS: "`tensorenv verify` lists all damage",
    Code.ABORTED: "try again",
}


def _is_closed_pipe(error: OSError) -> bool:
    """Tells whether the reader of our output has gone.

    Windows' C runtime calls that an invalid argument, whereas a store's failures are OpErrors.
    """
    is_windows_word = os.name == "nt" and error.errno == errno.EINVAL and not isinstance(error, OpError)
    return is_windows_word or isinstance(error, BrokenPipeError)


class _Commands(click.Group):
    """The group, with our own exit codes for no arguments, an interrupt and a closed pipe."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not args and not ctx.resilient_parsing:  # click's own exit code for this depends on its version
            click.echo(ctx.get_help())
            sys.exit(COULD_NOT_RUN)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        # Left to click, these would exit with 1, which here means "differs".
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            _fail("interrupted", INTERRUPTED)
        except OSError as error:
            if not _is_closed_pipe(error):
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
            sys.exit(PIPE_CLOSED)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    commands=[options.verbose(command) for command in _COMMANDS],
)
@options.verbose
@click.version_option(__version__, message="tensorenv %(version)s")
def tensorenv() -> None:
    """Look at, check, convert, copy and remove checkpoints and files, on any store.

    \b
    Examples:
      tensorenv inspect hf://openai-community/gpt2
      tensorenv diff run/ckpt-100 run/ckpt-200 --atol 1e-6
      tensorenv convert saved_model/ model.safetensors --plain-names
      tensorenv cp run/ckpt-200 s3://bucket/best

    Exit codes: 0 fine, 1 differs, damaged or unsafe, 2 could not run, 130 interrupted.
    """


def _fail(message: str, code: int) -> NoReturn:
    one_line = " ".join(line.strip() for line in message.split("\n"))
    say(f"tensorenv: {one_line}", "red", err=True)
    sys.exit(code)


def _show_warning(message: Warning | str, category: type[Warning], *details: Any) -> None:
    if issubclass(category, CheckpointWarning | StoreWarning):
        say(f"tensorenv: warning: {message}", "yellow", err=True)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Runs a command line, by default the process's own, and exits with its code."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it clears up as Ctrl-C does
    warnings.showwarning = _show_warning  # type: ignore[assignment]
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # On Windows click would expand *, ~ and $ in every argument, quoted or not, regular expressions too.
        found_fault = tensorenv.main(arguments, "tensorenv", standalone_mode=False, windows_expand_args=False)
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "tensorenv"
        _fail(f"{error.format_message().rstrip('.')}; see `{command} --help`", COULD_NOT_RUN)
    except click.Abort:
        _fail("interrupted", INTERRUPTED)
    except OpError as error:
        step = None if isinstance(error, LimitError) else _NEXT_STEP.get(Code(error.error_code))
        code = DIFFERS_OR_DAMAGED if error.error_code == Code.DATA_LOSS else COULD_NOT_RUN
        _fail(f"{error.message}; {step}" if step else error.message, code)
    except Exception as error:
        if os.environ.get("TENSORENV_DEBUG"):
            raise
        _fail(f"{type(error).__name__}: {error}; set TENSORENV_DEBUG=1 for the traceback", COULD_NOT_RUN)
    sys.exit(DIFFERS_OR_DAMAGED if found_fault else 0)
