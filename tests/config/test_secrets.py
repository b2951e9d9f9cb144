"""No piece of a password is stored, printed or looked up, whatever characters it holds."""

import contextlib
import logging
import random
import re
import socket
from pathlib import Path
from urllib.parse import quote, quote_plus, unquote, urlsplit

import pytest
from mlflow import MlflowClient
from sqlalchemy import make_url
from urllib3.util import parse_url

from exptrain import ConfigError, cli
from exptrain.config.changes import refuse_changes
from exptrain.config.compose import Composer
from exptrain.config.overrides import Override
from exptrain.config.secrets import Redactor, without_login
from exptrain.config.sweeps import read_sweep
from exptrain.system.failure import describe
from exptrain.tracking.address import resolve_uri, returning_uri
from tests.harness import Command, Run, own
from tests.mine import Points

HOST = "store.invalid"
SERVERS = [
    "postgresql+psycopg://bob:{}@HOST/db",
    "https://bob:{}@HOST:5000/mlflow",
    "postgresql+psycopg://bob@HOST:5432/db?password={}&sslmode=require",
    "mssql+pyodbc:///?odbc_connect=DRIVER={{ODBC Driver 18}};SERVER=tcp:HOST;PWD={{{}}};Encrypt=yes",
    "http://:{}@HOST",
    "postgresql+psycopg://bob@tenant:{}@HOST:5432/db?sslmode=require",
    "postgresql+psycopg://bob@HOST/db?sslmode=require&password={}",
    "mssql+pyodbc://?odbc_connect=SERVER=tcp:HOST;UID=bob;Pwd={}",
]
OTHERS = ["redis://:{}@HOST:6379/0", "jdbc:sqlserver://HOST;password={};encrypt=true", "host=HOST password={} dbname=x"]
INTERPOLATED = "${{oc.env:DRIVER}}://bob:{}@HOST/db"


class Address:
    """Its password is made of `pieces` that occur nowhere else, joined by what means something in an address."""

    def __init__(self, seed, forms=SERVERS + OTHERS):
        draw = random.Random(seed)
        self.pieces = ["".join(draw.choices("qxzjkvw", k=8)) for _ in range(draw.randint(2, 4))]
        self.form = forms[seed % len(forms)].replace("HOST", HOST)
        # Outside a login, `&name=` and `;name=` start another parameter.
        marks = "@@@///:?#;, []{}()'\"\\%+*!é" + ("&=" if ":{}@" in self.form else "&")
        joined = "".join(piece + "".join(draw.choices(marks, k=draw.randint(1, 2))) for piece in self.pieces[:-1])
        self.password = draw.choice(["", "", "2024/", "80?"]) + joined + self.pieces[-1]
        written = quote(self.password, safe="") if draw.random() < 0.2 else self.password
        self.text = self.form.format(written)
        if "odbc_connect=" in self.text and draw.random() < 0.5:
            start, _, connection = self.form.format(self.password).partition("odbc_connect=")
            self.text = f"{start}odbc_connect={quote_plus(connection)}"

    def leaks_in(self, text):
        return [piece for piece in self.pieces if piece in text.lower()]


class Database(Points):
    """Prints its address, and fails with what a driver would make of it."""

    def __init__(self, url):
        super().__init__()
        self.url = url
        print("opening", url)

    def __getitem__(self, row):
        if row == 50:
            with contextlib.suppress(Exception):
                print("no such host:", make_url(self.url).host)
            raise ConnectionError(f"cannot reach {self.url!r}")
        return super().__getitem__(row)


@pytest.fixture(autouse=True)
def look_ups(monkeypatch, tmp_path):
    """Notes each name, in forked processes too, and resolves none."""
    log = tmp_path / "look-ups.txt"
    log.touch()

    def resolve(host, *_, **__):
        with log.open("a") as file:
            print(host, file=file)
        raise socket.gaierror(socket.EAI_NONAME, f"Cannot resolve {host}")

    monkeypatch.setenv("no_proxy", "*")
    for name in ("getaddrinfo", "gethostbyname"):
        monkeypatch.setattr(socket, name, resolve)
    return log


def everything_written():
    paths = list(Path().rglob("*"))
    return " ".join([*map(str, paths), *(path.read_text("latin-1") for path in paths if path.is_file())])


def test_no_piece_is_left_in_a_value_or_a_message():
    for address in (Address(seed, [*SERVERS, *OTHERS, INTERPOLATED]) for seed in range(3000)):
        text, redact = address.text, Redactor({}, texts=[address.text])
        for shown in (without_login(text), without_login(f"data.url={text}"), without_login(str(("url", (text,))))):
            assert not address.leaks_in(shown), text
        for message in (f"cannot reach {text}.\nSorry", repr(text), unquote(text), *re.split("[@/:]", unquote(text))):
            assert not address.leaks_in(redact(message)), (text, message)


