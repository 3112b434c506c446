"""FP4 in safetensors, two values to a byte."""

import numpy as np
import pytest

import tensor_io
from filesystems import errors
from tests.support.checkpoints import assert_same, sample
from tests.support.helpers import flip_bit
from tests.support.internals import packing


@pytest.mark.parametrize("options", [{}, {"max_shard_size": 4}])
def test_it_is_listed_as_stored_and_read_in_every_way(tmp_path, options):
    state = {"x": sample("float4_e2m1fn", (6, 5)), "y": sample("float4_e2m1fn", (0, 2)), "z": sample("uint8")}
    tensor_io.save(path := tmp_path / "m.safetensors", state, **options)
    with tensor_io.open(path, mmap=True) as ckpt:
        assert ckpt.info("x") == ("x", "packed F4", (6, 5), 15)
        assert_same(dict(ckpt), state)
        assert_same(ckpt.read("x", (slice(1, 4), 3)), state["x"][1:4, 3].copy())
    assert_same(tensor_io.load(path, into={name: np.zeros_like(value) for name, value in state.items()}), state)
    for name in ("bundle", "again.safetensors"):
        tensor_io.convert(path, tmp_path / name)
        assert_same(tensor_io.load(tmp_path / name), state)
    tensor_io.convert(path, tmp_path / "wide.npz", dtype="float32")
    assert_same(tensor_io.load(tmp_path / "wide.npz")["x"], state["x"].astype(np.float32))


def test_a_flipped_bit_is_data_loss(tmp_path):
    tensor_io.save(path := tmp_path / "m.safetensors", {"x": sample("float4_e2m1fn", (4,))})
    assert tensor_io.verify(path).verified == ["x"]
    flip_bit(path, -1)
    with pytest.raises(errors.DataLossError, match="'x' is damaged: its checksum"):
        tensor_io.load(path)


def test_an_odd_count_is_refused_and_the_old_file_stays(tmp_path):
    tensor_io.save(path := tmp_path / "m.safetensors", old := {"x": np.ones(2)})
    with pytest.raises(errors.InvalidArgumentError, match="'x' has an odd number of FP4 values"):
        tensor_io.save(path, {"x": sample("float4_e2m1fn", (3, 5))})
    assert_same(tensor_io.load(path), old)


def test_runs_may_end_in_the_middle_of_a_byte():
    values = np.arange(16, dtype=np.uint8)
    packed = np.concatenate(list(packing.pack_runs(np.split(values, [1, 1, 4, 9]))))
    assert packed.tobytes().hex() == "1032547698badcfe"
