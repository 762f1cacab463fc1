"""Whether this machine is fit to test on."""

from vhil.doctor.quick import quick_checks

__all__ = ["quick_checks"]
