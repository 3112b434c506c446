"""What torch saves reads as torch reads it."""

import argparse
import collections
import json
import warnings

import numpy as np
import pytest
import torch

import tensor_io
from filesystems import errors
from tests.support.checkpoints import assert_same
from tests.support.command import in_this_process, report
from tests.support.foreign import assert_reads, fuzz, load_alone, upload
from tests.support.helpers import flip_bit
from tests.support.internals import TORCH_TYPES, torch_as_array
from tests.support.stores import on

both_formats = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "older"])


def as_numpy(value):
    if isinstance(value, torch.Tensor):
        dtype = next(ours for ours, theirs in TORCH_TYPES.items() if theirs == value.dtype)
        return torch_as_array(value.detach().resolve_conj().resolve_neg().contiguous()).view(dtype.numpy).copy()
    if isinstance(value, dict):
        kind = collections.OrderedDict if hasattr(value, "_metadata") else dict
        return kind((key, as_numpy(item)) for key, item in value.items())
    return type(value)(map(as_numpy, value)) if isinstance(value, list | tuple) else value


def network():
    torch.manual_seed(0)
    layers = [torch.nn.Embedding(5, 4), torch.nn.BatchNorm1d(4), torch.nn.LSTM(4, 3), torch.nn.Linear(4, 5)]
    layers[3].weight = layers[0].weight
    return torch.nn.Sequential(*layers)


@both_formats
def test_every_dtype(tmp_path, is_zip):
    types = [theirs for ours, theirs in TORCH_TYPES.items() if ours.plain is ours and not ours.needs_upgrade]
    types = [each for each in types if is_zip or each in torch.storage._dtype_to_storage_type_map()]
    if torch.__version__ < "2.6":  # which has these, and cannot save them
        types = [each for each in types if each not in (torch.uint16, torch.uint32, torch.uint64)]
    bits = torch.randint(2, (3, 32), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    state = {str(each): bits.clone().view(each) for each in types}
    torch.save(state, path := tmp_path / "m.pt", _use_new_zipfile_serialization=is_zip)
    assert len(assert_reads(path, as_numpy(state), tmp_path).verified) == len(state) * is_zip


@both_formats
def test_views_and_shared_storage(tmp_path, is_zip):
    base, waves = torch.randn(6, 5, 4, 3), torch.randn(4, 3, dtype=torch.complex64)
    state = {
        "base": base,
        "again": base,
        "parameter": torch.nn.Parameter(base[2]),
        "channels last": torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        "permuted part": base[1:5:2, :, 1:].permute(2, 0, 3, 1),
        "expanded": torch.arange(4).expand(3, 2, 4),
        "unfolded": torch.arange(9.0).unfold(0, 4, 2),
        "diagonal": base[0, 0].diagonal(),
        "conjugate": waves.conj().T,
        "negated": torch.randn(3, dtype=torch.complex64).conj().imag,
        "empty": torch.zeros(0, 3),
        "scalar": base[1, 1, 1, 1],
    }
    if not is_zip:
        del state["negated"]  # torch cannot read that back from there
    torch.save(state, path := tmp_path / "m.pt", _use_new_zipfile_serialization=is_zip)
    assert_reads(path, as_numpy(torch.load(path, weights_only=True)), tmp_path)


def test_random_views_that_take_many_requests(tmp_path):
    generator, base = np.random.default_rng(0), torch.arange(3_000_000, dtype=torch.int32)
    state = {}
    for number in range(25):
        shape = generator.choice([1, 2, 7, 40], generator.integers(1, 4)).tolist()
        strides = generator.choice([0, 1, 3, 40, 5_000, 25_000], len(shape)).tolist()
        state[str(number)] = base.as_strided(shape, strides, number)
    torch.save(state | {"large": base.view(1500, 2000)[:, 1:].T}, path := tmp_path / "m.pt")
    assert_reads(path, as_numpy(torch.load(path, weights_only=True)), tmp_path)


@both_formats
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_training_state(tmp_path, is_zip, protocol):
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    arrays = [np.arange(6.0).reshape(2, 3).T, np.arange(3, dtype=">i2"), np.array(["ab", "ü"]), np.zeros((0, 2))]
    arrays += [np.arange(24).reshape(2, 3, 4).transpose(1, 2, 0), np.array(["2020-01-02"], "M8[D]")]
    plain = {"epoch": 3, "none": None, "text": "é", "bytes": b"\0\xff", "empty": b"", "huge": 1 << 70, 5: (1.5, [True])}
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), **plain}
    others = {"arrays": arrays, "best": np.float32(0.5), "size": torch.Size([2]), "seen": collections.Counter("aab")}
    torch.save(
        state | others, path := tmp_path / "m.ckpt", pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip
    )
    native = [array.astype(array.dtype.newbyteorder("="), order="C") for array in arrays]
    wanted = {"arrays": native, "best": np.array(0.5, np.float32), "size": (2,), "seen": others["seen"]}
    assert_same(load_alone(path), as_numpy(state) | wanted)
    tensor_io.convert(path, tmp_path / "m.npz")
    assert_same(tensor_io.load(tmp_path / "m.npz"), as_numpy(state) | wanted)
    fresh = torch.optim.Adam(model.parameters())
    with warnings.catch_warnings(action="ignore"):
        fresh.load_state_dict(tensor_io.load(path, into={"optimizer": fresh.state_dict()}, strict=False)["optimizer"])
    torch.testing.assert_close(fresh.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)


