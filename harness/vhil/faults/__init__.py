"""Faults that `vhil prove` injects into the real stack. Importing them imports no stack."""

from vhil.faults import (
    api,
    device,
    dummy_batches,
    gating,
    graphs,
    serving,
    training,
    transfer,
    weights,
)
from vhil.faults.registry import FAULTS, Fault, inject

__all__ = [
    "FAULTS",
    "Fault",
    "api",
    "device",
    "dummy_batches",
    "gating",
    "graphs",
    "inject",
    "serving",
    "training",
    "transfer",
    "weights",
]
