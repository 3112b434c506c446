"""Combines a base's and an adapter's files that prepare input: the tokenizer, chat templates and processor.

transformers may find one setting in several of them, so a base's file could overrule an adapter's of another name.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from ...formats.shared.model_folder import has_tokenizer, is_of_tokenizer
from . import configs
from .files import File

PROCESSOR = "processor_config.json"
_TOKENIZER = "tokenizer_config.json"
_TEMPLATE, _SPECIAL_TOKENS = "chat_template.jinja", "special_tokens_map.json"  # which come before the keys of that
_PROCESSORS_TEMPLATE = "chat_template.json"  # which a processor reads before the other, and a tokenizer never
_VOCABULARY = re.compile(r"(tokenizer|vocab)\.json|vocab\.txt|[\w.]+\.model")
# A processor's file may have each part's settings under these keys, and those come before the part's own file.
_KEYS_FOR_FILE = {
    "preprocessor_config.json": ("feature_extractor", "audio_processor", "image_processor"),
    "video_preprocessor_config.json": ("video_processor",),
}


def is_of_inputs(name: str) -> bool:
    """Whether a file belongs to a tokenizer or a processor."""
    return is_of_tokenizer(name) or name in (PROCESSOR, *_KEYS_FOR_FILE)


def overruling(processor: configs.Config, files: Mapping[str, File]) -> set[str]:
    """Gives the keys of a processor's file that would be read in place of one of these files."""
    found: set[str] = set()
    for name in _KEYS_FOR_FILE.keys() & files.keys() if processor else ():
        keys, own = processor.keys() & _KEYS_FOR_FILE[name], _parsed(files, name)
        if len(keys) > 1:  # for both images and sound, and the file says which it is for
            is_of_images = "image_processor_type" in own
            keys = {key for key in keys if (key == "image_processor") == is_of_images}
        found |= keys
    return found


def beneath(own: Mapping[str, File], base: Mapping[str, File]) -> dict[str, File]:
    """Gives those of a base's files that can lie beside an adapter's `own`, and neither mix with nor overrule them."""
    has_vocabulary, base_has_one = (any(map(_VOCABULARY.fullmatch, files)) for files in (own, base))
    is_whole = has_vocabulary or (has_tokenizer(own) and not base_has_one)  # a tokenizer of bytes needs none
    kept = {name: file for name, file in base.items() if not (is_whole and is_of_tokenizer(name))}
    if _PROCESSORS_TEMPLATE in base:
        kept.pop(_PROCESSORS_TEMPLATE, None)
        if PROCESSOR not in own and _template_in(own) in (None, _template_in(base)):
            kept[_PROCESSORS_TEMPLATE] = base[_PROCESSORS_TEMPLATE]
    settings = {} if is_whole else _parsed(own, _TOKENIZER)
    if "chat_template" in settings:
        kept.pop(_TEMPLATE, None)
    kept |= _without(kept, _SPECIAL_TOKENS, settings)
    return kept | _without(kept, PROCESSOR, overruling(_parsed(base, PROCESSOR), own))


def _without(files: Mapping[str, File], name: str, keys: Collection[str]) -> dict[str, File]:
    """Gives the file `name` rewritten without these keys, or nothing if it has none of them."""
    values = _parsed(files, name) if keys else {}
    rest = {key: value for key, value in values.items() if key not in keys}
    return {} if rest == values else {name: File.holding(configs.encode(rest))}


def _parsed(files: Mapping[str, File], name: str) -> configs.Config:
    return configs.parse(name, files[name].read()) if name in files else {}


def _template_in(files: Mapping[str, File]) -> object:
    """Gives the tokenizer's chat template, from its own file or else from the tokenizer's configuration."""
    return files[_TEMPLATE].read().decode() if _TEMPLATE in files else _parsed(files, _TOKENIZER).get("chat_template")
