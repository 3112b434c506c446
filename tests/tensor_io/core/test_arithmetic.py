"""The shortcuts for checksums and boxes agree with the long way."""

import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.support.internals import boxes, checksum


@given(st.binary(), st.binary(), st.sampled_from([checksum.CASTAGNOLI, checksum.ZIP]))
def test_joining_crcs(first, second, crc):
    assert crc.join(crc.update(first), crc.update(second), len(second)) == crc.update(first + second)


def test_tiling_agrees_with_counting():
    spans = [range(start, stop) for start, stop in itertools.combinations(range(4), 2)]
    outcomes = set()
    for parts in itertools.combinations(itertools.product(spans, spans[:2] + spans[3:4]), 3):
        counts = np.zeros((3, 2), int)
        for box in parts:
            counts[boxes.as_index(box)] += 1
        assert boxes.tiles(parts, (3, 2)) == (counts == 1).all()
        outcomes.add((counts == 1).all())
    assert outcomes == {True, False}
