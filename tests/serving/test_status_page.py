"""The status page, in Chromium."""

import shutil

import pytest

import asyncflow as af
from tests.serving import kernels
from tests.serving.daemons import PATIENCE, adder, daemon, put

pytestmark = pytest.mark.browser

MARKUP = "<img src=x onerror=alert(1)>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture
def page():
    from playwright.sync_api import expect, sync_playwright

    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    assert chromium is not None, "install Chromium or Chrome, and put it on the PATH"
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET, timeout=PATIENCE * 1000)
        yield browser.new_page()
        browser.close()


def test_the_page_shows_a_slow_request_and_each_kernels_failures(page, tmp_path):
    from playwright.sync_api import expect

    put(
        tmp_path,
        "m",
        1,
        af.function(lambda x: af.recover(kernels.nap(x), 0.0)).trace(af.Spec(["n"], "float32")),
    )
    with daemon(tmp_path, "--ops", kernels.__file__) as server:
        assert server.predict("m", [-1]) == [0]
        server.http.post("/v1/models/m:predict", json={"inputs": [2]}, headers={"x-request-id": "slow-one"})
        page.goto(server.url)
        expect(page.locator(".kernels td")).to_have_text(["serving_nap", "1", "1"])
        for text in ("request slow-one", "wait", "kernel serving_nap"):
            expect(page.locator(".slowest")).to_contain_text(text)
        page.screenshot(path=tmp_path / "page.png", full_page=True)


def test_the_page_shows_the_models_and_tries_a_request(page, tmp_path):
    from playwright.sync_api import expect

    put(folder := tmp_path / "models", "add", 1, adder(7))
    put(folder, "add", 2, adder(7)).write_bytes(b"rubbish")
    centre = af.function(lambda x: {MARKUP: x - x.mean(0)}).trace(af.Spec(["n", 2], "float32"))
    put(folder, "centre #1", 1, centre)
    (tmp_path / "token").write_text("s3cret")
    faults = []
    page.on("pageerror", lambda error: faults.append(error))
    with daemon(folder, "--token-file", tmp_path / "token") as server:
        page.goto(server.url)
        expect(page.locator("#state")).to_have_text("Needs a token")
        page.fill("#token", "s3cret")
        page.get_by_role("button", name="Use token").click()

        add, mixing = page.locator("section").first, page.locator("section").last
        for text in ("Version 1: available", "Version 2: failed to load", "int64[n]", "proved independent"):
            expect(add).to_contain_text(text)
        for text in (MARKUP, "Not batched: reduce_"):
            expect(mixing).to_contain_text(text)

        page.click("#send")
        expect(page.locator("#reply")).to_have_text('{"outputs":[7]}')
        expect(add.locator("dd").nth(0)).to_have_text("1")
        expect(add.locator("dd").nth(2)).to_contain_text(" ms")

        page.select_option("#target", index=1)
        page.click("#send")
        expect(page.locator("#reply")).to_have_text('{"outputs":[[0.0,0.0]]}')
        page.fill("#body", '{"inputs": [[1, "<b>two"]]}')
        page.click("#send")
        expect(page.locator("#outcome")).to_contain_text("400")
        expect(page.locator("#reply")).to_contain_text("<b>two")
        page.screenshot(path=tmp_path / "page.png", full_page=True)
        assert page.locator("img, b").count() == 0 and not faults
