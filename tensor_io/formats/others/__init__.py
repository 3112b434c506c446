"""Reads other libraries' formats, which are never written. No code from a file runs.

Each format is a module or a package with a `FORMAT`; `npy` is a small one to start with. `pickles` is the pickle reader
that several share, and `pickled` the format of a bare pickle. `hdf5` serves `keras`, and `sets` opens an index whose
shards are in one of these formats.
"""
