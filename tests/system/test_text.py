import io
from pathlib import Path

import pytest

from exptrain import ConfigError
from exptrain.system.text import open_text

LATE_ACCENT = "x,y\n" + "1.5,2.5\n" * 30_000 + "3,4 °\n"


def read(content, encoding=None):
    notes = []
    return open_text(io.BytesIO(content), Path("a.csv"), encoding, notes).read(), notes


@pytest.mark.parametrize("saved_as", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_the_only_accent_may_be_in_the_last_row(saved_as):
    text, notes = read(LATE_ACCENT.replace("\n", "\r\n").encode(saved_as))
    assert text == LATE_ACCENT
    assert len(notes) == (saved_as == "cp1252")


@pytest.mark.parametrize("text", ["", "x,y\n1,2\n", "x,y\n1,2\n\x1a", "x,y\n1,2\n\0\0\0\0"])
def test_ascii_needs_no_note_and_may_hold_control_characters(text):
    assert read(text.encode()) == (text, [])


def test_a_wrong_encoding_is_named():
    with pytest.raises(ConfigError, match=r"a\.csv, line 2 is not utf-8\. Set data\.encoding"):
        read("x\né\n".encode("cp1252"), "utf-8")
    with pytest.raises(ConfigError, match="no known encoding"):
        read(b"x", "ansy")
