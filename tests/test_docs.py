"""Each page's Python blocks run as one program, with s3://bucket on a local server."""

import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import tensor_io
from tests.support import servers
from tests.support.helpers import ROOT, environment, python, run
from tests.support.stores import on

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
RECIPES = ROOT / "docs/recipes.md"  # each of which judges/test_recipes.py runs by itself


def blocks(page, language):
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M))


def as_case(page):
    needs_a_judge = re.search(r"import (torch|jax|tensorflow|dask)", blocks(page, "python"))
    return pytest.param(page, id=page.name, marks=[pytest.mark.full] * bool(needs_a_judge))


@pytest.fixture
def settings(store, own_cache):
    client = store.raw()[0]
    client.mkdir("bucket")
    one_rank = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(servers.free_port()), "RANK": "0", "WORLD_SIZE": "1"}
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    yield store.environment | one_rank | {"GLOO_SOCKET_IFNAME": "lo", "PATH": path}
    client.rm("bucket", recursive=True)


@on("s3")
@pytest.mark.parametrize("page", [as_case(page) for page in PAGES if blocks(page, "python") and page != RECIPES])
def test_python(page, settings, tmp_path):
    python(blocks(page, "python"), cwd=tmp_path, env=settings)


@on("s3")
@pytest.mark.full
def test_the_commands(settings, tmp_path):
    state = {f"layer.{n}.attention": np.linspace(1, 2, 9) for n in range(3)}
    tensor_io.save(tmp_path / "model.safetensors", state)
    tensor_io.CheckpointManager(tmp_path / "run").save(200, state)
    output = run("sh", "-ec", blocks(ROOT / "docs/command-line.md", "sh"), cwd=tmp_path, env=settings)
    assert output.endswith('all_model_checkpoint_paths: "ckpt-200"\n')
    assert "block.0.attention" in tensor_io.load(tmp_path / "encoder.npz")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [heading.lower().replace("'", "").replace(" ", "-") for heading in headings], (
                path,
                anchor,
            )


def test_the_api_reference_is_current():
    written = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert run(sys.executable, ROOT / "docs/make_api.py", env=environment()) == written, "run `make docs`"
