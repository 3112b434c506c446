"""Connects other libraries' arrays and objects to saves and loads.

For arrays, start with `base`: a `Framework` says how a library's arrays give their bytes and take them back. `adapters`
finds the one for an array, and `numpy` is a short example.

For models, optimizers and other objects, start with `core.holders`, and then `objects`, which finds their holder.
"""
