import re
from importlib.resources import files

import aiohttp

from tests.dashboard.harness import serving

FILES = list((files("runtime.control.dashboard") / "static").iterdir())


async def test_the_page_and_all_that_it_names_are_served_with_no_token(tmp_path):
    async with serving(tmp_path) as site, aiohttp.ClientSession(site.url) as http:
        wanted, seen = ["/"], set()
        while wanted:
            seen.add(path := wanted.pop())
            async with http.get(path) as response:
                assert response.status == 200, path
                policy, text = response.headers["Content-Security-Policy"], await response.text()
            assert policy.startswith("default-src 'none'")
            assert "unsafe" not in policy
            assert site.token not in text
            named = re.findall(r'(?:href="dashboard|src="dashboard|from "\.)/([^"]+)"', text)
            wanted += {f"/dashboard/{name}" for name in named} - seen - set(wanted)

    assert len(seen) == len(FILES)


async def test_nothing_else_is_served_and_no_other_site_gets_the_page(tmp_path):
    async with serving(tmp_path) as site, aiohttp.ClientSession(site.url) as http:
        signed = {"Authorization": f"Bearer {site.token}"}
        for path, headers, status in [
            ("/dashboard/__init__.py", signed, 404),
            ("/dashboard/..%2F__init__.py", signed, 404),
            ("/api/dump", {}, 401),
            ("/", {"Host": "elsewhere.example"}, 403),
        ]:
            async with http.get(path, headers=headers) as response:
                assert response.status == status, path


def test_no_file_names_an_outside_address():
    addresses = {address for file in FILES for address in re.findall(r"\w+://[^\s\"')]+", file.read_text())}
    assert addresses == {"http://www.w3.org/2000/svg"}  # a namespace, which nothing fetches
