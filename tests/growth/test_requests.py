"""Requests, and the round trips that they take, stay in proportion to the job."""

import numpy as np
import pytest

import tensor_io
from filesystems import errors, gfile
from tensor_io.read import streaming
from tests.support.checkpoints import assert_same
from tests.support.helpers import flip_bit
from tests.support.stores import on

on_s3 = on("s3", "minio")


@on_s3
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_transposed_array_is_read_once(store, tmp_path, monkeypatch, save):
    monkeypatch.setattr(streaming, "_REORDERED_BYTES", 1 << 20)
    array = np.asfortranarray(np.random.default_rng(0).integers(0, 1 << 16, (700, 37, 150)).astype(">u2"))
    with gfile.GFile(store.url("a.npz"), "wb") as file:
        save(tmp_path / "a.npz", w=array)
        file.write((tmp_path / "a.npz").read_bytes())
    proxy = store.proxy()
    tensor_io.convert(store.url("a.npz"), tmp_path / "c")
    assert_same(tensor_io.load(tmp_path / "c")["w"], array.astype(np.uint16))
    assert len(proxy.requests) < 20 and sum(request.answered_bytes for request in proxy.requests) < 1.3 * array.nbytes
    flip_bit(store.url("a.npz"), 1 << 20)
    with pytest.raises(errors.DataLossError):
        tensor_io.convert(store.url("a.npz"), tmp_path / "c")
