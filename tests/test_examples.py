import re
import sys

import pytest

from tests.support.helpers import ROOT, example, names, run
from tests.support.stores import on


@on("local", "memory", "s3")
def test_quickstart(store):
    output = example("quickstart.py", store.root, store=store)
    assert re.findall(r"\b[A-Z_]{2,}\b", output) == ["OK", "OK", "FAILED_PRECONDITION", "OK", "OK", "NOT_FOUND"]
    for text in (r"['hello\n', 'again\n']", "weights equal: True", "'model/dense/kernel' is damaged"):
        assert text in output


@pytest.mark.slow
def test_a_killed_run_ends_bit_identical():
    output = example("resume_training.py")
    resumed_from = list(map(int, re.findall(r"starting after step (\d+)", output)))
    assert len(resumed_from) == 4 and resumed_from == sorted(set(resumed_from)) and resumed_from[-1] < 3000
    assert output.endswith("uninterrupted run: True\n")


@on("local", "minio")
@pytest.mark.slow
def test_killed_servers_only_ever_serve_published_weights(store):
    output = example("publish_weights.py", store.url("weights"), store=store)
    assert output.count("killed") == 6 and output.endswith("bit for bit\n")


@pytest.mark.slow
def test_the_example_backend_passes_the_status_suite():
    assert re.search(
        r"\d{2,} passed", run(sys.executable, "-m", "pytest", "-q", "examples/sqlite_backend.py", cwd=ROOT)
    )


@on("local", "s3")
@pytest.mark.slow
def test_two_processes_with_only_c_style_calls(store):
    assert example("c_style_slices.py", store.root, store=store).endswith("equal: True\n")
    assert [name for name in names(store.root) if name != "keys"] == [
        "merged.data-00000-of-00002",
        "merged.data-00001-of-00002",
        "merged.index",
    ]


@pytest.mark.full
@on("local", "s3")
def test_dask(store):
    assert example("dask_arrays.py", store.root, store=store).endswith("equal: True\n")
