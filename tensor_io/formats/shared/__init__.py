"""What the formats share: the `Format` and `Reader` that each supplies, the extras, checksums, and parts of parsers."""
