"""Damaged and outsized files give the right values or a status error: nothing else, and quickly."""

import json
import random
import warnings
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensor_io
from filesystems import errors, gfile
from tests.support.checkpoints import assert_same, layouts, prefix_of, state_at
from tests.support.helpers import copy_tree, names, read, write
from tests.support.internals import (
    Table,
    bundle_index,
    checksum,
    dtypes,
    encode_index,
    encode_table,
    limits,
    protobuf,
    table_layout,
)
from tests.support.stores import on

STATUS_ERRORS = (errors.DataLossError, errors.NotFoundError, errors.InvalidArgumentError, errors.UnimplementedError)


def mutations(data, most_offsets=2000):
    seeded = random.Random(len(data))
    for offset in seeded.sample(range(len(data)), min(len(data), most_offsets)):
        yield data[:offset] + bytes([data[offset] ^ 1 << seeded.randrange(8)]) + data[offset + 1 :]
    for _ in range(min(len(data), 60)):
        offset = seeded.randrange(len(data))
        yield data[:offset]
        yield data[:offset] + seeded.randbytes(4) + data[offset + 4 :]


def assert_never_wrong(directory, path, most_offsets=2000):
    with warnings.catch_warnings(action="ignore"):
        wanted, refusals = tensor_io.load(path), 0
        for file in (
            gfile.join(directory, name) for name in names(directory) if not name.startswith(("expected", "checkp"))
        ):
            original = read(file)
            for mutated in mutations(original, most_offsets):
                write(file, mutated)
                try:
                    assert_same(tensor_io.load(path), wanted)
                except STATUS_ERRORS:
                    refusals += 1
            write(file, original)
    assert refusals > 100


@on("memory")
@layouts
@pytest.mark.sweep(2)
def test_mutating_our_files(store, name, options):
    tensor_io.save(store.url(name), state_at(1), **options)
    assert_never_wrong(store.root, store.url(name))


@on("memory")
@pytest.mark.parametrize("case", ["slices_other_dtypes", "big_endian", "v1_sharded", "variant_iterator"])
@pytest.mark.slow
def test_mutating_tensorflows_files(store, case):
    copy_tree(prefix_of(case).parent, store.root)
    assert_never_wrong(store.root, store.url(prefix_of(case).name), most_offsets=200)


@on("memory")
@pytest.mark.parametrize(("case", "file"), [("slices_other_dtypes", "ckpt.index"), ("v1_plain", "model.ckpt-15080")])
@pytest.mark.sweep(1)
@pytest.mark.slow
def test_mutating_entries_behind_valid_checksums(store, case, file):
    copy_tree(prefix_of(case).parent, store.root)
    data = read(store.url(file))
    keys, values = Table(lambda offset, size: data[offset : offset + size], len(data)).items()
    refusals = 0
    for row, value in enumerate(values):
        for mutated in mutations(value):
            write(store.url(file), encode_table(keys, [*values[:row], mutated, *values[row + 1 :]]))
            try:
                with warnings.catch_warnings(action="ignore"):
                    tensor_io.verify(store.url(prefix_of(case).name))
                    tensor_io.load(store.url(prefix_of(case).name))
            except STATUS_ERRORS:
                refusals += 1
    assert refusals > 100


