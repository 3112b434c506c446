import importlib
import re
import shutil
import sys
import zipfile

import pytest

from docs.make_api import MODULES
from tests.support.floors import PROJECT
from tests.support.helpers import ROOT, environment, python, run

PACKAGES = ("filesystems", "tensor_io", "env")


def test_one_version_stands_everywhere():
    [newest, *_] = re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"), re.M)
    assert {newest, *(importlib.import_module(name).__version__ for name in PACKAGES)} == {PROJECT["version"]}


def test_a_users_own_env_module_does_no_harm(tmp_path):
    (tmp_path / "env.py").write_text("MINE = True")
    code = """
        import env, numpy, tensor_io, tensor_io.__main__
        tensor_io.save("c", {"x": numpy.arange(3)})
        print(env.MINE, tensor_io.load("c")["x"])
    """
    assert python(code, cwd=tmp_path, env=environment()).stdout == "True [0 1 2]\n"


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.turns("source")
def test_an_install_runs_the_quickstart_outside_the_checkout(tmp_path, source):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    pip = tmp_path / "venv/bin/pip"
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        [requirement] = tmp_path.glob("tensorenv-*-py3-none-any.whl")
        packed = zipfile.ZipFile(requirement).namelist()
        assert {f"{package}/py.typed" for package in PACKAGES} <= set(packed)
        assert {name.partition("/")[0] for name in packed if ".dist-info" not in name} == set(PACKAGES)
    run(pip, "install", requirement)
    outside = {"cwd": tmp_path, "env": environment(PYTHONPATH="")}
    shutil.copy(ROOT / "examples/quickstart.py", tmp_path)
    assert "weights equal: True" in run(tmp_path / "venv/bin/python", "quickstart.py", "out", **outside)
    run(tmp_path / "venv/bin/python", "-c", "import tensor_io; tensor_io.save('c', {})", **outside)
    assert "wrote" in run(tmp_path / "venv/bin/tensorenv", "inspect", "c", "--html", "c.html", **outside)
    assert not {"tensorflow", "protobuf"} & set(run(pip, "list").split())


def test_the_tests_reach_inner_modules_only_through_one_table():
    """By text, so that the programs which the tests give to other processes count too."""
    imported = set()
    for file in (ROOT / "tests").rglob("*.py"):
        text = file.read_text(encoding="utf-8")
        imported.update(re.findall(r"(?:^|[;\"]) *(?:from|import) ((?:filesystems|tensor_io|env)\.[\w.]+)", text, re.M))
    assert "filesystems.errors" in imported
    assert imported - {*MODULES, "filesystems.integrations"} == set()
