"""A sweep as people see it: in the MLflow UI, in a real browser."""

import contextlib
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
from playwright.sync_api import Error, expect, sync_playwright

from tests.harness import Command, wait_until

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
QUIET += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@pytest.mark.timeout(500)
@pytest.mark.skipif(not shutil.which("chromium"), reason="Debian's chromium is not installed")
def test_a_sweep_is_found_compared_and_opened_in_the_ui():
    pictures = Path(os.environ.get("EXPTRAIN_SCREENSHOTS", "."))
    words = ["+strategy=ddp_cpu,hogwild", "optimizer.lr=0.01,0.05", "strategy.workers=2", "trainer.log_every_steps=5"]
    assert Command("-m", *words).wait(200) == 0
    ui = Command("ui", "--port", "0")
    try:
        link = wait_until(lambda: re.search(r"http://\S+", ui.output), 150)[0]
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
            page = browser.new_page(viewport={"width": 1400, "height": 800})
            page.set_default_timeout(60_000)
            expect.set_options(timeout=60_000)
            try:
                look_at(page, link, pictures)
            finally:
                page.screenshot(path=pictures / "last.png")
    finally:
        os.kill(ui.pid, signal.SIGTERM)
        ui.wait()


def look_at(page, link, pictures):
    page.route("**/assistant/**", lambda route: route.abort())  # MLflow's chat panel would look for a language model.
    page.goto(link)
    expect(page.get_by_text("sweep over strategy, lr").first).to_be_attached()
    with contextlib.suppress(Error):  # Only newer versions begin with a tour.
        page.get_by_role("button", name="Close", exact=True).first.click(timeout=10_000)
    parent = page.get_by_role("row").filter(has_text="sweep over strategy, lr")
    parent.get_by_role("button").first.click()
    names = ["ddp_cpu lr=0.05", "hogwild lr=0.01"]
    for name in names:
        page.get_by_role("row").filter(has_text=name).first.get_by_role("checkbox").first.check()
    page.screenshot(path=pictures / "runs.png")

    page.get_by_role("button", name="Compare", exact=True).click()
    expect(page.get_by_text("Comparing 2 Runs")).to_be_visible()
    expect(page.get_by_role("row").filter(has_text="optimizer.lr").first).to_contain_text("0.05")
    page.screenshot(path=pictures / "compare.png", full_page=True)

    page.get_by_role("link", name=re.compile("^[0-9a-f]{32}$")).first.click()
    page.get_by_role("tab", name="Model metrics").click()
    page.get_by_placeholder("Search metric charts").fill("loss")
    expect(page.get_by_text("rank_loss/1").first).to_be_visible()
    expect(page.locator(".js-plotly-plot .scatterlayer .js-line").first).to_be_attached()
    page.screenshot(path=pictures / "losses.png")

    page.get_by_role("tab", name="Artifacts").click()
    expect(page.get_by_text("best.pt").first).to_be_visible()
    page.screenshot(path=pictures / "artifacts.png")
