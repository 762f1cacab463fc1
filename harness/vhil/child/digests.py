"""Fingerprints a tensor's exact bytes."""

import hashlib
from typing import Any

import torch


def digest(tensor: Any) -> str:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor.detach())
    content = flat.view(torch.uint8).numpy() if len(flat) else b""
    return f"{tensor.dtype}{list(tensor.shape)} {hashlib.sha256(content).hexdigest()[:16]}"
