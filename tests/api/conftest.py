import pytest

from acdir_server.commands import main, serve
from tests.api.harness import Server, tiny_flags
from tests.api.scripted_actor import scripted_server


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The bundled demo with every default. Tests leave it as they found it."""
    with Server(tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture(scope="session")
def tiny_server(tmp_path_factory):
    """The same on a tiny random model, for tests that send much and need no sense in the answers."""
    folder = tmp_path_factory.mktemp("tiny")
    with Server(folder, *tiny_flags(folder)) as running:
        yield running


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """A server whose actor thinks, calls tools and answers by a script."""
    with scripted_server(tmp_path_factory.mktemp("scripted")) as running:
        yield running


@pytest.fixture
def bad_start(monkeypatch, capsys):
    """The one line that a start ends with, before any weights load."""

    def start(*flags):
        monkeypatch.setattr(serve, "load_service", lambda config: pytest.fail("the weights were loaded"))
        monkeypatch.setattr("logging.basicConfig", lambda **_: None)
        assert main(["serve", "--port", "0", *map(str, flags)]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert line.startswith("acdir serve: error: ")
        return line

    return start
