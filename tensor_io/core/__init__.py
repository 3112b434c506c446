"""Holds the basic types of `tensor_io`. Nothing here knows a format.

Start with `dtypes`, `boxes` and `tensors`, which describe an array, and then `structure`, `holders` and `kinds`, which
describe a nested state.
"""
