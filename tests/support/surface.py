"""Prints the public names, signatures and command flags, as JSON.

`python -m tests.support.surface` records a release, and gives only the members that its manual shows. `--all` gives
every member, to hold against such a record.
"""

import dis
import enum
import inspect
import json
import pathlib
import re
import sys

from docs.make_api import MODULES, public_modules

from . import internals
from .helpers import ROOT

_PROTOCOLS = (
    *("__bool__", "__contains__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__", "__next__"),
    *("__bytes__", "__fspath__", "__lt__", "__rtruediv__", "__truediv__"),
)


def _is_ours(thing):
    return thing.__module__.partition(".")[0] in MODULES


def parameters_of(function):
    """Each as `KIND name` or `KIND name=default`."""
    return [
        f"{each.kind.name} {each.name}" + ("" if each.default is each.empty else f"={each.default!r}")
        for each in inspect.signature(function).parameters.values()
    ]


def _attributes(cls):
    """Those that its instances are given."""
    makers = [vars(base).get("__init__") for base in cls.__mro__ if _is_ours(base)]
    steps = [step for maker in filter(inspect.isfunction, makers) for step in dis.get_instructions(maker)]
    return {step.argval for step in steps if step.opname == "STORE_ATTR"} | {*getattr(cls, "__dataclass_fields__", ())}


def _class_entries(name, cls):
    bases = [base.__name__ for base in cls.__mro__[1:] if not _is_ours(base) or base.__name__.endswith("Error")]
    yield name, {"bases": bases, "abstract": sorted(getattr(cls, "__abstractmethods__", ()))}
    if not issubclass(cls, enum.Enum) and any(map(inspect.isfunction, (cls.__init__, cls.__new__))):
        yield f"{name}()", {"parameters": parameters_of(cls)}
    members = {member for base in cls.__mro__ if _is_ours(base) for member in vars(base)}
    for member in sorted(members | _attributes(cls)):
        if not member.startswith("_") or member in _PROTOCOLS:
            yield from _entries(f"{name}.{member}", getattr(cls, member, None))


def _entries(name, thing):
    if isinstance(thing, type):
        yield from _class_entries(name, thing)
    elif inspect.isfunction(thing) or inspect.ismethod(thing):
        yield name, {"parameters": parameters_of(thing)}
    else:
        yield name, {"value": int(thing)} if isinstance(thing, enum.IntEnum) else {"is_data": True}


def _command_entries(name, command):
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    yield name, {"value": [[each.nargs, each.required] for each in arguments]}
    for option in [each for each in command.params if each not in arguments]:
        info = option.to_info_dict()
        value = [info["is_flag"], info["multiple"], info["required"], info["default"] or None]
        for flag in option.opts:
            yield f"{name} {flag}", {"value": value, "choices": list(info["type"].get("choices", ()))}
    for word, below in getattr(command, "commands", {}).items():
        yield from _command_entries(f"{name} {word}", below)


def describe():
    surface = {}
    for module in public_modules():
        for name in module.__all__:
            surface.update(_entries(f"{module.__name__}.{name}", getattr(module, name)))
    surface.update(_entries("tensor_io.CheckpointReader", internals.CheckpointReader))
    surface.update(_command_entries("tensorenv", internals.commands))
    return surface


def shown_in_the_manual(surface):
    """Leaves out the members whose names are in none of its code.

    It promises without listing them the flags that `--help` shows, pathlib's methods, and those of TensorFlow's reader.
    """
    manual = "\n".join(page.read_text(encoding="utf-8") for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    code = " ".join(re.findall(r"```.*?```|`[^`]*`", manual, re.S))
    words = {*re.findall(r"\w+", code), *_PROTOCOLS, *dir(pathlib.Path)}
    return {
        name: entry
        for name, entry in surface.items()
        if name.startswith(("tensorenv", "tensor_io.CheckpointReader."))
        or name.removesuffix("()").rpartition(".")[2] in words
    }


if __name__ == "__main__":
    found = describe() if sys.argv[1:] == ["--all"] else shown_in_the_manual(describe())
    print("{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in found.items()) + "\n}")
