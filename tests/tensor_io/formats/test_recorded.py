"""Checkpoints that TensorFlow wrote: their values, their bytes, and every path that should find them."""

import os
import re
import shutil
import warnings

import numpy as np
import pytest

import tensor_io
from filesystems import errors
from tests.support.checkpoints import CASES, PUBLIC, assert_same, digest, expected, prefix_of, skip_without
from tests.support.helpers import DATA, copy_tree, flip_bit
from tests.support.internals import dtypes, raw_bundles, state_file
from tests.support.stores import on

RECORDED = [pytest.param(case, id=case.name) for case in CASES]
WITH_ORDER = [pytest.param(case, id=case.name) for case in CASES if "write_order" in expected(case)]


def assert_values(path, case):
    wanted = expected(case)["tensors"]
    with tensor_io.open(path) as ckpt:
        listed = {name: (ckpt.info(name).dtype, list(ckpt.info(name).shape)) for name in ckpt}
    assert listed == {name: (tensor["dtype"], tensor["shape"]) for name, tensor in wanted.items()}
    lacking = [name for name, tensor in wanted.items() if dtypes.named(tensor["dtype"]).needs_upgrade]
    for name in lacking:
        with pytest.raises(errors.UnimplementedError, match=f"{name!r} .* upgrade ml_dtypes"):
            tensor_io.load(path, names=name)
        del wanted[name]
    with warnings.catch_warnings(action="ignore", category=tensor_io.CheckpointWarning):
        loaded = tensor_io.load(path, names=list(wanted) if lacking else None)
    assert {name: digest(array) for name, array in loaded.items()} == {
        name: tensor["sha256"] for name, tensor in wanted.items() if tensor["sha256"]
    }
    for name, array in loaded.items():
        assert list(array.shape) == wanted[name]["shape"] and array.flags.writeable and array.dtype.isnative


@on("local", "memory")
@pytest.mark.parametrize("case", RECORDED + PUBLIC)
def test_values(store, case):
    copy_tree(case, store.url("moved [1] é"))
    assert_values(store.url("moved [1] é/" + expected(case)["prefix"]), case)
    assert_values(store.url("moved [1] é"), case)
    report = tensor_io.verify(store.url("moved [1] é"))
    assert report.ok and sorted(report.verified) == sorted(expected(case)["tensors"])


@pytest.mark.parametrize("case", RECORDED + PUBLIC)
def test_converting_keeps_the_values(case, tmp_path):
    skip_without(*(tensor["dtype"] for tensor in expected(case)["tensors"].values()))
    with warnings.catch_warnings(action="ignore"):
        tensor_io.convert(case, tmp_path / "copy")
        assert_same(tensor_io.load(tmp_path / "copy"), tensor_io.load(case))


def assert_same_files(prefix, original):
    for suffix in (".index", ".data-00000-of-00001"):
        assert (
            prefix.with_name(prefix.name + suffix).read_bytes()
            == original.with_name(original.name + suffix).read_bytes()
        )


@pytest.mark.parametrize("case", [each for each in WITH_ORDER if not each.id.startswith("slices")])
def test_saving_gives_tensorflows_bytes(case, tmp_path):
    skip_without(*(tensor["dtype"] for tensor in expected(case)["tensors"].values()))
    wanted, loaded = expected(case), tensor_io.load(case)
    state = {}
    for name, _ in wanted["write_order"]:
        dtype = wanted["tensors"][name]["dtype"]
        state[name] = loaded[name].view([(dtype, loaded[name].dtype)]) if dtype.startswith("q") else loaded[name]
    tensor_io.save(tmp_path / "ours", state)
    assert_same_files(tmp_path / "ours", case / wanted["prefix"])


