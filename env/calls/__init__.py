"""Holds the `TF_*` and `TFE_*` calls, in a module for each topic.

A call checks its arguments with `handles`, and hands the work to `filesystems`, `tensor_io` or the runtime.
`status.sets_status` turns an exception into a status. A new call also needs its name in the `__all__` of `env`.
"""
