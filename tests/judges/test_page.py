"""The page of `tensorenv inspect --html`, in a real browser."""

import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import tensor_io
from tests.support.command import error_line, tensorenv

HOSTILE = "</script><img src=x onerror=\"document.title='broken'\"><!--REPORT_JSON"
QUIET = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]


def test_the_page(tmp_path):
    state = {"large": np.linspace(0, 1, 3000), "small": np.full(1000, np.nan), HOSTILE: np.ones(1)}
    tensor_io.save(tmp_path / "c", state, metadata={HOSTILE: HOSTILE})
    tensorenv("inspect", tmp_path / "c", "--html", tmp_path / "c.html")
    assert "--force" in error_line("inspect", tmp_path / "c", "--html", tmp_path / "c.html")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page()
        requests, failures = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: failures.append(error))
        page.goto((tmp_path / "c.html").as_uri())

        assert page.locator("#rows td:first-child").all_text_contents() == list(state)
        assert page.title() == str(tmp_path / "c") and page.locator("img").count() == 0
        areas = [(box := tile.bounding_box())["width"] * box["height"] for tile in page.locator("#map div").all()]
        assert areas[0] / areas[1] == pytest.approx(3, rel=0.02)
        assert page.locator("#rows tr").first.locator(".histogram i").count() == 16
        assert page.locator(".bad").all_text_contents() == ["1,000"]

        page.fill("#filter", "SMA")
        assert page.locator("#rows td:first-child").all_text_contents() == ["small"]
        assert page.locator("#map div").count() == 1 and "1 of 3 tensors" in page.text_content("#totals")
        assert len(requests) == 1 and not failures
