"""Holds what the formats share. Start with `base`, which says how to add a format.

- `base`, `reader` and `trees` have the classes that a format subclasses.
- `extras`, `digests`, `blocks` and `marks` have the JSON, hashes and checksums that we add to a format.
- `region`, `decoding`, `varints`, `zip_members`, `tar_members` and `other_members` are parts of parsers.
- `file_types`, `shard_names`, `model_folder` and `folder` judge files by their names, first bytes and places.
"""
