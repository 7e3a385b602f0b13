"""Fixtures that start the fake model service."""
