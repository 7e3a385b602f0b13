"""What a worker on another machine is given."""

import pickle
import shutil
import sys

import pytest

from runtime.cluster import open_cluster
from runtime.cluster._setup import Setup
from runtime.config import Config, load_config
from runtime.errors import UsageError

CONFIG = """
[providers.main]
base_url = "http://127.0.0.1:1/v1"
api_key_env = "MAIN_KEY"
[roles.clerk]
tools = ["far_kit.desk:lookup"]
"""


@pytest.fixture
def setup(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    files = {
        "beamtree.toml": CONFIG,
        "far_kit/desk.py": "def lookup() -> str: ...",
        "helper.py": "",
        ".env": "SECRET=1",
        "venv/lib/other.py": "",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setenv("MAIN_KEY", "sk-main")
    monkeypatch.setenv("UNRELATED_SECRET", "private")
    yield pickle.loads(pickle.dumps(Setup.gather(load_config(folder / "beamtree.toml"), remote=True)))
    del sys.modules["far_kit"], sys.modules["far_kit.desk"]


def test_it_carries_only_the_variables_that_the_config_needs_and_shows_none(setup):
    assert setup.environment["MAIN_KEY"] == "sk-main"
    assert not {"UNRELATED_SECRET", "HOME"} & setup.environment.keys()
    assert "sk-main" not in repr(setup)


def test_a_machine_that_has_the_modules_uses_its_own(setup, tmp_path):
    assert setup.install(tmp_path / "spare").folder == tmp_path / "project"


@pytest.mark.parametrize("spoil", [shutil.rmtree, lambda folder: (folder / "helper.py").write_text("stale = True")])
def test_a_machine_that_lacks_the_modules_gets_copies_and_nothing_else(setup, tmp_path, spoil):
    spoil(tmp_path / "project")
    folder = setup.install(tmp_path / "spare").folder
    copies = {str(file.relative_to(folder)): file.read_text() for file in folder.rglob("*") if file.is_file()}
    assert copies == {"far_kit/desk.py": "def lookup() -> str: ...", "helper.py": ""}


async def test_without_ray_the_error_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(UsageError, match=r"beamtree\[cluster\]"):
        async with open_cluster(Config(), tmp_path):
            pass