@pytest.mark.parametrize("case", WITH_ORDER)
def test_streaming_slices_gives_tensorflows_bytes(case, tmp_path):
    wanted = expected(case)
    parts = [(name, spec, dtypes.named(wanted["tensors"][name]["dtype"])) for name, spec in wanted["write_order"]]
    writer = raw_bundles.BundleWriter(tmp_path / "ours")
    for (name, spec, dtype), array in zip(parts, raw_bundles.restore(case, parts), strict=True):
        writer.add(name, dtype, array, spec)
    writer.finish()
    assert_same_files(tmp_path / "ours", case / wanted["prefix"])


@pytest.mark.parametrize(
    ("case", "path"),
    [
        *(("manager", path) for path in ("ckpt-14", "ckpt-14.index", "ckpt-14.data-00000-of-00001", "checkpoint", ".")),
        ("manager", "ckpt-14.meta"),
        ("manager_stale_paths", "checkpoint"),
        ("merged_shards", "ckpt.data-00002-of-00004"),
        ("saved_model", "variables"),
        ("saved_model", "saved_model.pb"),
        ("v1_sharded", "model.ckpt-74179"),
        ("v1_sharded", "model.ckpt-74179-00001-of-00002"),
        ("v1_sharded", "checkpoint"),
        ("v1_plain", "checkpoint"),
    ],
)
@pytest.mark.parametrize("spell", [str, os.fsencode, lambda path: path, lambda path: f"file://{path}"])
def test_any_path_that_a_person_would_give(case, path, spell):
    assert_values(spell(DATA / "checkpoints" / case / path), DATA / "checkpoints" / case)


@pytest.mark.parametrize("case", [pytest.param(case, id=case.name) for case in CASES if "state" in expected(case)])
def test_the_state_file(case):
    wanted = expected(case)
    state = state_file.parse((case / "checkpoint").read_bytes())
    assert state == (wanted["state"]["model_checkpoint_path"], wanted["state"]["all_model_checkpoint_paths"])
    assert state_file.parse(state_file.encode(state.paths)) == state
    assert tensor_io.latest_checkpoint(case) == str(case / wanted["prefix"])


@pytest.mark.parametrize(
    "text",
    [
        b"# a note\r\nmodel_checkpoint_path : 'ckpt-8'  # why\r\n",
        b'\xef\xbb\xbfmodel_checkpoint_path: "ckpt" "-8"',
        b"# a note\rmodel_checkpoint_path: 'ckpt-8'\r\x1a",
        b'model_checkpoint_path: "C:\\\\runs\\\\ckpt-8"',
        b'model_checkpoint_path: "gs://elsewhere/run/ckpt-8"',
    ],
)
def test_a_state_file_that_was_edited(tmp_path, text):
    copy_tree(DATA / "checkpoints/manager", str(tmp_path))
    (tmp_path / "checkpoint").write_bytes(text)
    for path in (tmp_path, tmp_path / "checkpoint"):
        assert tensor_io.open(path).path == str(tmp_path / "ckpt-8")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_a_state_file_that_is_not_utf8_is_called_that(tmp_path, encoding):
    copy_tree(DATA / "checkpoints/manager", str(tmp_path))
    (tmp_path / "checkpoint").write_text('# révisé\r\nmodel_checkpoint_path: "ckpt-8"\r\n', encoding)
    with pytest.raises(errors.DataLossError, match="checkpoint: it is not UTF-8 text .* save it again as UTF-8"):
        tensor_io.open(tmp_path / "checkpoint")
    for ask in (tensor_io.latest_checkpoint, lambda run: tensor_io.CheckpointManager(run).restore()):
        with pytest.raises(errors.DataLossError, match="`checkpoint` file .* not UTF-8 text"):
            ask(tmp_path)
    tensor_io.CheckpointManager(tmp_path).save(20, {})
    assert tensor_io.open(tmp_path / "checkpoint").path == str(tmp_path / "ckpt-20")


