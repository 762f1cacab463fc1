"""The device protocol, leases and the built-in plugins."""
