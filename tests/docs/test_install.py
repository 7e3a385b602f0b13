"""The wheel holds all that the product needs."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.faultline import answer

ROOT = Path(__file__).parents[2]
PACKAGES = ["actors", "registry", "supervisors", "runtime"]


@pytest.mark.slow
def test_the_wheel_holds_every_file_and_runs_a_task_outside_the_checkout(tmp_path, faultline):
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("beamtree-*.whl")
    sources = (path for package in PACKAGES for path in (ROOT / package).rglob("*") if path.is_file())
    wanted = {str(path.relative_to(ROOT)) for path in sources if "__pycache__" not in path.parts}
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == wanted

    site = tmp_path / "site"
    subprocess.run([*pip, "install", "--no-deps", "--target", site, wheel], check=True)
    (tmp_path / "beamtree.toml").write_text(f'[providers.main]\nbase_url = "{faultline.openai_url}"\n')
    command = [site / "bin" / "beamtree", "run", "hello", "--role", "writer", "--model", "main/m", "--state-dir", "s"]
    environment = os.environ | {"PYTHONPATH": str(site)}
    assert subprocess.check_output(command, cwd=tmp_path, env=environment, text=True) == answer("hello") + "\n"
