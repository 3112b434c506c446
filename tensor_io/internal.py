"""All that `env` may use of this package, beyond its public names. It may change."""

from .core import dtypes
from .core.dtypes import STRING, Array, DType
from .formats.shared import varints
from .frameworks.base import ALIGNMENT, aligned_empty, as_numpy
from .tools import raw_bundles

__all__ = [
    "ALIGNMENT",
    "STRING",
    "Array",
    "DType",
    "aligned_empty",
    "as_numpy",
    "dtypes",
    "raw_bundles",
    "varints",
]
