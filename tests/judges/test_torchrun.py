"""Real ranks, with gloo."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow as tf

import tensor_io
from filesystems import gfile
from tests.support import servers
from tests.support.checkpoints import assert_same
from tests.support.helpers import ROOT, flip_bit, names, run
from tests.support.stores import on

JOB = Path(__file__).with_name("torch_job.py")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def torchrun(store, ranks, *arguments):
    address = ["--master-addr", "127.0.0.1", "--master-port", servers.free_port()]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks, *address, *arguments]
    return run(*command, env=store.environment | LOOPBACK)


def unsupervised(store, ranks, *arguments):
    """torchrun would end the other ranks itself as soon as one dies."""
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(servers.free_port()), "WORLD_SIZE": str(ranks), **LOOPBACK}
    processes = [
        subprocess.Popen(
            [sys.executable, *arguments], env=store.environment | job | {"RANK": str(rank)}, stdout=subprocess.PIPE
        )
        for rank in range(ranks)
    ]
    try:
        return [process.communicate(timeout=200)[0].decode() for process in processes]
    finally:
        for process in processes:
            process.kill()


@on("local", "s3")
@pytest.mark.turns("store")
def test_four_ranks_save_one_is_killed_and_others_restore(store, tmp_path):
    torchrun(store, 4, JOB, "save", store.root)
    manager, expected = tensor_io.CheckpointManager(store.url("run")), tensor_io.load(store.url("expected-3"))
    assert manager.steps() == [2, 3]
    assert_same(manager.restore(), (3, expected))
    sizes = [gfile.stat(path).length for path in gfile.glob(store.url("run/ckpt-3.data-*-of-00004"))]
    assert sum(sizes) == gfile.stat(store.url("expected-3.data-00000-of-00001")).length and min(sizes) > 4000
    tensor_io.copy(manager.path(3), tmp_path / "copy")
    for name, array in tensor_io.open(store.url("expected-3")).items():
        assert tf.train.load_variable(str(tmp_path / "copy"), name).tobytes() == array.tobytes()

    outputs = unsupervised(store, 4, JOB, "die", store.root)
    assert all(re.search("DeadlineExceededError.* rank 2 did not report", outputs[rank]) for rank in (0, 1, 3)), outputs
    for ranks in (3, 1):
        assert torchrun(store, ranks, JOB, "restore", store.root).count("restored 3, 0 passed over") == ranks

    # The last rank's first bytes are a slice that only some of the readers need.
    flip_bit(store.url("run/ckpt-3.data-00003-of-00004"), 0)
    assert torchrun(store, 3, JOB, "restore", store.root).count("restored 2, 1 passed over") == 3

    torchrun(store, 2, JOB, "save", store.root)
    assert_same(manager.restore(), (3, tensor_io.load(store.url("expected-3"))))
    left = names(store.url("run"))
    journals = [name for name in left if ".lock-" in name]  # on a bucket, the killed rank's shard may land for an hour
    assert (len(left) - len(journals), len(journals)) == (7, int(store.root.startswith("s3://")))


@on("local")
def test_the_example(store):
    losses = []
    for ranks, steps in [(4, ["10", "20"]), (3, ["30", "40"])]:
        lines = re.findall(
            r"step (\d+) .* loss (.*)", torchrun(store, ranks, ROOT / "examples/torchrun_fsdp.py", store.root)
        )
        assert [step for step, _ in lines] == steps
        losses += [float(loss) for _, loss in lines]
    assert losses[2] < losses[0] / 2


@on("local")
def test_buffers_flat_parameters_and_pipeline_stages(store):
    torchrun(store, 2, JOB.with_name("stages_job.py"), store.root)


@on("s3")
def test_ranks_resume_from_their_mirror_and_publish_their_slices(store, tmp_path):
    job = JOB.with_name("publishing_job.py")
    torchrun(store, 2, job, tmp_path / "calm", tmp_path / "calm-mirror", 6)
    for disk, last_step in [("first", 3), ("second", 6)]:
        torchrun(store, 2, job, tmp_path / disk, store.root, last_step)
    assert_same(tensor_io.load(store.url("run")), tensor_io.load(tmp_path / "calm"))
    assert [tensor_io.open(store.url(f"weights/ckpt-{n}")).format for n in (3, 4, 6)] == ["patch", "bundle", "patch"]
