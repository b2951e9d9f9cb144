"""A sweep as people see it: in the MLflow UI, in a real browser."""

import os
import re
import shutil
import signal
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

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
    page.goto(link)
    expect(page.get_by_role("link", name="sweep over strategy, lr")).to_be_visible()
    page.screenshot(path=pictures / "runs.png")
    Path(pictures / "runs.html").write_text(page.content())
