"""A sweep as people see it: in the MLflow UI, in a real browser."""

import os
import re
import shlex
import shutil
import signal
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.harness import Command, Run, wait_until

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
QUIET += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@pytest.mark.timeout(500)
@pytest.mark.skipif(not shutil.which("chromium"), reason="Debian's chromium is not installed")
def test_the_link_of_a_sweep_opens_on_its_runs_best_first():
    pictures = Path(os.environ.get("EXPTRAIN_SCREENSHOTS", "."))
    varied = ["optimizer.lr=0.001,0.01,0.1", "optimizer=sgd,adam", "seed=0,1,2"]
    sweep = Command("-m", *varied, "strategy.workers=1", "trainer.epochs=2", "split.train=200", "hydra.sweep.dir=sweep")
    assert sweep.wait(200) == 0
    ui = Command(*shlex.split(re.search(r"see it with: exptrain (.*)", sweep.output)[1]), "--port", "0")
    try:
        wait_until(lambda: "Ctrl-C" in ui.output, 150)
        view, comparison = re.findall(r"http://\S+", ui.output)
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
            page = browser.new_page(viewport={"width": 1600, "height": 1050})
            page.set_default_timeout(60_000)
            expect.set_options(timeout=60_000)
            # MLflow's chat panel would look for a language model.
            page.route("**/assistant/**", lambda route: route.abort())
            try:
                page.goto(view)
                look_at_the_table(page)
                page.screenshot(path=pictures / "runs.png")
                look_at_the_curves(page)
                page.screenshot(path=pictures / "curves.png")
                page.goto(comparison)
                expect(page.get_by_text("comparison.png").first).to_be_visible()
            finally:
                page.screenshot(path=pictures / "last.png")
    finally:
        os.kill(ui.pid, signal.SIGTERM)
        ui.wait()


def look_at_the_table(page):
    summaries = {number: Run(f"sweep/{number}").summary for number in range(18)}
    expect(page.get_by_text("18 matching runs")).to_be_visible()
    for row, number in enumerate(sorted(summaries, key=lambda number: summaries[number]["best"]["value"])):
        sweep, best = summaries[number]["sweep"], summaries[number]["best"]["value"]
        expect(page.locator(f'[row-index="{row}"]').get_by_role("link")).to_have_text(f"{number} {sweep['run_name']}")
        params = {f"params.`{key}`": value for key, value in sweep["varied"].items()}
        for column, text in ({"metrics.`best/val_loss`": str(best)} | params).items():
            cell = page.locator(f'[row-index="{row}"] [col-id="{column}"]')
            expect(cell).to_have_text(text)
            expect(cell).to_be_in_viewport(ratio=0.9)
    cell.click(trial=True)  # Fails if a dialog covers the table.


def look_at_the_curves(page):
    page.locator("label:has(input[value=CHART])").click()
    chart = page.get_by_test_id("experiment-view-compare-runs-card").first
    expect(chart.get_by_role("heading")).to_have_text("val/loss")
    expect(chart.locator(".scatterlayer .trace").filter(has=page.locator(".point"))).to_have_count(18)
