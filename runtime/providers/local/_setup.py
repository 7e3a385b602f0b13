"""First use, as a program: download, convert, tidy up.

It is a process of its own so that it can be killed at any point, and so that the download libraries never load into
the daemon. It takes LocalSettings as JSON, writes progress to stdout, and the cause of a failure to stderr.
"""

from __future__ import annotations

import asyncio
import json
import os
import shutil
import sys
from pathlib import Path

from filelock import FileLock, Timeout

from actors import open_process
from runtime.errors import BeamtreeError
from runtime.providers.local._cache import OLLAMA_VERSION, Cache
from runtime.providers.local._download import HubFile, download, find_server, find_weights, install_server, part_of
from runtime.providers.local._ollama import Announcement, ollama_command, post
from runtime.providers.local._recipe import recipe
from runtime.providers.local._settings import LocalSettings

# The download, ollama's copy of it, that copy converted, and the quantized result.
_PEAK_DISK_PER_BYTE = 3.6


def say(text: str) -> None:
    os.write(sys.stdout.fileno(), f"{text}\n".encode())


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB"


async def set_up(cache: Cache) -> None:
    cache.scratch.mkdir(parents=True, exist_ok=True)
    cache.home.mkdir(exist_ok=True)
    source = await fetch(cache)
    announcement = Announcement()
    async with open_process(ollama_command(cache, "serve"), on_stderr=announcement.read) as server:
        url = await announcement.wait_url(server)
        if not cache.has_weights():
            await convert(cache, url, source)
            cache.write_receipt(cache.bare_model, None)
        await post(url, "/api/create", **{"model": cache.model, "from": cache.bare_model}, **recipe(cache.settings))
        facts = (await post(url, "/api/show", model=cache.model)).get("model_info", {})
    shutil.rmtree(cache.scratch)
    delete_unused_blobs(cache)
    cache.write_receipt(cache.model, facts.get(f"{facts.get('general.architecture')}.context_length"))


async def fetch(cache: Cache) -> Path:
    """Say what is missing, and download it. Returns where the weights to convert are."""
    settings, folder = cache.settings, cache.scratch / "weights"
    files = [] if settings.weights_path or cache.has_weights() else find_weights(settings.weights)
    packages = [] if cache.ollama() else await find_server(cache)
    wanted = []
    if packages:
        wanted.append(f"ollama {OLLAMA_VERSION} from conda-forge ({megabytes(sum(p.size or 0 for p in packages))})")
    if files:
        wanted.append(f"{settings.weights} from Hugging Face ({megabytes(sum(file.size for file in files))})")
    if wanted:
        say(f"first use: downloading {' and '.join(wanted)} to {cache.root}; it is safe to interrupt")
    if files:
        check_room(cache, files, folder)
    if packages:
        say("installing ollama")
        await install_server(cache, packages)
    if files:
        download_all(files, folder)
    return settings.weights_path or (folder / files[0].name if len(files) == 1 else folder)


def check_room(cache: Cache, files: list[HubFile], folder: Path) -> None:
    held = sum(part.stat().st_size for file in files if (part := part_of(file, folder)).exists())
    if held:
        say(f"carrying on from the {megabytes(held)} already downloaded")
    delete_unused_blobs(cache)
    needed = sum(file.size for file in files) * _PEAK_DISK_PER_BYTE - held
    if (free := shutil.disk_usage(cache.root).free) < needed:
        raise BeamtreeError(
            "local_setup",
            f"it needs {megabytes(needed)} for a moment and {cache.root} has {megabytes(free)} free; "
            "make room, or set `cache_dir`",
        )


def download_all(files: list[HubFile], folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    total = sum(file.size for file in files) or 1
    finished = tenths_said = 0

    def report(of_this_file: int) -> None:
        nonlocal tenths_said
        done = finished + of_this_file
        if done * 10 // total > tenths_said:
            tenths_said = done * 10 // total
            say(f"downloading weights: {done * 100 // total}% of {megabytes(total)}")

    for file in files:
        download(file, folder, report)
        finished += file.size
        report(0)


async def convert(cache: Cache, url: str, source: Path) -> None:
    say("converting the weights")
    modelfile = cache.scratch / "Modelfile"
    modelfile.write_text(f'FROM """{source}"""\n')
    quantize = ["--quantize", "q8_0"] if source.is_dir() else []
    command = ollama_command(cache, "create", cache.bare_model, "--file", str(modelfile), *quantize, url=url)
    async with open_process(command) as creating:
        ended = await creating.wait()
    if ended.status:
        delete_unused_blobs(cache)
        cause = ended.stderr[-1].rpartition("Error: ")[2] if ended.stderr else ended
        raise BeamtreeError("local_setup", f"ollama cannot use {cache.settings.weights}: {cause}")


def delete_unused_blobs(cache: Cache) -> None:
    used = set()
    for path in (cache.store / "manifests").rglob("*"):
        if path.is_file():
            try:
                manifest = json.loads(path.read_bytes())
            except ValueError:  # Cut short by a kill, so it has no receipt and will be made again.
                path.unlink()
            else:
                used |= {part["digest"].replace(":", "-") for part in (manifest["config"], *manifest["layers"])}
    for blob in (cache.store / "blobs").glob("*"):
        if blob.name not in used:
            shutil.rmtree(blob) if blob.is_dir() else blob.unlink()


def main(settings: LocalSettings) -> None:
    cache = Cache(settings)
    cache.root.mkdir(parents=True, exist_ok=True)
    lock = FileLock(cache.lock)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        say("waiting for another process that is setting it up")
        lock.acquire()
    try:
        if not cache.is_ready():
            asyncio.run(set_up(cache))
    finally:
        lock.release()


if __name__ == "__main__":
    try:
        main(LocalSettings.model_validate_json(sys.argv[1]))
    except Exception as error:
        cause = error.message if isinstance(error, BeamtreeError) else f"{type(error).__name__}: {error}"
        os.write(sys.stderr.fileno(), f"\n{' '.join(cause.split())}\n".encode())
        os._exit(1)
    os._exit(0)  # Without finalizing, which the package manager's native threads can crash.
