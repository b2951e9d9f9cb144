import pytest

from exptrain import cli


@pytest.fixture
def check(capfd):
    def checked(status, *words):
        actual = cli.main(["check", *words])
        output = "".join(capfd.readouterr())
        assert actual == status, output
        return output

    return checked
