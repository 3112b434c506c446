"""Reads a bare pickle that holds arrays or tensors, as a `.pdparams` or a `.pkl` does. It is never run."""

from __future__ import annotations

import re

from filesystems.errors import DataLossError, InvalidArgumentError, UnimplementedError
from filesystems.internal import RandomAccessFile

from ...core import structure
from ...core.structure import Tree
from ..shared.region import Region
from ..shared.trees import TreeFormat, TreeReader, limit_expansion, stored_in
from .pickles import OutsideReferenceError, Unpickling
from .pytorch.objects import tree_of

# Protocols 0 and 1, which Python 2 wrote unless told otherwise, have no mark. They begin with a container or a class.
_START = re.compile(rb"\x80[\x02-\x05]|\(+[dl]p\d\n|\(*[}\]]q[\0\1]|\(*c[A-Za-z_][\w.]*\n[\w.]+\n(p\d\n|q[\0\1])")


def is_pickle(start: bytes) -> bool:
    """Tells whether a file begins as a pickle of any protocol does."""
    return _START.match(start) is not None


def next_tree(reader: TreeReader, number: int, region: Region, unpickling: Unpickling) -> Tree:
    """Gives the tree of the pickle at the region's position, and moves past it."""
    start = region.position
    try:
        pickled = unpickling.load(region)
    except OutsideReferenceError as error:
        advice = "load it with its own library, and give the result to tensor_io.save"
        raise UnimplementedError(f"it is a Python pickle whose values are kept elsewhere: {advice}") from error
    except DataLossError as error:
        raise DataLossError(f"it begins as a Python pickle, but {error.message}") from error
    return tree_of(reader, number, unpickling, pickled, region.position - start)


def parse(reader: TreeReader, number: int, region: Region, unpickling: Unpickling) -> Tree:
    """Gives the pickle's tree, or a list of trees if `pickle.dump` was called several times on one open file."""
    trees = [next_tree(reader, number, region, unpickling)]
    while region.left:
        trees.append(next_tree(reader, number, region, unpickling))
    limit_expansion(stored_in(trees), region.file.size)
    return trees[0] if len(trees) == 1 else trees


class PickleFormat(TreeFormat):
    """A bare pickle. One that holds no arrays is refused."""

    name = "pickle"
    usual_suffixes = (".pdparams",)  # a .pkl in a model's directory is as often its configuration
    is_export = True

    def recognizes(self, start: bytes, file: RandomAccessFile) -> bool:
        return is_pickle(start)

    def parse(self, reader: TreeReader, number: int) -> Tree:
        region = Region(reader.file(number))
        tree = parse(reader, number, region, Unpickling(region.size))
        if not structure.refs(tree):
            raise InvalidArgumentError("it is a Python pickle that holds no arrays")
        return tree


FORMAT = PickleFormat()
