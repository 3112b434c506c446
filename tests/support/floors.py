"""Prints pyproject.toml's lowest versions as constraints for an install. With `check`, fails unless they are in use."""

import importlib.metadata
import itertools
import re
import sys
import tomllib
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]
_FOR_DEVELOPERS = ("test", "lint", "judges", "bench")
FOR_USERS = PROJECT["dependencies"] + [
    requirement for extra in EXTRAS if extra not in _FOR_DEVELOPERS for requirement in EXTRAS[extra]
]


def floors(requirements):
    found = (re.fullmatch(r"([\w-]+)(?:\[.*\])?>=([\d.]+)", requirement) for requirement in requirements)
    return {match[1]: match[2] for match in found if match}


def check():
    from packaging.version import Version

    from tests.support.internals import OLDEST

    wanted = floors(FOR_USERS) | {name: OLDEST[name] for name in ("jax", "dask")}
    wanted["tensorflow-cpu"] = OLDEST["tensorflow"]
    wanted["torch"] = OLDEST["torch"] + ".1"  # the first of the series on conda-forge
    installed = {name: Version(importlib.metadata.version(name)).base_version for name in wanted}
    print(*map(" ".join, installed.items()), sep=", ")
    if wrong := [name for name in wanted if Version(installed[name]) != Version(wanted[name])]:
        sys.exit(f"not at the lowest version: {', '.join(wrong)}")


if __name__ == "__main__":
    if sys.argv[1:] == ["check"]:
        check()
    else:
        print(*map("==".join, floors(itertools.chain(FOR_USERS, EXTRAS["judges"])).items()), sep="\n")
