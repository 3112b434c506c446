"""`diff` exits with 0 only for what it has looked at."""

import numpy as np
import pytest

import tensor_io
from tests.support.checkpoints import prefix_of, write_packed
from tests.support.command import error_line, in_this_process, report

W = {"w": np.ones(2)}


@pytest.fixture(autouse=True)
def _in_an_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def diff(*arguments, code):
    return report("diff", *arguments, run=in_this_process, code=code)


@pytest.mark.parametrize(
    ("key", "old", "new"),
    [
        ("files", {"files": {"x": b"old"}}, {"files": {"x": b"new"}}),
        ("files", {"files": {"x": b"old"}}, {"files": {"x": b"older"}}),
        ("files", {"files": {"x": b""}}, {}),
        ("metadata", {"metadata": {"x": 1}}, {"metadata": {"x": 2}}),
        ("types", {"state": W | {"x": {1}}}, {"state": W | {"x": [1]}}),
        ("types", {"state": W | {"x": (1,)}}, {"state": W | {"x": [1]}}),
        ("types", {"state": W | {"x": {0: 1}}}, {"state": W | {"x": [1]}}),
        ("types", {"state": W | {"x": {}}}, {"state": W}),
        ("values", {"state": W | {"x": 1}}, {"state": W | {"x": 2}}),
    ],
)
def test_what_is_no_tensor_is_compared(key, old, new):
    for path, options in {"a": old, "same.safetensors": old, "b": new}.items():
        tensor_io.save(path, **{"state": W} | options, durable=False)
    diff("a", "same.safetensors", code=0)
    assert [each["name"] for each in diff("a", "b", code=1)[key]] == ["x"]
    assert "1 difference" in in_this_process("diff", "a", "b", "--filter", "^[wx]", code=1).stdout
    diff("a", "b", "--filter", "^w", code=0)


def test_the_type_of_a_key_is_compared_and_flatness_is_not():
    for path, state in {"a": {"x": {0: W}}, "b": {"x": {"0": W}}, "flat": {"x/0/w": W["w"]}}.items():
        tensor_io.save(path, state, durable=False)
    assert diff("a", "b", code=1)["types"] == [{"name": "x/0", "values": ["key 0", "key '0'"]}]
    diff("a", "flat", code=0)


def test_tensors_without_an_array_form_are_compared_by_their_bytes():
    for name, data in {"a": b"abc", "same": b"abc", "b": b"abd"}.items():
        write_packed(f"{name}.safetensors", data)
    assert diff("a.safetensors", "same.safetensors", code=0)["same"] == 2
    assert "stored bytes differ" in in_this_process("diff", "a.safetensors", "b.safetensors", code=1).stdout
    assert diff(prefix_of("variant_iterator"), prefix_of("variant_iterator"), code=0)["not_compared"] == []


def test_what_cannot_be_read_is_not_called_the_same():
    for name in "ab":
        np.savez(name, pickled=np.array([{name}]), **W)
    assert diff("a.npz", "b.npz", code=2)["not_compared"] == ["pickled"]
    diff("a.npz", "b.npz", "--filter", "^w", code=0)


@pytest.mark.parametrize("flag", ["--atol", "--rtol"])
@pytest.mark.parametrize("value", ["nan", "inf", "-1"])
def test_a_tolerance_is_a_finite_number_of_at_least_zero(flag, value):
    assert "not a finite number" in error_line("diff", "a", "b", f"{flag}={value}", run=in_this_process)


def test_verify_names_what_it_could_not_read(tmp_path):
    header = b'{"weight": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]}}'
    (tmp_path / "six.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(3))
    printed = in_this_process("verify", tmp_path / "six.safetensors", "--finite", code=1).stdout
    assert printed.startswith("NOT READ") and "'weight'" in printed


@pytest.mark.parametrize(
    ("old", "new", "gap"),
    [
        (np.int64(1700000000000000000), np.int64(1700000000000000100), 100),
        (np.int64(-(2**63)), np.int64(3 - 2**63), 3),
        (np.uint64(2**63 + 1), np.int64(2**63 - 2), 3),
        (np.int64(2**60 + 3), np.float64(2**60), 3),
        (np.complex64(complex(np.nan, 1)), np.complex64(complex(np.nan, 4)), 3),
        (np.complex64(complex(1, np.inf)), np.complex64(complex(4, np.inf)), 3),
    ],
)
def test_neither_rounding_nor_a_nan_hides_a_gap(old, new, gap):
    for path, value in {"a": old, "b": new}.items():
        tensor_io.save(path, {"x": np.array([value])}, durable=False)
    assert diff("a", "b", "--atol", "1", code=1)["changed"][0]["largest"] == gap
    diff("a", "b", "--atol", str(gap), code=0)
    diff("a", "a", code=0)