def test_an_ambiguous_directory_lists_its_candidates(tmp_path):
    copy_tree(DATA / "checkpoints/manager", str(tmp_path))
    (tmp_path / "checkpoint").unlink()
    with pytest.raises(errors.InvalidArgumentError, match="ckpt-14, ckpt-6, ckpt-8"):
        tensor_io.load(tmp_path)
    assert tensor_io.latest_checkpoint(tmp_path) is None
    with pytest.raises(errors.NotFoundError, match="there is ckpt-14"):
        tensor_io.load(tmp_path / "ckpt")


def test_a_variant_is_listed_and_left_out_with_a_warning():
    name = "iterator/.ATTRIBUTES/ITERATOR_STATE"
    with pytest.warns(tensor_io.CheckpointWarning, match=name):
        assert name not in tensor_io.load(prefix_of("variant_iterator"))
    with tensor_io.open(prefix_of("variant_iterator")) as ckpt, pytest.raises(errors.UnimplementedError):
        ckpt[name]


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1250\n"
SHARD = "ckpt.data-00001-of-00004"


@pytest.mark.parametrize(
    ("file", "harm", "kind", "cause"),
    [
        (SHARD, lambda path: flip_bit(path, 7), errors.DataLossError, "tensor '.+' is damaged: its checksum"),
        (SHARD, lambda path: os.truncate(path, 9), errors.DataLossError, "tensor '.+' is damaged: .*truncated"),
        (SHARD, os.unlink, errors.NotFoundError, "missing, and tensor '.+'"),
        (SHARD, lambda path: path.write_bytes(LFS_POINTER), errors.DataLossError, "tensor '.+'.*git lfs pull"),
        ("ckpt.index", lambda path: flip_bit(path, 30), errors.DataLossError, "checksum"),
        ("ckpt.index", lambda path: os.truncate(path, 500), errors.DataLossError, "truncated"),
        ("ckpt.index", lambda path: path.write_bytes(LFS_POINTER), errors.DataLossError, "git lfs pull"),
        ("ckpt.index", os.unlink, errors.NotFoundError, "missing"),
    ],
)
def test_damage_names_the_file_the_tensor_and_the_cause(tmp_path, file, harm, kind, cause):
    copy_tree(DATA / "checkpoints/merged_shards", str(tmp_path))
    harm(tmp_path / file)
    with pytest.raises(kind, match=f"{re.escape(file)}.*{cause}"):
        tensor_io.load(tmp_path / "ckpt")


def test_opening_reads_only_the_index(tmp_path):
    shutil.copy(prefix_of("dtypes").with_suffix(".index"), tmp_path)
    assert len(tensor_io.open(tmp_path / "ckpt")) == len(expected(DATA / "checkpoints/dtypes")["tensors"])


def test_plain_names():
    stored = tensor_io.load(prefix_of("object_graph"))
    plain = tensor_io.load(prefix_of("object_graph"), plain_names=True)
    for name, key in {
        "model/layers/0/bias": "model/layers/0/bias/.ATTRIBUTES/VARIABLE_VALUE",
        "model/extras/a/b": "model/extras/a.Sb/.ATTRIBUTES/VARIABLE_VALUE",
        "model/extras/v1.5": "model/extras/v1..5/.ATTRIBUTES/VARIABLE_VALUE",
        "model/table/table-keys": "model/table/.ATTRIBUTES/table-keys",
        "optimizer/m/model/tied": "model/tied/.OPTIMIZER_SLOT/optimizer/m/.ATTRIBUTES/VARIABLE_VALUE",
    }.items():
        assert np.array_equal(plain[name], stored[key])
    assert len(plain) == len(stored) - 1
    weights = tensor_io.load(prefix_of("object_graph"), plain_names=True, optimizer_slots=False)
    assert set(plain) - set(weights) == {name for name in plain if name.startswith(("optimizer/m/", "optimizer/v/"))}


@pytest.mark.filterwarnings("error")
def test_the_escapes_of_a_state_file():
    assert state_file.parse(rb'model_checkpoint_path: "\303\251\x41\\n\"\d\7" "7"').latest == 'éA\\n"\\d\a7'
