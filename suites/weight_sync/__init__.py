"""Weights sent from a trainer into a live engine, and sleep."""