def test_every_library_finds_the_real_host_and_password_or_the_address_is_refused(monkeypatch):
    monkeypatch.setattr("importlib.metadata.entry_points", lambda group: type("NoPlugins", (), {"names": ()}))
    accepted = 0
    for address in (Address(seed, SERVERS) for seed in range(3000)):
        try:
            uri = resolve_uri(address.text)
        except ConfigError as error:
            assert not address.leaks_in(str(error))
            assert re.search(r"[/?#]", address.password) or ":5432" in address.form or "tcp:" in address.form
            continue
        accepted += 1
        parsed = make_url(uri)
        hosts = [parsed.host, urlsplit(uri).hostname, *([parse_url(uri).host] if uri.startswith("http") else [])]
        assert set(hosts) == {None if "odbc" in uri else HOST}, address.text
        if ":{}@" in address.form:
            assert parsed.password == address.password
        assert not address.leaks_in(returning_uri(without_login(uri), None))
    assert accepted > 2000


@pytest.mark.parametrize("seed", [0, 1, 3, *(pytest.param(n, marks=pytest.mark.thorough) for n in (2, 4, 5, 6, 8))])
def test_a_run_leaves_no_piece_in_a_file_a_line_a_record_or_a_look_up(seed, look_ups, monkeypatch):
    drawn = (Address(number, [SERVERS[seed % len(SERVERS)]]) for number in range(100 * seed, 100 * seed + 50))
    store, data = next(address for address in drawn if _is_accepted(address)), Address(1000 + seed)
    words = [*own(), f"data.train._target_={__name__}.Database", f"data.train.url={data.text}", "hydra.run.dir=run"]
    if seed % 2:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", store.text)
    else:
        words.append(f"tracking.uri={store.text}")
    assert Command(*words, "tracking.enabled=true").wait() == 1
    assert "cannot reach" in Run("run").summary["error"]
    assert Command("sync", "run", "--uri", store.text).wait() == 1
    assert Command("sync", "run", "--uri", "local.db").wait() == 0
    record = MlflowClient(f"sqlite:///{Path('local.db').absolute()}").get_run(Run("run").summary["mlflow"]["run_id"])
    assert "***" in record.data.params["data.train.url"]
    assert set(look_ups.read_text().split()) - {socket.gethostname()} == (set() if "odbc" in store.text else {HOST})
    written = everything_written() + str(record)
    assert store.leaks_in(written) == data.leaks_in(written) == []


def test_a_sweep_passes_each_address_on_whole():
    texts = ["https://bob:pw@host:1/a b", *(Address(seed, SERVERS[:2]).text for seed in range(12))]
    (axis,) = read_sweep(Composer(), [f"data.train.url={','.join(texts)}"]).axes
    configs = (Composer().compose([*own(), f"data.train.url={value}"]).config for value in axis.values)
    assert [config.settings.data["train"]["url"] for config in configs] == texts


def test_a_search_over_addresses_leaves_no_piece():
    first, second = Address(0), Address(1)
    words = [*own(), "data.train._target_=tests.mine.Private", f"data.train.token={first.text},{second.text}"]
    Path("allowed").touch()
    command = Command("-m", *words, "search.trials=1")
    assert command.wait() == 0, command.output
    assert first.leaks_in(everything_written()) == second.leaks_in(everything_written()) == []


@pytest.mark.parametrize(
    "words",
    [
        "--cfg job tracking.uri={}",
        "--cfg all tracking.uri={}",
        "--cfg hydra --resolve tracking.uri={}",
        "{}",
        "--uri={}",
        "trainer.epochs={}",
        "tracking.uri=[{}",
        "tracking.uri={}${{",
        "tracking.uri=postgres{}",
    ],
)
def test_printing_the_config_or_a_mistake_shows_no_piece(words, capsys):
    for address in (Address(seed, SERVERS[:2]) for seed in range(4)):
        cli.main([word.format(address.text) for word in words.split()])
        shown = "".join(capsys.readouterr())
        assert shown
        assert not address.leaks_in(shown), (address.text, shown)


def test_a_run_that_stored_a_password_in_full_resumes():
    url = "postgresql://bob:2024/qxzjkvw@host/db"
    stored = Composer().compose([*own(), f"data.train.url={url}"]).config.stored
    assert stored["data"]["train"]["url"] == "postgresql://***@host/db"
    before = stored | {"data": stored["data"] | {"train": stored["data"]["train"] | {"url": url}}}
    refuse_changes(before, stored)
    assert make_url(returning_uri(url, None)).password == "2024/qxzjkvw"