@both_formats
def test_a_whole_module_gives_its_state_dict(tmp_path, is_zip):
    state = {"model": (model := network()), "args": argparse.Namespace(rate=0.1)}
    torch.save(state, path := tmp_path / "m.pth", _use_new_zipfile_serialization=is_zip)
    with pytest.warns(tensor_io.CheckpointWarning, match=r"container\.Sequential.*argparse\.Namespace") as warned:
        assert_same(tensor_io.load(path), {"model": as_numpy(dict(model.state_dict()))})
    assert len(warned) == 1


@pytest.mark.filterwarnings("ignore")
def test_modules_that_point_at_each_other_or_are_quantized(tmp_path):
    model = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(9))
    for layer in model:
        layer.peers = list(model)
    torch.save(model, path := tmp_path / "m.pt")
    assert_same(tensor_io.load(path), as_numpy(dict(model.state_dict())))
    model.weights = torch.quantize_per_tensor(torch.ones(2), 0.5, 1, torch.qint8)
    torch.save(model, path)
    assert tensor_io.load(path)["weights.scale"] == 0.5


@pytest.mark.skipif(torch.__version__ < "2.7", reason="this torch has one alignment")
@pytest.mark.parametrize("alignment", [8, 16, 48, 4096])
def test_any_alignment(tmp_path, alignment):
    from torch.utils.serialization import config

    with config.patch("save.storage_alignment", alignment):
        torch.save(state := {n: torch.arange(n + 1.0) for n in range(30)}, path := tmp_path / "m.pt")
    assert_same(tensor_io.load(path), as_numpy(state))


@pytest.mark.filterwarnings("ignore")
def test_torchscript(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)).eval()
    torch.jit.script(model).save(path := tmp_path / "m.pt")
    assert_reads(path, as_numpy(dict(model.state_dict())), tmp_path)
    torch.jit.freeze(torch.jit.script(model[0])).save(path)
    assert_same(load_alone(path)["CONSTANTS.c0"], as_numpy(model[0].weight))


@pytest.mark.filterwarnings("ignore")
def test_tensors_of_several_parts_and_of_none(tmp_path):
    dense = torch.tensor([[0.0, 2], [3, 0]])
    quantized, sparse, rows = (
        torch.quantize_per_tensor(dense, 0.5, 1, torch.qint8),
        dense.to_sparse(),
        dense.to_sparse_csr(),
    )
    torch.save({"q": quantized, "coo": sparse, "csr": rows, "meta": dense.to("meta")}, path := tmp_path / "m.pt")
    with pytest.raises(errors.UnimplementedError, match="'meta' is of type meta"):
        tensor_io.load(path)
    found = tensor_io.load(path, rename={"meta": None})
    assert_same(found["q"], {"values": quantized.int_repr().numpy(), "scale": 0.5, "zero_point": 1})
    parts = {"indices": sparse.indices(), "values": sparse.values(), "size": (2, 2), "layout": "torch.sparse_coo"}
    assert_same(found["coo"], as_numpy(parts))
    assert_same(found["csr"]["compressed_indices"], rows.crow_indices().numpy())


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this torch has no FP4")
def test_fp4(tmp_path):
    bits = torch.arange(24, dtype=torch.uint8).reshape(4, 6)
    state = {"whole": bits.clone(), "part": bits[1:, ::2]}
    torch.save({name: each.view(torch.float4_e2m1fn_x2) for name, each in state.items()}, path := tmp_path / "m.pt")
    for name, found in tensor_io.load(path, framework="torch").items():
        assert found.dtype == torch.float4_e2m1fn_x2 and torch.equal(found.view(torch.uint8), state[name])


