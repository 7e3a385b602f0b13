from contextlib import AsyncExitStack

import pytest_asyncio

from tests.dashboard.harness import chromium, serving, sign_in

PATIENCE_MS = 30_000


@pytest_asyncio.fixture(scope="package", loop_scope="package")
async def browser():
    from playwright.async_api import expect

    expect.set_options(timeout=PATIENCE_MS)
    async with chromium() as running:
        yield running


@pytest_asyncio.fixture(loop_scope="package")
async def page(browser):
    """A test fails if its page throws, breaks its content security policy, or asks another host for anything."""
    page = await browser.new_page(viewport={"width": 1440, "height": 860}, reduced_motion="reduce")
    faults = []
    page.on("pageerror", faults.append)
    page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
    yield page
    await page.close()
    assert faults == []


@pytest_asyncio.fixture(loop_scope="package")
async def visit(page, tmp_path):
    """Starts a runtime with the given options, and signs the page in to it."""
    async with AsyncExitStack() as stack:

        async def start(**options):
            site = await stack.enter_async_context(serving(tmp_path, **options))
            await sign_in(page, site.url, site.token)
            await page.wait_for_selector(".row")
            return site

        yield start
