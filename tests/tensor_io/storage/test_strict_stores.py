"""Checkpoints behind the strict fronts, and on servers that lack part of their protocol."""

import numpy as np
import pytest

import tensor_io
from tests.support.checkpoints import assert_same, layouts, state_at
from tests.support.helpers import names
from tests.support.internals import upload
from tests.support.stores import FRONTS, LIMITED_SFTP, on


@on(*FRONTS, *LIMITED_SFTP)
@layouts
def test_a_save_and_its_replacement(store, name, options):
    for step in (1, 2):
        tensor_io.save(store.url(f"d/{name}"), state_at(step), **options)
    assert_same(tensor_io.load(store.url("d")), state_at(2))
    assert not [file for file in names(store.url("d")) if file.startswith(".")]


@on(*FRONTS, *LIMITED_SFTP)
@pytest.mark.parametrize("format", ["bundle", "safetensors"])
@pytest.mark.turns("format")
def test_a_run_of_files_in_parts(store, format, monkeypatch):
    monkeypatch.setattr(upload, "PART_BYTES", 5 << 20)
    manager = tensor_io.CheckpointManager(store.url("run"), max_to_keep=1, format=format)
    for step in (1, 2):
        manager.save(step, state := {"w": np.arange(step, 2 << 20)})
    assert manager.steps() == [2]
    assert_same(tensor_io.load(store.url("run/checkpoint")), state)
