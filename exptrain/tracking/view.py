"""What MLflow's UI shows when a link is opened: which runs, in which order, with which columns and charts."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlencode

from exptrain.config.links import variables_in
from exptrain.config.resolved import flatten
from exptrain.storage.folder import RunFolder, Summary, SweepFolder
from exptrain.tracking.names import mlflow_key

if TYPE_CHECKING:
    from mlflow import MlflowClient

VIEW_TAG = "mlflow.sharedViewState."
_PAGE_SIZE = 100
"""How many runs the UI loads at a time."""
# MLflow 3.11 takes 5,000 characters in a tag, and a screen takes few columns.
_MOST_VARIED, _MOST_DIFFERING, _MOST_METRICS = 12, 5, 4
_NAME_COLUMN = "attributes.`Run Name`"
# Newer versions fill these in. The page of MLflow 3.11 crashes on a view that lacks them.
_DEFAULTS: dict[str, Any] = {
    "runsExpanded": {},
    "runsPinned": [],
    "runsHidden": [],
    "runsVisibilityMap": {},
    "groupBy": None,
    "groupsExpanded": {},
    "autoRefreshEnabled": True,
    "hideEmptyCharts": True,
}


@dataclass(frozen=True)
class View:
    parent_id: str | None
    """The sweep whose runs are shown. Without one, all of the experiment's are."""
    params: list[str]
    metrics: list[str]
    """The validation metrics, by their names after `val/`."""
    monitored: str
    mode: str | None
    """Without one, the newest run comes first."""

    def share(self, client: "MlflowClient", experiment: str) -> str:
        """Stores the view and returns its page. The tag is no public interface, so the store may refuse it."""
        key = view_key(self.parent_id)
        try:
            state = json.dumps(_DEFAULTS | self._search() | self._table() | self._charts(), separators=(",", ":"))
            client.set_experiment_tag(experiment, VIEW_TAG + key, state)
        except Exception:  # A link can carry the search, though not the columns.
            return runs_page(experiment, **self._search())
        return runs_page(experiment, viewStateShareKey=key)

    def _search(self) -> dict[str, Any]:
        """With a filter or an order, the UI does not fold runs under their parent."""
        search = {"searchFilter": _filter(self.parent_id)} if self.parent_id else {}
        if not self.mode:
            return search | {"orderByKey": "attributes.start_time", "orderByAsc": False}
        return search | {
            "orderByKey": _column("metrics", f"best/val_{self.monitored}"),
            "orderByAsc": self.mode == "min",
        }

    def _table(self) -> dict[str, Any]:
        """The UI leaves out a column that no run has. Only a finished run has `best/…`, so the latest value follows."""
        latest = f"val/{self.monitored}" if self.metrics else "train/loss"
        names = [*(f"best/val_{name}" for name in self._shown_metrics()), "best/epoch", latest]
        best, *others = (_column("metrics", name) for name in names)
        columns = [best, *(_column("params", name) for name in self.params), *others]
        # Wide enough for each heading, which the UI would cut.
        widths = {_NAME_COLUMN: 220} | {column: 35 + 8 * len(column.split("`")[1]) for column in columns}
        columns += ["tags.`pruned`", "tags.`error`"]
        return {"selectedColumns": columns, "columnOrder": [_NAME_COLUMN, *columns], "columnWidths": widths}

    def _charts(self) -> dict[str, Any]:
        """The UI adds a chart for each other metric, in sections after this one."""
        curves = [*(mlflow_key(f"val/{name}") for name in self._shown_metrics()), "train/loss"]
        section = {"uuid": "curves", "name": "Curves", "columns": 1, "display": True, "isReordered": True}
        chart = {"type": "LINE", "metricSectionId": "curves", "runsCountToCompare": _PAGE_SIZE}
        chart |= {"xAxisKey": "step", "scaleType": "linear", "lineSmoothness": 0, "useGlobalXaxisKey": True}
        return {
            "runsHiddenMode": "SHOW_ALL",
            "compareRunCharts": [chart | {"uuid": name, "metricKey": name} for name in curves],
            "compareRunSections": [section],
            "isAccordionReordered": True,
        }

    def _shown_metrics(self) -> list[str]:
        whole = (name for name in self.metrics if not re.search(r"/\d+$", name))  # Not one of a metric's many values.
        return list(dict.fromkeys([self.monitored, *whole]))[:_MOST_METRICS]


def sweep_view(folder: SweepFolder, parent_id: str) -> View:
    """Made from the folder, since the store may not have the runs yet."""
    plans = list(itertools.islice(folder.plans(), _PAGE_SIZE))
    runs = (RunFolder(folder.path / plan["dir"]) for plan in plans)
    summaries = [run.summary() for run in runs if run.is_taken]
    params = dict.fromkeys(name for plan in plans for key in plan["varied"] for name in _params_of(key, plan))
    metrics = dict.fromkeys(name for summary in summaries for name in summary["val"])
    return View(parent_id, list(params)[:_MOST_VARIED], list(metrics), *_monitored(summaries))


def store_view(client: "MlflowClient", experiment: str, parent_id: str | None, summary: Summary | None) -> View:
    """For single runs, and for a sweep whose folder is gone. The columns are the params in which the runs differ."""
    runs = client.search_runs([experiment], _filter(parent_id) if parent_id else "", max_results=_PAGE_SIZE)
    values = Counter(name for name, _ in {param for run in runs for param in run.data.params.items()})
    differing = (name for name, count in values.items() if count > 1 and not re.search(r"^tracking\.|_target_$", name))
    params = sorted(differing, key=lambda name: ("." in name, name))  # The groups say most.
    metrics = {name.removeprefix("val/") for run in runs for name in run.data.metrics if name.startswith("val/")}
    monitored, mode = _monitored([summary] if summary else [])
    may_bury_the_latest = not parent_id and len(runs) == _PAGE_SIZE
    return View(parent_id, params[:_MOST_DIFFERING], sorted(metrics), monitored, None if may_bury_the_latest else mode)


def view_key(parent_id: str | None) -> str:
    return parent_id or "exptrain"


def runs_page(experiment: str, **query: str | bool) -> str:
    words = {name: json.dumps(value) if isinstance(value, bool) else value for name, value in query.items()}
    return (
        f"/#/experiments/{experiment}/runs?{urlencode({'workflowType': 'machine_learning'} | words, quote_via=quote)}"
    )


def run_page(experiment: str, run_id: str, tab: str = "") -> str:
    return f"/#/experiments/{experiment}/runs/{run_id}{tab and f'/{tab}'}?workflowType=machine_learning"


def _monitored(summaries: Iterable[Summary]) -> tuple[str, str]:
    bests = ((best["metric"], best["mode"]) for summary in summaries if (best := summary["best"]) and best["metric"])
    metric, mode = next(iter(Counter(bests).most_common(1)), (("val/loss", "min"), 0))[0]
    return metric.removeprefix("val/"), mode


def _params_of(key: str, plan: dict[str, Any]) -> list[str]:
    """A group is one param, and so is a list of which the key is an item. A mapping is a param for each entry."""
    config = variables_in(plan.get("links", {})) | plan["config"]
    if key in config["choices"]:
        return [key]
    return [name for name, _ in flatten(config) if f"{name}.".startswith(f"{key}.") or key.startswith(f"{name}.")]


def _filter(parent_id: str) -> str:
    return f"tags.mlflow.parentRunId = '{parent_id}'"


def _column(kind: str, name: str) -> str:
    return f"{kind}.`{mlflow_key(name)}`"
