"""Checks what one package uses of another against what that one has, running neither."""

from vhil.diagnose.contract.check import check
from vhil.diagnose.contract.findings import Finding, Kind, Report, describe_drift
from vhil.diagnose.contract.locate import locate
from vhil.diagnose.contract.source import Release

__all__ = ["Finding", "Kind", "Release", "Report", "check", "describe_drift", "locate"]
