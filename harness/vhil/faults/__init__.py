"""Faults that can be injected into the real stack."""