def test_a_scheme_from_the_environment_does_not_uncover_the_login(monkeypatch):
    monkeypatch.setenv("DRIVER", "postgresql")
    config = Composer().compose([*own(), "data.train.url=${oc.env:DRIVER}://bob:qxzjkvw@host/db"]).config
    assert config.stored["data"]["train"]["url"] == "${oc.env:DRIVER}://***@host/db"
    assert config.redactor()("postgresql://bob:qxzjkvw@host/db") == "$DRIVER://***@host/db"


@pytest.mark.parametrize("flag", ["--cfg all", "--info config", "--cfg all --package data.dsn"])
def test_printing_the_config_shows_no_password_from_a_file(flag, capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])  # Hydra prints through the root logger.
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    password = "qx " * 50 + "qx"
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/db.yaml").write_text(
        f"# @package data\ndsn: host=db password={password} dbname=x\nurl: postgresql://bob:{password}@host/db"
    )
    assert cli.main([*flag.split(), "experiment=db"]) == 0
    shown = capsys.readouterr().out
    assert "host=db password=***\n" in shown
    assert "qx" not in shown


@pytest.mark.parametrize(
    ("text", "stored"),
    [
        ("http://store:9000/me/x%40main/a.csv", None),
        ("https://bob:2024/pw@host/x", "https://***@host/x"),
        ("https://john.doe:2024/pw@host/x", "https://***@host/x"),
        ("postgresql://h:5432/db?user=bob@corp", None),
        ("echo pwd=/home/x", None),
        ("UID=bob; PWD=/qx", "UID=bob; PWD=***"),
        ("PWD=qx;UID=bob", "PWD=***"),
        ("https://bob:2024/pw@host", "https://***@host"),
        ("https://bob:2024/pw@host.test/x", "https://***@host.test/x"),
        ("postgresql://bob.b:2024/p?w=x@host/db", "postgresql://***@host/db"),
        ("postgresql://bob:qx,x://zj@h/db", "postgresql://***@h/db"),
        ("mysql://h:1/a,mysql://bob:qx@h/b,http://t@h", "mysql://h:1/a,mysql://***@h/b,http://***@h"),
    ],
)
def test_what_is_taken_for_a_login(text, stored):
    assert without_login(text) == (stored or text)


@pytest.mark.parametrize(
    ("given", "message", "shown"),
    [
        ("https://h/d.csv?split_key=train", "no key data.train.ur", None),
        ("https://h/d.csv?token=train", "no key trainer.epoch; train, %3Atrain", "no key trainer.epoch; ***, %3A***"),
        ("ftp://mlflow:mlflow@h", "sqlite:///path/to/mlflow.db", None),
        ("postgres://bob:postgres@h", "postgres://bob:postgres@h", "postgres://***@h"),
        ("mysql://bob:hunter2@h", "mysql -phunter2", "mysql -p***"),
    ],
)
def test_harmless_words_stay_in_messages(given, message, shown):
    assert Redactor({}, given)(message) == (shown or message)


def test_a_long_message_is_not_cut_inside_a_password():
    assert describe(ValueError(f"{'x' * 575} mysql://bob:qxzjkvwqxzjkvw@h")) == f"ValueError: {'x' * 575} …"


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("https://h/a?signal=ecg,/data/local", "'https://h/a?signal=ecg',/data/local"),
        ("postgresql://h/db?password=x,null", "'postgresql://h/db?password=x',null"),
        ("postgresql://h/db?password=x,y", "'postgresql://h/db?password=x,y'"),
    ],
)
def test_only_a_passwords_comma_does_not_part_a_sweeps_values(value, expected):
    assert Override("url", value).for_hydra() == f"++url={expected}"


@pytest.mark.parametrize("host", ["hub.test:8443", "hub:8443"])
@pytest.mark.parametrize("variable", ["", "https://corp.test/proxy/5000", "https://HOST/user/bob@corp.test/proxy/5000"])
def test_a_stored_run_keeps_the_host_that_it_had(host, variable, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", variable.replace("HOST", host))
    uri = returning_uri(f"https://{host}/user/bob@corp.test/proxy/5000", None)
    assert uri == returning_uri(without_login(uri), None) == f"https://{host}/user/bob%40corp.test/proxy/5000"


def _is_accepted(address):
    with contextlib.suppress(ConfigError):
        return resolve_uri(address.text)
    return None
