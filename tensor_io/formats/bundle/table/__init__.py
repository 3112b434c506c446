"""Reads and writes the sorted table that holds a bundle's index, or a V1 file. docs/formats.md gives the layout."""

from .layout import MAGIC
from .reader import Table
from .writer import encode_table

__all__ = ["MAGIC", "Table", "encode_table"]
