"""First use against a stand-in for the hub, through its real client. It needs the `local` extra."""

import asyncio
import hashlib
import os

import pytest
from aiohttp import web

from runtime.errors import BeamtreeError
from runtime.providers.local import LocalSettings

pytestmark = pytest.mark.local_model

FILES = {"config.json": b"{}", "model.safetensors": b"GOOD".ljust(40_000_000), "notes.txt": b"unwanted"}


class Hub:
    def __init__(self):
        self.stall_at = None
        self.damaged = False
        self.fetched = []

    async def listing(self, request):
        return web.json_response([{"type": "file", "path": name, "size": 1, "oid": "0"} for name in FILES])

    async def file(self, request):
        name, start = request.match_info["name"], request.http_range.start or 0
        content = FILES[name]
        headers = {"ETag": hashlib.sha256(content).hexdigest(), "X-Repo-Commit": "c" * 40}
        response = web.StreamResponse(status=206 if start else 200, headers=headers)
        response.content_length = len(content) - start
        await response.prepare(request)
        if request.method == "GET":
            self.fetched.append((name, start))
            await response.write((content.lower() if self.damaged else content)[start : self.stall_at])
            if self.stall_at and self.stall_at < len(content):
                await asyncio.Event().wait()
        return response


@pytest.fixture
async def hub(monkeypatch, tmp_path, ollama):
    hub, app = Hub(), web.Application()
    app.router.add_get("/api/models/acme/SmolLM2-test/tree/main", hub.listing)
    app.router.add_get("/acme/SmolLM2-test/resolve/{revision}/{name}", hub.file)
    runner = web.AppRunner(app, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    for name in [name for name in os.environ if name.startswith("HF_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{runner.addresses[0][1]}")
    yield hub
    await runner.cleanup()


@pytest.fixture
def settings(tmp_path):
    return LocalSettings(weights="acme/SmolLM2-test", cache_dir=tmp_path / "cache")


async def test_first_use_says_what_it_fetches_and_carries_on_after_a_kill(serve, settings, hub, caplog):
    hub.stall_at = 25_000_000
    async with serve(settings) as served:
        while "downloading weights" not in (served.snapshot().waiting_on or ""):
            assert served.snapshot().status != "failed"
            await asyncio.sleep(0.01)
    hub.stall_at = None
    async with serve(settings) as served:
        await served.endpoint()
    assert [name for name, _ in hub.fetched] == ["config.json", "model.safetensors", "model.safetensors"]
    assert hub.fetched[-1][1] >= 10_000_000
    for words in ("demo quality", "--model", "acme/SmolLM2-test from Hugging Face (40 MB)", "carrying on", "100%"):
        assert words in caplog.text
    assert sum(file.stat().st_size for file in settings.cache_dir.rglob("*") if file.is_file()) < 10_000


async def test_a_damaged_download_is_deleted_and_fetched_again(serve, settings, hub):
    hub.damaged = True
    async with serve(settings) as served:
        with pytest.raises(BeamtreeError, match=r"model\.safetensors arrived damaged"):
            await served.endpoint()
        hub.damaged = False
        await served.endpoint()
    assert hub.fetched[-1] == ("model.safetensors", 0)


async def test_one_gguf_file_is_fetched_alone(serve, settings, hub, monkeypatch):
    monkeypatch.setitem(FILES, "small.gguf", b"GOOD")
    async with serve(settings.model_copy(update={"weights": "acme/SmolLM2-test/small.gguf"})) as served:
        await served.endpoint()
    assert hub.fetched == [("small.gguf", 0)]


async def test_an_unknown_repository_is_named(serve, settings, hub):
    async with serve(settings.model_copy(update={"weights": "acme/typo"})) as served:
        with pytest.raises(BeamtreeError, match="Hugging Face has no acme/typo"):
            await served.endpoint()
