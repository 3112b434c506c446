import ml_dtypes
import numpy as np
import pytest

import tensor_io
from tests.support.checkpoints import layouts
from tests.support.command import report, tensorenv
from tests.support.helpers import flip_bit
from tests.support.stores import ONE_OF_EACH, on


@on(*ONE_OF_EACH)
@layouts
def test_verify_names_what_is_not_finite(store, name, options):
    state = {
        "fine": np.ones(3),
        "bad": np.float32([np.nan, 1, -np.inf, np.nan]),
        "count": np.int32([-1]),
        "best": np.inf,
    }
    tensor_io.save(store.url(name), state, **options)
    assert tensor_io.verify(store.url(name))
    found = tensor_io.verify(store.url(name), finite=True)
    assert not found and not found.damaged and len(found.verified) == 3
    assert found.non_finite == {"bad": "tensor 'bad' has 2 NaN and 1 Inf"} and "'bad' has 2 NaN" in str(found)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, np.float64, np.complex64])
def test_every_float_type_to_its_last_value(tmp_path, dtype):
    values = np.zeros(2_500_000, dtype)
    tensor_io.save(tmp_path / "fine", {"w": values, "empty": values[:0], "text": np.array([b"nan"], object)})
    assert tensor_io.verify(tmp_path / "fine", finite=True)
    values[-1] = np.inf
    tensor_io.save(tmp_path / "bad", {"w": values})
    assert tensor_io.verify(tmp_path / "bad", finite=True).non_finite == {"w": "tensor 'w' has 1 Inf"}
    flip_bit(tmp_path / "bad.data-00000-of-00001", 0)
    found = tensor_io.verify(tmp_path / "bad", finite=True)
    assert list(found.damaged) == ["w"] and not found.non_finite


def test_the_command_names_a_runs_first_such_step(tmp_path):
    manager = tensor_io.CheckpointManager(tmp_path)
    for step, value in ((9, 1.0), (10, np.inf), (11, np.nan)):
        manager.save(step, {"w": np.array([value])})
    tensorenv("verify", tmp_path)
    tensorenv("verify", tmp_path / "ckpt-9", "--finite")
    text = tensorenv("verify", tmp_path, "--finite", code=1).stdout
    assert "tensor 'w' has 1 NaN" in text and text.endswith("step 10 is the first with NaN or Inf\n")
    found = report("verify", tmp_path, "--finite", code=1)
    assert found["first_non_finite_step"] == 10 and [each["ok"] for each in found["checkpoints"]] == [
        True,
        False,
        False,
    ]
