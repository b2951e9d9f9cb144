"""The live table of a sweep's runs, or plain lines where there is no terminal."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from rich.live import Live
from rich.table import Table
from rich.text import Text

from exptrain.run.terminal import Screen
from exptrain.storage.folder import Summary

_STYLES = {
    "running": "cyan",
    "failed": "red",
    "finished": "green",
    "pruned": "dim",
    "interrupted": "yellow",
    "queued": "dim",
}
_REFRESH_SECONDS = 0.5


@dataclass
class RunStatus:
    name: str
    counts_steps: bool = False
    state: str = "queued"
    progress: str = ""
    error: str | None = None

    def update(self, summary: Summary) -> None:
        best = summary["best"] or {}
        position = f"step {summary['steps']:,}" if self.counts_steps else f"epoch {summary['epochs']}"
        self.progress = f"{position}  {summary['seconds']:.1f} s"
        if best.get("value") is not None:
            self.progress += f"  best {best['metric']} {best['value']:.4g}"
        if cause := summary.get("stopped_by"):
            self.progress += f"  stopped by {cause}"
        self.error = summary["error"]


class StatusTable:
    def __init__(self, count_runs: Callable[[], int]) -> None:
        self.screen, self._count_runs = Screen(), count_runs
        self.lines: dict[int, RunStatus] = {}
        # No refreshing thread and no redirected output, because this process forks.
        options = dict.fromkeys(("auto_refresh", "redirect_stdout", "redirect_stderr"), False)
        self._live = Live(console=self.screen, transient=True, **options) if self.screen.is_terminal else None  # type: ignore[arg-type]
        self._drawn_at = 0.0

    def counts(self) -> Counter[str]:
        """The runs in each state. A search's trials that are yet to be drawn count as queued."""
        return Counter(line.state for line in self.lines.values()) + Counter(
            queued=self._count_runs() - len(self.lines)
        )

    def announce(self, number: int) -> None:
        if not self._live:
            line = self.lines[number]
            text = (
                f"{list(self.lines).index(number) + 1}/{self._count_runs()}  {line.name}  {line.error or line.progress}"
            )
            self.screen.row(line.state, text.rstrip())

    def is_due(self) -> bool:
        return bool(self._live) and time.monotonic() - self._drawn_at > _REFRESH_SECONDS

    def draw(self) -> None:
        if not self._live:
            return
        counts = self.counts()
        tally = ", ".join(f"{counts[state]} {state}" for state in _STYLES if counts[state])
        table = Table("#", "run", "state", "", box=None, caption=tally, caption_justify="left")
        # Where they do not all fit, the states that matter most come first.
        by_state = sorted(self.lines, key=lambda number: list(_STYLES).index(self.lines[number].state))
        for number in sorted(by_state[: max(self.screen.height - 4, 1)]):
            line = self.lines[number]
            cells = str(number), line.name, line.state, line.error or line.progress
            table.add_row(*(Text(cell, no_wrap=True) for cell in cells), style=_STYLES[line.state])
        self._live.start()
        self._live.update(table, refresh=True)
        self._drawn_at = time.monotonic()

    def close(self) -> None:
        if self._live:
            self._live.stop()
