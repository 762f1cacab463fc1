"""Checks what one package uses of another against what that one has, running neither."""

from vhil.contract.check import check
from vhil.contract.findings import Finding, Kind, Report, describe_drift
from vhil.contract.locate import locate
from vhil.contract.source import Release

__all__ = ["Finding", "Kind", "Release", "Report", "check", "describe_drift", "locate"]
