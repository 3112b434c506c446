"""The sorted table that a bundle's index, and a whole V1 file, is stored in. docs/formats.md gives the layout."""

from .layout import MAGIC
from .reader import Table
from .writer import encode_table

__all__ = ["MAGIC", "Table", "encode_table"]
