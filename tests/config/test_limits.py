"""Input that would expand without end is refused in one line, and input at the limits is taken."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pytest

from exptrain import cli
from exptrain.config import limits
from exptrain.config.amend import amend
from exptrain.config.compose import Composer
from exptrain.config.limits import DEEPEST
from exptrain.data.arrays import reading
from exptrain.errors import ConfigError
from tests.harness import own, train


def multiplied(item):
    return "l0: &l0 [x]\n" + "".join(f"l{n + 1}: &l{n + 1} [{', '.join([item.format(n)] * 9)}]\n" for n in range(12))


def doubled(section, reference):
    lines = (f'a{n + 1}: "{reference.replace("N", str(n)) * 2}"\n' for n in range(40))
    return f"# @package {section}\nn: model\na0: x\n{''.join(lines)}"


ALIASES = multiplied("*l{}")
MERGES = "m0: &m0 {a: 1}\n" + "".join(f"m{n + 1}: &m{n + 1} {{<<: [*m{n}, *m{n}]}}\n" for n in range(30))
TEXTS = "t0: x\n" + "".join(f"t{n + 1}: {f'${{.t{n}}}' * 9}\n" for n in range(12))
RECIPES = {
    "aliases": (ALIASES, "bad.yaml, line 5: the aliases expand"),
    "an alias inside itself": ("a: &a [*a]", "the aliases expand"),
    "merge keys": (MERGES, "the aliases expand"),
    "aliases of a long text": (f"a: &a {'x' * 10**4}\nb: [{'*a, ' * 1000}]", "the aliases expand"),
    "nested lists": (f"a: {'[' * 100_000}{']' * 100_000}", "line 1: it is nested over 50 levels"),
    "nested keys": ("".join(f"{' ' * n}a:\n" for n in range(2000)), "line 51: it is nested over 50 levels"),
    "nested aliases": ("a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(300)), "nested over"),
    "a nested package": (f"# @package {'a.' * 500}a\nb: 1", "nested over 50 levels"),
    "a chain of interpolations": ("".join(f"a{n}: ${{.a{n + 1}}}\n" for n in range(1000)), "nested over"),
    "a circle of interpolations": ("a: ['${experiment.b}']\nb: ['${experiment.a}']", "circle"),
    "defaults of itself": ("defaults: [bad, _self_]", "experiment/bad includes experiment/bad."),
    "a loop of defaults": ("defaults: [other, _self_]", "experiment/bad includes experiment/other includes"),
}
MULTIPLYING = {
    "lists": multiplied("'${{experiment.l{}}}'"),
    "texts": TEXTS,
    "a resolver": doubled("model", "${oc.select:'model.aN'}"),
    "a computed key": doubled("model", "${${model.n}.aN}"),
    "the folder's name": doubled("hydra.job.env_set", "${.aN}"),
}
OVERRIDES = {
    "a nested key": f"model.{'a.' * 2000}a=1",
    "a key just too deep": f"model.{'a.' * (DEEPEST - 1)}a=1",
    "nested lists": f"model.hidden={'[' * 2000}{']' * 2000}",
    "nested dicts": f"model.hidden={'{a:' * 2000}1{'}' * 2000}",
}


def write_recipe(text):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/bad.yaml").write_text(text)
    Path("conf/experiment/other.yaml").write_text("defaults: [bad, _self_]")


def write_zeros(path, gigabytes):
    """An archive that says that it holds this many zeros, with the first 16 MB of them."""
    header = io.BytesIO()
    size = int(gigabytes * 1e9)
    np.lib.format.write_array_header_1_0(header, {"descr": "|u1", "fortran_order": False, "shape": (size,)})
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", header.getvalue() + bytes(1 << 24))
        archive.getinfo("x.npy").file_size = size + header.tell()


def one_line(words, capsys):
    assert cli.main(words) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert len(line) < 400
    return line


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_beyond_the_limits(name, capsys):
    text, said = RECIPES[name]
    write_recipe(text)
    assert said in one_line(["+experiment=bad"], capsys)


@pytest.mark.parametrize("name", MULTIPLYING)
def test_interpolations_that_multiply(name, capsys, monkeypatch):
    monkeypatch.setattr(limits, "MOST_REPEATED", 500)
    write_recipe(MULTIPLYING[name])
    folder = ["hydra.run.dir=${hydra.job.env_set.a40}"] * ("env_set" in MULTIPLYING[name])
    assert "the interpolations expand" in one_line(["+experiment=bad", *folder], capsys)


def test_only_what_is_repeated_counts_also_in_a_stored_config(monkeypatch):
    stored = Composer().compose(own()).config.stored
    monkeypatch.setattr(limits, "MOST_REPEATED", 20)
    stored["model"]["seeds"] = ["${seed}"] * 30
    assert amend(stored, []).settings.model["seeds"] == [0] * 30
    stored["model"]["again"] = "${.seeds}"
    with pytest.raises(ConfigError, match="the interpolations expand"):
        amend(stored, [])


def test_defaults_lists_that_multiply(capsys, monkeypatch):
    monkeypatch.setattr(limits, "MOST_REPEATED", 200)
    write_recipe("defaults: [/g/n0]")
    Path("conf/g").mkdir()
    for n in range(25):
        Path(f"conf/g/n{n}.yaml").write_text(f"defaults: [/g/n{n + 1}@a, /g/n{n + 1}@b]" if n < 24 else "x: 1")
    assert "the defaults lists include too many files" in one_line(["+experiment=bad"], capsys)


@pytest.mark.parametrize("name", OVERRIDES)
def test_an_override_beyond_the_limits(name, capsys):
    assert "nested over 50 levels" in one_line([OVERRIDES[name]], capsys)


def test_sweeps_and_stored_configs_have_the_same_limits(capsys):
    run = train(*own())
    write_recipe(ALIASES)
    (run.dir / "config.yaml").write_text(ALIASES)
    for words in (["-m", "+experiment=bad"], ["--cfg", "all", "+experiment=bad"], ["resume", str(run.dir)]):
        assert "the aliases expand" in one_line(words, capsys)


def test_aliases_interpolations_and_the_deepest_nesting_are_taken():
    nested = f"{'[' * (DEEPEST - 2)}1{']' * (DEEPEST - 2)}"
    write_recipe(f"# @package _global_\nmodel: {{a: &a [1, 2], b: *a, c: '${{.b}}', d: {nested}}}")
    model = Composer().compose(["+experiment=bad", "model._target_=tests.mine.Net"]).config.settings.model
    assert (model["b"], model["c"], str(model["d"])) == ([1, 2], [1, 2], nested)


@pytest.mark.parametrize("gigabytes", [0.3, 5000])
def test_an_archive_that_would_not_fit_is_not_unpacked(gigabytes, monkeypatch):
    monkeypatch.setattr(reading, "free_memory", lambda: 10**9)
    write_zeros("zeros.npz", gigabytes)
    with pytest.raises(ConfigError, match=f"it unpacks to {gigabytes:,.1f} GB.* 1.0 GB are free"):
        reading.load("zeros.npz")


def test_an_archive_that_understates_its_size_is_not_unpacked():
    with zipfile.ZipFile("bzip2.npz", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("x.npy", bytes(1 << 20))
        archive.getinfo("x.npy").file_size = 1000
    with pytest.raises(ConfigError, match="size cannot be checked"):
        reading.load("bzip2.npz")


def test_a_large_archive_that_fits_is_read():
    np.savez_compressed("zeros.npz", x=np.zeros(5_000_000, np.float32))
    assert reading.load("zeros.npz")["x"].shape == (5_000_000,)
