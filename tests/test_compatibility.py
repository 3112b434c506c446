"""A program written against a release works in every later one: no public name, argument or flag goes or changes."""

import collections.abc
import json
import pickle
import typing

import pytest

import env
import filesystems
import tensor_io
from filesystems import errors, gfile
from tests.support import surface
from tests.support.helpers import DATA

RELEASES = sorted((DATA / "released").glob("*.json"))
# A manager that is given no retention option goes on with the run's own. These still apply where it has none.
REMEMBERED = ("max_to_keep=5", "keep_best=0", "best_metric=None", "best_mode='min'", "keep_every=None")
RESPELLED = {f"KEYWORD_ONLY {old}": f"KEYWORD_ONLY {old.partition('=')[0]}=<remembered>" for old in REMEMBERED}
# A command's arguments, as (how many, whether required). The second takes every call that the first does.
SOURCE_AND_TARGET, SOURCES_AND_TARGET = [[1, True], [1, True]], [[-1, True], [1, True]]


def accepts_every_call(new, old):
    if old == ["POSITIONAL_OR_KEYWORD message=''"]:  # an error, which takes TensorFlow's arguments too
        return new == ["VAR_POSITIONAL arguments", "VAR_KEYWORD named"]
    old = [RESPELLED.get(each, each) for each in old]
    old_order, new_order = ([each for each in given if "POSITIONAL" in each.split()[0]] for given in (old, new))
    are_additions_optional = all("=" in each or each.startswith("VAR_") for each in set(new) - set(old))
    return set(old) <= set(new) and new_order[: len(old_order)] == old_order and are_additions_optional


RULES = {
    "parameters": accepts_every_call,
    "value": lambda new, old: new == old or (old, new) == (SOURCE_AND_TARGET, SOURCES_AND_TARGET),
    "is_data": lambda new, old: new == old,
    "bases": lambda new, old: set(old) <= set(new),
    "choices": lambda new, old: set(old) <= set(new),
    "abstract": lambda new, old: set(new) <= set(old),
}


def breaks(released, now):
    gone = [f"{name} is gone" for name in released if name not in now]
    return gone + [
        f"{name}: {key} was {old}, and is {now[name].get(key)}"
        for name, entry in released.items()
        for key, old in entry.items()
        if name in now and (key not in now[name] or not RULES[key](now[name][key], old))
    ]


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_nothing_released_has_gone_or_changed(release):
    released = json.loads(release.read_bytes())
    assert {"tensor_io.save", "filesystems.gfile.GFile.seek", "env.TF_OK", "tensorenv cp --force"} <= released.keys()
    assert breaks(released, surface.describe()) == []


@pytest.mark.parametrize(
    ("changed", "is_a_break"),
    [
        (lambda path, mode="r", new=0, *, durable=True, newer=1: None, False),
        (lambda name, mode="r", *, durable=True: None, True),
        (lambda path, mode="w", *, durable=True: None, True),
        (lambda path, new=0, mode="r", *, durable=True: None, True),
        (lambda path, *, mode="r", durable=True: None, True),
        (lambda path, mode="r": None, True),
        (lambda path, mode="r", *, durable=True, needed: None, True),
    ],
)
def test_what_counts_as_a_break(changed, is_a_break):
    released = {"f": {"parameters": surface.parameters_of(lambda path, mode="r", *, durable=True: None)}}
    assert bool(breaks(released, {"f": {"parameters": surface.parameters_of(changed)}})) == is_a_break
    assert breaks(released, {}) == ["f is gone"]


def test_an_error_still_takes_a_bare_message():
    made = (errors.NotFoundError(), errors.NotFoundError("gone"), errors.NotFoundError(message="gone"))
    assert [error.message for error in made] == ["", "gone", "gone"]


@pytest.mark.parametrize("module", [filesystems, gfile, errors, tensor_io, tensor_io.distributed, env])
def test_a_public_class_pickles_under_a_public_name(module):
    classes = [each for each in map(vars(module).get, module.__all__) if isinstance(each, type)]
    assert classes
    for cls in classes:
        assert cls.__module__ in (module.__name__, "filesystems.errors"), cls
        assert pickle.loads(pickle.dumps(cls)) is cls


def test_a_public_class_keeps_its_type_hints():
    assert typing.get_type_hints(filesystems.FileStat)["version"] is collections.abc.Hashable
    assert typing.get_type_hints(tensor_io.VerifyReport)["verified"] == list[str]
    assert typing.get_type_hints(tensor_io.distributed.Group)["store"] is tensor_io.distributed.KeyValueStore
    assert typing.get_type_hints(env.TFE_AttrDef)["allowed"] == collections.abc.Collection[typing.Any] | None
