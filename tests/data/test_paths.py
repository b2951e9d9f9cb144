from pathlib import Path

import pytest

from exptrain import ConfigError
from exptrain.data.paths import find_files


@pytest.fixture(autouse=True)
def folder():
    for name in ("a.csv", "._a.csv", "inner/b.csv", ".git/c.csv"):
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).touch()


@pytest.mark.parametrize(
    ("path", "subfolders", "names"),
    [
        ("set", True, ["a.csv", "inner/b.csv"]),
        ("set", False, ["a.csv"]),
        ("set/*", True, ["a.csv", "inner/b.csv"]),
        ("set/*", False, ["a.csv"]),
        ("set/._a.csv", True, ["._a.csv"]),
    ],
)
def test_a_folder_a_glob_or_a_file(path, subfolders, names):
    found = find_files(path, subfolders=subfolders)
    assert (found.folder, sorted(found.names)) == (Path("set"), names)


def test_a_link_back_is_read_once_or_refused():
    Path("set/inner/again").symlink_to("..")
    assert sorted(find_files("set").names) == ["a.csv", "inner/b.csv"]
    with pytest.raises(ConfigError, match="Remove the link"):
        find_files("set", loops=False)
