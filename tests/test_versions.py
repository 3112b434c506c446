"""Older libraries. `make test-oldest` runs this with an ml_dtypes that really lacks some types."""

import re
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import env
import tensor_io
from filesystems import errors
from tests.support import floors
from tests.support.c_calls import fails, ok, operation, tensor
from tests.support.checkpoints import assert_same
from tests.support.command import error_line, report, tensorenv
from tests.support.helpers import ROOT, environment, flip_bit, python, read
from tests.support.internals import adapters

PLAIN = np.arange(3.0)
LACKED = r"tensor 'new' is of type float4_e2m1fn, which ml_dtypes 0\.4\.\d lacks: upgrade ml_dtypes to 0\.5"


def write_float4(prefix, bits=b"\1\2\3"):
    writer = ok(env.TF_NewCheckpointWriter, str(prefix))
    ok(env.TF_CheckpointWriterAddTensor, writer, "new", env.TF_NewTensor(env.TF_FLOAT4_E2M1FN, [3], 1, bits, 3))
    ok(env.TF_CheckpointWriterAddTensor, writer, "plain", tensor(PLAIN))
    ok(env.TF_CheckpointWriterFinish, writer)
    return prefix


@pytest.fixture
def mixed(tmp_path):
    if hasattr(ml_dtypes, "float4_e2m1fn"):
        pytest.skip("needs ml_dtypes 0.4")
    return write_float4(tmp_path / "c")


def test_a_lacking_type_is_unimplemented_for_that_tensor_alone(mixed):
    with tensor_io.open(mixed) as ckpt:
        for load in (
            lambda: tensor_io.load(mixed),
            lambda: tensor_io.load(mixed, names="new", mmap=True),
            lambda: tensor_io.load_variable(mixed, "new"),
            lambda: ckpt["new"],
            lambda: ckpt.read("new", 0),
        ):
            with pytest.raises(errors.UnimplementedError, match=f"{re.escape(str(mixed))}: {LACKED}"):
                load()
        assert ckpt.info("new") == ("new", "float4_e2m1fn", (3,), 3)
        assert_same(ckpt["plain"], PLAIN)
    assert_same(tensor_io.load(mixed, names="plain"), {"plain": PLAIN})


def test_into_changes_nothing_if_it_needs_a_lacking_type(mixed):
    with pytest.raises(errors.UnimplementedError, match=LACKED):
        tensor_io.load(mixed, into={"plain": (plain := np.zeros(3)), "new": None})
    assert not plain.any()
    tensor_io.load(mixed, into={"plain": plain}, names="plain")
    assert_same(plain, PLAIN)


def test_the_bits_of_a_lacking_type_are_checked_and_moved(mixed, tmp_path):
    assert tensor_io.verify(mixed).verified == ["new", "plain"]
    for command in ("cp", "convert"):
        tensorenv(command, mixed, tmp_path / command)
        assert read(tmp_path / f"{command}.data-00000-of-00001") == read(f"{mixed}.data-00000-of-00001")
    flip_bit(f"{mixed}.data-00000-of-00001", 0)
    assert list(tensor_io.verify(mixed).damaged) == ["new"]


def test_a_cast_from_or_to_a_lacking_type_writes_nothing(mixed, tmp_path):
    with pytest.raises(errors.UnimplementedError, match=LACKED):
        tensor_io.convert(mixed, tmp_path / "out/c", dtype="float16")
    with pytest.raises(errors.UnimplementedError, match=LACKED.replace("new", "plain")):
        tensor_io.convert(mixed, tmp_path / "out/c", names="plain", dtype="float4_e2m1fn")
    assert not (tmp_path / "out").exists()


def test_the_commands_on_a_lacking_type(mixed, tmp_path):
    assert ["stats" in each for each in report("inspect", mixed, "--stats")["tensors"]] == [False, True]
    assert "statistics of 'new' need a later ml_dtypes" in tensorenv("inspect", mixed, "--stats").stderr
    assert report("diff", mixed, mixed)["same"] == 2
    [change] = report("diff", mixed, write_float4(tmp_path / "other", b"\1\2\4"), code=1)["changed"]
    assert (change["name"], change["differing"], change["largest"]) == ("new", 1, None)
    tensor_io.save(tmp_path / "same-bits", {"new": np.uint8([1, 2, 3])})
    assert re.search(LACKED, error_line("diff", tmp_path / "same-bits", mixed, "--atol", 1))


