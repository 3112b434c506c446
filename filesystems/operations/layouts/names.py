"""Tells what names alone say of checkpoints. A name is a file's, or a path in a tree, such as `run/ckpt-1.index`."""

from __future__ import annotations

import enum
import functools
import re
from collections.abc import Container
from typing import NamedTuple

from ...core.paths import staged_for

OUR_STEM = "ckpt"  # of the steps that a manager saves
PIN_FILE = "tensorenv-run.json"
STATE_FILE = "checkpoint"  # TensorFlow's, which names a run's latest step
# Those two, and TensorFlow's, Orbax's, transformers' and DeepSpeed's signs that a whole directory is ready.
_POINTERS = (
    STATE_FILE,
    PIN_FILE,
    "saved_model.pb",
    "_CHECKPOINT_METADATA",
    "commit_success.txt",
    "trainer_state.json",
    "latest",
)
_MODEL_CONFIGS = ("config.json", "adapter_config.json")  # of transformers and diffusers, and of PEFT
LARGEST_POINTER = 8 << 20  # `latest` may just as well be a large file that points to nothing

_BUNDLE_SHARD = re.compile(r"(.+)\.data-\d{5}-of-\d{5}", re.S)
# The stem, the generation of a set that was replaced, and the ending, which has any variant: `.fp16.safetensors`.
_SET_SHARD = re.compile(r"(.+?)(?:\.safetensors)?(?:-g\d{5})?[-_]\d+[-_]of[-_]\d+((?:\.[^./]+){1,2})", re.S)
_PLAIN_STEM = ".shard"  # of a safetensors set whose name has no ending
_KERAS_SHARD = re.compile(r"(.+)_\d{5}\.weights\.h5", re.S)
_DCP_SHARD = re.compile(r"(.*/)?[^/]+\.distcp", re.S)
# A split GGUF has no index, so its first part stands in as the record.
_PART = re.compile(r"(.+)-\d{5}-of-(\d{5})\.gguf", re.S)
# A variant such as fp16 has stood in several places, in transformers and in diffusers.
_VARIANT_INDEX = re.compile(r"(.+)(\.[^./]+)\.index(\.[^./]+)\.json", re.S)
_LATE_VARIANT_INDEX = re.compile(r"(.+)(\.safetensors)(\.[^./]+)\.index\.json", re.S)
_WITH_VARIANT = re.compile(r"(.+)(\.[^./]+)(\.[^./]+)", re.S)
# With the suffix of each format that `tensor_io` writes. Pins protect only a step whose name is matched here.
_STEP = re.compile(r"(.*)-(\d+)(\.safetensors|\.npz)?", re.S)
_LOCK_OR_JOURNAL = re.compile(r"\.(.+)\.lock(-[0-9a-f]{16})?", re.S)
_LARGEST_LOCK_BYTES = 256


class Kind(enum.Enum):
    """The ways in which a record leads to its shards."""

    BUNDLE = re.compile(r".+\.index", re.S)
    WEIGHT_MAP = re.compile(r".+\.(index(\.[^./]+)?|weights)\.json", re.S)
    DCP = re.compile(r"(.*/)?\.metadata", re.S)
    ONNX = re.compile(r".+\.onnx", re.S)
    FIRST_PART = re.compile(r".+-00001-of-\d{5}\.gguf", re.S)


class Stage(enum.IntEnum):
    """A file's place in the order of a copy. Files are written in this order, and deleted in the reverse.

    A record lists files of data, and a pointer names a checkpoint or declares a directory ready.
    """

    DATA = 0
    RECORD = 1
    POINTER = 2


def base_name(name: str) -> str:
    """Gives the part of a name after its last slash."""
    return name.rpartition("/")[2]


def beside(name: str, other: str) -> str:
    """Gives the name of `other` in the directory of `name`: `run/b` for `run/a` and `b`."""
    return name[: name.rfind("/") + 1] + other


def directories_above(name: str) -> list[str]:
    """Gives the directories that hold a name, from the top of the tree, which is "", down to its own."""
    segments = name.split("/")
    return ["/".join(segments[:depth]) for depth in range(len(segments))]


@functools.lru_cache(maxsize=1 << 12)  # a sync asks a dozen times for each name
def kind_of(name: str) -> Kind | None:
    """Gives the kind of record that a file is named as, or None if it is named as none."""
    return next((kind for kind in Kind if kind.value.fullmatch(name)), None)


def stage(name: str) -> Stage:
    """Tells by its name whether a file is a pointer, a record or data."""
    if base_name(name) in _POINTERS:
        return Stage.POINTER
    return Stage.RECORD if kind_of(name) else Stage.DATA


def records_for(checkpoint: str) -> list[str]:
    """The indexes that can stand for a checkpoint of that name, such as `model.safetensors.index.json`."""
    records = [f"{checkpoint}.index", f"{checkpoint}.index.json"]
    if match := _WITH_VARIANT.fullmatch(checkpoint):
        stem, variant, ending = match.groups()
        records += [f"{stem}{ending}.index{variant}.json", f"{stem}{ending}{variant}.index.json"]
    return records


