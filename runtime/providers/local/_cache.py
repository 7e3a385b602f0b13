"""Where the server and the weights are kept. Each part gets its final name, or its receipt, only when it is whole."""

from __future__ import annotations

import hashlib
import importlib.util
import json
import re
import shutil
from pathlib import Path

from runtime.errors import UsageError
from runtime.providers.local._recipe import recipe
from runtime.providers.local._settings import LocalSettings

OLLAMA_VERSION = "0.24"
OTHER_MODELS = "--model openai/NAME, anthropic/NAME or ollama/NAME"


class Cache:
    """The cache as one LocalSettings sees it. Settings that differ only in their recipe share the weights."""

    def __init__(self, settings: LocalSettings) -> None:
        import platformdirs  # only the local model needs it

        self.settings = settings
        self.root = (settings.cache_dir or platformdirs.user_cache_path("beamtree") / "local").expanduser().absolute()
        self.lock = self.root / "setup.lock"
        self.home = self.root / "home"
        self.server = self.root / f"ollama-{OLLAMA_VERSION}"
        name = re.sub(r"[^a-z0-9]+", "-", Path(settings.weights).name.lower())[:48].strip("-") or "model"
        self.store = self.root / "models" / f"{name}-{_digest(_identity(settings))}"
        self.scratch = self.store / "scratch"
        self.bare_model = f"{name}:weights"
        self.model = f"{name}:{_digest(recipe(settings))}"

    def ollama(self) -> Path | None:
        """The user's own ollama, else the one that we installed, if any."""
        found = shutil.which("ollama") or shutil.which("ollama", path=self.server / "bin")
        return Path(found).absolute() if found else None

    def receipt(self, model: str) -> Path:
        return self.store / f"{model.rpartition(':')[2]}.json"

    def has_weights(self) -> bool:
        return self.receipt(self.bare_model).exists()

    def is_ready(self) -> bool:
        return self.ollama() is not None and self.receipt(self.model).exists()

    def trained_window(self) -> int | None:
        window: int | None = json.loads(self.receipt(self.model).read_text())["trained_window"]
        return window

    def write_receipt(self, model: str, trained_window: int | None) -> None:
        draft = self.store / "receipt.draft"
        draft.write_text(json.dumps({"weights": self.settings.weights, "trained_window": trained_window}))
        draft.replace(self.receipt(model))


def check_local(settings: LocalSettings) -> None:
    """Raise UsageError if the local model could not be set up as things stand. Uses no network."""
    path = settings.weights_path
    if path and not (path.is_file() or any(path.glob("*.safetensors"))):
        raise UsageError(
            "missing_weights",
            f"there are no weights at {path}; set `weights` to a GGUF file or to a folder of safetensors",
        )
    cache = Cache(settings)
    needed = {"rattler": cache.ollama() is None, "huggingface_hub": not (path or cache.has_weights())}
    if any(need and importlib.util.find_spec(module) is None for module, need in needed.items()):
        raise UsageError(
            "missing_extra",
            "the local model is not installed; either run `pip install 'beamtree[local]'`, "
            f"or choose another model with {OTHER_MODELS}",
        )


def _identity(settings: LocalSettings) -> object:
    """Weights on this machine are new weights once they are edited."""
    if (path := settings.weights_path) is None:
        return settings.weights
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file()]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
