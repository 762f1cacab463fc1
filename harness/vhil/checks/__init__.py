"""Comparisons and their limits."""
