"""Fetching ollama from conda-forge and weights from Hugging Face. Only the set-up process imports their clients."""

from __future__ import annotations

import hashlib
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runtime.errors import BeamtreeError
from runtime.providers.local._cache import OLLAMA_VERSION, Cache

if TYPE_CHECKING:
    from rattler import RepoDataRecord

_SHA256_DIGITS = 64


@dataclass(frozen=True)
class HubFile:
    """A file of a Hugging Face repository."""

    name: str
    url: str
    size: int
    etag: str


async def find_server(cache: Cache) -> list[RepoDataRecord]:
    import rattler

    build = "cpu*" if sys.platform == "linux" else "*"  # The CUDA builds take gigabytes.
    return await rattler.solve(
        ["conda-forge"],
        [f"ollama {OLLAMA_VERSION}.* {build}"],
        gateway=rattler.Gateway(cache_dir=cache.scratch / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )


async def install_server(cache: Cache, packages: list[RepoDataRecord]) -> None:
    import rattler

    draft = cache.scratch / "server"
    for leftover in (draft, cache.server):
        shutil.rmtree(leftover, ignore_errors=True)
    await rattler.install(
        packages,
        draft,
        cache_dir=cache.scratch / "packages",
        alternative_target_prefix=cache.server,
        show_progress=False,
    )
    draft.rename(cache.server)


def find_weights(weights: str) -> list[HubFile]:
    import httpx2
    from huggingface_hub.errors import HfHubHTTPError

    try:
        return _list_files(weights)
    except HfHubHTTPError as error:
        if error.response.status_code not in (401, 403, 404):
            raise
        cause = f"Hugging Face has no {weights} open to you; check `weights`, or set HF_TOKEN if it is private or gated"
        raise BeamtreeError("local_setup", cause) from error
    except httpx2.TransportError as error:
        raise BeamtreeError("local_setup", f"Hugging Face cannot be reached ({error}); check the network") from error


def _list_files(weights: str) -> list[HubFile]:
    import huggingface_hub as hub

    owner, name, *gguf = weights.split("/", 2)
    repository = f"{owner}/{name}"
    names = gguf or [
        file for file in hub.list_repo_files(repository) if "/" not in file and _is_needed_for_import(file)
    ]
    if not any(file.lower().endswith((".safetensors", ".gguf")) for file in names):
        raise BeamtreeError("local_setup", f'{weights} holds no safetensors; name one file, as "{weights}/FILE.gguf"')
    files = []
    for file in names:
        found = hub.get_hf_file_metadata(hub.hf_hub_url(repository, file))
        url = hub.hf_hub_url(repository, file, revision=found.commit_hash)
        files.append(HubFile(Path(file).name, url, found.size or 0, found.etag or ""))
    return files


def _is_needed_for_import(file: str) -> bool:
    return file.endswith((".safetensors", ".json")) or file == "tokenizer.model"


def download(file: HubFile, folder: Path, on_progress: Callable[[int], None]) -> None:
    """Carry on from where an earlier process stopped, which the hub's own `hf_hub_download` does not do."""
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils import build_hf_headers, tqdm  # type: ignore[attr-defined]

    part = part_of(file, folder)
    part.parent.mkdir(parents=True, exist_ok=True)
    with part.open("ab") as output:

        class Progress(tqdm):
            def update(self, n: Any = 1) -> None:
                on_progress(output.tell())

        http_get(
            file.url,
            output,
            resume_size=output.tell(),
            expected_size=file.size or None,
            headers=build_hf_headers(),
            tqdm_class=Progress,
        )
    _verify(file, part)
    (folder / file.name).unlink(missing_ok=True)
    (folder / file.name).hardlink_to(part)


def part_of(file: HubFile, folder: Path) -> Path:
    """Named for the content, so that two revisions of a file are never joined."""
    return folder.with_name("parts") / hashlib.sha256(f"{file.name} {file.etag}".encode()).hexdigest()


def _verify(file: HubFile, part: Path) -> None:
    if len(file.etag) != _SHA256_DIGITS:  # Only a large file's tag is its checksum.
        return
    with part.open("rb") as content:
        if hashlib.file_digest(content, "sha256").hexdigest() != file.etag:
            part.unlink()
            raise BeamtreeError("local_setup", f"{file.name} arrived damaged and was deleted")
