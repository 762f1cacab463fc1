"""Checks what one package uses of another against what that one has, running neither."""

from vhil.contract.check import check
from vhil.contract.findings import Finding, Kind, Report, describe_drift
from vhil.contract.locate import locate

__all__ = ["Finding", "Kind", "Report", "check", "check_contract", "describe_drift", "locate"]


def check_contract(consumer: str, provider: str = "vllm") -> Report:
    """Each is named as on the command line of `vhil contract`."""
    return check(locate(consumer), locate(provider))
