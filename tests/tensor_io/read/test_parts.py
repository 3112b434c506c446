"""A part of what has one checksum is verified, and costs about its own bytes."""

import functools
import itertools
import zipfile

import numpy as np
import pytest

import tensor_io
from filesystems import errors
from tensor_io import Shard
from tensor_io.distributed import MemoryStore
from tests.support.checkpoints import FORMAT_NAMES, assert_same, on_ranks
from tests.support.foreign import tensor, torch_zip
from tests.support.helpers import flip_bit, read, write
from tests.support.internals import RandomAccessFile, blocks, dtypes, npz, raw_bundles

MIB = 1 << 20
ROW = 4000
TABLE = np.arange(2700 * 1000, dtype=np.int32).reshape(2700, 1000)  # 10.3 MiB, whose rows straddle its blocks
INT32 = dtypes.named("int32")
save = functools.partial(tensor_io.save, durable=False)


@pytest.fixture
def fetched(monkeypatch):
    """The size of each read from a file."""
    sizes, read_scattered = [], RandomAccessFile.read_scattered

    def counted(file, offset, buffers, size):
        sizes.append(size)
        return read_scattered(file, offset, buffers, size)

    monkeypatch.setattr(RandomAccessFile, "read_scattered", counted)
    return sizes


def largest_file(directory):
    return max((path for path in directory.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def spoil_row(directory, row):
    file = largest_file(directory)
    flip_bit(file, read(file).index(TABLE[row].tobytes()))


def assert_rows_are_cheap(path, fetched, table=TABLE):
    for rows in (np.s_[262:263], np.s_[100:1700], np.s_[-3:]):
        with tensor_io.open(path) as ckpt:
            fetched.clear()
            assert_same(ckpt.read("table", rows), table[rows])
        assert table[rows].nbytes <= sum(fetched) <= 1.1 * table[rows].nbytes + 2 * MIB


def by_a_group(path):
    def work(group):
        rows = np.array_split(TABLE, 2)[group.rank]
        save(path, {"table": Shard(rows, TABLE.shape, (1350 * group.rank, 0))}, group=group)

    assert on_ranks(work, 2, MemoryStore()) == [None, None]


def by_merging(path):
    parts = [path.with_name(f"part{n}") for n in range(2)]
    for part, start in zip(parts, (0, 1350), strict=True):
        writer = raw_bundles.BundleWriter(part)
        writer.add("table", INT32, TABLE[start : start + 1350], f"2700 1000 {start},1350:-")
        writer.finish()
    raw_bundles.merge(parts, path, delete_old_dirs=False, allow_missing=False)


def by_converting(path):
    np.savez(path.with_name("theirs.npz"), table=np.asfortranarray(TABLE))
    tensor_io.convert(path.with_name("theirs.npz"), path)


def by_dask(path):
    save(path, {"table": pytest.importorskip("dask.array").from_array(TABLE, (1350, 1000), name=False)})


@pytest.mark.parametrize("write_table", [by_a_group, by_merging, by_converting, by_dask])
def test_every_writer_makes_rows_cheap(tmp_path, fetched, write_table):
    write_table(tmp_path / "c")
    assert_rows_are_cheap(tmp_path / "c", fetched)


@pytest.mark.parametrize("format", ["bundle", "safetensors"])
def test_a_reused_shard_keeps_its_block_checksums(tmp_path, fetched, format):
    manager = tensor_io.CheckpointManager(tmp_path, dedupe=True, format=format)
    for step in (1, 2, 3):
        manager.save(step, {"table": TABLE, "count": np.array(step)})
    assert any(file.stat().st_nlink > 1 for file in tmp_path.iterdir())
    assert_rows_are_cheap(tmp_path, fetched)


@pytest.mark.parametrize("name", FORMAT_NAMES)
def test_rows_are_cheap_and_fail_only_near_the_damage(tmp_path, fetched, name):
    save(tmp_path / name, {"odd": np.int8([1]), "bytes": np.ones(4 * MIB + 1, np.uint8), "table": TABLE})
    assert_rows_are_cheap(tmp_path / name, fetched)
    spoil_row(tmp_path, 2000)
    with tensor_io.open(tmp_path / name) as ckpt:
        assert_same(ckpt.read("table", np.s_[:1000, ::7]), TABLE[:1000, ::7].copy())
        for index in (2000, 2001, np.s_[:, 5], np.s_[::1000]):
            with pytest.raises(errors.DataLossError, match="'table' is damaged: its checksum"):
                ckpt.read("table", index)


def test_a_long_run_of_rows_is_fetched_about_once(tmp_path, fetched):
    table = np.arange(10_000 * 1000, dtype=np.int32).reshape(-1, 1000)
    save(tmp_path / "c", {"table": table})
    fetched.clear()
    assert np.array_equal(tensor_io.open(tmp_path / "c").read("table", np.s_[300:9000]), table[300:9000])
    assert sum(fetched) <= 1.1 * 8700 * ROW + 2 * MIB


def test_a_rank_that_reshards_fetches_about_its_own_rows(tmp_path, fetched):
    by_a_group(tmp_path / "c")
    for start, stop in itertools.pairwise(range(0, 2701, 900)):
        fetched.clear()
        part = Shard(np.zeros((900, 1000), np.int32), TABLE.shape, (start, 0))
        tensor_io.load(tmp_path / "c", into={"table": part})
        assert_same(part.array, TABLE[start:stop])
        assert sum(fetched) <= 1.1 * 900 * ROW + 2 * MIB


@pytest.mark.parametrize("has_blocks", [True, False])
def test_every_way_to_a_part_verifies(tmp_path, monkeypatch, has_blocks):
    if not has_blocks:
        monkeypatch.setattr(blocks, "LARGEST_UNDIVIDED", 1 << 40)
    save(tmp_path / "c", {"table": TABLE, "other": np.ones(2)})
    spoil_row(tmp_path, 11)
    into = {"table": Shard(np.zeros((2, 1000), np.int32), TABLE.shape, (10, 0))}
    for reading in (
        lambda: tensor_io.open(tmp_path / "c", mmap=True).read("table", 11),
        lambda: tensor_io.load(tmp_path / "c", into=into, names="table"),
        lambda: tensor_io.load(tmp_path / "c", into=into | {"other": np.zeros(2)}, strict=False),
        lambda: raw_bundles.restore(tmp_path / "c", [("table", "2700 1000 10,2:-", INT32)]),
    ):
        with pytest.raises(errors.DataLossError, match="'table' is damaged"):
            reading()


@pytest.mark.parametrize("rows", [200, 2700])
def test_many_parts_under_one_checksum_cost_the_whole_only_once(tmp_path, fetched, rows):
    np.savez(tmp_path / "theirs.npz", table=TABLE[:rows])
    with tensor_io.open(tmp_path / "theirs.npz") as ckpt:
        fetched.clear()
        for row in range(0, rows, rows // 50):
            assert_same(ckpt.read("table", row), TABLE[row])
        assert rows * ROW <= sum(fetched) < 1.7 * rows * ROW
        spoil_row(tmp_path, 100)  # what was sound a moment ago is not taken on trust
        with pytest.raises(errors.DataLossError):
            ckpt.read("table", 100)


def test_many_rows_of_a_compressed_array_cost_it_only_once(tmp_path, fetched):
    np.savez_compressed(path := tmp_path / "a.npz", table=TABLE[:100])
    with tensor_io.open(path) as ckpt:
        fetched.clear()
        for row in range(100):
            assert_same(ckpt.read("table", row), TABLE[row])
    assert sum(fetched) <= path.stat().st_size


@pytest.mark.parametrize("how", ["names", "open", "mmap", "into"])
def test_a_small_view_of_a_large_storage(tmp_path, fetched, how):
    path, flat = tmp_path / "m.pt", np.arange(600_000, dtype=np.float32)
    write(path, torch_zip({f"v{n}": tensor((6000,), (1,), 6000 * n, flat.size) for n in range(100)}, flat.tobytes()))
    with tensor_io.open(path, mmap=how == "mmap") as ckpt:
        assert_same(np.concatenate(list(ckpt.values())), flat)
    assert sum(fetched) < 3 * flat.nbytes
    flip_bit(path, read(path).index(flat[6000:6010].tobytes()))
    readings = {
        "names": lambda: tensor_io.load(path, names="v1"),
        "open": lambda: tensor_io.open(path)["v1"],
        "mmap": lambda: tensor_io.load(path, names="v1", mmap=True),
        "into": lambda: tensor_io.load(path, names="v1", into={"v1": np.zeros(6000, np.float32)}),
    }
    with pytest.raises(errors.DataLossError, match="'v1' is damaged"):
        readings[how]()


@pytest.mark.parametrize("harm", ["stale", "flipped", "short"])
def test_block_checksums_that_do_not_fit_are_passed_over(tmp_path, harm):
    save(tmp_path / "ours.npz", {"table": TABLE})
    table = TABLE + 1 if harm == "stale" else TABLE
    with zipfile.ZipFile(tmp_path / "ours.npz") as ours, zipfile.ZipFile(tmp_path / "copy.npz", "w") as copy:
        info = ours.getinfo("table.npy")
        content, field = ours.read(info)[: -TABLE.nbytes] + table.tobytes(), info.extra
        changed = {"flipped": field[:4] + bytes([field[4] ^ 1]) + field[5:], "short": field[:2] + b"\7\0" + field[4:11]}
        info.extra = changed.get(harm, field)
        copy.writestr(info, content)
    assert_same(tensor_io.open(tmp_path / "copy.npz").read("table", 3), table[3])
    flip_bit(tmp_path / "copy.npz", 9 * MIB)
    with pytest.raises(errors.DataLossError):
        tensor_io.open(tmp_path / "copy.npz").read("table", 3)


def test_an_npz_without_room_for_every_block_has_larger_ones(tmp_path, monkeypatch, fetched):
    monkeypatch.setattr(npz, "_MOST_BLOCKS", 6)
    save(tmp_path / "a.npz", {"table": TABLE})
    assert_same(dict(np.load(tmp_path / "a.npz")), {"table": TABLE})
    with tensor_io.open(tmp_path / "a.npz") as ckpt:
        fetched.clear()
        assert_same(ckpt.read("table", 600), TABLE[600])
    assert sum(fetched) == 2 * MIB
