"""A parser's many small reads take few requests."""

import types

from tests.support.internals import Region


def test_a_parser_that_looks_ahead_and_goes_back_still_gets_a_growing_window():
    data, reads = bytes(range(256)) * 16_000, []

    def read(offset, size):
        reads.append(size)
        return data[offset : offset + size]

    region = Region(types.SimpleNamespace(size=len(data), read=read))
    for start in range(0, len(data) - 300, 300):
        region.seek(start + 299)
        region.read(1)
        region.seek(start)
        assert region.read(300) == data[start : start + 300]
    assert len(reads) < 20 and sum(reads) < 3 * len(data)
