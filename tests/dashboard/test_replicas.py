import pytest
from playwright.async_api import expect

from runtime.config import Config, HttpSettings
from runtime.control import operations as ops
from tests.dashboard.harness import sign_in
from tests.replicas.rig import fleet_on, name_of

pytestmark = [pytest.mark.browser, pytest.mark.postgres, pytest.mark.asyncio(loop_scope="package")]


async def test_the_other_replicas_are_listed_while_there_are_any(page, postgres, tmp_path):
    async with fleet_on(postgres.new_database(), lease=600) as fleet:
        own = await fleet.start(Config(http=HttpSettings(enabled=True, port=0)), state_dir=tmp_path)
        other = await fleet.start()
        url = (await own.tree.operations.perform(ops.Health()))["url"]
        await sign_in(page, url, (tmp_path / "http-token").read_text().strip())
        await expect(page.locator("#replicas .name")).to_have_text([name_of(own), name_of(other)])
        await expect(page.locator("#replicas li").first).to_contain_text("this one")
        await other.drain()
        await expect(page.locator("#replicas li").last).to_contain_text("draining")
        await fleet.stop(other)
        await expect(page.locator("#replicas")).to_be_hidden()