def test_the_c_style_calls_on_a_lacking_type(mixed):
    reader = ok(env.TF_NewCheckpointReader, str(mixed))
    assert env.TF_CheckpointReaderGetVariableDataType(reader, "new") == env.TF_FLOAT4_E2M1FN
    assert re.search(LACKED, fails(env.TF_UNIMPLEMENTED, env.TF_CheckpointReaderGetTensor, reader, "new"))
    assert_same(env.TF_TensorData(ok(env.TF_CheckpointReaderGetTensor, reader, "plain")), PLAIN)
    [restored] = ok(env.TFE_Execute, operation("RestoreV2", str(mixed), ["new"], [""], dtypes=[env.TF_FLOAT4_E2M1FN]))
    with pytest.raises(errors.UnimplementedError, match="float4_e2m1fn.*upgrade ml_dtypes"):
        env.TF_TensorData(ok(env.TFE_TensorHandleResolve, restored))


def test_operations_move_the_bits_of_a_lacking_type(mixed, tmp_path):
    handle = ok(env.TFE_NewTensorHandle, env.TF_NewTensor(env.TF_FLOAT4_E2M1FN, [3], 1, b"\1\2\3", 3))
    ok(env.TFE_OpAddInput, identity := operation("Identity"), handle)
    save = operation("SaveV2", str(tmp_path / "again"), ["new"], [""])
    ok(env.TFE_OpAddInputList, save, ok(env.TFE_Execute, identity), 1)
    ok(env.TFE_Execute, save)
    assert read(tmp_path / "again.data-00000-of-00001") == b"\1\2\3"


def refusals(tmp_path, package, version):
    """What a save, a load and an `into=` say, beside a stand-in for a framework that has only a version."""
    (tmp_path / f"{package}.py").write_text(f"__version__ = {version!r}\nclass Array: shape = ()")
    tensor_io.save(tmp_path / "c", {"x": PLAIN})
    code = f"""
        import {package}, tensor_io
        for call in (
            lambda: tensor_io.save("c", dict(x={package}.Array())),
            lambda: tensor_io.load("c", framework={package!r}),
            lambda: tensor_io.load("c", into=dict(x={package}.Array())),
        ):
            try: call()
            except Exception as error: print(type(error).__name__, error)
    """
    return python(code, cwd=tmp_path, env=environment()).stdout.splitlines()


@pytest.mark.parametrize(
    ("package", "version"),
    [("torch", "2.4.1+cpu"), ("jax", "0.4.9"), ("tensorflow", "2.9.0-dev20220101"), ("dask", "2024.11.2")],
)
def test_a_framework_that_is_too_old_says_so(tmp_path, package, version):
    wanted = f"{package} {version} is too old: upgrade it to {adapters.OLDEST[package]} or later"
    said = refusals(tmp_path, package, version)
    assert [line.startswith("UnimplementedError") and line.endswith(wanted) for line in said] == [True] * 3, said


@pytest.mark.parametrize("version", ["2.5.0a0+git1234", "2.13.0+cpu", "10.0", "0+unknown"])
def test_a_version_is_compared_by_its_numbers(tmp_path, version):
    said = refusals(tmp_path, "torch", version)
    assert said and not any("too old" in line for line in said)


def test_every_floor_is_declared_and_in_the_manual():
    declared = floors.floors(floors.FOR_USERS)
    assert {f"{name}>={version}" for name, version in declared.items()} == set(floors.FOR_USERS)
    judged = floors.floors(floors.EXTRAS["judges"])
    assert {name.removesuffix("-cpu"): version for name, version in judged.items()}.items() < adapters.OLDEST.items()
    page = (ROOT / "docs/platforms.md").read_text(encoding="utf-8")
    for name, version in (declared | adapters.OLDEST).items():
        assert re.search(rf"\b{name} {re.escape(version)}(?![.\d])", page, re.I), name


@pytest.mark.full
@pytest.mark.parametrize(
    "other", ["numpy==1.26.4", "tensorflow-cpu==2.18.1", "lightning==2.5.1", "transformers==4.55.*", "datasets==4.0.*"]
)
def test_it_resolves_beside(other):
    """From metadata alone. Only wheels count, since a user may have no compiler."""
    command = [sys.executable, "-m", "uv", "pip", "compile", "-", "--python-version", "3.11", "--only-binary", ":all:"]
    done = subprocess.run(command, input=f".[s3,gcs,hf]\n{other}", cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert other.removesuffix("*") in done.stdout and "s3fs==" in done.stdout