@pytest.mark.skipif(not hasattr(torch.serialization, "set_crc32_options"), reason="this torch always writes CRCs")
def test_a_zip_without_crcs_is_not_called_verified(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(state := {"x": torch.arange(5)}, path := tmp_path / "m.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert assert_reads(path, as_numpy(state), tmp_path).unverified == ["x"]


def test_a_flipped_bit_that_torch_loads_is_data_loss(tmp_path):
    torch.save({"x": torch.zeros(5000)}, path := tmp_path / "m.pt")
    flip_bit(path, 10_000)
    assert torch.load(path, weights_only=True, mmap=True)["x"].any()
    with pytest.raises(errors.DataLossError, match="'x' is damaged"):
        tensor_io.load(path)


@on("s3", "http")
@both_formats
def test_one_tensor_fetches_only_its_bytes(store, tmp_path, is_zip):
    state = {f"layer{n}": torch.full((100_000,), n) for n in range(40)}
    torch.save(state, path := tmp_path / "m.pt", _use_new_zipfile_serialization=is_zip)
    upload(store, path)
    proxy = store.proxy()
    assert_same(tensor_io.load(store.url("m.pt"), names="layer7"), {"layer7": state["layer7"].numpy()})
    assert len(proxy.requests) < 20 and sum(each.answered_bytes for each in proxy.requests) < 1_200_000


@both_formats
def test_seeded_damage_gives_a_status(tmp_path, is_zip):
    state = {"model": torch.nn.Linear(2, 2), "numpy": np.ones(2), "sparse": torch.eye(2).to_sparse()}
    torch.save(state, path := tmp_path / "m.pt", _use_new_zipfile_serialization=is_zip)
    assert fuzz(path, path, 1000) > 200


@pytest.mark.parametrize("unread", [argparse.Namespace(lr=1), torch.float16])
def test_a_filter_does_not_hide_from_diff_what_was_left_out(tmp_path, unread):
    torch.save({"w": torch.ones(3), "hyper": {"batch": 3, "unread": unread}}, path := tmp_path / "a.pt")
    assert report("diff", path, path, "--filter", "^hyper", run=in_this_process, code=2)["not_compared"]


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_tensors_are_averaged_only_if_their_indices_agree(tmp_path, layout):
    for name, dense in {"a": torch.eye(2), "b": 3 * torch.eye(2), "moved": torch.eye(2).roll(1, 0)}.items():
        torch.save({"s": dense.to_sparse(layout=layout)}, tmp_path / name)
    with pytest.raises(errors.InvalidArgumentError, match="indices' differs .* sparse"):
        tensor_io.average([tmp_path / "a", tmp_path / "moved"], tmp_path / "mean")
    assert not tensor_io.exists(tmp_path / "mean")
    tensor_io.average([tmp_path / "a", tmp_path / "b"], tmp_path / "mean")
    assert tensor_io.load(tmp_path / "mean")["s"]["values"].tolist() == [2, 2]


@pytest.mark.filterwarnings("ignore")
def test_torchscripts_code_and_extra_files_count(tmp_path):
    linear = torch.nn.Linear(2, 2)

    def saved(name, activation, labels):
        traced = torch.jit.trace(torch.nn.Sequential(linear, activation), torch.ones(2))
        traced.save(tmp_path / name, _extra_files={"labels": labels})
        return tmp_path / name

    def changed_files(a, b, code):
        return [each["name"] for each in json.loads(in_this_process("diff", a, b, "--json", code=code).stdout)["files"]]

    first, other = saved("a.pt", torch.nn.ReLU(), "cat dog"), saved("b.pt", torch.nn.Tanh(), "dog cat")
    assert changed_files(first, saved("again.pt", torch.nn.ReLU(), "cat dog"), code=2) == []
    assert changed_files(first, other, code=1) == ["extra/labels", "code/"]
    assert "extra/labels" in tensor_io.convert(first, tmp_path / "out").left_out
    assert tensor_io.verify(first)
    for text in (b"cat dog", b"code/__torch__"):
        flip_bit(first, first.read_bytes().index(text))
    assert sorted(name.split("/")[0] for name in tensor_io.verify(first).damaged) == ["code", "extra"]
