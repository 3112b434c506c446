"""What the gguf package writes reads as that package reads it."""

import sys

import gguf
import numpy as np
import pytest

import tensor_io
from filesystems import errors
from tests.support.checkpoints import assert_same, sample
from tests.support.foreign import assert_reads, fuzz, upload
from tests.support.internals import GGUF_PLAIN_TYPES, GGUF_QUANTIZED_TYPES
from tests.support.stores import on

KINDS = gguf.GGMLQuantizationType


def saved(path, tensors, alignment=None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_array("words", [f"é{n}" * (n % 7) for n in range(20_000 if len(tensors) > 3 else 3)])
    writer.add_array("scores", [0.5, -1.0])
    writer.add_int16("small", -3)
    writer.add_bool("flag", True)
    if alignment:
        writer.add_custom_alignment(alignment)
    for name, array in tensors.items():
        writer.add_tensor(name, array.copy(), raw_dtype=KINDS.__members__.get(name))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def blocks(kind, rows=3):
    return sample("uint8", (rows, 2 * gguf.GGML_QUANT_SIZES[kind][1]))


def test_our_table_of_types_is_the_packages():
    for kind, sizes in gguf.GGML_QUANT_SIZES.items():
        assert kind in GGUF_PLAIN_TYPES or GGUF_QUANTIZED_TYPES[kind] == (kind.name, *sizes)


@pytest.mark.parametrize("options", [{}, {"alignment": 256}, {"endianess": gguf.GGUFEndian.BIG}], ids=str)
def test_plain_types_and_metadata(tmp_path, options):
    state = {name: sample(name, (2, 3, 5)) for name in GGUF_PLAIN_TYPES.values() if name != "bfloat16"}
    path = saved(tmp_path / "m.gguf", state, **options)
    assert not assert_reads(path, state, tmp_path).verified
    metadata = tensor_io.open(path).metadata
    assert metadata["words"] == [f"é{n}" * (n % 7) for n in range(20_000)]
    assert [metadata[key] for key in ("general.architecture", "scores", "small", "flag")] == [
        "llama",
        [0.5, -1],
        -3,
        True,
    ]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_quantized_type(tmp_path):
    kinds = [kind for kind in gguf.quants._type_traits if kind != KINDS.BF16]
    stored = {kind.name: blocks(kind, 20_000 if kind == KINDS.Q4_0 else 3) for kind in kinds}
    path = saved(tmp_path / "m.gguf", stored | {"BF16": sample("bfloat16").view(np.uint8)})
    wanted = {kind.name: gguf.dequantize(stored[kind.name], kind) for kind in kinds}
    assert_reads(path, wanted | {"BF16": sample("bfloat16")}, tmp_path)
    assert tensor_io.open(path).info("Q4_K") == ("Q4_K", "Q4_K", (3, 512), 3 * 2 * 144)


def test_what_cannot_be_decoded_is_still_listed(tmp_path, monkeypatch):
    path = saved(tmp_path / "m.gguf", {"Q8_K": blocks(KINDS.Q8_K), "Q4_0": blocks(KINDS.Q4_0), "x": np.ones(2)})
    with pytest.raises(errors.UnimplementedError, match="Q8_K.*cannot decode it"):
        tensor_io.load(path)
    assert tensor_io.verify(path).unverified == ["Q8_K", "Q4_0", "x"]
    monkeypatch.setitem(sys.modules, "gguf", None)
    with tensor_io.open(path) as ckpt, pytest.raises(errors.UnimplementedError, match=r"\[gguf\] extra"):
        assert ckpt.info("Q4_0").shape == (3, 64) and ckpt["x"].tolist() == [1, 1] and tensor_io.verify(path)
        ckpt["Q4_0"]


def test_a_split_model(tmp_path):
    (folder := tmp_path / "model").mkdir()
    saved(folder / "m.gguf", state := {name: sample("float32", seed=ord(name)) for name in "abc"}, split_max_tensors=1)
    assert_reads(folder, state, tmp_path)
    with tensor_io.open(folder / "m-00002-of-00003.gguf") as ckpt:
        assert list(ckpt) == list(state) and ckpt.metadata["small"] == -3
    (folder / "m-00003-of-00003.gguf").rename(tmp_path / "renamed.gguf")
    with pytest.raises(errors.FailedPreconditionError, match="one of 3 parts"):
        tensor_io.load(tmp_path / "renamed.gguf")
    with pytest.raises(errors.NotFoundError, match="m-00003-of-00003.gguf: this shard is missing"):
        tensor_io.load(folder)


@on("s3")
def test_one_tensor_fetches_little_else(store, tmp_path):
    upload(store, saved(tmp_path / "m.gguf", state := {f"layer{n}": np.full(100_000, n) for n in range(40)}))
    proxy = store.proxy()
    assert_same(tensor_io.load(store.url("m.gguf"), names="layer7"), {"layer7": state["layer7"]})
    index = gguf.GGUFReader(tmp_path / "m.gguf").data_offset  # whose end is found with a window that doubles
    assert sum(each.answered_bytes for each in proxy.requests) < 2 * index + state["layer7"].nbytes
    assert len(proxy.requests) < 20


def test_damage(tmp_path):
    path = saved(tmp_path / "m.gguf", {"x": np.ones(4), "Q4_0": blocks(KINDS.Q4_0, 1)})
    whole = path.read_bytes()
    path.write_bytes(whole[:-40])
    assert "m.gguf is truncated" in tensor_io.verify(path).damaged["Q4_0"]
    assert fuzz(path, path, 2000, data=whole) > 500


def test_tensors_cannot_claim_the_same_bytes(tmp_path):
    path = saved(tmp_path / "m.gguf", {"a": np.ones(1000), "b": np.ones(1000)})
    path.write_bytes(path.read_bytes().replace((8000).to_bytes(8, "little"), bytes(8))[:-8000])
    with pytest.raises(errors.DataLossError, match="its tensors overlap"):
        tensor_io.open(path)
