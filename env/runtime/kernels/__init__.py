"""Defines the built-in operations as it is imported. They act as those of `tf.raw_ops` do.

A new one is a call of `declaring.operation` in one of these modules, with any gradient in `runtime/gradients`.
"""

from . import arithmetic, arrays, collective, files, layers, variables

__all__ = ["arithmetic", "arrays", "collective", "files", "layers", "variables"]
