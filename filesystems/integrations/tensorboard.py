"""Lets TensorBoard write and read on any store, without TensorFlow. Run this module in place of `tensorboard`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from .. import errors, gfile
from ..core.backend import FileStat
from ..core.paths import LOCAL_SCHEMES, PathArg
from ..operations.opening.atomic import atomic_write
from ..operations.opening.gfile_object import GFile

__all__ = ["register"]


@contextlib.contextmanager
def _with_its_errors() -> Iterator[None]:
    """Raises our errors as TensorBoard's.

    TensorBoard goes on after its own classes, as when a run's directory is deleted, and stops at any other.
    """
    from tensorboard.compat import tf

    try:
        yield
    except errors.OpError as error:
        raise tf.errors.exception_type_from_error_code(error.error_code)(None, None, error.message) from error


class _Files:
    """The filesystem that TensorBoard calls.

    It has no `append`, so that TensorBoard gathers a file on local disk and writes it at each flush, not each event.
    """

    exists = staticmethod(_with_its_errors()(gfile.exists))
    glob = staticmethod(_with_its_errors()(gfile.glob))
    isdir = staticmethod(_with_its_errors()(gfile.isdir))
    join = staticmethod(gfile.join)
    listdir = staticmethod(_with_its_errors()(gfile.listdir))
    makedirs = staticmethod(_with_its_errors()(gfile.makedirs))

    @_with_its_errors()
    def stat(self, filename: PathArg) -> FileStat:
        return gfile.stat(filename)

    @_with_its_errors()
    def read(
        self, filename: PathArg, binary_mode: bool = False, size: int | None = None, continue_from: int | None = None
    ) -> tuple[Any, int]:
        """Gives the content, and the position to go on from.

        Each call opens the file anew, and so sees what a live run has added.
        """
        with GFile(filename, "rb" if binary_mode else "r") as file:
            file.seek(continue_from or 0)
            return file.read(-1 if size is None else size), file.tell()

    @_with_its_errors()
    def write(self, filename: PathArg, file_content: bytes | str, binary_mode: bool = False) -> None:
        with atomic_write(filename, durable=False) as file:
            file.write(file_content.encode() if isinstance(file_content, str) else file_content)


def register() -> list[str]:
    """Serves every scheme that we know to TensorBoard, and so to torch's `SummaryWriter`, and gives their names.

    Where TensorFlow is installed TensorBoard goes through that, so this registers the plugin there.
    """
    try:
        from tensorboard.compat import tf
    except ImportError as error:
        raise errors.UnimplementedError(f"register: TensorBoard is missing ({error}): install it") from error
    if not hasattr(tf.io.gfile, "register_filesystem"):
        from . import tensorflow

        return tensorflow.register()
    schemes = [scheme for scheme in gfile.get_registered_schemes() if scheme and scheme not in LOCAL_SCHEMES]
    for scheme in schemes:
        tf.io.gfile.register_filesystem(scheme, _Files())
    return schemes


if __name__ == "__main__":
    import sys

    from tensorboard.main import run_main

    register()
    if not any(argument.startswith("--load_fast") for argument in sys.argv):
        sys.argv.append("--load_fast=false")  # or another program would do the reading
    run_main()