def checkpoint_of(record: str) -> str:
    """Gives the name of the checkpoint that a record stands for, which is the reverse of `records_for`.

    Any other file is a checkpoint under its own name, if it is one at all.
    """
    if match := _VARIANT_INDEX.fullmatch(record) or _LATE_VARIANT_INDEX.fullmatch(record):
        stem, ending, variant = match.groups()
        return stem + variant + ending
    return record.removesuffix(".index.json") if record.endswith(".json") else record.removesuffix(".index")


def parts_of(part: str) -> list[str]:
    """All files of a split GGUF, from the name of any. Empty for any other name."""
    if not (match := _PART.fullmatch(part)):
        return []
    return [f"{match[1]}-{number:05d}-of-{match[2]}.gguf" for number in range(1, int(match[2]) + 1)]


def records_of(shard: str) -> list[str]:
    """The records whose shard this file is named as. Only a record itself can tell that it is one."""
    if match := _BUNDLE_SHARD.fullmatch(shard):
        return [f"{match[1]}.index"]
    if match := _PART.fullmatch(shard):
        first = f"{match[1]}-00001-of-{match[2]}.gguf"
        return [] if first == shard else [first]
    if match := _KERAS_SHARD.fullmatch(shard):
        return [f"{match[1]}.weights.json"]
    if match := _DCP_SHARD.fullmatch(shard):
        return [f"{match[1] or ''}.metadata"]
    if not (match := _SET_SHARD.fullmatch(shard)):
        return []
    stem, ending = match.groups()
    return records_for(stem.removesuffix(_PLAIN_STEM) if stem.endswith(_PLAIN_STEM) else stem + ending)[1:]


def is_named_as_our_shard(name: str) -> bool:
    """Whether a save by tensorenv could have given this name."""
    return bool(_BUNDLE_SHARD.fullmatch(name) or (name.endswith(".safetensors") and records_of(name)))


class StepName(NamedTuple):
    """One step of a run: `run/ckpt-7` has the stem `run/ckpt` and the number 7."""

    stem: str
    number: int


def step_of(name: str) -> StepName | None:
    """The step of a run that a file is named as a part of, as `ckpt-7.npz` and `ckpt-7.index` are."""
    records = records_of(name)
    whole = checkpoint_of(records[0] if records else name)
    match = _STEP.fullmatch(whole)
    is_checkpoint = match and (match[3] or whole != name or base_name(match[1]) == OUR_STEM)
    return StepName(match[1], int(match[2])) if match and is_checkpoint else None


def model_directories(record: str, present: Container[str]) -> set[str]:
    """Gives the directories whose files make one model with this checkpoint, as a SavedModel's graph does.

    Each is a prefix of names: empty, or ending in a slash.
    """
    home = beside(record, "")
    if f"/{record}".endswith("/variables/variables.index"):
        top = home.removesuffix("variables/")
        return {top, home, f"{top}assets/"} if f"{top}saved_model.pb" in present else set()
    is_configured = any(home + name in present for name in _MODEL_CONFIGS)
    return {home} if is_configured and not step_of(record) else set()


class Place(NamedTuple):
    """Where a checkpoint stands among those that follow one another, whoever wrote them."""

    series: str  # the name without its numbers, such as `checkpoint-#/optimizer.pt`
    numbers: tuple[int, ...]


def place_of(name: str) -> Place:
    """Splits a checkpoint's name into its series and its numbers: `epoch#.pt` and `(7,)` for `epoch7.pt`."""
    if records_of(name):  # a rank's own file, such as `rank-0-of-8.pth`, since a shard has no place
        whole = name
    elif step := step_of(name):  # whose format may change
        whole = f"{step.stem}-{step.number}"
    else:
        whole = f"{match[1]}.gguf" if (match := _PART.fullmatch(name)) else checkpoint_of(name)
    return Place(re.sub(r"\d+", "#", whole), tuple(map(int, re.findall(r"\d+", whole))))


def may_list_any_name(record: str, has_named_shards: bool) -> bool:
    """Whether only reading it tells which files are its own, as with an index that also lists `mtp.safetensors`.

    A step with shards of its own name is taken at its word, or each change to a long run would read all its indexes.
    """
    return kind_of(record) in (Kind.ONNX, Kind.WEIGHT_MAP) and not (has_named_shards and step_of(record))


def claimed_name(file: str) -> str | None:
    """The checkpoint that a lock or a journal belongs to; None for any other file."""
    return match[1] if (match := _LOCK_OR_JOURNAL.fullmatch(file)) else None


def is_scaffolding(name: str, length: int) -> bool:
    """Whether a file is a staging file, a journal or a lock, which means something only to a writer at that place."""
    match = _LOCK_OR_JOURNAL.fullmatch(base_name(name))
    return bool(match and (match[2] or length < _LARGEST_LOCK_BYTES)) or staged_for(base_name(name)) is not None
