"""A step that is passed over leaves nothing of itself in the targets of `into=`."""

import numpy as np
import pytest

import tensor_io
from tensor_io import CheckpointManager, CheckpointWarning, Shard
from tensor_io.distributed import MemoryStore
from tests.support.checkpoints import assert_same, on_ranks
from tests.support.helpers import flip_bit
from tests.support.stores import on


def layers(value):
    return {name: np.full(100, float(value)) for name in "abc"}


@on("local", "memory", "s3")
@pytest.mark.parametrize("options", [{}, {"names": ["a", "b", "c"]}, {"strict": False}], ids=str)
def test_a_watch_keeps_the_last_step_that_it_announced(store, options):
    run, served = CheckpointManager(store.root), layers(0)
    for step in (1, 2):
        run.save(step, layers(step), durable=False)
    flip_bit(store.url("ckpt-2.data-00000-of-00001"), -1)
    with pytest.warns(CheckpointWarning, match="passed over the damaged step 2"):
        assert [step for step, _ in run.watch(timeout=0, into=served, **options)] == [1]
    assert_same(served, layers(1))


@on("s3")
def test_a_step_that_is_pruned_under_a_watch_leaves_no_trace(store):
    run, served = CheckpointManager(store.root), {"a": np.zeros(50_000), "b": np.zeros(50_000)}
    run.save(1, {name: array + 1 for name, array in served.items()}, max_shard_size=1)

    def prune_at_the_second_shard(method, url):
        if method == "GET" and "data-00001" in url:
            raw, root = store.raw()
            for path in raw.find(root):
                raw.rm_file(path)

    store.proxy().fault = prune_at_the_second_shard
    assert list(CheckpointManager(store.root).watch(timeout=0, into=served)) == []
    assert not any(array.any() for array in served.values())


@on("s3")
def test_a_partial_restore_downloads_only_its_part(store):
    run, served = CheckpointManager(store.root), {"base": np.ones(500_000), "adapter": np.zeros(10)}
    run.save(1, served | {"adapter": np.full(10, 5.0)})
    proxy = store.proxy()
    assert (
        CheckpointManager(store.root).restore(into=served, names="adapter")[0] == 1 and (served["adapter"] == 5).all()
    )
    assert 80 < sum(request.answered_bytes for request in proxy.requests) < 500_000


@pytest.mark.filterwarnings("ignore::tensor_io.CheckpointWarning")
def test_no_rank_keeps_a_part_of_a_step_that_another_found_damaged(tmp_path):
    def state(rank, value, *names):
        return {name: Shard(np.full(4, float(value)), (8,), (4 * rank,)) for name in names}

    def save(group):
        run = CheckpointManager(tmp_path, group=group)
        run.save(1, state(group.rank, 1, "old"))
        run.save(2, state(group.rank, 2, "old", "new"))

    def restore(group):
        into = state(group.rank, 0, "old", "new")
        step, _ = CheckpointManager(tmp_path, group=group).restore(into=into, strict=False)
        return step, into["old"].array.tolist(), into["new"].array.tolist()

    assert on_ranks(save, 2, MemoryStore()) == [None, None]
    flip_bit(tmp_path / "ckpt-2.data-00001-of-00002", 0)
    assert on_ranks(restore, 2, MemoryStore()) == [(1, [1] * 4, [0] * 4)] * 2
    assert not tensor_io.verify(tmp_path)