def safetensors_file(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(shape, start, stop, dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


@on("memory")
def test_mutating_safetensors_without_checksums(store):
    original = safetensors_file(
        {"__metadata__": {"k": "v"}, "a": entry([2], 0, 2), "b": entry([1, 2], 2, 10, "F32")}, bytes(10)
    )
    refusals = 0
    for mutated in mutations(original):
        write(store.url("m.safetensors"), mutated)
        try:
            tensor_io.load(store.url("m.safetensors"))
        except errors.DataLossError:
            refusals += 1
        except errors.UnimplementedError as error:
            assert "of type unknown(" in error.message
    assert refusals > 100


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ((1 << 39).to_bytes(8, "little") + b"{}", "header claims"),
        (safetensors_file({"a": entry([1 << 40], 0, 1 << 40)}), "truncated"),
        (safetensors_file({"a": entry([1 << 62, 1 << 62, 0], 0, 0)}), "not a possible shape"),
        (safetensors_file({"a": entry([-1], 0, 0)}), "not a possible shape"),
        (safetensors_file({"a": entry([1] * 65, 0, 1)}, b"x"), "rank 65"),
        (safetensors_file({"a": entry([2], 0, 2), "b": entry([2], 1, 3)}, b"xyz"), "overlaps"),
        (safetensors_file({"a": entry([2], 0, 1)}, b"x"), "do not fit"),
        (safetensors_file({"a": entry([1], 0, 1)}, b"xy"), "follow its last"),
        (safetensors_file({"a": entry([1], 0, 1, 9)}, b"x"), "no name"),
        (safetensors_file({"a": entry([1], 1, 0, "F9")}, b"x"), "do not fit"),
        (safetensors_file({"a": []}), "malformed"),
        (safetensors_file(b'{"a":1,"a":1}'), "twice"),
        (safetensors_file(b'{"a":' + b"[" * 100_000), "JSON"),
        (b"", "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_safetensors(tmp_path, content, cause):
    write(tmp_path / "m.safetensors", content)
    with pytest.raises(errors.DataLossError, match=f"m.safetensors.*{cause}"):
        tensor_io.load(tmp_path / "m.safetensors")


@pytest.mark.parametrize("shard", ["../m.safetensors", "/m.safetensors", "..\\m", "zip://a::b", ""])
def test_a_shard_name_cannot_leave_its_directory(tmp_path, shard):
    write(tmp_path / "m.safetensors.index.json", json.dumps({"weight_map": {"a": shard}}))
    with pytest.raises(errors.DataLossError, match="own directory"):
        tensor_io.load(tmp_path)


def test_a_shard_from_another_save_is_noticed(tmp_path):
    for step in (1, 2):
        tensor_io.save(tmp_path / f"{step}/m.safetensors", state_at(step), max_shard_size=1)
    (tmp_path / "2/m-00002-of-00003.safetensors").replace(tmp_path / "1/m-00002-of-00003.safetensors")
    with pytest.raises(errors.DataLossError, match="another save"):
        tensor_io.load(tmp_path / "1")


U8, STRING = dtypes.named("uint8"), dtypes.STRING


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ([("a", U8, (1 << 50,), None, 0, 1 << 50, 0)], "truncated"),
        ([("a", U8, (1 << 50,), None, 0, 4, 0)], "does not fit its shape"),
        ([("a", STRING, (1 << 50,), None, 0, 4, 0)], "more strings than bytes"),
        ([("a", STRING, (1 << 50,), None, 0, 1 << 51, 0)], "truncated"),
        ([("a", U8, (4,), None, 0, 4, 0), ("b", U8, (4,), None, 3, 4, 0)], "overlaps"),
        ([("a", U8, (1 << 50,), ((0, 4),), 0, 4, 0)], "gap"),
        ([("a", U8, (4,), ((0, 2),), 0, 2, 0), ("a", U8, (4,), ((1, 2),), 2, 2, 0)], "gap, or overlap"),
        ([("a", U8, (4,), ((3, 2),), 0, 2, 0)], "outside"),
        ([("a", U8, (1,) * 65, None, 0, 1, 0)], "rank 65"),
    ],
)
def test_malformed_bundles(tmp_path, monkeypatch, entries, cause):
    with monkeypatch.context() as unchecked:
        unchecked.setattr(bundle_index, "_encode_head", bundle_index._encode_head.__wrapped__)
        unchecked.setattr(limits, "RANK", 99)
        write(tmp_path / "c.index", encode_index([[(*entry, b"") for entry in entries]], 1, {}))
    write(tmp_path / "c.data-00000-of-00001", bytes(8))
    with pytest.raises(errors.DataLossError, match=cause):
        tensor_io.load(tmp_path / "c")


@pytest.mark.parametrize(
    ("extras", "kind", "cause"),
    [
        ({"version": 4}, errors.UnimplementedError, "later tensorenv"),
        ({"types": 7}, errors.DataLossError, "types are malformed"),
        ({"types": [[[], 7, None]]}, errors.DataLossError, "types are malformed"),
        ({"types": [[[[]], "set", None]]}, errors.DataLossError, "types are malformed"),
        ({"types": [[[], "set", None]] * 5000}, errors.DataLossError, "nested too deep"),
        ({"files": {"a": "absent"}}, errors.DataLossError, "side files is malformed"),
        ({"parts": {"a": ["absent"]}}, errors.DataLossError, "side files is malformed"),
        ({"files": ["a"]}, errors.DataLossError, "side files is malformed"),
        ({"structure": {"tensor": "absent"}}, errors.DataLossError, "not stored"),
        ({"structure": {"dict": [[[], 1]]}}, errors.DataLossError, "malformed"),
        ({"structure": json.loads("[" * 200 + "]" * 200)}, errors.DataLossError, "nested over"),
    ],
)
def test_extras_that_we_cannot_use(tmp_path, extras, kind, cause):
    write(tmp_path / "c.index", encode_index([[]], 1, extras))
    with pytest.raises(kind, match=cause):
        tensor_io.load(tmp_path / "c")


def test_a_snappy_bomb():
    block = protobuf.varint(1 << 31) + b"\0x\1"
    with pytest.raises(errors.DataLossError, match="claims to hold"):
        table_layout.unseal(block + checksum.mask(checksum.crc32c(block)).to_bytes(4, "little"))


def test_an_npz_whose_header_claims_too_much(tmp_path):
    with (
        zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive,
        archive.open("x.npy", "w") as member,
    ):
        np.lib.format.write_array_header_1_0(member, {"descr": "<f8", "fortran_order": False, "shape": (1 << 50,)})
    with pytest.raises(errors.DataLossError, match="'x'.*does not fit"):
        tensor_io.load(tmp_path / "a.npz")


@given(st.dictionaries(st.binary(max_size=3).map(lambda key: key * 50), st.sampled_from([0, 1, 200, 140_000, 600_000])))
def test_tables_round_trip(sizes):
    keys = sorted(sizes)
    data = encode_table(keys, [bytes(sizes[key]) for key in keys])
    table = Table(lambda offset, size: data[offset : offset + size], len(data))
    assert table.items()[0] == keys
    assert {key: len(table.get(key)) for key in keys} == sizes
    assert all(table.get(key + b"!") is None for key in keys)
