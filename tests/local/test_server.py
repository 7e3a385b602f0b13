"""The real set-up process and actor, around a stand-in for ollama and weights from a file."""

import asyncio
import os
import signal

import pytest
from filelock import FileLock

from runtime.errors import BeamtreeError
from runtime.providers.local import LocalSettings
from tests.support.processes import survivors
from tests.support.waiting import until


@pytest.fixture
def settings(tmp_path, ollama):
    (weights := tmp_path / "my weights.gguf").write_bytes(b"GOOD weights")
    return LocalSettings(weights=weights, cache_dir=tmp_path / "cache")


async def test_the_server_is_private_restarts_and_ends_with_the_tree(serve, settings, ollama, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "dummy")
    monkeypatch.setenv("OLLAMA_ORIGINS", "*")
    async with serve(settings) as served:
        endpoint = await served.endpoint()
        assert endpoint.url.startswith("http://127.0.0.1:")
        assert endpoint.context_window == 2048  # What the weights were trained for, which is less than was asked.
        first = served.snapshot().extras["pid"]
        os.kill(first, signal.SIGKILL)
        await served.server.wait()
        assert (await served.endpoint()).url == served.snapshot().extras["url"]
        assert served.snapshot().restarts == 1
        second = served.snapshot().extras["pid"]
    assert survivors(first, second) == []
    env = ollama.calls("serve")[-1]
    assert (env["OLLAMA_HOST"], env["OLLAMA_NO_CLOUD"]) == ("127.0.0.1:0", "1")
    assert all(env[name].startswith(str(settings.cache_dir)) for name in ("HOME", "OLLAMA_MODELS"))
    assert not {"OPENAI_API_KEY", "OLLAMA_ORIGINS"} & env.keys()


@pytest.mark.slow
async def test_two_at_once_wait_visibly_convert_once_and_leave_no_copy(serve, settings, ollama):
    settings.cache_dir.mkdir()
    (lock := FileLock(settings.cache_dir / "setup.lock")).acquire()
    async with serve(settings) as one, serve(settings) as other:
        await until(lambda: all("another process" in (each.snapshot().waiting_on or "") for each in (one, other)))
        assert one.snapshot().status == "setting up"
        lock.release()
        first, second = await asyncio.gather(one.endpoint(), other.endpoint())
    assert first.url != second.url
    assert len(ollama.calls("create")) == 1
    kept = {blob.read_bytes() for blob in settings.cache_dir.glob("models/*/blobs/*")}
    assert kept == {b"{}", b"converted GOOD weigh"}
    assert list(settings.cache_dir.glob("models/*/scratch")) == []


@pytest.mark.slow
async def test_other_options_reuse_the_weights_and_edited_weights_do_not(serve, settings, ollama):
    async def model_for(settings):
        async with serve(settings) as served:
            return (await served.endpoint()).model

    assert await model_for(settings) != await model_for(settings.model_copy(update={"max_output_tokens": 9}))
    assert len(ollama.calls("create")) == 1
    settings.weights_path.write_bytes(b"GOOD weights, tuned")
    await model_for(settings)
    assert len(ollama.calls("create")) == 2


async def test_a_failure_is_one_line_for_every_caller_and_the_next_call_tries_again(serve, settings, ollama):
    (broken := ollama.folder / "broken").touch()
    async with serve(settings) as served:
        errors = await asyncio.gather(served.endpoint(), served.endpoint(), return_exceptions=True)
        for error in errors:
            assert error.kind == "local_setup"
            assert "did not start: Error: illegal instruction; run it again" in error.message
            assert "\n" not in error.message
        assert len(ollama.calls("serve")) == 1
        assert (served.snapshot().status, served.snapshot().restarts) == ("failed", 0)
        broken.unlink()
        assert (await served.endpoint()).url


async def test_weights_that_ollama_cannot_use_are_named_and_not_kept(serve, settings):
    settings.weights_path.write_bytes(b"not a model")
    async with serve(settings) as served:
        with pytest.raises(BeamtreeError, match=r"cannot use .*my weights.gguf: unsupported architecture"):
            await served.endpoint()
    assert list(settings.cache_dir.glob("models/*/blobs/*")) == []
