"""Leases, and the built-in device plugins."""
