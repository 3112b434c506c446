"""Makes and parses the names of a sharded set's files, as tensorenv, transformers and diffusers spell them.

The set `model.safetensors` is `model.safetensors.index.json`, and shards such as `model-00001-of-00002.safetensors`.
"""

from __future__ import annotations

import re

from filesystems.errors import InvalidArgumentError

SUFFIX = ".safetensors"
INDEX_SUFFIX = ".index.json"
# A variant such as fp16 has stood in several places, in transformers and in diffusers.
_INDEX_NAME = re.compile(r"(.+)\.safetensors(?:\.index(\.[^.]+)?|(\.[^.]+)\.index)\.json", re.S)
# Short numbers count only after "model": `fold-1-of-5` is no shard.
_SHARD_NAME = re.compile(
    r"(.*model|.+?(?=(?:\.safetensors)?[-_]\d{3}))(?:\.safetensors)?[-_]\d+[-_]of[-_](\d+)(\.[^.]+)?\.safetensors", re.S
)
_GENERATION = r"-g(\d{5})"  # ends the stem of a shard that does not have its usual name
_PLAIN_STEM = ".shard"  # for the shards of a name that does not end in SUFFIX


def checkpoint_of_index(file: str) -> str | None:
    """The checkpoint that a file is the index of, going by its name."""
    match = _INDEX_NAME.fullmatch(file)
    return match and f"{match[1]}{match[2] or match[3] or ''}{SUFFIX}"


def shard_count(file: str) -> int:
    """The number of shards that a file's name tells of, or 0 if it is not named as a shard."""
    return int(match[2]) if (match := _SHARD_NAME.fullmatch(file)) else 0


def _stem(name: str) -> str:
    return name.removesuffix(SUFFIX) if name.endswith(SUFFIX) else name + _PLAIN_STEM


def shard_name(name: str, number: int, count: int, generation: int) -> str:
    """Gives a shard's file name.

    Other tools read `-of-` as the number of shards, so the generation stands apart from it.
    """
    if re.search(rf"{_GENERATION}\Z", _stem(name)):
        raise InvalidArgumentError("a sharded set's name cannot end in -g and five digits, which mark a generation")
    stem = _stem(name) if generation == count else f"{_stem(name)}-g{generation:05d}"
    return f"{stem}-{number + 1:05d}-of-{count:05d}{SUFFIX}"


def shard_pattern(name: str) -> re.Pattern[str]:
    """Matches the names that the shards of the set `name` may have, in any generation."""
    return re.compile(rf"{re.escape(_stem(name))}(?:\.safetensors|{_GENERATION})?-\d+-of-\d+\.safetensors")


def generation_of(shard: str) -> int:
    """The generation in a shard's name. For a usual name, that is the count of shards."""
    stem, _, _, count = shard.removesuffix(SUFFIX).rsplit("-", 3)
    return int(match[1] if (match := re.search(rf"{_GENERATION}\Z", stem)) else count)


def whole_of(shard: str) -> str | None:
    """The set that a file is named as a shard of, or None."""
    if (match := _SHARD_NAME.fullmatch(shard)) is None:
        return None
    stem, _, variant = match.groups("")
    stem = re.sub(rf"{_GENERATION}\Z", "", stem)
    return stem.removesuffix(_PLAIN_STEM) if stem.endswith(_PLAIN_STEM) else f"{stem}{variant}{SUFFIX}"


def variant_indexes(name: str) -> list[str]:
    """The names that other tools give to the index of a variant, such as `model.fp16.safetensors`."""
    stem, _, variant = name.removesuffix(SUFFIX).rpartition(".")
    if not (stem and name.endswith(SUFFIX)):
        return []
    return [f"{stem}{SUFFIX}.index.{variant}.json", f"{stem}{SUFFIX}.{variant}{INDEX_SUFFIX}"]
