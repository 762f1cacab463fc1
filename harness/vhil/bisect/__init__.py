"""Finds the commit or release at which a test began, or ceased, to fail."""
