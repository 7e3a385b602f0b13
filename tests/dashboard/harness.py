"""A real runtime that serves HTTP on loopback, and a headless Chromium to look at it."""

import shutil
from contextlib import asynccontextmanager
from dataclasses import dataclass

from registry import Key
from runtime import Runtime
from runtime.config import Config, HttpSettings

# The whole browser also draws a window's toolbars for each test, and so takes three times the CPU.
PROGRAMS = ["chromium-headless-shell", "chromium", "chromium-browser"]
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
# The page waits a second between polls, and longer after slow answers. Tests would spend most of their time on that.
QUICK_POLLS = """
performance.now = () => 0;
const later = setTimeout;
window.setTimeout = (callback, ms, ...more) => later(callback, ms === 1000 ? 250 : ms, ...more);
"""


@dataclass
class Site:
    rt: Runtime
    url: str
    token: str


@asynccontextmanager
async def serving(state_dir, port=0, **options):
    config = Config(http=HttpSettings(enabled=True, port=port), runtime={"drain": 0})
    async with Runtime(config, state_dir=state_dir, **options) as rt:
        url = rt.registry.snapshot(Key("_runtime", "_control", 0)).extras["url"]
        yield Site(rt, url, (state_dir / "http-token").read_text().strip())


@asynccontextmanager
async def chromium():
    from playwright.async_api import async_playwright

    program = next(filter(None, map(shutil.which, PROGRAMS)), None)
    assert program, f"these tests need one of {PROGRAMS} on PATH"
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=QUIET)
        try:
            yield browser
        finally:
            await browser.close()


async def sign_in(page, url, token):
    """A test's `page.clock` must be installed before this."""
    await page.add_init_script(QUICK_POLLS)
    await page.goto(f"{url}/#token={token}")


def row(page, key):
    return page.locator(f".row[data-key='{key}']")


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)
