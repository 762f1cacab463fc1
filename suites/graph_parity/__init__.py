"""Compiled and captured runs against eager ones."""
