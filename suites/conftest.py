"""Turns vhil on for a plain `pytest suites/...`."""

from vhil import activate as pytest_configure

__all__ = ["pytest_configure"]
