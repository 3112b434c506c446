"""The built-in operations, which act as those of `tf.raw_ops` do. Importing this defines them."""

from . import arithmetic, arrays, collective, files, layers, variables

__all__ = ["arithmetic", "arrays", "collective", "files", "layers", "variables"]
