import importlib.util
from pathlib import Path

import pytest
from pydantic import ValidationError

from runtime.errors import UsageError
from runtime.providers.local import LocalSettings, check_local


@pytest.mark.parametrize(
    ("weights", "path"),
    [
        ("Qwen/Qwen2.5-1.5B-Instruct", None),
        (" owner/repo-GGUF/q4/Model-Q4_K_M.GGUF ", None),
        ("/models/my model.gguf", Path("/models/my model.gguf")),
        ("~/model", Path.home() / "model"),
        (Path("model"), Path.cwd() / "model"),
    ],
)
def test_weights_are_a_hub_name_or_a_path(weights, path):
    assert LocalSettings(weights=weights).weights_path == path


@pytest.mark.parametrize("weights", ["", "llama3", "a/b/../../c.gguf", "https://example.com/a", "/a\nSYSTEM b", 7])
def test_anything_else_is_refused_with_the_accepted_forms(weights):
    with pytest.raises(ValidationError, match="owner/repository"):
        LocalSettings(weights=weights)


def test_an_output_cap_that_fills_the_window_is_refused():
    with pytest.raises(ValidationError, match="leaves no room for a prompt"):
        LocalSettings(max_output_tokens=4096)


def test_a_path_without_weights_is_named(tmp_path):
    with pytest.raises(UsageError, match=f"no weights at {tmp_path}"):
        check_local(LocalSettings(weights=tmp_path))


def test_without_the_extra_the_error_names_both_ways_forward(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"pip install 'beamtree\[local\]'.*--model openai/") as error:
        check_local(LocalSettings(cache_dir=tmp_path))
    assert error.value.kind == "missing_extra"
