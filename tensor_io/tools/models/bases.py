"""Finds an adapter's base, by the name in its configuration.

As for PEFT, that is a local directory or a model of the Hub's. A file may not send us to any other server.
"""

from __future__ import annotations

import importlib.util
import re

from filesystems import internal as fs
from filesystems.errors import FailedPreconditionError
from filesystems.internal import Location, locate_expanded

from ...formats.shared import model_folder
from ...formats.shared.model_folder import CONFIG
from .configs import Config

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_ADVICE = "say where it is with base="


def local_base(config: Config) -> Location | None:
    """Gives the base's directory on this machine, or None.

    That is the directory of that name, or else the Hub's cache, which also has the version that the adapter was trained
    on.
    """
    name = config.get("base_model_name_or_path")
    if not (isinstance(name, str) and name) or ":/" in name[2:]:
        return None
    directory = locate_expanded(name)
    if fs.is_directory(directory):
        return directory
    if not (_HUB_NAME.fullmatch(name) and importlib.util.find_spec("huggingface_hub")):
        return None
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(name, CONFIG, revision=config.get("revision"))
    if not isinstance(cached, str):
        return None
    snapshot = locate_expanded(cached).parent
    files = model_folder.weight_files(fs.list_dir(snapshot).files, lambda index: fs.read_bytes(snapshot.child(index)))
    return snapshot if files else None


def named_base(config: Config) -> str:
    """Gives the base's URL: on this machine if it is here, and otherwise on the Hub."""
    if local := local_base(config):
        return local.url
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not (isinstance(name, str) and _HUB_NAME.fullmatch(name)):
        cause = f"the adapter's base, {name!r}, is not a directory here" if name else "the adapter names no base model"
        raise FailedPreconditionError(f"{cause}: {_ADVICE}")
    repository = name if "/" in name else _with_owner(name)
    return f"hf://{repository}@{revision.replace('/', '%2F')}" if revision else f"hf://{repository}"


def _with_owner(name: str) -> str:
    """Asks the Hub for the full name of one of its oldest models, which it still knows by bare names such as gpt2."""
    try:
        from huggingface_hub import model_info

        return str(model_info(name).id)
    except Exception as error:  # the Hub's errors share no other class
        cause = f"the adapter's base, {name!r}, is not a directory here, and the Hub gave {type(error).__name__}"
        raise FailedPreconditionError(f"{cause}: {_ADVICE}") from error
