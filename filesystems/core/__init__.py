"""Holds what the rest of the package stands on: paths, failures, locks, and the interface of a store.

Start at `backend`, which a store implements, and `location`, which pairs a path with its backend. `checks` and
`failures` then give every store the same errors.
"""
