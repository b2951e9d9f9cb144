import collections
import functools
import os

os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_MODEL_CATALOG_URI="")
# Where torch sees a GPU, a child cannot call backward() once its parent has. Tests marked `gpu` start afresh.
os.environ.setdefault("GPUS_FOR_TESTS", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""
# Idle threads would spin, on a core that the thread they wait for needs while another test runs.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# Runs fork from this process, so what it imports here they need not import again.
import matplotlib.figure  # noqa: F401
import pytest
import sklearn.datasets  # noqa: F401
import torch
import torch._dynamo
from hypothesis import settings

from tests import head_start

MANY_TESTS, WHOLE_SUITE = 30, 1000

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)


@pytest.fixture(scope="session")
def store_template(tmp_path_factory):
    folder = tmp_path_factory.getbasetemp()
    return (folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / "template.db"


@pytest.fixture(scope="session", autouse=True)
def warm_process(request, store_template):
    if len(request.session.items) >= MANY_TESTS:
        head_start.warm_up(store_template)


@pytest.fixture(scope="module", autouse=True)
def quick_forks(request, warm_process):
    if len(request.session.items) >= MANY_TESTS:
        head_start.use_huge_pages()


@pytest.fixture(autouse=True)
def copied_stores(request, monkeypatch, store_template):
    if not request.node.get_closest_marker("new_store"):
        monkeypatch.setattr(head_start.store, "_make_sqlite", functools.partial(head_start.copy_store, store_template))


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the further cases that are marked `thorough`")


def pytest_configure(config):
    config.addinivalue_line("markers", "thorough: a further case of a test, which runs only with --thorough")
    config.addinivalue_line("markers", "new_store: MLflow makes this test's SQLite stores; others get a copy of one")


def every_third_case(items):
    """Of each test, when the whole suite runs. Tests that are picked out by name keep all their cases."""
    if len(items) < WHOLE_SUITE:
        return items
    cases = collections.defaultdict(list)
    for item in items:
        cases[item.nodeid.partition("[")[0]].append(item)
    return [item for of_test in cases.values() for item in of_test[::3]]


def pytest_collection_modifyitems(config, items):
    """The tests with a time limit of their own are the long ones. Started last, they would leave cores idle."""
    if not config.getoption("--thorough"):
        quick = set(every_third_case([item for item in items if not item.get_closest_marker("thorough")]))
        config.hook.pytest_deselected(items=[item for item in items if item not in quick])
        items[:] = [item for item in items if item in quick]
    items.sort(key=lambda item: item.get_closest_marker("timeout") is None)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"A skip fails in CI: {report.longrepr[-1]}"
    return report
