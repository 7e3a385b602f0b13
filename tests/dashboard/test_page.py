import pytest
from playwright.async_api import expect

from tests.dashboard.harness import serving

pytestmark = [pytest.mark.browser, pytest.mark.asyncio(loop_scope="package")]


async def test_the_token_is_asked_for_at_first_and_again_after_sign_out(page, tmp_path):
    async with serving(tmp_path) as site:
        await page.goto(site.url)
        for wrong in ("guess", "gü€ss"):
            await page.get_by_label("Token").fill(wrong)
            await page.keyboard.press("Enter")
            await expect(page.locator("#sign-in-error")).to_have_text("That is not the token.")
        await expect(page.locator("#app")).to_be_hidden()

        await page.get_by_label("Token").fill(f" {site.token} ")
        await page.keyboard.press("Enter")
        await expect(page.locator("#connection")).to_have_text("live")
        await page.reload()
        await page.get_by_role("button", name="Sign out").click()

        await expect(page.get_by_label("Token")).to_be_visible()
        assert await page.evaluate("sessionStorage.length") == 0
        await page.goto(f"{site.url}/#token={site.token}")  # only the fragment changes
        await expect(page.locator("#connection")).to_have_text("live")


async def test_a_token_in_the_fragment_is_left_in_no_address_cookie_or_lasting_storage(page, visit):
    addresses = []
    page.on("request", lambda request: addresses.append(request.url))
    site = await visit()

    assert page.url == f"{site.url}/"
    assert not any(site.token in address for address in addresses)
    assert await page.context.storage_state() == {"cookies": [], "origins": []}
    assert site.token not in await page.content()


async def test_the_page_says_when_it_is_out_of_date_and_recovers_by_itself(page, tmp_path):
    async with serving(tmp_path) as site:
        await page.goto(f"{site.url}/#token={site.token}")
        await expect(page.locator("#connection")).to_have_text("live")
    await expect(page.locator("#banner")).to_have_text("This is out of date: the runtime does not answer.")

    async with serving(tmp_path, port=int(site.url.rpartition(":")[2])):
        await expect(page.locator("#connection")).to_have_text("live")
        await expect(page.locator("#banner")).to_be_hidden()


async def test_polling_backs_off_for_slow_answers_and_for_failures(page, visit):
    await visit()
    cases = [[5, 0], [800, 0], [5, 1], [5, 3], [5, 2000], [60_000, 0]]
    script = (
        "async cases => { const { pause } = await import('/dashboard/poll.js'); return cases.map(c => pause(...c)) }"
    )
    assert await page.evaluate(script, cases) == [1000, 7200, 2000, 8000, 30_000, 30_000]


async def test_the_theme_follows_the_system_until_it_is_switched(page, visit):
    light, dark = "rgb(242, 243, 247)", "rgb(11, 13, 19)"
    await visit()
    await expect(page.locator("body")).to_have_css("background-color", light)
    await page.emulate_media(color_scheme="dark")
    await expect(page.locator("body")).to_have_css("background-color", dark)

    await page.get_by_role("button", name="Theme").click()
    await page.reload()
    await expect(page.locator("body")).to_have_css("background-color", light)
