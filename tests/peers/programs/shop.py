"""The tools that the Python programs share. Each has its effect at $SHOP_URL."""

import os

import httpx

_client = httpx.AsyncClient(base_url=os.environ["SHOP_URL"], timeout=None)


async def charge(order: str) -> str:
    """Charge the customer's card."""
    return (await _client.post("/charge", content=order)).text


async def ship(order: str) -> str:
    """Send the goods."""
    return (await _client.post("/ship", content=order)).text


async def lookup(order: str) -> str:
    """Read the order's record."""
    return (await _client.post("/lookup", content=order)).text
