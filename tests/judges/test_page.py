"""The page of `tensorenv inspect --html`, in a real browser."""

import contextlib
import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import tensor_io
from tests.support.command import error_line, tensorenv

HOSTILE = "</script><img src=x onerror=\"document.title='broken'\"><!--REPORT_JSON"
QUIET = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]


@contextlib.contextmanager
def opened(path):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page()
        requests, failures = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: failures.append(error))
        page.goto(path.as_uri())
        yield page
        assert len(requests) == 1 and not failures


def test_the_page(tmp_path):
    state = {"large": np.linspace(0, 1, 3000), "small": np.full(1000, np.nan), HOSTILE: np.ones(1)}
    tensor_io.save(tmp_path / "c", state, metadata={HOSTILE: HOSTILE})
    tensorenv("inspect", tmp_path / "c", "--html", tmp_path / "c.html")
    assert "--force" in error_line("inspect", tmp_path / "c", "--html", tmp_path / "c.html")
    with opened(tmp_path / "c.html") as page:
        assert page.locator("#rows td:first-child").all_text_contents() == list(state)
        assert page.title() == str(tmp_path / "c") and page.locator("img").count() == 0
        areas = [(box := tile.bounding_box())["width"] * box["height"] for tile in page.locator("#map div").all()]
        assert areas[0] / areas[1] == pytest.approx(3, rel=0.02)
        assert page.locator("#rows tr").first.locator(".histogram i").count() == 16
        assert page.locator(".bad").all_text_contents() == ["1,000"]

        page.fill("#filter", "SMA")
        assert page.locator("#rows td:first-child").all_text_contents() == ["small"]
        assert page.locator("#map div").count() == 1 and "1 of 3 tensors" in page.text_content("#totals")


def test_a_runs_page(tmp_path):
    name = (
        "model/model.vision_tower.vision_model.encoder.layers.11.self_attention.query_key_value.lora_A.default.weight"
    )
    manager = tensor_io.CheckpointManager(tmp_path, keep_best=1, best_metric="loss")
    for step, loss in {10: 4.0, 20: 1.0, 40: 2.0, 50: np.nan}.items():
        manager.save(step, {name: np.ones(3)}, metrics={"loss": loss})
    manager.add_metrics(20, {HOSTILE: 1})
    manager.pin(40)
    tensorenv("inspect", tmp_path, "--html", tmp_path / "run.html")
    with opened(tmp_path / "run.html") as page:
        assert page.locator("figcaption").all_text_contents() == ["loss", HOSTILE] and not page.locator("img").count()
        chart = page.locator("figure").first
        titles = ["step 10: 4", "step 20: 1, best", "step 40: 2, pinned", "step 50: nan"]
        assert chart.locator("title").all_text_contents() == titles
        x, y = (
            np.array([float(dot.get_attribute(at)) for dot in chart.locator("circle").all()]) for at in ("cx", "cy")
        )
        assert (x[2] - x[0]) / (x[1] - x[0]) == pytest.approx(3) and (y[1] - y[0]) / (y[1] - y[2]) == pytest.approx(3)
        assert y[0] < y[1]

        lines_of_each_part = """cell => [...cell.childNodes].filter(node => node.data).map(node => {
            const range = document.createRange();
            range.selectNode(node);
            return [...range.getClientRects()].map(box => box.top);
        })"""
        parts = page.locator("#rows td div").first.evaluate(lines_of_each_part)
        assert {len(tops) for tops in parts} == {1} and len({tops[0] for tops in parts}) in (2, 3)
